"""Steps of mixed rows on any executor, against the reference."""

import random

import torch

from megac.runtime.kv import KVCache
from megac.runtime.request import Member, Request, Run, rows_of
from tests import tiny


def mixed_steps(batch, sequences, count, seed, vocabulary=40, within_run=False):
    """Random runs that cover a full step of one sequence, dead rows, any order, and going back. The last has all.

    A recurrent state goes back only `within_run`.
    """
    chance, ends, floors, steps = random.Random(seed), [0] * sequences, [0] * sequences, []
    for step in range(count):
        if step == count - 1:
            members = chance.sample(range(sequences), sequences)
        else:
            members = [0] if step % 2 == 0 else chance.sample(range(sequences), chance.randint(1, sequences))
        rows = batch if step % 4 < 3 else chance.randint(len(members), batch)
        edges = [0, *sorted(chance.sample(range(1, rows), len(members) - 1)), rows]
        steps.append([])
        for member, first, stop in zip(members, edges, edges[1:], strict=False):
            back = chance.randint(1, batch) * (step % 3 == 2)
            run = Run(
                member,
                max(floors[member], ends[member] - back),
                [chance.randrange(vocabulary) for _ in range(first, stop)],
            )
            ends[member], floors[member] = run.end, run.position * within_run
            steps[-1].append(run)
    return steps


def launch(lowered, executor, given, new_tokens=3):
    """The logits of each step's live rows, and each sequence's new tokens."""
    caches = [KVCache(lowered.schedule, lowered.schedule.max_context, lowered.model.device) for _ in given[-1]]
    request = Request([Member(cache) for cache in caches], given, new_tokens, keep_logits=True)
    with lowered.bind(executor).launch(request) as flight:
        logits, new = flight.logits(), list(flight)
    counts = [len(list(rows_of(runs))) for runs in given] + [len(caches)] * (new_tokens - 1)
    return torch.cat([step[:count] for step, count in zip(logits, counts, strict=True)]), new


def check(lowered, executor, given, tolerance=2e-5):
    """Each row has the logits of a whole forward over its sequence as it then is, and the last rows choose."""
    logits, new = launch(lowered, executor, given)
    reference, texts, expected = tiny.reference(lowered.model), [[] for _ in given[-1]], []

    def feed(member, position, tokens):
        texts[member][position:] = tokens
        expected.extend(reference(torch.tensor([texts[member]], device=logits.device)).logits[0, position:])
        return int(logits[len(expected) - 1].argmax())

    for runs in given:
        best = {run.member: feed(run.member, run.position, run.tokens) for run in runs}
    for step, tokens in enumerate(new):
        assert tokens == [best[member] for member in range(len(texts))]
        if step + 1 < len(new):
            best = {member: feed(member, len(texts[member]), [token]) for member, token in enumerate(tokens)}
    expected = torch.stack(expected)
    assert (logits - expected).abs().max() <= tolerance * (expected.max() - expected.min())
    return logits
