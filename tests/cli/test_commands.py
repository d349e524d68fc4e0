import json
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

from megac.cli.app import app
from megac.cli.prompts import Prompter
from tests import real


@pytest.mark.slow
def test_the_8b_shape_compiles_from_its_config_in_little_memory(tmp_path):
    peak = "print(re.search('VmHWM.*', open('/proc/self/status').read())[0])"
    script = f"import atexit, re, runpy; atexit.register(lambda: {peak}); runpy.run_module('megac')"
    start = time.perf_counter()
    command = [sys.executable, "-c", script, "compile", real.SHAPES / "llama-3.1-8b", "-o", tmp_path]
    printed = subprocess.run(command, cwd=real.ROOT, capture_output=True, text=True, check=True).stdout
    print(printed, f"{time.perf_counter() - start:.1f} s")
    assert {path.name for path in tmp_path.iterdir()} == {"kernel.cu", "kernel.cubin", "schedule.json"}
    for expected in "195 a token", "15.010 GB", "0 bytes spilled", "safe:", "4.795 ms":
        assert expected in printed
    assert int(printed.split()[-2]) < 2e6  # kB


def test_compile_then_validate_then_run(megac, folder, tmp_path):
    out = tmp_path / "out"
    assert megac("compile", folder, "-o", out, "--precision", "exact", "--target", "h100-pcie")[0] == 0
    status, printed = megac("validate", out / "schedule.json")
    assert status == 0 and printed.startswith("safe")
    status, printed = megac("verify", folder, "--schedule", out, "--new-tokens", 2, "--json", "--device", "cpu")
    assert status == 0 and json.loads(printed)["promise"] == "exact"

    data = json.loads((out / "schedule.json").read_text())
    data["stages"][1]["phases"][3]["tasks"][0]["waits"] = []
    (out / "schedule.json").write_text(json.dumps(data))
    status, printed = megac("validate", out)
    assert status == 1 and "[read-after-write] model.layers.*.self_attn.o_proj" in printed
    status, printed = megac("validate", out, "--json")
    assert status == 1 and json.loads(printed)["problems"][0]["region"]["buffer"] == "model.layers.*.self_attn"


def test_verify_fails_on_a_broken_promise(megac, folder, monkeypatch):
    monkeypatch.setattr("megac.runtime.cpu_tasks.Machine.multiply", lambda self, matrix, x: x @ matrix.float().T + 0.5)
    status, printed = megac("verify", folder, "--new-tokens", 4, "--device", "cpu")
    assert status == 1 and "IS BROKEN" in printed


def test_generate_applies_the_chat_template(megac):
    status, printed = megac("generate", real.SMOLLM2, "-p", "What is the capital of France?", "--device", "cpu")
    assert status == 0 and printed.startswith("The capital of France is Paris.") and "tokens/s" in printed


@pytest.mark.slow
def test_sampling_flags_and_the_seed(megac):
    command = "generate", real.PYTHIA, "-p", "日本語の", "--max-new-tokens", 12, "--device", "cpu", "--temperature"
    texts = [
        megac(*command, *flags)[1].rsplit("\n\n", 1)[0]
        for flags in ([0], [1, "--top-k", 1], *([1, "--seed", s] for s in (1, 1, 2)))
    ]
    assert texts[0] == texts[1] != texts[2] == texts[3] != texts[4]
    assert "\ufffd" not in texts[0][:-1]


def test_chat_remembers_until_reset(megac, tmp_path, monkeypatch):
    asked = "What is my name?\r\n"
    (tmp_path / "typed").write_bytes(f"\ufeffMy name is Zoltan.\r\n\r\n{asked}/reset\r\n{asked}".encode())
    monkeypatch.setattr(sys, "stdin", (tmp_path / "typed").open())
    prompts, chat_ids = [], Prompter.chat
    monkeypatch.setattr(Prompter, "chat", lambda *args: (prompts.append(args[1]), chat_ids(*args))[1])
    status, printed = megac("chat", real.SMOLLM2, "--max-new-tokens", 4, "--device", "cpu")
    assert status == 0 and list(map(len, prompts)) == [1, 3, 1]
    assert [message["content"] for message in prompts[1]] == [
        "My name is Zoltan.",
        printed.split("\n")[0],
        asked.strip(),
    ]


