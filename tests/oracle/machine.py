"""The GPU as a state machine, with a memory that is as unkind as the hardware model lets it be.

A store lands for an SM only when something forces it to: the SM made it, or acquired a release that
follows it, or some SM read it from a tagged word. Until then a read may return it or what it replaces.
A *view* holds the stores known to have landed, above the stores known to be overwritten.

A signal lands only when a wait needs it, and the wait may take any SM's. Since nothing has to land,
issuing a store or a signal at once hides no failure, so only waits and reads are moves.

An SM's compute threads are one *actor*, and its producer is another, with a place and a view of its own.
"""

from itertools import combinations
from typing import NamedTuple

from tests.oracle.failure import Failure
from tests.oracle.program import CACHE_COPIES, Await, Increment, Store


class State(NamedTuple):
    places: tuple  # of each actor in its queue
    views: tuple
    counters: tuple  # (landed count, the views that those released, each signal in flight as (actor, place, view))
    issued: int
    buried: int  # stores that some issued store is sure to land on top of
    common: int  # the view that every SM has, from reads of tagged words


_IN_A_PRODUCER = {
    "stale-read": "stale-route",
    "stale-tag": "stale-route",
    "too-new-read": "lost-route",
    "lost-tag": "lost-route",
}


def _misread(kind, read, what):
    if read.where.inbox and kind == "lost-tag":
        return Failure("lost-exchange", f"{read.where} can wait for ever for a peer's word that is overwritten")
    if read.where.inbox:
        return Failure("stale-exchange", f"{read.where} can take another op's word for its peer's")
    if read.where.label == CACHE_COPIES:
        return Failure("lost-cache" if kind == "too-new-read" else "stale-cache", f"{read.where} can {what}")
    return Failure(_IN_A_PRODUCER.get(kind, kind) if read.where.producer else kind, f"{read.where} can {what}")


def _awaited(instruction):
    return "a counter" if type(instruction) is Await else "a peer" if instruction.where.inbox else "a tag"


def every_landing(flying, count):
    """Each set of `count` signals that can land first. One SM's signals to a counter stay in order."""
    for chosen in combinations(range(len(flying)), count):
        if all(k == 0 or flying[k - 1][0] != flying[k][0] or k - 1 in chosen for k in chosen):
            yield [flying[k] for k in chosen]


class Machine:
    def __init__(self, program):
        self.program, self.queues, self.bits = program, program.queues, program.bits
        self.ends = tuple(map(len, self.queues))

    def start(self):
        actors, initial = len(self.queues), self.program.initial
        state = State(
            (0,) * actors, (0,) * actors, ((0, 0, ()),) * self.program.counters, initial, 0, initial << self.bits
        )
        for actor in range(actors):
            state = self._issue(state, actor, 0, 0, state.counters, state.common)
        return state

    def moves(self, state, actor, landings):
        """The states that this actor's next wait or read leads to: none if it is blocked or done."""
        place = state.places[actor]
        if place == self.ends[actor]:
            return ()
        instruction = self.queues[actor][place]
        if type(instruction) is Await:
            return self._wait(state, actor, instruction, landings)
        return self._read(state, actor, instruction)

    def ring_move(self, state):
        """A wait on a ring has one outcome and stops no other move, so a search need not try it at other times."""
        for actor, (queue, place) in enumerate(zip(self.queues, state.places, strict=True)):
            on_ring = place < len(queue) and type(queue[place]) is Await and queue[place].on_ring
            if on_ring and (following := self._wait(state, actor, queue[place], every_landing)):
                return following
        return ()

    def rank_moves(self, state):
        """The moves of one rank, none of whose actors is about to receive.

        No other rank can change what those moves do, and they reach the others only by sending, which hides no failure
        by being early. So a search need not try the other ranks first.
        """
        for actors in self.program.ranks:
            coming = (self.queues[k][state.places[k]] for k in actors if state.places[k] < self.ends[k])
            apart = not any(instruction.where.inbox for instruction in coming)
            if apart and (following := [after for k in actors for after in self.moves(state, k, every_landing)]):
                return following
        return ()

    def at_rest(self, state):
        """Call this when no actor can move."""
        stuck = [queue[place] for queue, place in zip(self.queues, state.places, strict=True) if place < len(queue)]
        # The end of the launch frees a producer. One that is still in the first step would outwait a long launch.
        if any(not i.where.producer or i.where.step == 0 for i in stuck):
            parts = (f"{i.where} waits for {_awaited(i)}" for i in stuck)
            raise Failure("deadlock", "; ".join(parts))

    def _wait(self, state, actor, wait, landings):
        for counter, threshold in wait.thresholds:
            count, _, flying = state.counters[counter]
            if count + len(flying) < threshold:
                return ()
        outcomes = [(state.views[actor], state.counters)]
        for counter, threshold in wait.thresholds:
            earlier, outcomes = outcomes, []
            for view, counters in earlier:
                count, released, flying = counters[counter]
                needed = max(0, threshold - count)
                in_order = needed in (0, len(flying)) or flying[0][0] == flying[-1][0]
                for landing in (flying[:needed],) if in_order else landings(flying, needed):
                    gathered = released
                    for signal in landing:
                        gathered |= signal[2]
                    rest = () if needed == len(flying) else tuple(s for s in flying if s not in landing)
                    after = _put(counters, counter, (count + needed, gathered, rest))
                    outcomes.append((view | gathered if wait.acquire else view, after))
        return [self._issue(state, actor, state.places[actor] + 1, *outcome, state.common) for outcome in outcomes]

    def _read(self, state, actor, read):
        view, issued, common = state.views[actor], state.issued, state.common
        if suspects := (read.plain | read.twins) & issued:
            wrong = suspects ^ suspects & (view | common)
            if wrong & ~read.earlier:
                raise _misread("too-new-read", read, "read a later write")
            if wrong & read.plain:
                raise _misread("stale-read", read, "read an earlier write")
            if wrong:
                kind = "stale-tag" if wrong & ~self.program.garbage else "garbage"
                raise _misread(kind, read, "take an old tag for a fresh one")
        if read.awaited:
            if read.awaited & issued != read.awaited:
                return ()
            rivals = read.rivals & issued
            if read.awaited & state.buried or rivals & state.buried != rivals:
                raise _misread("lost-tag", read, "wait for ever for a tag that is overwritten")
            common |= read.awaited << self.bits | rivals
        return (self._issue(state, actor, state.places[actor] + 1, view, state.counters, common),)

    def _issue(self, state, actor, place, view, counters, common):
        """Issue an actor's stores and signals, up to its next wait or read."""
        queue, end, issued, buried = self.queues[actor], self.ends[actor], state.issued, state.buried
        while place < end:
            instruction = queue[place]
            if type(instruction) is Store:
                beneath = (view | common) >> self.bits & instruction.words
                view |= instruction.stores << self.bits | beneath
                issued, buried = issued | instruction.stores, buried | beneath
            elif type(instruction) is Increment:
                count, released, flying = counters[instruction.counter]
                flying = tuple(sorted((*flying, (actor, place, view if instruction.release else 0))))
                counters = _put(counters, instruction.counter, (count, released, flying))
            else:
                break
            place += 1
        return State(_put(state.places, actor, place), _put(state.views, actor, view), counters, issued, buried, common)


def _put(items, place, item):
    changed = list(items)
    changed[place] = item
    return tuple(changed)
