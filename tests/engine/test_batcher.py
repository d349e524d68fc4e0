"""Sequences that join and leave a running engine, each with rules of its own."""

import time
from collections import Counter
from contextlib import contextmanager
from functools import cache

import numpy as np
import pytest
import torch

import megac
from megac.engine import batcher as batching
from megac.engine.batcher import Batcher
from megac.engine.drafter import LOOKUP, Drafting
from megac.engine.sequence import Rules
from megac.errors import DeviceError, InputError, SamplingError
from megac.generation.adapter import engine_and_weights
from megac.measure.verify import continuation, random_prompts
from megac.runtime.request import Sampling
from tests import tiny
from tests.marks import slow
from tests.twin.executor import TwinBackend

ON_GPU = pytest.mark.gpu


@cache
def compiled(where, name="llama-fp32"):
    with pytest.MonkeyPatch.context() as patch:
        if where == "twin":
            patch.setattr("megac.api.CpuBackend", TwinBackend)
        device = "cuda" if where == "cuda" else "cpu"
        return megac.compile(tiny.model(name), precision="exact", frozen=True, device=device)


@contextmanager
def batcher_of(model):
    engine, weights = engine_and_weights(model)
    engine.pool.kept.clear()
    with engine.serving(weights):
        try:
            yield (batcher := Batcher(engine))
        finally:
            batcher.pause()


def outcomes(batcher, until=lambda: False):
    found = []
    while batcher.busy and not until():
        found += batcher.advance()
    return found


def logits_after(model, tokens):
    return tiny.reference(model)(torch.tensor([tokens], device=model.device)).logits[0, -1].cpu()


def by_reference(model, prompt, count, edit):
    """Greedy, where `edit` changes each step's logits, given the new tokens so far."""
    new = []
    for _ in range(count):
        new.append(int(edit(logits_after(model, prompt + new), new).argmax()))
    return new


