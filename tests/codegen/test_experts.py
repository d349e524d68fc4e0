"""Rows that share their experts, and the prefetch while a route is awaited: on the host twin, and on a GPU."""

import ctypes

import pytest
import torch

from megac import DeviceError
from megac.ir import block
from megac.ir.ops import Product, buffers_read
from megac.ir.schedule import Wait, turns
from megac.ir.target import TARGETS
from megac.quantise.coded import tensors_of
from megac.runtime.prefetch import prefetches
from megac.runtime.request import Run
from megac.schedule.knobs import Variant
from megac.validator.certify import Certified
from tests import rows, tiny
from tests.codegen import formats
from tests.codegen.test_planted import planter
from tests.codegen.test_rows import check
from tests.marks import slow
from tests.oracle.edit import routed
from tests.twin.executor import TwinExecutor, TwinFault
from tests.validator.build import edit


def mixture(dtype=torch.bfloat16, **changes):
    sizes = dict(tiny.EXPERTS, num_hidden_layers=1, num_experts=10, moe_intermediate_size=64)
    return tiny.build("qwen3_moe", dtype, **sizes | changes)


def lower(batch=8, model=None, **knobs):
    return tiny.lower(model or mixture(), variant=Variant(batch), **{"sms": 3} | knobs)


def counting(call):
    """An edit that counts how often a call is made, and a way to read that from the executor."""
    declared = 'extern "C" { __attribute__((visibility("default"))) int calls; }\n'

    def count(kernel):
        return declared + planter(call, "calls++, " + call)(kernel)

    return count, lambda executor: ctypes.c_int.in_dll(executor.library, "calls").value


@pytest.mark.parametrize(
    ("make", "batch", "knobs"),
    [
        pytest.param(mixture, 2, dict(tagged=False), id="fenced"),
        pytest.param(mixture, 8, dict(share=False), id="unshared"),
        slow(lambda: mixture(torch.float32, num_experts=70, num_experts_per_tok=9), 4, {}),
        slow(lambda: mixture(num_experts=3, num_experts_per_tok=3), 4, {}),
        slow(lambda: mixture(moe_intermediate_size=1088, num_experts=4, num_experts_per_tok=2), 2, dict(chunk=1024)),
        slow(lambda: mixture(hidden_size=272, head_dim=16), 4, dict(sms=1)),
        slow(formats.lossless_experts, 4, {}),
        slow(formats.all_formats, 2, {}),
    ],
)
def test_mixed_rows(make, batch, knobs, device):
    check(make(), device, batch, steps=4, tolerance=5e-5, **knobs)


@pytest.mark.slow
def test_both_kinds_of_ring_give_the_same_bits():
    assert torch.equal(*(check(mixture(), "cpu", 4, 4, target=TARGETS[name]) for name in ("h100", "a100")))


def test_a_rows_bits_do_not_depend_on_the_experts_of_the_others():
    lowered = lower(4, mixture(moe_intermediate_size=192))
    executor, found = TwinExecutor(lowered.certified), []
    for tokens in [7, 1, 2, 3], [4, 5, 6, 7], [7, 7, 7, 7], [7]:
        logits, _ = rows.launch(lowered, executor, [[Run(k, 0, [token]) for k, token in enumerate(tokens)]], 1)
        found.append(logits[tokens.index(7)])
    assert all(torch.equal(logits, found[0]) for logits in found)


def test_rows_with_the_same_experts_fill_no_more_slots_than_one():
    lowered, (count, calls) = lower(4), counting("end_copies(&shared.full[cursor.slot])")
    executor, filled = TwinExecutor(lowered.certified, edit=count), []
    for tokens in [7], [7, 7, 7, 7], [1, 2, 3, 4]:
        before = calls(executor)
        rows.launch(lowered, executor, [[Run(k, 0, [token]) for k, token in enumerate(tokens)]], 1)
        filled.append(calls(executor) - before)
    assert filled[0] == filled[1] < filled[2]


