"""A server's batcher on several ranks, of which only the first gets the requests."""

import time

import pytest
import torch

import megac
from megac.engine import followers
from megac.engine.drafter import LOOKUP, Drafting
from megac.engine.sequence import Rules
from megac.errors import DeviceError
from megac.generation.adapter import engine_and_weights
from megac.measure.verify import continuation
from megac.runtime import kv
from megac.runtime.group import OVERLAP
from megac.runtime.prefill import steps
from megac.runtime.request import Sampling
from tests import tiny
from tests.engine.test_batcher import Residues, by_reference, outcomes
from tests.ranks.processes import on_each

LONG = [k % 200 for k in range(600)]
CROWDED = [222] * 300  # One rank runs out of memory between two of its sums.


def _lead(batcher, model):
    first = batcher.join([1, 2, 3], Rules(40))
    dropped = batcher.join([4], Rules(40))
    outcomes(batcher, lambda: first.made == 3)
    batcher.cancel(dropped)
    guided = batcher.join([5, 6], Rules(6, guide=Residues()))
    broken = batcher.join([7], Rules(6, guide=Residues(fails_after=2)))
    stillborn = batcher.join([8], Rules(6, guide=Residues(fails_after=0)))
    drawn = batcher.join([9], Rules(4, sampling=Sampling(temperature=2, seed=3), top_logprobs=2))
    long = batcher.join(LONG, Rules(2))  # in pieces, whose sizes go by the clock
    too_long = batcher.join([1] * 1500, Rules(2))
    errors = {outcome.sequence: str(outcome.error) for outcome in outcomes(batcher) if outcome.error}

    batcher.join(CROWDED, Rules(2))
    (failed,) = outcomes(batcher)
    assert "too little GPU memory" in str(failed.error) and "(On rank 1.)" in str(failed.error)

    batcher.cancel(batcher.join([1], Rules(9)))  # the followers still rest, and hear of it with the next
    time.sleep(1)
    drafted = batcher.join([1, 2, 3] * 3, Rules(12, drafting=Drafting(LOOKUP, fixed=True)))
    outcomes(batcher)

    reference = tiny.reference(model)
    for own in first, long, drafted:
        assert own.tokens == continuation(reference, own.tokens[: own.prompt_length], own.rules.new_tokens)
    masked = lambda logits, new: logits.masked_fill(~torch.from_numpy(Residues.after(new)), -torch.inf)  # noqa: E731
    assert guided.new == by_reference(model, [5, 6], 6, masked)
    assert drawn.made == 4 and dropped.made == 3 and drafted.drafts.drafted
    assert errors.keys() == {broken, stillborn, too_long} and "(On rank 1.)" in errors[too_long]
    batcher.join([1], Rules(400))
    outcomes(batcher, lambda: batcher.sequences[0].made == 2)


def _serves(group, device):
    model = tiny.model("llama-fp32")
    engine, weights = engine_and_weights(megac.compile(model, process_group=group, device=device))
    if group.rank() == 1:
        make = kv.KVCache.__init__

        def scarce(cache, schedule, capacity, *others):
            if capacity > 1024:
                raise DeviceError("There is too little memory.")
            make(cache, schedule, capacity, *others)

        kv.KVCache.__init__ = scarce
        attend = steps.append_and_attend

        def crowded(shape, layer, sinks, frame, *values):
            if layer == 1 and frame.tokens[0] == CROWDED[0]:
                raise torch.OutOfMemoryError
            attend(shape, layer, sinks, frame, *values)

        steps.append_and_attend = crowded
    with engine.serving(weights), engine.together():
        if group.rank():
            followers.follow(engine, Drafting(LOOKUP, fixed=True))
        else:
            _lead(batcher := followers.Leader(engine), model)
            batcher.end()  # with a sequence running
    return "ended"


@pytest.mark.parametrize("count", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_requests_join_fail_and_leave_on_all_ranks_alike(count, device, monkeypatch):
    monkeypatch.setenv(OVERLAP, "1")
    assert on_each(count, _serves, device) == ["ended"] * count
