"""Static index maps: what is left of slices, views and concatenations."""

from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]
Terms = tuple[tuple[int, int], ...]

MAX_TERMS = 5


@dataclass(frozen=True)
class Index:
    """Maps i to `offset + sum(stride * (i // divisor))`, clamped to [0, top] where `top` is set."""

    offset: int = 0
    terms: Terms = ()  # (divisor, stride)
    top: int | None = None

    def at(self, i: Ints) -> Ints:
        result = np.full_like(i, self.offset)
        for divisor, stride in self.terms:
            result += i // divisor * stride
        return result if self.top is None else result.clip(0, self.top)

    def over(self, start: int, stop: int) -> Ints:
        return self.at(np.arange(start, stop))


IDENTITY = Index(0, ((1, 1),))


def fit(values: Ints, care: Mask | None = None, size: int | None = None) -> Index | None:
    """Find an index map that gives `values` wherever `care` holds, or None if there is no short one.

    With `size`, the map stays inside [0, size) at the other places too.
    """
    places = np.arange(len(values)) if care is None else np.flatnonzero(care)
    index = _fit(len(values), places.tobytes(), values[places].astype(np.int64).tobytes())
    if index is None or size is None:
        return index
    everywhere = index.over(0, len(values))
    return index if everywhere.min() >= 0 and everywhere.max() < size else replace(index, top=size - 1)


@lru_cache(maxsize=256)
def _fit(length: int, raw_places: bytes, raw_values: bytes) -> Index | None:
    places, values = np.frombuffer(raw_places, np.int64), np.frombuffer(raw_values, np.int64)
    candidates = np.arange(1, length + 1)
    divisors = candidates[length % candidates == 0].tolist()

    def search(rest: Ints, terms: Terms) -> Index | None:
        misses = np.flatnonzero(rest != rest[0])
        if not len(misses):
            return Index(int(rest[0]), terms)
        if len(terms) == MAX_TERMS:
            return None
        # The next term must be constant up to the first miss, and explain the jump there.
        miss = misses[0]
        first, before, after = (int(places[k]) for k in (0, miss - 1, miss))
        for divisor in divisors:
            steps, jump = after // divisor - before // divisor, int(rest[miss] - rest[0])
            if steps and first // divisor == before // divisor and jump % steps == 0:
                found = search(rest - places // divisor * (jump // steps), (*terms, (divisor, jump // steps)))
                if found:
                    return found
        return None

    return search(values, ())