def test_doctor(megac):
    status, printed = megac("doctor")
    assert status == 0 and "compiles for sm_90" in printed and "GPU" in printed


def test_bad_input_is_one_line(megac, folder, tmp_path):
    for args, message in [
        (("compile", tmp_path / "nothing"), "neither a folder nor a model"),
        (("compile", folder, "--target", "tpu"), "There is no target 'tpu'"),
        (("compile", folder, "-o", folder / "config.json"), "is a file"),
        (("compile", folder, "-o", "x" * 300), "name too long"),
        (("validate", "x" * 300), "name too long"),
        (("validate", folder / "config.json"), "not a megac schedule"),
        (("generate", real.PYTHIA, "-p", ""), "prompt is empty"),
        (("generate", real.PYTHIA, "-p", "a b c d e f", "--max-context", 4, "--device", "cpu"), "max_context=4"),
        (("generate", folder, "-p", "a"), "tokenizer"),
        (("chat", real.PYTHIA), "no chat template"),
        (("bench", folder, "--device", "cpu"), "needs a GPU"),
    ]:
        status, _ = megac(*args)
        assert message in status and "\n" not in status


@pytest.mark.slow
def test_verify_reports_what_quantising_cost(megac, tmp_path):
    (tmp_path / "text").write_text("The quick brown fox jumps over the lazy dog. " * 3)
    command = "verify", real.PYTHIA, "--new-tokens", 2, "--device", "cpu", "--text", tmp_path / "text", "--json"
    reports = [json.loads(megac(*command, "--quantize", name, "--precision", "exact")[1]) for name in ("int8", "int4")]
    fine, coarse = (report["quantising"] for report in reports)
    assert all(report["holds"] for report in reports) and fine["original_perplexity"] == coarse["original_perplexity"]
    assert 0 < fine["kl"] < coarse["kl"] and fine["top1_agreement"] >= coarse["top1_agreement"] and fine["tokens"] > 25
    assert "Add --quantize" in megac(*command)[0]


def test_a_quantised_folder_for_another_gpu_is_made_from_the_config_and_runs(megac, folder, tmp_path):
    status, printed = megac("compile", folder, "-o", tmp_path / "out", "--target", "l4", "--quantize", "int4")
    assert status == 0 and "sm_89, 58 SMs" in printed
    status, printed = megac("verify", folder, "--schedule", tmp_path / "out", "--new-tokens", 2, "--device", "cpu")
    assert "promise holds" in printed


@pytest.mark.parametrize("command", ["", *(command.callback.__name__ for command in app.registered_commands)])
def test_short_help(megac, command):
    assert megac(*command.split(), "-h") == megac(*command.split(), "--help")
    assert megac(*command.split(), "-h")[0] == 0


def test_help_imports_nothing_heavy():
    script = "import sys, megac.cli.app; print(*{'torch', 'transformers', 'prompt_toolkit'} & sys.modules.keys())"
    assert (
        subprocess.run([sys.executable, "-c", script], cwd=real.ROOT, capture_output=True, check=True).stdout == b"\n"
    )


@pytest.mark.parametrize(
    "command",
    [
        "compile",
        "generate -p a",
        "chat",
        "verify",
        "verify --random-weights",
        "bench",
        "profile",
        "tune",
        "space",
        "evaluate {}",
    ],
)
def test_the_revision_reaches_the_loader(megac, folder, tmp_path, monkeypatch, command):
    asked = []

    def load(name, file, **options):
        asked.append((name, options["revision"]))
        raise OSError("no further")

    monkeypatch.setattr("megac.models.load.source.cached_file", load)
    monkeypatch.setattr("megac.api._target", lambda *_: None)
    monkeypatch.setattr("megac.compiler.options.parse_device", lambda _: SimpleNamespace(type="cuda"))
    monkeypatch.setattr("megac.cli.tune.target_of", lambda *_: None)
    monkeypatch.setattr("megac.cli.search.in_own_process", lambda work: work())
    monkeypatch.chdir(tmp_path)
    name, *rest = command.split()
    assert "no further" in megac(name, folder, *rest, "--revision", "step8")[0]
    assert asked == [(str(folder), "step8")]
