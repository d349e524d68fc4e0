"""The GPU as a state machine, with a memory that is as unkind as the hardware model lets it be.

A store lands for an SM only when something forces it to: the SM made it, or acquired a release that
follows it, or some SM read it from a tagged word. Until then a read may return it or what it replaces.
A *view* holds the stores known to have landed, above the stores known to be overwritten.

A signal lands only when a wait needs it, and the wait may take any SM's. Since nothing has to land,
issuing a store or a signal at once hides no failure, so only waits and reads are moves.
"""

from itertools import combinations
from typing import NamedTuple

from tests.oracle.failure import Failure
from tests.oracle.program import Await, Increment, Store


class State(NamedTuple):
    places: tuple  # of each SM in its queue
    views: tuple
    counters: tuple  # (landed count, the views that those released, the (SM, place, view) of each signal in flight)
    issued: int
    buried: int  # stores that some issued store is sure to land on top of
    common: int  # the view that every SM has, from reads of tagged words


def describe(where):
    return "SM {} in {} at step {}, pass {}".format(*where)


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
        sms, initial = len(self.queues), self.program.initial
        state = State((0,) * sms, (0,) * sms, ((0, 0, ()),) * self.program.counters, initial, 0, initial << self.bits)
        for sm in range(sms):
            state = self._issue(state, sm, 0, 0, state.counters, state.common)
        return state

    def moves(self, state, sm, landings):
        """The states that this SM's next wait or read leads to: none if it is blocked or done."""
        place = state.places[sm]
        if place == self.ends[sm]:
            return ()
        instruction = self.queues[sm][place]
        if type(instruction) is Await:
            return self._wait(state, sm, instruction, landings)
        return self._read(state, sm, instruction)

    def at_rest(self, state):
        """Call this when no SM can move."""
        stuck = [queue[place] for queue, place in zip(self.queues, state.places, strict=True) if place < len(queue)]
        if stuck:
            parts = (f"{describe(i.where)} waits for {'a counter' if type(i) is Await else 'a tag'}" for i in stuck)
            raise Failure("deadlock", "; ".join(parts))

    def _wait(self, state, sm, wait, landings):
        for counter, threshold in wait.thresholds:
            count, _, flying = state.counters[counter]
            if count + len(flying) < threshold:
                return ()
        outcomes = [(state.views[sm], state.counters)]
        for counter, threshold in wait.thresholds:
            earlier, outcomes = outcomes, []
            for view, counters in earlier:
                count, released, flying = counters[counter]
                needed = max(0, threshold - count)
                for landing in (flying[:needed],) if needed in (0, len(flying)) else landings(flying, needed):
                    gathered = released
                    for signal in landing:
                        gathered |= signal[2]
                    rest = () if needed == len(flying) else tuple(s for s in flying if s not in landing)
                    after = _put(counters, counter, (count + needed, gathered, rest))
                    outcomes.append((view | gathered if wait.acquire else view, after))
        return [self._issue(state, sm, state.places[sm] + 1, *outcome, state.common) for outcome in outcomes]

    def _read(self, state, sm, read):
        view, issued, common = state.views[sm], state.issued, state.common
        if suspects := (read.plain | read.twins) & issued:
            wrong = suspects ^ suspects & (view | common)
            if wrong & ~read.earlier:
                raise Failure("too-new-read", f"{describe(read.where)} can read a later write")
            if wrong & read.plain:
                raise Failure("stale-read", f"{describe(read.where)} can read an earlier write")
            if wrong:
                kind = "stale-tag" if wrong & ~self.program.garbage else "garbage"
                raise Failure(kind, f"{describe(read.where)} can take an old tag for a fresh one")
        if read.awaited:
            if read.awaited & issued != read.awaited:
                return ()
            rivals = read.rivals & issued
            if read.awaited & state.buried or rivals & state.buried != rivals:
                raise Failure("lost-tag", f"{describe(read.where)} can wait for ever for a tag that is overwritten")
            common |= read.awaited << self.bits | rivals
        return (self._issue(state, sm, state.places[sm] + 1, view, state.counters, common),)

    def _issue(self, state, sm, place, view, counters, common):
        """Issue an SM's stores and signals, up to its next wait or read."""
        queue, end, issued, buried = self.queues[sm], self.ends[sm], state.issued, state.buried
        while place < end:
            instruction = queue[place]
            if type(instruction) is Store:
                beneath = (view | common) >> self.bits & instruction.words
                view |= instruction.stores << self.bits | beneath
                issued, buried = issued | instruction.stores, buried | beneath
            elif type(instruction) is Increment:
                count, released, flying = counters[instruction.counter]
                flying = tuple(sorted((*flying, (sm, place, view if instruction.release else 0))))
                counters = _put(counters, instruction.counter, (count, released, flying))
            else:
                break
            place += 1
        return State(_put(state.places, sm, place), _put(state.views, sm, view), counters, issued, buried, common)


def _put(items, place, item):
    changed = list(items)
    changed[place] = item
    return tuple(changed)
