"""Tile a phase's ops into tasks, one an SM, and declare what each task reads and writes."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import accumulate, pairwise

import numpy as np

from megac.ir import block
from megac.ir.expr import Load, loads, totals
from megac.ir.index import Ints
from megac.ir.ops import Attention, Choose, Map, Op, Product, Route, Sample, extent
from megac.ir.schedule import Phase, Region, Task

_TYPICAL_POSITIONS = 512  # weighs attention against a product in the same phase


def place(ops: list[Op], streamed: list[int], sampler: Sample | None = None, vocabulary: int = 0) -> Phase:
    """`streamed` counts the weights that each SM has been given so far, and is kept up to date."""
    sms = len(streamed)
    if isinstance(ops[0], Sample):
        return _place_sampler(ops[0], sms, vocabulary)
    if isinstance(ops[0], Choose):
        picks = (Region(ops[0].picks, 0, 2 * (sampler.sequences if sampler else sms)),)
        return Phase(tuple(ops), tuple(Task(sm, 0, 0, 0, picks, ()) for sm in range(sms)))
    tasks: list[Task] = []
    for number, (op, count) in enumerate(zip(ops, _share(ops, sms), strict=True)):
        staged = _staged(op) if isinstance(op, Product) else ()
        for start, stop in pairwise(_edges(op, streamed[len(tasks) : len(tasks) + count])):
            streamed[len(tasks)] += (stop - start) * _cost(op) // extent(op) * isinstance(op, Product)
            reads, writes = _regions(op, len(tasks), start, stop)
            tasks.append(Task(len(tasks), number, start, stop, _merge((*staged, *reads)) * (start < stop), writes))
    return Phase(tuple(ops), tuple(tasks))


def _place_sampler(op: Sample, sms: int, vocabulary: int) -> Phase:
    reads, count = _merge([Region(op.ranks, 0, vocabulary), Region(op.picks, 0, 2 * sms)]), min(sms, op.sequences)
    ranges = enumerate(pairwise(op.sequences * k // count for k in range(count + 1)))
    return Phase((op,), tuple(Task(sm, 0, a, b, reads, (Region(op.output, 2 * a, 2 * b),)) for sm, (a, b) in ranges))


def _grain(op: Op) -> int:
    """The least work that is worth an SM."""
    if isinstance(op, Product):
        return block.UNIT_ROWS
    return 32 * block.WARPS if isinstance(op, Map) and op.width == 1 else 1


def _grains(op: Op) -> int:
    return -(-extent(op) // _grain(op))


def _edges(op: Op, streamed: list[int]) -> list[int]:
    """The grains that are left over go to the SMs that have streamed least: their rings have run ahead."""
    each, left_over = divmod(_grains(op), len(streamed))
    larger = set(sorted(range(len(streamed)), key=streamed.__getitem__)[:left_over])
    ends = accumulate((each + (k in larger) for k in range(len(streamed))), initial=0)
    return [min(extent(op), end * _grain(op)) for end in ends]


def _cost(op: Op) -> int:
    """Roughly, the numbers that an op reads."""
    if isinstance(op, Product):
        return op.rows * op.columns * len(op.matrices)
    if isinstance(op, Attention):
        return 2 * _TYPICAL_POSITIONS * op.shape.heads * op.shape.head_size
    return 256 * extent(op) * (op.width if isinstance(op, Map) else 1)


def _share(ops: list[Op], sms: int) -> list[int]:
    """How many SMs each op gets. The head takes all: each SM's pick also releases its appends to the KV cache."""
    if any(isinstance(op, Product) and op.picks for op in ops):
        return [sms]
    counts = [1] * len(ops)
    while sum(counts) < sms and (divisible := [k for k, op in enumerate(ops) if counts[k] < _grains(op)]):
        slowest = max(divisible, key=lambda k: _cost(ops[k]) / counts[k])
        counts[slowest] += 1
    return counts


def _staged(op: Product) -> tuple[Region, ...]:
    route = [Region(op.experts.route, op.experts.count, 2 * op.experts.count)] if op.experts else []
    return _merge(_read(loads(op.input, *totals(op.result)), np.arange(op.columns)) + route)


def _regions(op: Op, sm: int, start: int, stop: int) -> tuple[list[Region], tuple[Region, ...]]:
    """What a task reads, but for a product's staged input, and what it writes."""
    if isinstance(op, Product):
        output = Region(op.output, 2 * sm, 2 * sm + 2) if op.picks else Region(op.output, start, stop)
        ranks = [Region(op.ranks, start, stop)] if op.ranks else []
        return _read(loads(op.result, into_totals=False), np.arange(start, stop)), _merge([output, *ranks])
    if isinstance(op, Map):
        return _read(loads(op.term), np.arange(start * op.width, stop * op.width)), (Region(op.output, start, stop),)
    if isinstance(op, Route):
        return _read(loads(op.score), np.arange(op.size)), (Region(op.output, 0, 2 * op.count),)
    assert isinstance(op, Attention)
    size, group = op.shape.head_size, op.shape.heads // op.shape.kv_heads
    first, last = start // group, (stop - 1) // group + 1
    reads = _read(loads(op.query), np.arange(start * size, stop * size))
    reads += _read(loads(op.key, op.value), np.arange(first * size, last * size))
    appended = Region(op.cache, -(-start // group), last)
    writes = (Region(op.output, start * size, stop * size), appended)
    return [*reads, Region(op.cache, first, last)], _merge(writes)


def _read(operands: list[Load], places: Ints) -> list[Region]:
    regions = []
    for load in operands:
        if load.space == "buffer" and len(places):
            words = np.unique(load.index.at(places))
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
