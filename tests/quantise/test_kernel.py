"""Quantised products: the generated source on the host twin, and on a GPU."""

from dataclasses import replace
from math import prod

import pytest
import torch

import megac
from megac.ir.graph import Format
from megac.ir.target import TARGETS
from megac.measure.verify import random_prompts, verify
from megac.models.load.quantised import uses, with_parameters
from megac.models.trace import trace
from megac.quantise.coded import MXFP4, Coded, Use
from megac.runtime.cuda import CudaBackend, CudaExecutor
from megac.runtime.driver import device_target
from megac.schedule.knobs import Variant
from tests import tiny
from tests.marks import slow
from tests.twin.executor import TwinBackend, TwinExecutor

FORMATS = [Format("fp8", 0, False), Format("int8", 64, True), Format("int4", 32, False), Format("int4", 0, True), MXFP4]
ORDERED = Format("int4", 32, True, ordered=True)


def random_codes(format, use, shape, dtype=torch.bfloat16):
    """Every code but fp8's NaN occurs."""
    coded, generator = Coded.empty(format, use, shape, dtype, torch.device("cpu")), torch.Generator().manual_seed(0)
    coded.codes.random_(generator=generator)
    if format.codes == "fp8":
        coded.codes[coded.codes & 127 == 127] = 0
    for expert in range(prod(shape[:-2]) * format.ordered):
        coded.sort_by(torch.randperm(shape[-2 if use.transposed else -1], generator=generator) // format.group, expert)
    if format == MXFP4:
        coded.scales.view(torch.uint8).random_(120, 123, generator=generator)
        return coded
    spread = {"fp8": 100, "int8": 100, "int4": 6}[format.codes] * max(shape[-2:]) ** 0.5
    scales = (torch.rand(coded.scales.shape, generator=generator) + 0.5) / spread
    zeros = torch.randint(1 << 8 // format.depth, scales.shape, generator=generator, dtype=torch.int32)
    coded.scales.copy_(scales.view(torch.int32) & ~255 | zeros)
    return coded


def in_format(model, format):
    ways = uses(trace(model).graph)

    def make(name, weight):
        return random_codes(format, ways[name], tuple(weight.shape), weight.dtype) if name in ways else weight

    return with_parameters(model, make, ways, torch.device("cpu"))


def check(model, device, length=5, **knobs):
    target = device_target(torch.device("cuda", 0)) if device == "cuda" else TARGETS["h100"]
    lowered = tiny.lower(model.to(device), target=target, **({"sms": 3} if device == "cpu" else {}) | knobs)
    executor = CudaExecutor(lowered.certified, model.device) if device == "cuda" else TwinExecutor(lowered.certified)
    lowered.check(executor, [1, 2, 3], length, tolerance=5e-5)


@pytest.mark.parametrize(
    ("name", "quantize", "knobs"),
    [
        slow("llama", "int8", {}),
        ("neox-serial", "int4", {}),
        ("wide", "int4", dict(chunk=1024)),
        ("wide", "int8", dict(held=0)),
        slow("experts", "int8", {}),
        ("shared-expert", "int4", dict(variant=Variant(2))),
        ("gpt2", "int4", dict(variant=Variant(8))),
    ],
)
def test_exact_matches_the_dequantised_reference(name, quantize, knobs, device):
    check(tiny.model(name, quantize), device, **knobs)


@pytest.mark.parametrize("format", FORMATS, ids=str)
@pytest.mark.slow
def test_a_checkpoints_formats(format, device):
    model = tiny.build(
        "mixtral", num_hidden_layers=1, num_key_value_heads=2, num_local_experts=3, intermediate_size=640
    )
    check(in_format(model, format), device, 4)


def test_mxfp4_experts_whose_copies_reach_past_a_row(device):
    """Their 23 strips are gpt-oss's."""
    sizes = dict(num_hidden_layers=1, num_key_value_heads=2, num_local_experts=2, hidden_size=32)
    check(in_format(tiny.build("mixtral", **sizes, intermediate_size=2880), MXFP4), device, 4)


@pytest.mark.parametrize(
    ("name", "rows", "format"),
    [("wide", 1, ORDERED), ("wide", 2, ORDERED), slow("wide-neox", 4, Format("int8", 32, False, True))],
)
def test_activation_order(name, rows, format, device):
    check(
        in_format(tiny.model(name), format), device, 4, variant=Variant(rows), **({"chunk": 1024} if rows > 1 else {})
    )


@pytest.mark.parametrize(
    ("width", "knobs"),
    [
        (176, {}),
        (640, dict(variant=Variant(2), chunk=1024)),  # an expert's columns lie in two chunks
        slow(176, dict(tagged=False, variant=Variant(8))),
        slow(2880, {}),  # each expert's columns are padded
    ],
)
def test_experts_each_in_an_order_of_their_own(width, knobs, device):
    sizes = dict(num_hidden_layers=2 if width == 176 else 1, num_key_value_heads=2, num_local_experts=3)
    format = replace(ORDERED, codes="int8") if width == 640 else ORDERED
    check(in_format(tiny.build("mixtral", **sizes, intermediate_size=width), format), device, 4, **knobs)


def test_activation_order_in_the_prefill_and_with_two_orders_for_one_input(device):
    model = in_format(tiny.model("llama"), ORDERED)
    compiled = megac.compile(model, precision="exact", device=device)
    assert verify(compiled, [random_prompts(compiled, [40])], 3).holds
    model.model.layers[1].mlp.up_proj.weight.sort_by(torch.arange(64) % 2)
    with pytest.raises(megac.UnsupportedModelError, match="different activation orders"):
        verify(megac.compile(model, device=device), [[[1]]], 2)


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_the_prefill_dequantises_as_torch_does(format, device):
    backend = CudaBackend(torch.device("cuda", 0)) if device == "cuda" else TwinBackend()
    for use, shape, dtype in ((Use(), (21, 200), torch.float32), (Use(False, "rows"), (2, 20, 48), torch.float32)):
        matrix = random_codes(format, use, shape).to(device).stored()
        with backend.current():
            assert torch.equal(
                backend.dense(matrix, matrix.codes.new_empty(matrix.padded_size, dtype=dtype)),
                matrix.dense(dtype),
            )


@pytest.mark.gpu
@pytest.mark.parametrize("quantize", ["int8", "int4"])
@pytest.mark.parametrize("name", ["wide", "experts"])
def test_fast_batches_after_a_prefill(name, quantize):
    compiled = megac.compile(tiny.model(name), device="cuda", quantize=quantize)
    parity = verify(compiled, [random_prompts(compiled, [300]), random_prompts(compiled, [40] * 8)], 48)
    assert parity.holds, parity
