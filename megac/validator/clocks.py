"""Vector clocks for the two orders between tasks.

`progress[a, b]` is the time of the last task of SM b that SM a knows to be done: it comes from queue
order and from every wait. `visible[a, b]` is the last whose writes SM a is sure to see: it comes from
queue order, and from acquiring waits on releasing signals. A split-KV op that sends no signal skips its waits when it
is idle, so they order its own accesses and nothing later.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from megac.ir.ops import SplitKV
from megac.ir.schedule import Phase, Schedule, Wait
from megac.validator.runs import Run, Runs
from megac.validator.verdict import Problem

Times = NDArray[np.int32]


@dataclass(frozen=True)
class _Round:
    """A counter after one run's signals."""

    progress: Times  # what a wait for all signals so far tells
    visible: Times
    signalled: Times  # when each SM last signalled
    knew: tuple[Times, Times]  # the progress and the visibility that all of this run's signallers had
    sms: list[int]


def _group(phase: Phase) -> tuple[list[int], dict[Wait, list[int]], dict[str, tuple[list[int], list[int]]]]:
    """A phase's SMs; those with each wait; and for each counter, those that signal it and those that release."""
    waits: dict[Wait, list[int]] = defaultdict(list)
    signals: dict[str, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
    for task in phase.tasks:
        for wait in task.waits:
            waits[wait].append(task.sm)
        if task.signal:
            signals[task.signal.counter][0].append(task.sm)
            signals[task.signal.counter][1].extend([task.sm] * task.signal.release)
    return [task.sm for task in phase.tasks], waits, signals


class Clocks:
    def __init__(self, schedule: Schedule, runs: Runs) -> None:
        self.runs, sms = runs, schedule.sms
        self.progress, self.visible = np.zeros((sms, sms), np.int32), np.zeros((sms, sms), np.int32)
        never = np.zeros(sms, np.int32)
        self._rounds: dict[str, dict[int, _Round]] = defaultdict(
            lambda: {0: _Round(never, never, never, (never, never), [])}
        )
        self._relied_on: dict[str, set[tuple[int, bool]]] = defaultdict(set)
        self._groups = [_group(phase) for phase in schedule.phases()]
        self._skipping = [
            [task.sm for task in phase.tasks if isinstance(phase.ops[task.op], SplitKV) and not task.signal]
            for phase in schedule.phases()
        ]

    def _told(self, run: Run, wait: Wait) -> _Round:
        time = self.runs.covered(run, wait)
        self._relied_on[wait.counter].add((time, wait.acquire))
        return self._rounds[wait.counter][time]

    def lead(self, run: Run, waits: tuple[Wait, ...]) -> tuple[Times, Times]:
        """The progress and the visibility that a producer has. It runs ahead of its SM's queue and waits."""
        progress = visible = np.zeros(len(self.progress), np.int32)
        for wait in waits:
            told = self._told(run, wait)
            progress = np.maximum(progress, told.progress)
            visible = np.maximum(visible, told.visible) if wait.acquire else visible
        return progress, visible

    def wait(self, run: Run) -> None:
        skipping = self._skipping[run.place]
        self._unwaited = self.progress[skipping], self.visible[skipping]
        for wait, sms in self._groups[run.place][1].items():
            told = self._told(run, wait)
            self.progress[sms] = np.maximum(self.progress[sms], told.progress)
            if wait.acquire:
                self.visible[sms] = np.maximum(self.visible[sms], told.visible)

    def finish(self, run: Run) -> None:
        busy, _, signals = self._groups[run.place]
        self.progress[self._skipping[run.place]], self.visible[self._skipping[run.place]] = self._unwaited
        self.progress[busy, busy] = self.visible[busy, busy] = run.time
        for counter, (sms, releasing) in signals.items():
            rounds = self._rounds[counter]
            last = rounds[next(reversed(rounds))]
            signalled = last.signalled.copy()
            signalled[sms] = run.time
            rounds[run.time] = _Round(
                np.maximum(last.progress, self.progress[sms].max(0)),
                np.maximum(last.visible, self.visible[releasing].max(0, initial=0)),
                signalled,
                (self.progress[sms].min(0), self.visible[sms].min(0)),
                sms,
            )

    def overtaking(self) -> Iterator[Problem]:
        """A count stands for certain signals only if no later signal can arrive before them."""
        for counter, rounds in self._rounds.items():
            awaited = [0, 0]  # the last round so far that a wait relies on: for progress, for visibility
            for time, current in rounds.items():
                for cut, knew in zip(awaited, current.knew, strict=True):
                    if len(late := np.flatnonzero(knew < rounds[cut].signalled)):
                        slow = self.runs.at(int(rounds[cut].signalled[late[0]])).name(int(late[0]))
                        fast = self.runs.at(time).name(current.sms[0])
                        message = f"A signal on {counter} from the phase of {fast} can stand in for that of {slow}."
                        yield Problem("overtaking", message, (fast, slow))
                        return
                if {(time, False), (time, True)} & self._relied_on[counter]:
                    awaited = [time, time if (time, True) in self._relied_on[counter] else awaited[1]]
