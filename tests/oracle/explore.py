"""The oracle's verdict: run a schedule under hostile interleavings, and under all of them if it is small."""

import random
from typing import NamedTuple

from tests.oracle.failure import Failure
from tests.oracle.machine import Machine, every_landing
from tests.oracle.program import unroll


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
            proved = _attack(Machine(program), schedule.sms, effort if proved else effort._replace(states=0), rng)
    except Failure as failure:
        return Verdict(failure.kind, failure.description)
    return Verdict(exhaustive=proved)


def _attack(machine, sms, effort, rng):
    """Look for a failure in one launch. True if every interleaving ran."""
    # A search meets about this many states if the SMs keep close together.
    if sum(machine.ends[:sms]) * 2 ** (sms - 1) <= effort.states and search(machine, effort.states):
        return True
    producers, actors = machine.program.producers, len(machine.queues)
    for first in range(sms):  # each rotation races one SM ahead and starves another
        priority = [(first + k) % sms for k in range(sms)]
        own = [producers[sm] for sm in priority if sm in producers]
        run(machine, own + priority, rng, 0)
        if own:  # the producers have led as far as they can, and now they lag
            run(machine, priority + own, rng, 0)
    for _ in range(effort.random_runs):
        run(machine, rng.sample(range(actors), actors), rng, rng.choice((0.02, 0.2, 1)))
    return False


def search(machine, limit):
    """Visit every reachable state, depth first. False if there are more than `limit`."""
    rest, seen, actors = [machine.start()], set(), range(len(machine.queues))
    while rest:
        state = rest.pop()
        following = machine.program.producers and machine.ring_move(state)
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
