"""Steps whose rows are any mix of sequences and positions: on the CPU executor, the host twin and a GPU."""

import pytest
import torch

from megac.ir.target import TARGETS
from megac.runtime.cpu import CpuExecutor
from megac.runtime.cuda import CudaExecutor
from megac.runtime.driver import device_target
from megac.runtime.request import Run, in_steps
from megac.schedule.knobs import Variant
from tests import rows, tiny
from tests.marks import slow, slow_but
from tests.twin.executor import TwinExecutor

SPLIT = dict(split_step=16, splits=1)


def one_layer(model_type="llama", dtype=torch.bfloat16, heads=4, kv_heads=2, **changes):
    return tiny.build(
        model_type, dtype, num_hidden_layers=1, num_attention_heads=heads, num_key_value_heads=kv_heads, **changes
    )


def check(model, device, batch=8, steps=12, precision="exact", tolerance=2e-5, target=TARGETS["h100"], **knobs):
    given = rows.mixed_steps(batch, min(batch, 3), steps * (1 if device == "cpu" else 4), seed=batch)
    if device == "cuda":
        model, tolerance = model.cuda(), max(tolerance, 1e-4)
        target, knobs = device_target(model.device), knobs | {"sms": None}
    lowered = tiny.lower(model, precision, 512, target, Variant(batch), **{"sms": 3} | knobs)
    if device == "cuda":
        return rows.check(lowered, CudaExecutor(lowered.certified, model.device), given, tolerance)
    rows.check(lowered, CpuExecutor(lowered.certified), given, tolerance)
    return rows.check(lowered, TwinExecutor(lowered.certified), given, tolerance)


@pytest.mark.parametrize("name", slow_but(tiny.CASES, "mixed-windows", "shared-expert"))
def test_every_family(name, device):
    check(tiny.model(name), device, steps=2 if name == "wide" else 5)


@pytest.mark.parametrize(("name", "quantize"), [("llama", "int8"), slow("llama", "int4"), slow("experts", "int4")])
def test_quantised_weights(name, quantize, device):
    check(tiny.model(name, quantize), device, steps=4)


@pytest.mark.parametrize(
    ("changes", "batch", "knobs"),
    [
        pytest.param(dict(kv_heads=1), 8, SPLIT, id="four query tiles"),
        pytest.param(dict(model_type="qwen3", head_dim=72), 8, SPLIT | dict(bundle=3), id="bundles of 3, head norms"),
        pytest.param(
            dict(model_type="gemma2", head_dim=24, sliding_window=20, attn_logit_softcapping=2.0),
            8,
            dict(split_step=16, splits=2),
            id="a window",
        ),
        pytest.param(dict(heads=10, kv_heads=1, hidden_size=80), 8, SPLIT, id="a group of ten", marks=pytest.mark.slow),
        pytest.param(dict(head_dim=72), 2, dict(split_above=9, together=2), id="teams of four warps, some unsplit"),
        pytest.param(dict(), 4, dict(split_above=500, early_attention=3), id="no split", marks=pytest.mark.slow),
        pytest.param(dict(), 8, SPLIT | dict(bundle=1, tagged=False), id="no bundles", marks=pytest.mark.slow),
    ],
)
def test_a_long_past(changes, batch, knobs, device):
    check(one_layer(**changes), device, batch, **knobs)


@pytest.mark.parametrize("dtype", [torch.bfloat16, slow(torch.float16)], ids=str)
def test_a_narrow_cache(dtype, device):
    model = one_layer(dtype=dtype, heads=4, kv_heads=1, head_dim=128, initializer_range=0.1)
    check(model, device, precision="fast", tolerance=1e-2, steps=20, split_step=80, splits=1)


def test_both_kinds_of_ring_give_the_same_bits():
    targets = (TARGETS[name] for name in ("h100", "a100"))
    assert torch.equal(*(check(one_layer(), "cpu", 4, 6, target=target, **SPLIT) for target in targets))


@pytest.mark.parametrize(
    ("lengths", "batch", "expected"),
    [([7], 8, [[7]]), ([11], 8, [[3], [8]]), ([3, 12], 8, [[7], [3, 5]]), ([2, 2], 2, [[1, 1], [1, 1]])],
)
def test_runs_are_cut_into_the_fewest_steps(lengths, batch, expected):
    runs = [Run(k, 100, list(range(length))) for k, length in enumerate(lengths)]
    steps = in_steps(runs, batch)
    assert [[len(run.tokens) for run in step] for step in steps] == expected
    for run in (run for step in steps for run in step):
        assert run.tokens == list(range(run.position - 100, run.end - 100))
