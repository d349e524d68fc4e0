"""`megac serve` as a command and as a process."""

import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig, GenerationConfig

from megac.cli import serve, shared
from megac.cli.app import main
from megac.errors import DeviceError, InputError
from tests import real
from tests.serve.servers import Puppet, as_a_process, server, smollm2_tokenizer, sockets
from tests.serve.test_models import talker


def test_a_process_serves_random_weights_with_a_key_and_drains_on_sigterm(tmp_path):
    talker().config.save_pretrained(tmp_path)
    smollm2_tokenizer().save_pretrained(tmp_path)
    flags = "--random-weights", "--device", "cpu", "--max-context", 300
    with as_a_process(tmp_path, *flags, env=os.environ | {"MEGAC_API_KEY": "sesame"}) as client:
        assert "the weights stay as they are" in client.notices and client.url.startswith("http://127.0.0.1:")
        assert client.post().status_code == 401 and client.openai.models.list().data[0].max_model_len == 300
        options = dict(max_tokens=20, temperature=0, stream_options={"include_usage": True})
        stream = client.chat(stream=True, extra_body={"ignore_eos": True}, **options)
        client.process.send_signal(signal.SIGTERM)
        assert list(stream)[-1].usage.completion_tokens == 20
        assert client.process.wait(30) == 0 and client.process.stderr.read() == ""


@pytest.mark.parametrize(
    ("flags", "quantize"), [([], "lossless"), (["--quantize", "none"], None), (["--quantize", "int8"], "int8")]
)
def test_the_weights_format_and_the_exit_after_a_fault(monkeypatch, capsys, flags, quantize):
    worker, recipes = Puppet(), []
    worker.fault = DeviceError("The GPU failed.")
    worker.stop()
    model = SimpleNamespace(generation_config=GenerationConfig())
    monkeypatch.setattr(server, "Worker", lambda *_: worker)
    monkeypatch.setattr(serve, "why_not_lossless", lambda _: None)
    monkeypatch.setattr(shared.Recipe, "compiled", lambda recipe: recipes.append(recipe) or model)
    monkeypatch.setattr(sys, "argv", ["megac", "serve", real.SMOLLM2, "--port", "0", *flags])
    with pytest.raises(SystemExit, match="DeviceError: The GPU failed"):
        main()
    assert [recipe.quantize for recipe in recipes] == [quantize]
    assert ("losslessly" in capsys.readouterr().err) == (quantize == "lossless")


def run(setup, *arguments):
    script = f"import sys; {setup}; from megac.cli.app import main; main()"
    return subprocess.run([sys.executable, "-c", script, *arguments], cwd=real.ROOT, capture_output=True, text=True)


def test_a_busy_port_fails_before_torch_is_imported():
    with sockets.listen("127.0.0.1", 0) as taken:
        done = run("sys.modules['torch'] = None", "serve", "model", "--port", str(taken.getsockname()[1]))
    assert done.returncode == 1 and done.stderr.startswith("InputError: Cannot listen") and "--port" in done.stderr


def test_without_the_extra_only_serve_fails():
    hidden = f"sys.modules.update(dict.fromkeys({(*serve._EXTRA, 'starlette')}))"
    done = run(hidden, "serve", "model", "--port", "0")
    assert done.returncode == 1 and "pip install 'megac[serve]'" in done.stderr
    assert run(hidden, "generate", "--help").returncode == 0


@pytest.mark.parametrize(("flag", "value"), [("api_key", ""), ("api_key", "a b"), ("quantize", "int2"), ("host", "")])
def test_bad_flags(flag, value):
    with pytest.raises(InputError, match=flag.replace("_", "-")):
        serve.serve("model", port=0, **{flag: value})


LARGE = dict(hidden_size=8192, intermediate_size=32768, num_hidden_layers=1, num_attention_heads=64, vocab_size=256)


@pytest.mark.parametrize(
    ("kind", "sizes", "arch", "flags", "reason"),
    [
        ("llama", LARGE, (9, 0), {}, None),
        ("llama", LARGE, (8, 9), {}, "sm_90"),
        ("llama", LARGE, (9, 0), dict(precision="exact"), "precision"),
        ("llama", LARGE, (9, 0), dict(dtype="float16"), "bf16"),
        ("llama", dict(LARGE, intermediate_size=8192), (9, 0), {}, "1.5 GB"),
        ("mixtral", dict(LARGE, num_local_experts=8, num_experts_per_tok=2), (9, 0), {}, "experts"),
    ],
)
def test_when_weights_are_packed(tmp_path, monkeypatch, kind, sizes, arch, flags, reason):
    AutoConfig.for_model(kind, **sizes, dtype="bfloat16").save_pretrained(tmp_path)
    monkeypatch.setattr("megac.compiler.options.parse_device", lambda _: torch.device("cuda", 0))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: arch)
    options = dict(revision=None, precision=None, device=None, dtype=None, quantize=None) | flags
    found = serve.why_not_lossless(shared.Recipe(str(tmp_path), **options))
    assert reason in found if reason else found is None
