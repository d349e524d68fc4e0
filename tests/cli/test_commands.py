import json
import subprocess
import sys
import time

import pytest

from megac.cli.app import main
from tests import real, tiny


@pytest.fixture
def megac(monkeypatch, capsys):
    """Runs a command, and returns its exit status or message, and what it printed."""

    def run(*args):
        monkeypatch.setattr(sys, "argv", ["megac", *map(str, args)])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, capsys.readouterr().out

    return run


@pytest.fixture
def folder(tmp_path):
    tiny.model("llama").save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def test_the_8b_shape_compiles_from_its_config_in_little_memory(tmp_path):
    peak = "print(re.search('VmHWM.*', open('/proc/self/status').read())[0])"
    script = f"import atexit, re, runpy; atexit.register(lambda: {peak}); runpy.run_module('megac')"
    start = time.perf_counter()
    command = [sys.executable, "-c", script, "compile", real.SHAPES / "llama-3.1-8b", "-o", tmp_path]
    printed = subprocess.run(command, cwd=real.ROOT, capture_output=True, text=True, check=True).stdout
    print(printed, f"{time.perf_counter() - start:.1f} s")
    assert {path.name for path in tmp_path.iterdir()} == {"kernel.cu", "kernel.cubin", "schedule.json"}
    for expected in "163 a token", "15.010 GB", "0 bytes spilled", "safe:", "4.795 ms":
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
    data["stages"][1]["phases"][2]["tasks"][0]["waits"] = []
    (out / "schedule.json").write_text(json.dumps(data))
    status, printed = megac("validate", out)
    assert status == 1 and "[read-after-write] model.layers.*.self_attn.o_proj" in printed
    status, printed = megac("validate", out, "--json")
    assert status == 1 and json.loads(printed)["problems"][0]["region"]["buffer"] == "model.layers.*.self_attn"


def test_verify_fails_on_a_broken_promise(megac, folder, monkeypatch):
    monkeypatch.setattr("megac.runtime.cpu.CpuExecutor.multiply", lambda self, matrix, x: matrix.float() @ x + 0.5)
    status, printed = megac("verify", folder, "--new-tokens", 4, "--device", "cpu")
    assert status == 1 and "IS BROKEN" in printed


def test_generate_applies_the_chat_template(megac):
    status, printed = megac("generate", real.SMOLLM2, "-p", "What is the capital of France?", "--device", "cpu")
    assert status == 0 and printed.startswith("The capital of France is Paris.") and "tokens/s" in printed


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
        (("bench", folder, "--device", "cpu"), "needs a GPU"),
    ]:
        status, _ = megac(*args)
        assert message in status and "\n" not in status
