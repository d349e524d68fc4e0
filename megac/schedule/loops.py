"""Find the loops in a step's phases, given a key for each that is equal where two can share code."""

from collections import Counter
from collections.abc import Iterator

from megac.ir import block

Passes = list[list[int | None]]  # of a stage: the places of each pass's phases in the step, or None for one it skips


def candidates(keys: list[int], skips: bool) -> Iterator[list[Passes]]:
    """Ways to cut a step into stages, the shortest code first. The last has no loop."""
    periodic = _periodic(keys)
    left = len(keys) - (periodic[0][1] * (periodic[0][2] - 1) if periodic else 0)
    # Counting the passes that ran costs a few instructions in each phase, so skips must save much code.
    if skips and 3 * len(set(keys)) <= 2 * left and len(passes := _skipping(keys)) <= block.MAX_SKIPPING:
        yield _around(passes, len(keys))
    for start, period, repeat in [*periodic, (0, len(keys), 1)]:
        yield _around([list(range(start + k * period, start + (k + 1) * period)) for k in range(repeat)], len(keys))


def _around(loop: Passes, count: int) -> list[Passes]:
    places = [place for own in loop for place in own if place is not None]
    stages: list[Passes] = [[list(range(places[0]))], loop, [list(range(places[-1] + 1, count))]]
    return [passes for passes in stages if passes[0]]


def _periodic(keys: list[int]) -> list[tuple[int, int, int]]:
    """Each loop's first phase, its phases a pass, and its passes."""
    found = []
    for period in range(1, len(keys) // 2 + 1):
        run = 0  # how many phases from here on recur one period later
        for start in reversed(range(len(keys) - period)):
            run = run + 1 if keys[start] == keys[start + period] else 0
            if run >= period:
                found.append((start, period, run // period + 1))
    return sorted(found, key=lambda loop: (-loop[1] * (loop[2] - 1), loop[1], loop[0]))


def _skipping(keys: list[int]) -> Passes:
    """A loop whose body has each key once. A new key goes behind the last, and one that lies behind starts a pass."""
    counts = Counter(keys)
    repeated = [place for place, key in enumerate(keys) if counts[key] > 1]
    body, passes, cursor = list[int](), [dict[int, int]()], 0
    for place in range(repeated[0], repeated[-1] + 1):
        if keys[place] not in body:
            body.insert(cursor, keys[place])
        elif body.index(keys[place]) < cursor:
            passes.append({})
        passes[-1][keys[place]], cursor = place, body.index(keys[place]) + 1
    return [[own.get(key) for key in body] for own in passes]
