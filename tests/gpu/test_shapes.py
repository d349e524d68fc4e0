"""Every benchmark shape, whole, with random weights."""

import gc

import pytest
import torch

import megac
from megac.measure.verify import random_prompts, verify
from megac.models import load
from tests import real

pytestmark = [pytest.mark.gpu, pytest.mark.alone]


@pytest.mark.parametrize("shape", sorted(path.name for path in real.SHAPES.iterdir()))
def test_both_promises_hold(shape):
    gc.collect(), torch.cuda.empty_cache()
    model = load.load_random(load.load_config(real.SHAPES / shape), None, torch.device("cuda"))
    for precision in ("fast", "exact"):
        compiled = megac.compile(model, precision=precision)
        parity = verify(compiled, [random_prompts(compiled, [127])], 129)
        print(f"\n{shape}: {parity}")
        assert parity.holds