def test_experts_in_activation_order_are_not_shared():
    assert lower(2).schedule.ring.share and not lower(2, formats.ordered_experts()).schedule.ring.share


@pytest.mark.slow
def test_a_loop_of_experts_alone_updates_its_residual_in_place():
    sizes = dict(n_routed_experts=6, num_experts_per_tok=2, moe_intermediate_size=64, n_group=1, topk_group=1)
    model = tiny.build(
        "nemotron_h", hybrid_override_pattern="*EEE", num_hidden_layers=4, num_key_value_heads=2, **sizes
    )
    schedule = lower(4, model).schedule
    assert schedule.ring.share and any(op.output in buffers_read(op) for _, op in routed(schedule))
    check(model, "cpu", 4, steps=3)


# name: (the template's text, what replaces it)
FAULTS = {
    "the last step's list serves": ("load_flag(shared.listed) == Op::route_tag(*this)", "load_flag(shared.listed)"),
    "the producer does not wait for the list": ("!ended && !all_copiers(has_list<Op>())", "false"),
    "a row's staged input serves twice": ("unused &= ~choosers;", ""),
    "every row takes every expert": ("rows, tile, choosers);\n    unused", "rows, tile, ~0u);\n    unused"),
    "a dead row has no experts": ("live ? below(expert) : place;", "live ? below(expert) : 255;"),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.slow
def test_a_planted_fault_shows(fault):
    lowered = lower(4)
    with pytest.raises((AssertionError, DeviceError, TwinFault)):
        rows.check(lowered, TwinExecutor(lowered.certified, edit=planter(*FAULTS[fault])), rows.mixed_steps(4, 2, 4, 1))


@pytest.mark.parametrize(("batch", "sms"), [(1, 1), (1, 3), (4, 3)])
@pytest.mark.slow
def test_a_route_that_never_comes_raises_and_no_copy_goes_astray(batch, sms):
    """The producer, which runs ahead, has waited longer than the consumers that hold it up."""
    lowered = lower(batch, formats.lossless_experts(), sms=sms)
    place = routed(lowered.schedule)[0][0] - len(lowered.schedule.stages[0].phases) - 1
    stuck = edit(lowered.schedule, f"stages.1.phases.{place}.tasks.0.waits", (Wait(f"phase{place + 1}", False, 1),))
    with pytest.raises(DeviceError, match=r"was in \S+mlp.gate .*waiting for the counter"):
        lowered.decode(TwinExecutor(Certified(stuck)), [1], 4)


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_each_sm_prefetches_its_own_rows_of_the_next_layer(quantize):
    lowered = tiny.lowered("experts", quantize=quantize, sms=5)
    schedule, weights = lowered.schedule, dict(lowered.model.named_parameters()) | lowered.copies
    table, turn = prefetches(schedule, weights), [place for place, *_ in turns(schedule.stages)].index
    phase = schedule.stages[1].phases[0]
    for task in phase.tasks:
        op = phase.ops[task.op]
        assert isinstance(op, Product)
        weight = next(weight for weight in schedule.weights if weight.name == op.matrices[0])
        stored, unit = tensors_of(weights[weight.tensors[1]])[0], block.unit_rows(weight) if quantize else 1
        own = stored[task.start // unit : task.stop // unit]
        assert table[turn(routed(schedule)[0][0]), task.sm].tolist() == [own.data_ptr() + own.nbytes, own.nbytes]


@pytest.mark.parametrize("make", [mixture, slow(formats.lossless_experts)])
def test_a_prefetch_stays_within_the_weights(make):
    """The twin checks each address."""
    lowered = lower(1, make(), prefetch=1)
    count, calls = counting("prefetch_bytes((const void*)wanted_end")
    executor = TwinExecutor(lowered.certified, edit=count)
    lowered.check(executor, [1, 2, 3], 6, tolerance=5e-5)
    assert calls(executor)
