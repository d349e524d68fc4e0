"""What `compile` says of a model's memory."""

import json

import pytest
import torch

import megac as package
from megac.cli.memory import RESERVE
from megac.generation.adapter import engine_of
from megac.ir.target import MEMORY_BYTES
from megac.quantise.coded import tensors_of
from tests import real, tiny


def held(folder, quantize):
    """The bytes of the weights and of the copies in a model that has run."""
    model = package.compile(folder, quantize=quantize, device="cpu")
    model.generate(torch.tensor([[1]]), max_new_tokens=1)
    weights = sum(part.nbytes for parameter in model.parameters() for part in tensors_of(parameter))
    return weights, sum(copy.nbytes for copy in (engine_of(model).weights.copies or {}).values())


@pytest.mark.parametrize(("case", "quantize"), [("gpt2", None), ("gpt2", "int4"), ("llama-fp32", None)])
@pytest.mark.slow
def test_the_memory_is_what_a_compiled_model_holds(megac, tmp_path, case, quantize):
    tiny.model(case).save_pretrained(tmp_path)
    status, printed = megac(
        "compile", tmp_path, "-o", tmp_path / "out", "--json", *["--quantize", quantize] * bool(quantize)
    )
    found = json.loads(printed)
    assert (found["weight_bytes"], found["copy_bytes"]) == held(tmp_path, quantize)
    assert status == 0 and found["fits"] and found["ceiling"]["tokens_per_second"] > 0 and found["version"] == 1
    assert [line.split()[1] for line in megac.notices.splitlines() if line.startswith("megac: ")][-3:] == [
        "tracing",
        "scheduling",
        "compiling",
    ]


def test_the_way_out_is_the_finest_that_fits(megac, folder, tmp_path, monkeypatch):
    sizes = {name: sum(held(folder, name)) for name in ("int8", "int4")}
    for room, way in (sizes["int8"] + 2000, "int8"), (sizes["int8"], "int4"), (sizes["int4"], None):
        monkeypatch.setitem(MEMORY_BYTES, "h100", RESERVE + room)
        found = json.loads(megac("compile", folder, "-o", tmp_path / "out", "--json")[1])
        assert (found["fits"], found["ceiling"], found["quantize_that_fits"]) == (False, None, way)


@pytest.mark.slow
def test_a_model_that_does_not_fit_gets_no_forecast(megac, tmp_path):
    status, printed = megac("compile", real.SHAPES / "qwen3-30b-a3b", "--target", "rtx-4090", "-o", tmp_path)
    assert status == 0 and (tmp_path / "kernel.cubin").exists() and "tokens/s" not in printed
    for expected in "61.064 GB of weights", "98304 bytes a position", "does not fit", "--quantize int4", "h100":
        assert expected in printed
