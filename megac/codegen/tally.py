"""Counts of what precedes a phase in program order, as C expressions: counter thresholds and tags."""

from collections import Counter
from collections.abc import Callable

from megac.ir.schedule import Phase, Schedule


class Tally:
    def __init__(self, schedule: Schedule, events: Callable[[Phase], Counter[str]]) -> None:
        self._before: list[Counter[str]] = []  # in step 0 and pass 0
        self._a_pass: list[Counter[str]] = []
        self._a_step: Counter[str] = Counter()
        for stage in schedule.stages:
            so_far: Counter[str] = Counter()
            for phase in stage.phases:
                self._before.append(self._a_step + so_far)
                so_far += events(phase)
            self._a_pass += [so_far if stage.repeat > 1 else Counter()] * len(stage.phases)
            self._a_step += Counter({name: count * stage.repeat for name, count in so_far.items()})

    def before(self, place: int, name: str, extra: int = 0) -> str:
        terms = (self._a_step[name], "c.step"), (self._a_pass[place][name], "c.layer")
        return affine(self._before[place][name] + extra, *terms)


def affine(constant: int, *terms: tuple[int, str]) -> str:
    parts = [name if factor == 1 else f"{factor} * {name}" for factor, name in terms if factor]
    return " + ".join(parts + [str(constant)] * (constant != 0 or not parts)).replace("+ -", "- ")
