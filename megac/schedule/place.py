"""Tile a phase's ops into tasks, one an SM, and declare what each task reads and writes."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

import numpy as np

from megac.ir import block
from megac.ir.expr import Load, loads, totals
from megac.ir.index import Ints
from megac.ir.ops import (
    Attention,
    Choose,
    Convolution,
    Map,
    Op,
    Product,
    Recurrence,
    Route,
    Sample,
    SplitKV,
    extent,
    operands,
    unhandled,
)
from megac.ir.schedule import Phase, Region, Task
from megac.schedule.knobs import Knobs

_TYPICAL_POSITIONS = 256  # weighs attention against a product


@dataclass
class Placer:
    """Places one stage's phases, in order."""

    sms: int
    knobs: Knobs
    sampler: Sample | None
    vocabulary: int
    unit_rows: dict[str, int]  # of each weight
    streamed: Counter[int] = field(default_factory=Counter)  # the numbers that each SM has been given so far
    split_kvs: dict[str, SplitKV] = field(default_factory=dict)

    def place(self, ops: list[Op]) -> Phase:
        if isinstance(ops[0], Sample):
            return self._place_sampler(ops[0])
        if isinstance(ops[0], Choose):
            picks = (Region(ops[0].picks, 0, 2 * (self.sampler.step_rows if self.sampler else self.sms)),)
            return Phase(tuple(ops), tuple(Task(sm, 0, 0, 0, picks, ()) for sm in range(self.sms)))
        self.split_kvs |= {op.output: op for op in ops if isinstance(op, SplitKV)}
        tasks: list[Task] = []
        counts = self._share(ops)
        # Attention takes the last SMs, which small products and the first splits of a split-KV op leave idle.
        # So does a route, and a convolution, while the first SMs load the state for the recurrence that follows.
        sm = self.sms - sum(counts) if isinstance(ops[0], Attention | Convolution | Route) else 0
        for number, (op, count) in enumerate(zip(ops, counts, strict=True)):
            staged = _staged(op) if isinstance(op, Product) and op.blocks == 1 else ()
            for start, stop in pairwise(self._edges(op, range(sm, sm + count))):
                self.streamed[sm] += (stop - start) * _cost(op) // extent(op) * isinstance(op, Product | Attention)
                reach = (0, extent(op)) if block.shared_axis(self.knobs.share, op) == "rows" else (start, stop)
                reads, writes = _regions(op, sm, *reach)
                if isinstance(op, Attention) and op.partials:
                    reads += _partials(self.split_kvs[op.partials], start, stop)
                tasks.append(Task(sm, number, start, stop, _merge((*staged, *reads)) * (start < stop), writes))
                sm += 1
        return Phase(tuple(ops), tuple(tasks))

    def _place_sampler(self, op: Sample) -> Phase:
        reads = _merge([Region(op.ordinals, 0, self.vocabulary), Region(op.picks, 0, 2 * self.sms)])
        count = min(self.sms, op.step_rows)
        ranges = enumerate(pairwise(op.step_rows * k // count for k in range(count + 1)))
        tasks = (Task(sm, 0, a, b, reads, (Region(op.output, 2 * a, 2 * b),)) for sm, (a, b) in ranges)
        return Phase((op,), tuple(tasks))

    def _grain(self, op: Op) -> int:
        """The least work that is worth an SM."""
        if isinstance(op, Product) and op.blocks > 1:  # a task takes its blocks in turn, so it had better lie in one
            rows, most = op.rows // op.blocks, max(1, self.sms * 7 // 8 // op.blocks)  # the rest are for other ops
            return rows // max(n for n in range(1, most + 1) if n == 1 or rows % (n * block.UNIT_ROWS) == 0)
        if isinstance(op, Product):
            unit = self.unit_rows[op.matrices[0]]
            return -(-(self.knobs.rows or unit) // unit) * unit
        if isinstance(op, Attention):
            return op.together
        by_thread = isinstance(op, Convolution) or (isinstance(op, Map) and op.width == 1)
        return 32 * block.WARPS if by_thread else 1

    def _grains(self, op: Op) -> int:
        return -(-extent(op) // self._grain(op))

    def _edges(self, op: Op, sms: range) -> list[int]:
        """The grains that are left over go to the SMs that have streamed least: their rings have run ahead."""
        each, left_over = divmod(self._grains(op), len(sms))
        least = sorted(sms, key=self.streamed.__getitem__)[:left_over]
        larger = set(least if self.knobs.balance else (sms[k * len(sms) // left_over] for k in range(left_over)))
        ends = accumulate((each + (sm in larger) for sm in sms), initial=0)
        return [min(extent(op), end * self._grain(op)) for end in ends]

    def _share(self, ops: list[Op]) -> list[int]:
        """How many SMs each op gets. The head takes all: each SM's pick also releases its appends to the KV cache."""
        if any(isinstance(op, Product) and op.picks for op in ops):
            return [self.sms]
        counts, most = [1] * len(ops), [self._grains(op) for op in ops]
        while sum(counts) < self.sms and (divisible := [k for k in range(len(ops)) if counts[k] < most[k]]):
            slowest = max(divisible, key=lambda k: _cost(ops[k]) / counts[k])
            counts[slowest] += 1
        return counts


def _cost(op: Op) -> int:
    """Roughly, the numbers that an op reads."""
    match op:
        case Product():
            return op.rows * op.columns * len(op.matrices)
        case Attention() | SplitKV():
            return 2 * _TYPICAL_POSITIONS * op.shape.heads * op.shape.head_size // op.together
        case Convolution():
            return 256 * op.channels
        case Recurrence():
            return 16 * op.shape.heads * op.shape.key_size * op.shape.value_size
        case Map():
            return 256 * op.size * op.width
        case Route() | Sample() | Choose():
            return 256 * extent(op)
        case _:
            unhandled(op)


def _staged(op: Product) -> tuple[Region, ...]:
    route = [Region(op.experts.route, op.experts.count, 2 * op.experts.count)] if op.experts else []
    return _merge(_read(loads(op.input, *totals(op.result)), np.arange(op.columns)) + route)


def _regions(op: Op, sm: int, start: int, stop: int) -> tuple[list[Region], tuple[Region, ...]]:
    """What a task reads, but for a product's staged input, and what it writes."""
    match op:
        case Product():
            output = Region(op.output, 2 * sm, 2 * sm + 2) if op.picks else Region(op.output, start, stop)
            ordinals = [Region(op.ordinals, *span) for span in _logits(op, start, stop)] if op.ordinals else []
            reads = _read(loads(op.result, into_totals=False), np.arange(start, stop))
            if op.blocks > 1:
                first, last = (row * op.blocks // op.rows for row in (start, stop - 1))
                reads += _read(loads(op.input), np.arange(first * op.columns, (last + 1) * op.columns))
            return reads, _merge([output, *ordinals])
        case Convolution():
            return _read(loads(op.input), np.arange(start, stop)), (Region(op.output, start, stop),)
        case Recurrence():
            return _recurrence_regions(op, start, stop)
        case Map():
            terms = np.arange(start * op.width, stop * op.width)
            return _read(loads(op.term), terms), (Region(op.output, start, stop),)
        case Route():
            return _read(operands(op), np.arange(op.size)), (Region(op.output, 0, 2 * op.count),)
        case Attention() | SplitKV():
            return _attention_regions(op, start, stop)
        case Sample() | Choose():
            raise AssertionError("the step's end is placed as a whole")
        case _:
            unhandled(op)


def _logits(op: Product, start: int, stop: int) -> Iterator[tuple[int, int]]:
    """The tokens that these rows of the head stand for, on every rank."""
    for own in range(0, op.vocabulary or op.rows, op.rows):
        first = min(own, (op.vocabulary or op.rows) - op.rows)
        yield max(own, first + start), first + stop


def _recurrence_regions(op: Recurrence, start: int, stop: int) -> tuple[list[Region], tuple[Region, ...]]:
    shape, columns = op.shape, (op.first_column(start), op.first_column(stop))
    heads = np.arange(start // op.head_tiles, (stop - 1) // op.head_tiles + 1)
    first, last = heads[[0, -1]] * shape.groups // shape.heads
    reads = _read(loads(op.query, op.key), np.arange(first * shape.key_size, (last + 1) * shape.key_size))
    reads += _read(loads(op.value), np.arange(*columns)) + _read(loads(op.decay, op.rate), heads)
    return reads, (Region(op.output, *columns),)


def _attention_regions(op: Attention | SplitKV, start: int, stop: int) -> tuple[list[Region], tuple[Region, ...]]:
    size, group = op.shape.head_size, op.shape.heads // op.shape.kv_heads
    if isinstance(op, SplitKV):
        firsts = {item % op.split_items * op.item_heads for item in range(start, stop)}
        places = np.concatenate([np.arange(head * size, (head + op.item_heads) * size) for head in firsts])
        cached = [Region(op.cache, head // group, head // group + 1) for head in firsts]
        return cached + _read(loads(op.query), places), (
            Region(op.output, start * op.item_words, stop * op.item_words),
        )
    first, last = start // group, (stop - 1) // group + 1
    reads = _read(loads(op.query), np.arange(start * size, stop * size))
    reads += _read(loads(op.key, op.value), np.arange(first * size, last * size))
    appended = Region(op.cache, -(-start // group), last)
    writes = (Region(op.output, start * size, stop * size), appended)
    return [*reads, Region(op.cache, first, last)], _merge(writes)


def _partials(split_kv: SplitKV, start: int, stop: int) -> list[Region]:
    """What a split-KV op leaves for a range of query heads."""
    words = split_kv.item_words // split_kv.item_heads
    firsts = range(0, extent(split_kv) * split_kv.item_words, split_kv.shape.heads * words)
    return [Region(split_kv.output, first + start * words, first + stop * words) for first in firsts]


def _read(loaded: list[Load], places: Ints) -> list[Region]:
    """In any pass."""
    regions = []
    for load in loaded:
        if load.space == "buffer" and len(places):
            words = np.unique(np.add.outer(load.index.at(places), load.shifts or 0))
            runs = np.split(words, np.flatnonzero(np.diff(words) > 1) + 1)
            regions += [Region(load.name, int(run[0]), int(run[-1]) + 1) for run in runs]
    return regions


def _merge(regions: Iterable[Region]) -> tuple[Region, ...]:
    runs: dict[str, list[Region]] = defaultdict(list)
    for region in sorted((r for r in regions if r.start < r.stop), key=lambda r: r.start):
        same = runs[region.buffer]
        if same and region.start <= same[-1].stop:
            same[-1] = Region(region.buffer, same[-1].start, max(same[-1].stop, region.stop))
        else:
            same.append(region)
    return tuple(region for name in sorted(runs) for region in runs[name])
