"""The prefill's activations. Each has a fixed place in one workspace, so that a CUDA graph can hold its address."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate, chain
from typing import Literal

import numpy as np
import torch

from megac.ir import block
from megac.runtime.experts import Chosen
from megac.runtime.kv import KVCache
from megac.runtime.memory import staged
from megac.runtime.weights import Tensors

MOST_SEGMENTS = max(block.BATCHES)

# What a step touches: just the frame and the weights; the segments' caches too; or anything, by shapes that vary.
Reach = Literal["frame", "caches", "anything"]

_GRAIN = 16  # of both an offset's bytes and the tokens that multiply it, so that every value is aligned to 256 bytes


@dataclass(eq=False)
class Value:
    """[tokens, width]; or, if `last`, a line for each segment's last token."""

    width: int
    dtype: torch.dtype
    last: bool
    offset: int = 0  # in bytes for each token

    @property
    def size(self) -> int:
        return -(-self.width * self.dtype.itemsize // _GRAIN) * _GRAIN


@dataclass(frozen=True)
class Step:
    run: Callable[["Frame"], object]
    reads: list[Value]
    writes: list[Value]
    reach: Reach = "frame"


def place(steps: list[Step]) -> int:
    """Give each value the lowest offset that is free while it lives. Returns the bytes that a token takes."""
    last_use = {value: k for k, step in enumerate(steps) for value in (*step.reads, *step.writes)}
    live: list[Value] = []
    size = 0
    for k, step in enumerate(steps):
        for value in (value for value in step.writes if value not in live):
            value.offset = 0
            for other in sorted(live, key=lambda other: other.offset):
                if value.offset + value.size > other.offset:
                    value.offset = max(value.offset, other.offset + other.size)
            live.append(value)
            size = max(size, value.offset + value.size)
        live = [value for value in live if last_use[value] > k]
    return size


def workspace_bytes(token_bytes: int, count: int) -> int:
    return token_bytes * _rounded(count)


def _rounded(count: int) -> int:
    return -(-count // _GRAIN) * _GRAIN


@dataclass(frozen=True)
class Segment:
    """One sequence's tokens in a pass."""

    cache: KVCache
    positions: slice
    lines: slice  # of the values
    snapshots: dict[int, torch.Tensor] = field(default_factory=dict)  # of the recurrent state, for the pass to fill

    def states(self) -> dict[int, torch.Tensor]:
        """Those, and the state itself: each by the length that it stands for after the pass."""
        assert self.cache.recurrent
        return self.snapshots | {self.positions.stop: self.cache.recurrent.words}


class Frame:
    """A workspace laid out for `count` tokens, and the pass that is in it. Lines past the pass's own hold anything.

    `scratch` has room for one matrix that the products cannot take as it is. A frame with a `cache` of its own takes
    the start of one sequence, and attends over all its lines, so that attention too has fixed addresses and shapes.
    """

    def __init__(self, workspace: torch.Tensor, scratch: torch.Tensor, count: int, cache: KVCache | None) -> None:
        self.workspace, self.scratch, self.count, self.cache = workspace, scratch, count, cache
        self.numbers = workspace.new_empty(2 * count + MOST_SEGMENTS, dtype=torch.int64)
        self.tokens, self.positions, self.last_lines = self.numbers.split([count, count, MOST_SEGMENTS])
        self._lines = torch.arange(count, device=workspace.device)[:, None]
        self.padding = torch.empty_like(self._lines, dtype=torch.bool)  # only beside a `cache`
        self._views: dict[tuple, torch.Tensor] = {}
        self.weights: Tensors = {}
        self.tables: Tensors = {}
        self.segments: list[Segment] = []
        self.routes: dict[Value, Chosen] = {}  # the last one, which the next product may share
        self.reductions = 0  # that the pass has begun

    def __getitem__(self, value: Value) -> torch.Tensor:
        if (key := (value.offset, value.width, value.dtype, value.last)) not in self._views:
            start, lines = value.offset * _rounded(self.count), MOST_SEGMENTS if value.last else self.count
            memory = self.workspace[start : start + lines * value.width * value.dtype.itemsize]
            self._views[key] = memory.view(value.dtype).view(lines, value.width)
        return self._views[key]

    def can_record(self, step: Step) -> bool:
        return step.reach == "frame" or (step.reach == "caches" and self.cache is not None)

    def attended(self) -> list[Segment]:
        whole = slice(0, self.count)
        return [Segment(self.cache, whole, whole)] if self.cache else self.segments

    def used(self, value: Value) -> torch.Tensor:
        """Without the lines that only pad."""
        return self[value][: len(self.segments) if value.last else self.segments[-1].lines.stop]

    def enter(self, weights: Tensors, tables: Tensors, work: list[tuple[KVCache, list[int]]]) -> None:
        self.weights, self.tables, self.reductions = weights, tables, 0
        edges = list(accumulate((len(tokens) for _, tokens in work), initial=0))
        numbers = np.zeros(len(self.numbers), np.int64)
        tokens, positions, last_lines = np.split(numbers, [self.count, 2 * self.count])
        tokens[: edges[-1]] = np.fromiter(chain.from_iterable(tokens for _, tokens in work), np.int64, edges[-1])
        for k, (cache, own) in enumerate(work):
            start, lines = len(cache.tokens), slice(*edges[k : k + 2])
            positions[lines], last_lines[k] = np.arange(start, start + len(own)) + cache.shift, lines.stop - 1
            cache.snapshot()
            snapshots = cache.recurrent.wanted(start, start + len(own)) if cache.recurrent else {}
            self.segments.append(Segment(cache, slice(start, start + len(own)), lines, snapshots))
            cache.stands_at(None)
        self.numbers.copy_(staged(numbers, self.numbers.device), non_blocking=True)
        if self.cache:
            torch.ge(self._lines, edges[-1], out=self.padding)

    def leave(self) -> None:
        """Hold nothing of the last pass."""
        self.weights, self.tables, self.segments, self.routes = {}, {}, [], {}