class Residues:
    """Allows the tokens of one residue modulo 7, which the last token sets."""

    def __init__(self, fails_after=None, delay=0):
        self.taken, self.fails_after, self.delay = [], fails_after, delay

    @staticmethod
    def after(new):
        return np.arange(256) % 7 == (sum(new[-1:]) // 7 + 3) % 7

    def allowed(self):
        if len(self.taken) == self.fails_after:
            raise InputError("The grammar has failed.")
        time.sleep(self.delay * (len(self.taken) % 3 == 2))
        return np.packbits(self.after(self.taken), bitorder="little").view(np.uint32)

    def take(self, token):
        self.taken.append(token)


class Anything:
    """It keeps a GPU from running more than a step ahead of the host."""

    def allowed(self):
        return np.full(8, 2**32 - 1, np.uint32)

    def take(self, token):
        pass


def guided(model, prompt, count):
    allowed = Residues.after
    return by_reference(model, prompt, count, lambda x, new: x.masked_fill(~torch.from_numpy(allowed(new)), -torch.inf))


@pytest.mark.parametrize(
    ("where", "name"),
    [
        ("cpu", "llama-fp32"),
        slow("cpu", "state-space"),
        *(pytest.param("cuda", n, marks=ON_GPU) for n in ("llama", "delta")),
    ],
)
def test_joining_and_leaving_lose_no_work(where, name, monkeypatch):
    model, prefilled = compiled(where, name), []
    prompts = random_prompts(model, [40, 41, 42, 43, 44, 45, 46, 47, 48, 49])
    with batcher_of(model) as batcher:
        run = batcher.engine.prefill.run
        monkeypatch.setattr(batcher.engine.prefill, "run", lambda *a: prefilled.extend(t for _, t in a[2]) or run(*a))
        sequences = [batcher.join(prompts[0], Rules(70, guide=Anything()))]
        for prompt in prompts[1:]:
            outcomes(batcher, lambda: sequences[:8][-1].made > 1)
            sequences.append(batcher.join(prompt, Rules(60)))
        assert not sequences[8].admitted
        batcher.cancel(sequences[1]), batcher.cancel(sequences[9])
        outcomes(batcher, lambda: sequences[8].made)
        assert sum(sequence.finished for sequence in sequences) == 2
        outcomes(batcher)
    assert prefilled == prompts[:9]
    assert sequences[1].made < 60 and [s.made for s in sequences[2:]] == [60] * 7 + [0]
    for sequence, prompt in zip(sequences[:9], prompts, strict=False):
        assert sequence.tokens == continuation(tiny.reference(model), prompt, sequence.made)


@pytest.mark.parametrize("where", ["cpu", slow("twin"), pytest.param("cuda", marks=ON_GPU)])
def test_each_sequence_has_its_own_bias_penalties_and_guide(where):
    """On the twin the host is late with every mask but a launch's first. On a GPU it is late with every third."""
    model = compiled(where)
    (prompt,), bias = random_prompts(model, [2]), {5: 30.0, 9: 29.0, 11: 28.5}

    def penalised(logits, new):
        for token, value in bias.items():
            logits[token] += value
        for token, count in Counter(new).items():
            logits[token] -= 2 * count + 1.5
        return logits

    with batcher_of(model) as batcher:
        counted = batcher.join(prompt, Rules(14, sampling=Sampling(frequency=2, presence=1.5), bias=bias))
        masked = batcher.join(prompt[::-1], Rules(6, guide=Residues(delay=0.03 * (where == "cuda"))))
        assert not any(outcome.error for outcome in outcomes(batcher))
    assert counted.new == by_reference(model, prompt, 14, penalised) and len(set(counted.new)) > 1
    assert masked.new == guided(model, prompt[::-1], 6)


@pytest.mark.parametrize("where", [slow("twin"), pytest.param("cuda", marks=ON_GPU)])
def test_a_late_mask_leaves_a_recurrent_state_right(where):
    model = compiled(where, "state-space")
    (prompt,) = random_prompts(model, [1])
    with batcher_of(model) as batcher:
        sequence = batcher.join(prompt, Rules(8, guide=Residues(delay=0.03 * (where == "cuda"))))
        outcomes(batcher, lambda: sequence.made == 1)
        cut, lengths = sequence.cache.cut, []
        sequence.cache.cut = lambda length: (cut(length), lengths.append((length, len(sequence.cache.tokens))))
        outcomes(batcher)
    assert sequence.new == guided(model, prompt, 8)
    assert len(lengths) > 4 and all(asked == kept for asked, kept in lengths)


def test_a_long_prompt_goes_in_pieces_between_which_the_others_go_on(device, monkeypatch):
    model, sizes = compiled(device), []
    short, long, other = random_prompts(model, [3, 1000, 50])
    monkeypatch.setattr(batching, "_PIECE_SECONDS", 0)
    with batcher_of(model) as batcher:
        running = batcher.join(short, Rules(2000))
        outcomes(batcher, lambda: running.made == 1)
        run = batcher.engine.prefill.run
        monkeypatch.setattr(
            batcher.engine.prefill, "run", lambda *a: sizes.append((len(a[2][0][1]), running.made)) or run(*a)
        )
        twins, later = [batcher.join(long, Rules(3)) for _ in range(2)], batcher.join(other, Rules(1))
        outcomes(batcher, lambda: all(twin.finished for twin in twins))
    assert [size for size, _ in sizes] == [256, 50, 256, 256, 232] and len({made for _, made in sizes}) == 5
    assert twins[0].tokens == twins[1].tokens == continuation(tiny.reference(model), long, 3)
    assert (twins[0].reused, twins[1].reused, later.finished) == (0, 1000, True)
    assert running.tokens == continuation(tiny.reference(model), short, running.made)


def test_a_failure_ends_its_own_sequence_alone(device, monkeypatch):
    model = compiled(device)
    prompts = random_prompts(model, [3, 4, 5, 6, 7])
    with batcher_of(model) as batcher:
        new = batcher.engine.pool.new
        too_large = DeviceError("There is too little GPU memory for a KV cache.")
        monkeypatch.setattr(
            batcher.engine.pool, "new", lambda n: new(n) if n < 999 else (_ for _ in ()).throw(too_large)
        )
        sound = batcher.join(prompts[0], Rules(8))
        failing = [
            batcher.join(prompts[1], Rules(8, guide=Residues(fails_after=3))),
            batcher.join(prompts[2], Rules(8, sampling=Sampling(temperature=1), suppressed=tuple(range(256)))),
            batcher.join(prompts[3], Rules(999)),
            batcher.join(prompts[4], Rules(8, guide=Residues(fails_after=0))),
        ]
        errors = {outcome.sequence: type(outcome.error) for outcome in outcomes(batcher) if outcome.error}
    assert errors == dict(zip(failing, (InputError, SamplingError, DeviceError, InputError), strict=True))
    assert sound.tokens == continuation(tiny.reference(model), prompts[0], 8)


@pytest.mark.parametrize("name", ["llama-fp32", slow("state-space")])
def test_a_prefill_without_room_ends_only_its_longest_prompt(name, device, monkeypatch):
    """It fails once the caches have taken the prompts, which is the latest that it can."""
    model = compiled(device, name)
    short, long, other = prompts = random_prompts(model, [20, 60, 30])
    with batcher_of(model) as batcher:
        run = batcher.engine.prefill.run

        def failing(weights, tables, job):
            hidden = run(weights, tables, job)
            if any(tokens == long for _, tokens in job):
                raise torch.OutOfMemoryError
            return hidden

        monkeypatch.setattr(batcher.engine.prefill, "run", failing)
        first, failed, last = (batcher.join(prompt, Rules(4)) for prompt in prompts)
        assert [outcome.sequence for outcome in outcomes(batcher) if outcome.error] == [failed]
    assert [first.tokens, last.tokens] == [continuation(tiny.reference(model), p, 4) for p in (short, other)]


@pytest.mark.slow
def test_an_arrival_does_not_send_back_the_state_of_a_sequence_that_drafts(device, monkeypatch):
    model, prefilled = compiled(device, "state-space"), []
    (other,), rules = random_prompts(model, [40]), Rules(80, bias={5: 100.0}, drafting=Drafting(LOOKUP, fixed=True))
    with batcher_of(model) as batcher:
        first = batcher.join([5] * 12, rules)
        outcomes(batcher, lambda: first.made == 45)
        run = batcher.engine.prefill.run
        monkeypatch.setattr(batcher.engine.prefill, "run", lambda *a: prefilled.extend(t for _, t in a[2]) or run(*a))
        second = batcher.join(other, Rules(2))
        outcomes(batcher, lambda: second.made)
        assert first.drafts.kept and not first.finished
        outcomes(batcher)
    assert prefilled == [other] and second.tokens == continuation(tiny.reference(model), other, 2)


def test_logprobs_are_those_of_the_models_own_logits(device):
    model = compiled(device)
    first, second = random_prompts(model, [3, 40])
    with batcher_of(model) as batcher:
        batcher.join(first, Rules(4))
        asking = batcher.join(second, Rules(3, bias={7: 100.0}, top_logprobs=4))
        found = [outcome.logprobs for outcome in outcomes(batcher) if outcome.logprobs]
    assert asking.new == [7] * 3 == [7] * len(found)
    for made, logprobs in enumerate(found):
        expected = logits_after(model, second + [7] * made).log_softmax(0)
        assert [token for token, _ in logprobs.top] == expected.topk(4).indices.tolist()
        values = [logprobs.chosen, *(value for _, value in logprobs.top)]
        assert values == pytest.approx([float(expected[7]), *expected.topk(4).values.tolist()], abs=1e-3)


def test_a_sequence_drafts_while_it_is_alone(device):
    model = compiled(device)
    (other,), rules = random_prompts(model, [3]), Rules(60, bias={5: 100.0}, drafting=Drafting(LOOKUP, fixed=True))
    with batcher_of(model) as batcher:
        first = batcher.join([5] * 12, rules)
        outcomes(batcher, lambda: first.made == 10)
        second = batcher.join(other, Rules(4))
        outcomes(batcher, lambda: second.made)
        rounds = first.drafts.rounds
        outcomes(batcher, lambda: second.finished)
        assert first.drafts.rounds == rounds > 0
        outcomes(batcher)
    assert first.new == [5] * 60 and first.drafts.rounds > rounds
    assert second.tokens == continuation(tiny.reference(model), other, 4)
