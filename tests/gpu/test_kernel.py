"""The generated kernel against the reference, on tiny models that cover every path of the templates."""

import pytest
import torch

from megac.runtime.cuda import CudaExecutor
from megac.runtime.driver import device_target
from tests import tiny

pytestmark = pytest.mark.gpu


def on_gpu(model, precision="exact", max_context=640, **knobs):
    model = model.cuda()
    lowered = tiny.lower(model, precision, max_context, device_target(model.device), **knobs)
    return lowered, CudaExecutor(lowered.certified, model.device)


@pytest.mark.parametrize("name", tiny.CASES)
def test_exact_matches_the_reference_over_several_batches_of_keys(name):
    lowered, executor = on_gpu(tiny.model(name))
    lowered.check(executor, [1, 2, 3], 600, tolerance=1e-4)


@pytest.mark.parametrize("name", ["llama", "neox", "wide", "odd-group", "head-norms", "window-softcap"])
def test_exact_matches_the_reference_at_every_split_boundary(name):
    lowered, executor = on_gpu(tiny.model(name), split_above=3, split_step=16, splits=36, packed=True)
    assert lowered.schedule.split_kvs() or name == "window-softcap"
    lowered.check(executor, [1, 2, 3], 600, tolerance=1e-4)


@pytest.mark.parametrize(
    "knobs", [dict(sms=1), dict(sms=3, chunk=1024, slots=2, in_flight=1), dict(sms=3, in_flight=6, ahead=1)], ids=str
)
def test_few_sms_and_a_short_ring(knobs):
    lowered, executor = on_gpu(tiny.model("wide"), **knobs)
    lowered.check(executor, [1, 2, 3], 48)


@pytest.mark.parametrize("name", ["llama", "neox", "experts"])
def test_the_fenced_hand_over_gives_the_same_bits(name):
    runs = [
        lowered.decode(executor, [5], 600)
        for lowered, executor in (on_gpu(tiny.model(name), "fast", tagged=tagged) for tagged in (True, False))
    ]
    assert runs[0].tokens == runs[1].tokens
    assert torch.equal(runs[0].logits, runs[1].logits)


@pytest.mark.parametrize("name", ["llama", "experts"])
def test_a_stop_ends_the_launch_with_the_producer_ahead(name):
    lowered, executor = on_gpu(tiny.model(name))
    tokens = lowered.decode(executor, [1, 2, 3], 40).tokens
    for stop in set(tokens[3:]):
        assert lowered.decode(executor, [1, 2, 3], 600, (stop,)).tokens == tokens[: tokens.index(stop, 3) + 1]


def test_fp16_weights_take_activations_beyond_their_range():
    model = tiny.build("llama", torch.float16, num_key_value_heads=2)
    model.model.layers[0].mlp.down_proj.weight *= 1e4
    model.model.layers[1].mlp.down_proj.weight *= 1e4
    lowered, executor = on_gpu(model)
    lowered.check(executor, [1, 2, 3], 48)


def test_nan_logits_give_torchs_argmax():
    model = tiny.model("llama")
    model.lm_head.weight[[200, 77]] = torch.nan
    lowered, executor = on_gpu(model)
    assert lowered.decode(executor, [1], 4).tokens == [1, 77, 77, 77]
