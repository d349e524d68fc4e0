"""The generated source itself, run on the host twin."""

import re

import pytest
import torch

from megac.codegen import source
from megac.runtime.kv import KVCache
from megac.runtime.request import Member, Request, Run
from tests import tiny
from tests.marks import slow_but
from tests.twin.executor import TwinExecutor


def twin(lowered, **options):
    return TwinExecutor(lowered.certified, **options)


@pytest.mark.parametrize(
    "name", slow_but(tiny.CASES, "neox", "odd-group", "head-norms", "shared-expert", "mixed-windows", "gpt2")
)
def test_exact_matches_the_reference(name):
    lowered = tiny.lowered(name, sms=3, chunk=1024)
    lowered.check(twin(lowered), [1, 2, 3], 6 if name == "wide" else 24)


def test_a_stop_ends_a_producer_that_waits_for_a_route_and_fences_change_no_bit():
    runs = []
    for tagged in (True, False):
        lowered = tiny.lowered("experts", sms=2, tagged=tagged)
        runs.append(lowered.check(twin(lowered), [1, 2, 3], 6))
        assert lowered.decode(twin(lowered), [1, 2, 3], 60, (runs[0].tokens[3],)).tokens == runs[0].tokens[:4]
    assert torch.equal(runs[0].logits, runs[1].logits)


def test_a_tile_that_is_too_long_to_hold_is_held_in_part():
    lowered = tiny.lowered("wide", sms=5, held=2, early=3)
    assert "HELD = 2;" in source.render(lowered.certified)  # of three slots
    lowered.check(twin(lowered), [1, 2, 3], 5, tolerance=5e-5)


def test_q_k_and_v_share_their_code_and_keep_their_own_biases():
    model = tiny.build("qwen2", num_hidden_layers=2, num_key_value_heads=2)
    for name, bias in model.named_parameters():
        if name.endswith("bias"):
            bias.normal_()
    lowered = tiny.lower(model, sms=5)
    assert re.search(r"// \S+q_proj, \S+k_proj, \S+v_proj\n", source.render(lowered.certified))
    lowered.check(twin(lowered), [1, 2, 3], 6)


def test_one_sm_needs_no_wait():
    lowered = tiny.lowered("neox", sms=1)
    assert not lowered.schedule.arena.counters
    lowered.check(twin(lowered), [1, 2, 3], 16)


def test_a_context_of_several_batches_of_keys():
    lowered = tiny.lower(
        tiny.build(
            "gemma2", num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1, attn_logit_softcapping=2.0
        ),
        max_context=80,
        sms=2,
    )
    lowered.check(twin(lowered), [1, 2, 3], 80)


@pytest.mark.slow
def test_fast_gives_the_same_bits_under_any_timing_and_either_hand_over():
    runs = []
    for tagged, ahead in ((True, 1), (False, 0)):
        lowered = tiny.lowered("llama", "fast", sms=12, tagged=tagged, slots=2, in_flight=2, ahead=ahead)
        runs += [lowered.check(twin(lowered, seed=seed), [1, 2], 7, tolerance=1e-2) for seed in (1, 2)]
    assert all(torch.equal(run.logits, runs[0].logits) for run in runs)


def test_a_stop_ends_the_launch_and_the_ring_drains():
    lowered = tiny.lowered("llama", sms=3, chunk=1024)
    executor = twin(lowered)
    tokens = lowered.decode(executor, [1, 2, 3], 8).tokens
    stops = (2, *[255] * 300, tokens[5])
    assert lowered.decode(executor, [1, 2, 3], 64, stops).tokens == tokens[: tokens.index(tokens[5], 3) + 1]


def test_fp16_weights_take_activations_beyond_their_range():
    model = tiny.build("llama", torch.float16, num_key_value_heads=2)
    for layer in model.model.layers:
        layer.mlp.down_proj.weight *= 1e4
    lowered = tiny.lower(model, sms=3)
    lowered.check(twin(lowered), [1, 2, 3], 8)


def test_ties_and_nan_follow_torchs_argmax():
    lowered = tiny.lower(tiny.model("llama"), sms=3, chunk=1024)
    executor, head = twin(lowered), lowered.model.lm_head.weight
    head[:] = 0
    assert lowered.decode(executor, [1], 3).tokens == [1, 0, 0]
    head[[200, 77]] = torch.nan
    assert lowered.decode(executor, [1], 3).tokens == [1, 77, 77]


@pytest.mark.parametrize("seed", range(3))
def test_a_cancelled_launch_ends_on_every_sm_within_a_step(seed):
    lowered = tiny.lowered("llama-fp32", sms=3, chunk=1024)
    executor = twin(lowered, seed=seed)
    executor.bind(dict(lowered.model.named_parameters(remove_duplicate=False)), lowered.tables)
    start = executor.start
    executor.start = lambda launch, flight: (flight.cancelled.fill(1), start(launch, flight))[1]
    member = Member(KVCache(lowered.schedule, 60, executor.device))
    with executor.launch(Request([member], [[Run(0, 0, [1])]], 60)) as flight:
        made = [token for (token,) in flight]
    assert 1 <= len(made) <= 2 and flight.words[:3].tolist() == [0, 0, 2 * len(made)]
    assert made == lowered.decode(twin(lowered), [1], 1 + len(made)).tokens[1:]
