"""Counts of what precedes a phase in program order, as C expressions: counter thresholds and tags."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise

from megac.ir import block
from megac.ir.schedule import Phase, Schedule


class Tally:
    def __init__(self, schedule: Schedule, events: Callable[[Phase], Counter[str]]) -> None:
        self._before: list[Counter[str]] = []  # in step 0 and pass 0, but for the stage's phases that skip
        self._a_pass: list[Counter[str]] = []  # likewise
        self._skipping: list[list[tuple[int, list[int], Counter[str]]]] = []  # those: place, passes and events
        self._a_step: Counter[str] = Counter()
        for stage in schedule.stages:
            so_far, whole, skipping = Counter[str](), Counter[str](), []
            for phase in stage.phases:
                own, passes = events(phase), stage.passes(phase)
                skipping += [(len(self._before), passes, own)] if phase.skips else []
                self._before.append(self._a_step + so_far)
                so_far += Counter() if phase.skips else own
                whole += Counter({name: count * len(passes) for name, count in own.items()})
            self._a_pass += [so_far if stage.repeat > 1 else Counter()] * len(stage.phases)
            self._skipping += [skipping] * len(stage.phases)
            self._a_step += whole

    def before(self, place: int, name: str, extra: int = 0) -> str:
        terms = Counter({"c.step": self._a_step[name], "c.layer": self._a_pass[place][name]})
        for other, passes, events in self._skipping[place]:
            terms[_passes_run(passes, other < place)] += events[name]
        return affine(self._before[place][name] + extra, *((factor, term) for term, factor in terms.items()))


def _passes_run(passes: Iterable[int], with_this: bool) -> str:
    """How many of these passes precede the current one, or are it."""
    return f"count_ones({mask(passes)} & (({1 + with_this}ull << c.layer) - 1))"


def mask(passes: Iterable[int]) -> str:
    return f"{sum(1 << layer for layer in passes):#x}ull"


def by_pass(numbers: Sequence[int]) -> str:
    usual = Counter(numbers).most_common(1)[0][0]
    return "".join(f"c.layer == {k} ? {n} : " for k, n in enumerate(numbers) if n != usual) + str(usual)


def stepping(numbers: Sequence[int]) -> str:
    """The same in fewer instructions, where the numbers stay or go up by one stride, as offsets do."""
    steps = [after - before for before, after in pairwise(numbers)]
    if len(set(steps)) <= 1:
        return affine(numbers[0], (sum(set(steps)), "c.layer"))
    if len(strides := set(steps) - {0}) > 1 or len(numbers) > block.MAX_SKIPPING:
        return by_pass(numbers)
    return affine(numbers[0], (min(strides), _passes_run((k for k, step in enumerate(steps) if step), False)))


def affine(constant: int, *terms: tuple[int, str]) -> str:
    parts = [name if factor == 1 else f"{factor} * {name}" for factor, name in terms if factor]
    return " + ".join(parts + [str(constant)] * (constant != 0 or not parts)).replace("+ -", "- ")
