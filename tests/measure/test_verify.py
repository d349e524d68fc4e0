import pytest
import torch

import megac
from megac.generation.adapter import engine_of
from megac.measure.verify import random_prompts, verify
from tests import tiny


@pytest.mark.parametrize(
    ("name", "precision", "promise"),
    [("llama", "fast", "fast"), ("neox", "exact", "exact"), ("llama-fp32", "fast", "exact")],
)
def test_a_promise_holds_until_the_result_is_wrong(name, precision, promise):
    compiled = megac.compile(tiny.model(name), precision=precision)
    prompts = [random_prompts(compiled, lengths) for lengths in ([1], [7], [260, 260])]
    parity = verify(compiled, prompts, 8)
    assert (parity.holds, parity.promise, parity.positions) == (True, promise, 4 * 8)
    tables = engine_of(compiled).tables(1, long=False)
    tables["table0"].copy_(torch.roll(tables["table0"], 1, 0))
    parity = verify(compiled, prompts[:1], 16)
    assert not parity.holds and "IS BROKEN" in str(parity)
