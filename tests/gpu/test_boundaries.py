"""Full-size shapes on either side of every length at which attention takes another part."""

import gc

import pytest
import torch

import megac
from megac.generation.adapter import engine_of, uncompiled_model
from megac.measure import verify
from megac.measure.rig import rig
from megac.models import load
from megac.runtime.attend import true_fp32
from megac.schedule.knobs import Variant
from tests import real

pytestmark = [pytest.mark.gpu, pytest.mark.alone]


def check_boundaries(compiled, context=1):
    executor = engine_of(compiled).executor(Variant(), context)
    (split,) = {split_kv.split for split_kv in executor.schedule.split_kvs().values()}
    lasts = [
        past for past in range(1, split.above + split.step * split.most) if split.count(past) != split.count(past + 1)
    ]
    with rig(compiled, lasts[-1] + 2, 1) as ready:
        ours = torch.cat([ready.logits(executor, last, 2)[:, 0] for last in lasts])
    original, (row,), places = uncompiled_model(compiled), ready.rows, [last + k for last in lasts for k in (0, 1)]
    with true_fp32(compiled.device):
        sides = verify.reference_of(original), original
        expected, own = (torch.cat(list(verify.logits_of(side, row[:1], row)))[places] for side in sides)
    errors, allowed = (
        (ours - expected).square().mean(1).sqrt(),
        (own - expected).square().mean(1).sqrt() * verify.FAST_RATIO,
    )
    print(f"\n{len(lasts)} boundaries, {lasts[0]} to {lasts[-1]}: {(errors / allowed).max():.2f} of the bound")
    assert (errors <= allowed).all()


@pytest.mark.parametrize("shape", ["llama-3.2-1b", "llama-3.1-8b", "qwen2.5-7b"])
def test_the_fast_promise_holds_at_each_position_beside_a_boundary(shape):
    gc.collect(), torch.cuda.empty_cache()
    check_boundaries(megac.compile(load.load_random(load.load_config(real.SHAPES / shape), None, torch.device("cuda"))))
