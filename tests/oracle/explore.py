"""The oracle's verdict: run a schedule under hostile interleavings, and under all of them if it is small."""

import random
from typing import NamedTuple

from tests.oracle.exchanges import check_apart
from tests.oracle.failure import Failure
from tests.oracle.machine import Machine, every_landing
from tests.oracle.program import unroll
from tests.oracle.ranks import on_every_rank


class Effort(NamedTuple):
    states: int = 3000  # the search of all interleavings gives up beyond this many
    random_runs: int = 2


class Verdict(NamedTuple):
    kind: str | None = None  # of the first failure
    description: str = ""
    exhaustive: bool = False  # every interleaving ran, and none failed


def judge(schedule, effort=None, seed=0, launches=None):
    """`launches` replaces those that the oracle would choose."""
    effort, rng, proved = effort or Effort(), random.Random(seed), True
    try:
        for program in unroll(schedule, seed, launches):  # once one launch is too large to search, so are the rest
            machine = Machine(on_every_rank(program, schedule))
            proved = _attack(
                machine, schedule.sms, schedule.ranks, effort if proved else effort._replace(states=0), rng
            )
        check_apart(schedule)
    except Failure as failure:
        return Verdict(failure.kind, failure.description)
    return Verdict(exhaustive=proved)


def _attack(machine, sms, ranks, effort, rng):
    """Look for a failure in one launch. True if every interleaving ran."""
    # A search meets about this many states if the SMs keep close together.
    if sum(machine.ends[: sms * ranks]) * 2 ** (sms + ranks - 2) <= effort.states and search(machine, effort.states):
        return True
    producers, actors = machine.program.producers, len(machine.queues)
    for priority in _priorities(sms, ranks):
        own = [producers[sm] for sm in priority if sm in producers]
        run(machine, own + priority, rng, 0)
        if own:  # the producers have led as far as they can, and now they lag
            run(machine, priority + own, rng, 0)
    for _ in range(effort.random_runs):
        run(machine, rng.sample(range(actors), actors), rng, rng.choice((0.02, 0.2, 1)))
    return False


def _priorities(sms, ranks):
    """Each rotation races one SM ahead and starves another: first within a rank that leads, and then on all ranks."""
    for first in range(sms):
        own, leaders = ([(first + k) % count for k in range(count)] for count in (sms, ranks))
        yield [rank * sms + sm for rank in leaders for sm in own]
        if ranks > 1:
            yield [rank * sms + sm for sm in own for rank in reversed(leaders)]


def search(machine, limit):
    """Visit every reachable state, depth first. False if there are more than `limit`."""
    rest, seen, actors = [machine.start()], set(), range(len(machine.queues))
    while rest:
        state = rest.pop()
        following = machine.program.producers and machine.ring_move(state)
        following = following or machine.rank_moves(state)
        following = following or [after for actor in actors for after in machine.moves(state, actor, every_landing)]
        if not following:
            machine.at_rest(state)
        for after in following:
            known = len(seen)
            seen.add(after)
            if len(seen) > known:
                rest.append(after)
        if len(seen) > limit:
            return False
    return True


def run(machine, priority, rng, restlessness):
    """Always move the first actor in `priority` that can, and land its signals first too."""

    def landings(flying, count):
        return (sorted(flying, key=lambda signal: priority.index(signal[0]))[:count],)

    state = machine.start()
    while True:
        if restlessness and rng.random() < restlessness:
            rng.shuffle(priority)
        for actor in priority:
            if following := machine.moves(state, actor, landings):
                state = following[0]
                break
        else:
            return machine.at_rest(state)
