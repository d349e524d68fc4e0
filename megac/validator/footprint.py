"""Rules on what the ops really touch: it is in bounds, and it is what the tasks declare."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from math import prod

import numpy as np

from megac.ir import block
from megac.ir.expr import Load, loads, lookups, totals
from megac.ir.index import IDENTITY, Ints
from megac.ir.ops import (
    TILE_COLUMNS,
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
    formulas,
    operands,
    unhandled,
)
from megac.ir.schedule import Region, Schedule, Stage, Task
from megac.validator.form import domain
from megac.validator.verdict import Problem, region_name, task_name


def _evaluations(op: Op) -> Iterator[tuple[str, Load]]:
    """Each load, with the field whose elements it is evaluated for. A product's totals run over its input's.

    A load that shifts from pass to pass counts once for each place.
    """
    for field, expr in formulas(op).items():
        summed = "input" if isinstance(op, Product) else field
        for own, found in (field, loads(expr, into_totals=False)), (summed, loads(*totals(expr))):
            for load in found:
                offsets = (load.index.offset + shift for shift in sorted(set(load.shifts)) or [0])
                yield from ((own, replace(load, index=replace(load.index, offset=offset))) for offset in offsets)


def shifts(schedule: Schedule) -> Iterator[Problem]:
    """A task declares what any of its passes reads. That is as good as one read of it all, if no pass writes there."""
    for stage in schedule.stages:
        written = {getattr(op, "output", None) for phase in stage.phases for op in phase.ops}
        for phase in stage.phases:
            for op, load in ((own, load) for own in phase.ops for load in operands(own) if load.shifts):
                fits = len(load.shifts) == stage.repeat and min(load.shifts) >= 0 and load.index.top is None
                taken = fits and {load.shifts[layer] for layer in stage.passes(phase)} == set(load.shifts)
                if not taken or load.space != "buffer" or load.name in written:
                    message = f"{op.label} must shift, for each pass, within a buffer that its stage does not write."
                    yield Problem("shifts", message)


def _cache_faults(op: Attention, stage: Stage, schedule: Schedule, users: int) -> Iterator[str]:
    cache, shape = next(cache for cache in schedule.caches if cache.name == op.cache), op.shape
    if cache.positions < schedule.max_context:
        yield f"appends at {schedule.max_context} positions to {cache.name}, of {cache.positions}"
    if len(op.windows) not in (0, stage.repeat):
        yield "has no window for each pass"
    layers = op.layers or range(stage.repeat)
    fits = len(layers) == stage.repeat == max(cache.layers, len(layers)) and set(layers) == set(range(cache.layers))
    if not fits or (cache.sides, cache.heads, cache.head_size) != (
        1 + (not shape.latent),
        shape.kv_heads,
        shape.head_size,
    ):
        yield f"has other layers, heads or head size than {cache.name}"
    if users > 1:
        yield f"shares {cache.name} with another op"


def bounds(schedule: Schedule) -> Iterator[Problem]:
    """Every load, matrix, output and cache access is in bounds, for every token, layer and position."""
    weights = {weight.name: weight for weight in schedule.weights}
    caches = {cache.name: cache for cache in schedule.caches}
    sizes = {
        "buffer": {buffer.name: buffer.size for buffer in schedule.arena.buffers},
        "table": {table.name: table.width for table in schedule.tables},
        "weight": {name: prod(weight.shape) for name, weight in weights.items()},
        "embedding": {name: prod(weight.shape[1:]) for name, weight in weights.items()},
    }
    tables = {table.name: table for table in schedule.tables}
    vocabulary = schedule.vocabulary()
    cache_users = Counter(op.cache for _, op in schedule.ops() if isinstance(op, Attention))
    for stage, op in schedule.ops():
        faults, looked_up = [], lookups(*formulas(op).values())
        used = list(op.matrices) if isinstance(op, Product) else []
        for field, load in _evaluations(op):
            places, size = load.index.over(0, domain(op, field)), sizes[load.space][load.name]
            if places.min() < 0 or places.max() >= size:
                faults.append(f"reads {load.name}[{places.min()}:{places.max() + 1}], which has {size} elements")
            for lookup in (lookup for lookup in looked_up if lookup.args[0] == load):
                if min(lookup.rows, lookup.width) < 1 or places.max() + (lookup.rows - 1) * lookup.width >= size:
                    faults.append(f"looks up one of {lookup.rows} rows of {lookup.width} in {load.name}, past its end")
            if load.space == "embedding" and (*weights[load.name].shape, 0)[0] < vocabulary:
                faults.append(f"looks up any of {vocabulary} tokens in {load.name}, which has fewer rows")
            passes = tables[load.name].passes if load.space == "table" else ()
            if passes and [(tables[n].width, tables[n].passes) for n in passes] != [(size, ())] * stage.repeat:
                faults.append(f"has no table like {load.name} for each pass")
            used += [load.name] if load.space in ("weight", "embedding") else []
        faults += [f"has no {name} for each pass" for name in used if len(weights[name].tensors) != stage.repeat]
        if isinstance(op, Product):
            rows, columns = op.expert_shape()
            for name, first in op.starts():
                sides = weights[name].shape[bool(op.experts) :]
                if len(sides) != 2 or not 0 <= first <= sides[0] - rows or sides[1] != columns:
                    faults.append(f"takes {name} as {rows} by {columns} from row {first}, not {weights[name].shape}")
            if op.experts and prod(weights[op.matrices[0]].shape[:2]) > 2**30:
                faults.append("has more rows of experts than a copy can address")
        if isinstance(op, Attention):
            faults += _cache_faults(op, stage, schedule, cache_users[op.cache])
        yield from (Problem("bounds", f"{op.label} {fault}.") for fault in faults)
    yield from (Problem("bounds", f"No op uses {name}.") for name in caches.keys() - cache_users.keys())
    limits = sizes["buffer"] | {name: cache.heads for name, cache in caches.items()}
    for place, phase in enumerate(schedule.phases()):
        for task in phase.tasks:
            for region in task.reads + task.writes:
                if not 0 <= region.start < region.stop <= limits[region.buffer]:
                    name = task_name(place, phase, task)
                    message = f"{name} touches {region_name(region)}, out of the bounds [0:{limits[region.buffer]}]."
                    yield Problem("bounds", message, (name,), region)


def declared(schedule: Schedule) -> Iterator[Problem]:
    """A task declares exactly the words that its op touches, so the rules of order judge the real accesses."""
    for place, phase in enumerate(schedule.phases()):
        footprints = [_Footprint(op, schedule) for op in phase.ops]
        for task in phase.tasks:
            footprint, op = footprints[task.op], phase.ops[task.op]
            any_rows = block.shared_axis(schedule.ring.share, op) == "rows"
            reach = replace(task, start=0, stop=extent(op)) if any_rows else task
            for verb, said, real in (
                ("reads", task.reads, footprint.reads(reach)),
                ("writes", task.writes, footprint.writes(reach)),
            ):
                if differing := set(_joined(list(said))) ^ set(_joined(real)):
                    name, region = task_name(place, phase, task), min(differing, key=region_name)
                    message = f"{name} does not declare what it really {verb}: see {region_name(region)}."
                    yield Problem("declared", message, (name,), region)


def in_place(schedule: Schedule) -> Iterator[Problem]:
    """An op reads its own output buffer only where each thread reads the one word that it then writes."""
    for _, op in schedule.ops():
        for field, load in _evaluations(op):
            if load.space == "buffer" and load.name in (getattr(op, "output", None), getattr(op, "ordinals", None)):
                own_word = (field == "result" and not getattr(op, "picks", False)) or getattr(op, "width", 0) == 1
                if not own_word or load.index != IDENTITY:
                    yield Problem("in-place", f"The threads of {op.label} overwrite {load.name} while they read it.")


class _Footprint:
    def __init__(self, op: Op, schedule: Schedule) -> None:
        self.op, self.schedule, self.split_kvs = (
            op,
            schedule,
            schedule.split_kvs() if getattr(op, "partials", None) is not None else {},
        )
        self.loads: dict[str, list[Load]] = defaultdict(list)
        for field, load in _evaluations(op):
            if load.space == "buffer":
                self.loads[field].append(load)
        self.input = _joined(self.touched("input", 0, op.columns)) if isinstance(op, Product) else []

    def touched(self, field: str, start: int, stop: int) -> list[Region]:
        return [run for load in self.loads[field] for run in _runs(load.name, load.index.over(start, stop))]

    def reads(self, task: Task) -> list[Region]:
        op, start, stop = self.op, task.start, task.stop
        if isinstance(op, Choose):
            return [Region(op.picks, 0, 2 * (self.schedule.batch if self.schedule.samples() else self.schedule.sms))]
        if isinstance(op, Sample):
            return [Region(op.picks, 0, 2 * self.schedule.sms), Region(op.ordinals, 0, self.schedule.vocabulary())]
        if start == stop:
            return []
        if isinstance(op, Product) and op.blocks > 1:
            blocks = np.arange(start, stop) // (op.rows // op.blocks)
            own = self.touched("input", blocks[0] * op.columns, (blocks[-1] + 1) * op.columns)
            return own + self.touched("result", start, stop)
        if isinstance(op, Convolution):
            return self.touched("input", start, stop)
        if isinstance(op, Recurrence):
            regions = []
            for head, first, end in _tiles(op, task):
                key = head // (op.shape.heads // op.shape.groups) * op.shape.key_size
                spans = {"value": (first, end)} | dict.fromkeys(("decay", "rate"), (head, head + 1))
                spans |= dict.fromkeys(("query", "key"), (key, key + op.shape.key_size))
                regions += [region for field, span in spans.items() for region in self.touched(field, *span)]
            return regions
        if isinstance(op, Product):
            route = [Region(op.experts.route, op.experts.count, 2 * op.experts.count)] if op.experts else []
            return self.input + self.touched("result", start, stop) + route
        if isinstance(op, Route):
            return self.touched("score", 0, op.size) + self.touched("value", 0, op.size)
        if isinstance(op, Map):
            return self.touched("term", start * op.width, stop * op.width)
        if isinstance(op, SplitKV):
            places, width = np.arange(start, stop) % op.split_items, op.item_heads * op.shape.head_size
            queries = (self.touched("query", run.start * width, run.stop * width) for run in _runs(op.cache, places))
            return _runs(op.cache, places // op.kv_head_items) + [region for own in queries for region in own]
        if not isinstance(op, Attention):
            unhandled(op)
        size, kv_heads = op.shape.head_size, np.arange(start, stop) * op.shape.kv_heads // op.shape.heads
        (cached,) = _runs(op.cache, kv_heads)
        current = [
            r for field in ("key", "value") for r in self.touched(field, cached.start * size, cached.stop * size)
        ]
        return [cached, *current, *self.touched("query", start * size, stop * size), *self.partials(op, start, stop)]

    def partials(self, op: Attention, start: int, stop: int) -> list[Region]:
        if op.partials is None:
            return []
        source = self.split_kvs[op.partials]
        words, count = 2 * source.bundle * (op.shape.head_size + 2), source.split.most * self.schedule.batch
        heads = (k * op.shape.heads for k in range(count))
        return [Region(op.partials, (first + start) * words, (first + stop) * words) for first in heads]

    def writes(self, task: Task) -> list[Region]:
        op, start, stop = self.op, task.start, task.stop
        if isinstance(op, Product) and op.picks:
            tokens = np.arange(start, stop)
            if op.exchange:
                owns = np.arange(self.schedule.ranks)[:, None] * op.rows
                tokens = (every := np.minimum(owns, op.vocabulary - op.rows) + tokens)[every >= owns]
            ordinals = [] if op.ordinals is None else _runs(op.ordinals, tokens)
            return [Region(op.output, 2 * task.sm, 2 * task.sm + 2), *ordinals]
        if isinstance(op, Sample):
            return [Region(op.output, 2 * start, 2 * stop)]
        if isinstance(op, Choose):
            return []
        if isinstance(op, Route):
            return [Region(op.output, 0, 2 * op.count)]
        if isinstance(op, SplitKV):
            return [Region(op.output, start * op.item_words, stop * op.item_words)]
        if isinstance(op, Attention):
            size, group, heads = op.shape.head_size, op.shape.heads // op.shape.kv_heads, np.arange(start, stop)
            return [Region(op.output, start * size, stop * size), *_runs(op.cache, heads[heads % group == 0] // group)]
        if isinstance(op, Recurrence):
            return [Region(op.output, first, end) for _, first, end in _tiles(op, task)]
        if isinstance(op, Product | Convolution | Map):
            return [Region(op.output, start, stop)]
        unhandled(op)


def _tiles(op: Recurrence, task: Task) -> Iterator[tuple[int, int, int]]:
    """The head of each of a task's tiles, and its range of the values."""
    size = op.shape.value_size
    for head, part in (divmod(tile, -(-size // TILE_COLUMNS)) for tile in range(task.start, task.stop)):
        yield head, head * size + part * TILE_COLUMNS, head * size + min(size, (part + 1) * TILE_COLUMNS)


def _runs(buffer: str, words: Ints) -> list[Region]:
    words = np.sort(words)
    gaps = np.flatnonzero(words[1:] > words[:-1] + 1)
    starts, lasts = words[:1].tolist() + words[gaps + 1].tolist(), words[gaps].tolist() + words[-1:].tolist()
    return [Region(buffer, start, last + 1) for start, last in zip(starts, lasts, strict=True)]


def _joined(regions: list[Region]) -> list[Region]:
    joined: list[Region] = []
    for region in sorted(regions, key=lambda r: (r.buffer, r.start)):
        if joined and joined[-1].buffer == region.buffer and region.start <= joined[-1].stop:
            joined[-1] = Region(region.buffer, joined[-1].start, max(region.stop, joined[-1].stop))
        else:
            joined.append(region)
    return joined
