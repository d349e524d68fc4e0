"""Attention through the ring and split over SMs: on the host twin, and on the CPU executor."""

import pytest
import torch

from megac.ir.ops import Attention
from megac.runtime.cpu import CpuExecutor
from megac.runtime.kv import KVCache
from megac.runtime.request import Member, Request, Run
from tests import tiny
from tests.marks import slow
from tests.twin.executor import TwinExecutor

SPLIT = dict(split_above=5, split_step=16, splits=3)


def one_layer(model_type="llama", dtype=torch.bfloat16, heads=4, kv_heads=2, **changes):
    return tiny.build(
        model_type, dtype, num_hidden_layers=1, num_attention_heads=heads, num_key_value_heads=kv_heads, **changes
    )


def both(lowered, length, **options):
    lowered.check(CpuExecutor(lowered.certified), [1, 2, 3], length, **options)
    return lowered.check(TwinExecutor(lowered.certified), [1, 2, 3], length, **options)


@pytest.mark.parametrize(
    ("changes", "knobs"),
    [
        (dict(), dict(sms=4)),
        (dict(model_type="qwen3", head_dim=72), dict(sms=2, tagged=False, slots=1, together=1)),
        (dict(model_type="gemma2", head_dim=24, sliding_window=20, attn_logit_softcapping=2.0), dict(sms=3)),
        (dict(heads=10, kv_heads=1, hidden_size=80), dict(sms=3, early=3, early_attention=3)),
    ],
    ids=["plain", "head norms", "window", "a group of ten"],
)
@pytest.mark.slow
def test_every_length_across_the_split_boundaries(changes, knobs):
    lowered = tiny.lower(one_layer(**changes), **SPLIT | knobs)
    assert lowered.schedule.split_kvs()
    both(lowered, 37)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.slow
def test_a_narrow_cache_of_wide_heads(dtype):
    model = one_layer(dtype=dtype, heads=2, kv_heads=1, head_dim=136, initializer_range=0.1)
    both(tiny.lower(model, "fast", sms=2, split_above=34, early=1, early_attention=1), 38, tolerance=1e-2)


def test_the_query_heads_of_a_kv_head_share_one_read():
    schedule = tiny.lowered("odd-group", max_context=4096, sms=8).schedule
    (phase,) = (phase for phase in schedule.phases() if isinstance(phase.ops[0], Attention))
    (split_kv,) = schedule.split_kvs().values()
    assert (len(phase.tasks), phase.ops[0].together, split_kv.together, split_kv.split.most) == (
        1,
        7,
        7,
        7,
    )  # all the other SMs


@pytest.mark.parametrize("knobs", [dict(), SPLIT], ids=["unsplit", "split"])
def test_a_sliding_layer_uses_nothing_before_its_window(knobs):
    lowered = tiny.lower(one_layer("mistral", sliding_window=20), sms=3, **knobs)
    executor, logits = TwinExecutor(lowered.certified), []
    executor.bind(dict(lowered.model.named_parameters()), lowered.tables)
    for before in (0, torch.nan):
        cache = KVCache(lowered.schedule, 64, torch.device("cpu"))
        cache.tokens = [1] * 60
        cache.layers[0].fill_(before)[:, :, 41:60] = torch.linspace(-1, 1, 19 * 16).view(19, 16)
        with executor.launch(Request([Member(cache)], [[Run(0, 60, [1])]], 2, keep_logits=True)) as flight:
            logits.append(flight.logits())
    assert torch.equal(*logits)


@pytest.mark.parametrize(
    ("size", "precision", "knobs"),
    [
        (16, "fast", dict(split_above=512)),
        slow(128, "fast", dict(split_above=512, slots=5)),
        slow(128, "fast", dict(split_above=0, splits=1)),
        slow(72, "exact", dict(split_above=512, slots=1)),
        slow(256, "fast", dict(split_above=0, splits=2)),
    ],
    ids=str,
)
def test_a_sweep_of_several_bursts(size, precision, knobs):
    lowered = tiny.lower(one_layer(heads=2, kv_heads=1, head_dim=size), precision, 512, sms=3, **knobs)
    logits = []
    for executor in CpuExecutor(lowered.certified), TwinExecutor(lowered.certified):
        cache = KVCache(lowered.schedule, 512, torch.device("cpu"))
        cache.tokens = [1] * 399
        cache.layers[0].normal_(generator=torch.Generator().manual_seed(0))
        request = Request([Member(cache)], [[Run(0, 399 + k, [1])] for k in range(3)], keep_logits=True)
        with lowered.bind(executor).launch(request) as flight:
            logits.append(flight.logits())
    assert (logits[0] - logits[1]).abs().max() <= 1e-3 * (logits[0].max() - logits[0].min())


def test_packed_weights_and_early_signals_change_no_bit():
    runs = []
    for knobs in (dict(), dict(packed=True, early=2, early_attention=1)):
        lowered = tiny.lower(one_layer(intermediate_size=1216), sms=3, chunk=1024, **knobs)
        assert any(weight.packed for weight in lowered.schedule.weights) == bool(knobs)
        runs.append(lowered.check(TwinExecutor(lowered.certified), [1, 2], 5).logits)
    assert torch.equal(*runs)
