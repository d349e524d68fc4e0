"""A schedule unrolled: every run of every phase over a few steps, and the signals that each counter gets."""

from bisect import bisect_right
from collections import Counter, defaultdict
from dataclasses import dataclass

from megac.ir.schedule import Phase, Schedule, Task, Wait, program_order
from megac.validator.verdict import task_name

# Each step repeats the last, and a word that is written at all is written in every step, so two
# accesses that must be ordered lie at most one step apart. Two steps hold every such pair; in the
# third, the history on both sides of the pair is the steady one too.
STEPS = 3


@dataclass(frozen=True)
class Run:
    time: int  # its place in program order, from 1
    step: int
    layer: int
    place: int
    phase: Phase

    def name(self, sm: int) -> str:
        task = next(task for task in self.phase.tasks if task.sm == sm)
        return f"{task_name(self.place, self.phase, task)[:-1]}, pass {self.layer}, step {self.step})"


class Runs:
    def __init__(self, schedule: Schedule) -> None:
        phases, step = schedule.phases(), list(program_order(schedule.stages))
        order = [(number, place, layer) for number in range(STEPS) for place, layer in step]
        self.all = [Run(k + 1, number, layer, place, phases[place]) for k, (number, place, layer) in enumerate(order)]
        # For each counter: the times of the runs that signal it, and its value after each.
        self.times: dict[str, list[int]] = defaultdict(lambda: [0])
        self.counts: dict[str, list[int]] = defaultdict(lambda: [0])
        signals = [Counter(task.signal.counter for task in phase.tasks if task.signal) for phase in phases]
        for run in self.all:
            for counter, count in signals[run.place].items():
                self.times[counter].append(run.time)
                self.counts[counter].append(self.counts[counter][-1] + count)

    def at(self, time: int) -> Run:
        return self.all[time - 1]

    def threshold(self, run: Run, wait: Wait) -> int:
        return self.counts[wait.counter][bisect_right(self.times[wait.counter], run.time - 1) - 1] + wait.extra

    def covered(self, run: Run, wait: Wait) -> int:
        """The time of the last run whose signals all count towards the wait, or 0."""
        rounds = bisect_right(self.counts[wait.counter], max(self.threshold(run, wait), 0))
        return self.times[wait.counter][rounds - 1]


def signallers(phase: Phase, counter: str) -> list[Task]:
    return [task for task in phase.tasks if task.signal and task.signal.counter == counter]
