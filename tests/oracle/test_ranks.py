"""The oracle on several ranks: what their exchanges can get wrong, and what is safe."""

import random
from dataclasses import replace

import pytest

from megac.ir.expr import Const
from megac.ir.ops import Exchange, Map
from megac.ir.schedule import Wait
from megac.validator.certify import validate
from tests.oracle.edit import sharing, with_buffer, with_weight
from tests.oracle.explore import Effort, judge
from tests.oracle.graphs import WORDS, assemble, connect, ending, phase, random_graph
from tests.oracle.lowerings import lowering
from tests.oracle.machine import Machine
from tests.oracle.mutations import mutate
from tests.oracle.scenarios import (
    chain,
    changed,
    coded_pair,
    copy,
    early_product,
    edited,
    hand_over,
    mixing,
    reads_a_part,
    sampling,
)
from tests.oracle.spread import heads, packed_inbox, spread

ROWS = 16  # of the scenarios' head
SEARCH = Effort(states=30_000)


def total(output, *tiles, copies=2):
    return phase(2, (Map("total", Const(1.0), WORDS, 2, output, exchange=Exchange(copies=copies)), tiles))


def looped(*phases, ranks=2, batch=1, skips=()):
    """The phases run three times a step, before the head reads b."""
    stages = [(3, [replace(phases[0], skips=skips), *phases[1:]]), (1, ending(2, "b"))]
    return spread(connect(assemble(2, stages, set(), batch), None, "previous", lambda buffers: True, True), ranks)


def reduced(ranks=2, batch=1):
    """SM 0 sums in phase 0, and SM 1 in phase 1. Each op has 16 words of the inbox for each row on two ranks."""
    return spread(chain(total("a", (0, 0, WORDS)), total("b", (1, 0, WORDS)), batch=batch), ranks)


def exchanged(schedule, place, **changes):
    """An op gains an exchange, or that changes. The inbox is packed again, unless the words are to move."""
    op = schedule.phases()[place].ops[0]
    schedule = changed(schedule, place, exchange=replace(op.exchange or Exchange(), **changes))
    return schedule if "offset" in changes else packed_inbox(schedule)


def gathering(vocabulary, ranks=2):
    return spread(sampling(), ranks, vocabulary)


def short(schedule):
    return replace(schedule, inbox=schedule.inbox - 1)


def unfenced_sum():
    """Both SMs have heard from their peers by the time SM 1 copies a, but that orders nothing within a rank."""
    return edited(spread(chain(total("a", (0, 0, 2), (1, 2, WORDS)), copy("a", "b", 1)), 2), 1, waits=())


def own_rows_embedded():
    """The embedding has a row for each of one rank's logits, and no more."""
    schedule = lowering("llama", 2, True, ranks=2)
    ((_, head),), embedding = heads(schedule), schedule.weights[0]
    return with_weight(schedule, embedding.name, shape=(head.rows, embedding.shape[1]))


def far_overlap():
    """The ops share one word, of a copy that the first uses only in its sixth run."""
    schedule = exchanged(reduced(), 0, copies=7)
    return exchanged(schedule, 1, offset=7 * 2 * WORDS - 1)


