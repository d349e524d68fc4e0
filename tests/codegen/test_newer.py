"""Recurrent layers, latent and wide heads, sinks and loops with skips: on the CPU executor, the twin and a GPU."""

import pytest
import torch

from megac.ir import serial
from megac.ir.ops import Attention, Convolution, Product, Recurrence, operands
from megac.runtime.cpu import CpuExecutor
from megac.runtime.driver import device_target
from megac.schedule.knobs import Variant
from tests import rows, tiny
from tests.gpu import edited
from tests.marks import slow_but
from tests.twin.executor import TwinExecutor

SPLIT = dict(split_above=20, split_step=16, splits=2)


def mixed(name, batch, sequences, count=7):
    return rows.mixed_steps(batch, sequences, count, seed=batch, within_run=name in tiny.RECURRENT_CASES)


@pytest.mark.parametrize("name", tiny.NEWER_CASES)
def test_the_cpu_executor_matches_the_reference(name):
    lowered = tiny.lowered(name, sms=3, **SPLIT)
    lowered.check(CpuExecutor(lowered.certified), [1, 2, 3], 40)
    assert serial.loads(serial.dumps(lowered.schedule)) == lowered.schedule
    lowered = tiny.lowered(name, sms=5, variant=Variant(8))
    rows.check(lowered, CpuExecutor(lowered.certified), mixed(name, 8, 3))


@pytest.mark.parametrize("name", slow_but(tiny.NEWER_CASES, "delta", "latent-groups", "sinks"))
def test_the_twin_matches_the_reference(name):
    lowered = tiny.lowered(name, sms=3, **SPLIT)
    lowered.check(TwinExecutor(lowered.certified), [1, 2, 3], 40 if "latent" in name else 24)


@pytest.mark.parametrize("name", slow_but(tiny.NEWER_CASES, "state-space"))
def test_mixed_rows_on_the_twin(name):
    lowered = tiny.lowered(name, sms=3, variant=Variant(8))
    rows.check(lowered, TwinExecutor(lowered.certified), mixed(name, 8, 3))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["wide-latent", "wide-shared"])
def test_wide_heads_in_16_bits_take_several_tiles_of_several_blocks(name):
    lowered = tiny.lower(tiny.model(name), "fast", 128, sms=2, slots=3, split_above=70, split_step=64, splits=2)
    lowered.check(TwinExecutor(lowered.certified), [1, 2, 3], 76, tolerance=3e-2)


@pytest.mark.parametrize(
    "kind", [CpuExecutor, pytest.param(TwinExecutor, marks=pytest.mark.slow), pytest.param(None, marks=pytest.mark.gpu)]
)
def test_latent_heads_that_cannot_share_a_read_split_on_other_sms(kind):
    model_type, dtype, changes = tiny.NEWER_CASES["latent-groups"]
    model = tiny.build(model_type, dtype, **changes | dict(num_attention_heads=10, num_key_value_heads=10))
    on_gpu = {} if kind else {"target": device_target(model.cuda().device)}
    lowered = tiny.lower(model, "exact", 128, sms=5, **on_gpu, **SPLIT)
    assert {(op.kv_head_items, op.together) for op in lowered.schedule.split_kvs().values()} == {(2, 5)}
    lowered.check(kind(lowered.certified) if kind else edited.executor(lowered, edited.with_delays), [1, 2, 3], 40)


@pytest.mark.gpu
@pytest.mark.parametrize("name", tiny.NEWER_CASES)
@pytest.mark.parametrize("batch", [1, 8])
def test_a_gpu_matches_the_reference_and_delays_change_no_bit(name, batch):
    model = tiny.model(name).cuda()
    lowered = tiny.lower(model, "exact", 128, device_target(model.device), Variant(batch), **SPLIT)
    given = mixed(name, batch, min(batch, 3), 12) if batch > 1 else [[rows.Run(0, k, [k])] for k in range(70)]
    logits = rows.check(lowered, edited.executor(lowered), given)
    assert torch.equal(rows.launch(lowered, edited.executor(lowered, edited.with_delays), given)[0], logits)


def runs_of(schedule, kind):
    return [len(passes) for op, passes in schedule.op_passes() if isinstance(op, kind)]


def test_each_kind_of_layer_is_generated_once_in_any_order():
    schedule = tiny.lowered("delta", sms=3, **SPLIT).schedule
    assert [runs_of(schedule, kind) for kind in (Convolution, Recurrence, Attention)] == [[4], [4], [3]]
    assert [cache.layers for cache in schedule.caches] == [3]


def test_layers_share_their_caches_and_the_code_that_takes_their_own_embeddings():
    schedule = tiny.lowered("wide-shared").schedule
    assert [sum(cache.layers for cache in schedule.caches if cache.head_size == size) for size in (16, 512)] == [4, 2]
    assert any(load.shifts for _, op in schedule.ops() for load in operands(op))


def test_a_latent_cache_holds_one_vector_for_all_heads():
    schedule = tiny.lowered("wide-latent", sms=3, **SPLIT).schedule
    assert {(cache.sides, cache.heads, cache.head_size) for cache in schedule.caches} == {(1, 1, 576)}
    assert {op.blocks for _, op in schedule.ops() if isinstance(op, Product)} == {1, 4}