BROKEN_RANKS = {
    "one-copy": ("lost-exchange", lambda: looped(total("b", (0, 0, WORDS), copies=1))),
    "one-copy-of-three-ranks": ("lost-exchange", lambda: looped(total("b", (0, 0, WORDS), copies=1), ranks=3)),
    "one-copy-of-the-choice": ("lost-exchange", lambda: exchanged(spread(hand_over(), 2), 3, copies=1)),
    "one-copy-and-a-skip-between": (
        "lost-exchange",
        lambda: looped(total("a", (0, 0, WORDS)), total("b", (0, 0, WORDS), copies=1), skips=(1,)),
    ),
    "another-ops-word": ("stale-exchange", lambda: exchanged(reduced(), 1, offset=1)),
    "another-rows-word": ("stale-exchange", lambda: exchanged(reduced(batch=2), 1, offset=WORDS)),
    "far-overlap": ("alias", far_overlap),
    "short-inbox": ("bounds", lambda: short(reduced())),
    "short-inbox-for-rows": ("bounds", lambda: short(reduced(3, 4))),
    "before-the-inbox": ("bounds", lambda: exchanged(reduced(), 0, offset=-1)),
    "more-rows-than-room": ("bounds", lambda: replace(reduced(batch=2), inbox=reduced().inbox)),
    "past-its-row": ("bounds", lambda: edited(with_buffer(reduced(), "a", size=WORDS + 1), 0, stop=WORDS + 1)),
    "no-copies": ("undefined", lambda: exchanged(reduced(), 0, copies=0)),
    "gpu-scope": ("deadlock", lambda: exchanged(reduced(), 0, scope="gpu")),
    "gpu-scope-of-the-choice": ("deadlock", lambda: exchanged(reduced(), 3, scope="gpu")),
    "own-choice": ("never-stops", lambda: changed(reduced(), 3, exchange=None)),
    "uncovered-vocabulary": ("coverage", lambda: gathering(2 * ROWS + 1)),
    "rows-past-the-vocabulary": ("bounds", lambda: gathering(ROWS - 1)),
    "vocabulary-not-gathered": ("coverage", lambda: changed(gathering(2 * ROWS), 1, exchange=None)),
    "ordinals-of-one-rank": ("bounds", lambda: with_buffer(gathering(2 * ROWS), "ordinals", size=2 * ROWS - 1)),
    "embedding-of-one-rank": ("bounds", own_rows_embedded),
    "map-of-elements": ("coverage", lambda: exchanged(spread(hand_over(), 2), 0)),
    "shared-experts-by-rows": ("undefined", lambda: sharing(exchanged(spread(reads_a_part(), 2), 2))),
    "lone-rank": ("undefined", lambda: reduced(1)),
    "no-rank": ("resources", lambda: replace(hand_over(), ranks=0)),
    "nine-ranks": ("resources", lambda: reduced(9)),
    "exchange-is-no-fence": ("stale-read", unfenced_sum),
    "early-release": ("stale-read", lambda: exchanged(spread(early_product(True, False), 2), 1)),
    "route-of-its-own-rank": ("stale-route", lambda: edited(spread(mixing(), 2), 2, lead=())),
    "counter-of-its-own-rank": ("deadlock", lambda: edited(reduced(), 1, waits=(Wait("c0", True, 1),))),
}


@pytest.mark.parametrize("effort", [SEARCH, Effort(states=0)], ids=["search", "runs"])
@pytest.mark.parametrize("name", BROKEN_RANKS)
def test_finds_the_failure(name, effort):
    kind, build = BROKEN_RANKS[name]
    assert judge(build(), effort).kind == kind


@pytest.mark.parametrize("name", BROKEN_RANKS)
def test_the_validator_refuses_it(name):
    assert validate(BROKEN_RANKS[name][1]())


SAFE_RANKS = {
    "only-the-choice": lambda: spread(hand_over(), 2),
    "sums": reduced,
    "three-ranks": lambda: reduced(3),
    "rows": lambda: reduced(batch=4),
    "loop": lambda: looped(total("b", (0, 0, 2), (1, 2, WORDS))),
    "three-copies": lambda: looped(total("b", (0, 0, WORDS), copies=3)),
    "one-copy-and-the-choice-between": lambda: exchanged(reduced(), 0, copies=1),
    "one-copy-and-a-sum-between": lambda: looped(total("a", (0, 0, WORDS)), total("b", (0, 0, WORDS), copies=1)),
    "gather": lambda: gathering(2 * ROWS),
    "ragged-gather": lambda: gathering(2 * ROWS - 3),
    "a-rank-with-no-logits-of-its-own": lambda: gathering(ROWS),
    "two-matrices": lambda: exchanged(spread(coded_pair(None, None), 2), 1),
    "experts-by-columns": lambda: exchanged(spread(mixing(axis="columns"), 2), 2),
    "early-signal": lambda: exchanged(spread(early_product(False, True), 2), 1),
    "lone-choice": lambda: spread(hand_over(), 1),
}


@pytest.mark.parametrize("name", SAFE_RANKS)
def test_proves_a_safe_schedule(name):
    assert judge(SAFE_RANKS[name](), SEARCH).exhaustive


def test_passes_as_many_ranks_as_a_launch_can_name():
    assert judge(reduced(8)).kind is None


def test_names_the_rank_that_waits():
    assert "SM 0 of rank 1 in total" in judge(exchanged(reduced(), 0, scope="gpu")).description


def test_a_search_that_tries_every_rank_first_agrees(monkeypatch):
    rng = random.Random(0)
    graphs = (s for s in (random_graph(rng) for _ in range(500)) if (s.ranks, s.sms) == (2, 2))
    verdicts = [(s, judge(s)) for s in (mutate(graph, rng, 1, 0) for graph in graphs)]
    proved = [s for s, verdict in verdicts if verdict.exhaustive]
    assert len(proved) >= 5
    monkeypatch.setattr(Machine, "rank_moves", lambda self, state: ())
    assert all(judge(s, SEARCH).exhaustive for s in proved)
