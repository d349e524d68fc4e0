"""Roll repeated layers into one loop, and give the loop's buffers, weights and caches their names."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from networkx.utils import UnionFind

from megac.ir.expr import Const, Dot, Expr, Load, loads, rewrite
from megac.ir.graph import STATE_TABLES, Graph
from megac.ir.index import IDENTITY
from megac.ir.ops import (
    Attention,
    Choose,
    Convolution,
    Map,
    Op,
    Product,
    Recurrence,
    Recurrent,
    Route,
    Sample,
    SplitKV,
    Work,
    formulas,
    operands,
    unhandled,
)
from megac.ir.schedule import Table, Weight
from megac.schedule.loops import Passes, candidates

Phases = list[list[Op]]
_Name = tuple[str, str]  # "buffer", "weight", "table" or "cache", and a name of that kind


_Versions = list[list[list[Op]]]  # of a stage: by pass, then by phase

_LEAST_SLICES = 3  # of a buffer, that the layers must take before they count as one load


@dataclass(frozen=True)
class Loop:
    repeat: int
    phases: Phases
    skips: dict[int, tuple[int, ...]]  # the passes that each phase skips, by its place


@dataclass(frozen=True)
class Program:
    """The ops of a step, before they are placed on SMs."""

    stages: list[Loop]
    weights: tuple[Weight, ...]
    tables: tuple[Table, ...]


def roll(phases: Phases, graph: Graph, skips: bool = False) -> Program:
    """Take the loop that saves the most phases and whose passes can share buffers."""
    shapes: dict[object, int] = {}
    slices = _slices(phases) if skips else [set() for _ in phases]
    forms = (tuple(_shape(op, graph, own) for op in phase) for phase, own in zip(phases, slices, strict=True))
    keys = [shapes.setdefault(form, len(shapes)) for form in forms]
    for stages in candidates(keys, skips):
        versions = [_filled(passes, phases) for passes in stages]
        buffers = _share_buffers(versions)
        if _keeps_values(phases, buffers) and not any(_writes_sliced(own, buffers) for own in versions):
            return _name(stages, versions, buffers, graph)
    raise AssertionError("an unrolled program shares no buffers")


def _filled(passes: Passes, phases: Phases) -> _Versions:
    """Where a phase skips a pass, its last run stands in, or else its first."""
    last = [next(place for place in column if place is not None) for column in zip(*passes, strict=True)]
    versions = []
    for own in passes:
        last = [before if place is None else place for before, place in zip(last, own, strict=True)]
        versions.append([phases[place] for place in last])
    return versions


def _slices(phases: Phases) -> list[set[Load]]:
    """Each phase's loads from a buffer of which many phases take one slice, as layers do of their own embeddings."""
    offsets: dict[str, set[int]] = defaultdict(set)
    lone = []
    for phase in phases:
        loaded = {load for op in phase for load in operands(op) if load.space == "buffer"}
        counts = Counter(load.name for load in loaded)
        lone.append({load for load in loaded if counts[load.name] == 1 and load.index.top is None})
        for load in lone[-1]:
            offsets[load.name].add(load.index.offset)
    return [{load for load in own if len(offsets[load.name]) >= _LEAST_SLICES} for own in lone]


def _writes_sliced(versions: _Versions, buffers: UnionFind) -> bool:
    """Each pass reads only its own slice of such a buffer, so no pass may write it."""
    shifted = {buffers[load.name] for own in _versions(versions) for load in operands(_with_shifts(own)) if load.shifts}
    return any(buffers[op.output] in shifted for phase in versions[0] for op in phase if isinstance(op, Work))


def _with_shifts(versions: tuple[Op, ...]) -> Op:
    """The first version, whose loads follow those of the others."""
    by_load = zip(*map(operands, versions), strict=True)
    offsets = {own[0]: [load.index.offset for load in own] for own in by_load}

    def leaf(expr: Const | Load | Dot) -> Expr:
        if not isinstance(expr, Load) or len(set(own := offsets[expr])) == 1:
            return expr
        return replace(expr, index=replace(expr.index, offset=min(own)), shifts=tuple(n - min(own) for n in own))

    return _rewritten(versions[0], leaf)


def _rewritten(op: Op, leaf: Callable[[Const | Load | Dot], Expr]) -> Op:
    changes: dict = {field: rewrite(expr, leaf) for field, expr in formulas(op).items()}
    return replace(op, **changes)


def _rename(op: Op, new: Callable[[str, str], str]) -> Op:
    """Apply `new(kind, name)` to each buffer, weight, table and cache that the op names, in a fixed order."""

    def leaf(expr: Const | Load | Dot) -> Expr:
        if not isinstance(expr, Load):
            return expr
        return replace(expr, name=new("weight" if expr.space == "embedding" else expr.space, expr.name))

    if isinstance(op, Choose):
        return replace(op, picks=new("buffer", op.picks))
    changes: dict = {field: rewrite(expr, leaf) for field, expr in formulas(op).items()}
    if isinstance(op, Product):
        changes["matrices"] = tuple(new("weight", name) for name in op.matrices)
        changes["experts"] = op.experts and replace(op.experts, route=new("buffer", op.experts.route))
    if isinstance(op, Attention):
        changes["cache"] = new("cache", op.cache)
    return replace(op, **changes, output=new("buffer", op.output))


def _numbered(op: Op) -> tuple[Op, list[_Name]]:
    """The op with its names replaced by numbers, and those names."""
    names: dict[_Name, int] = {}
    return _rename(op, lambda kind, name: str(names.setdefault((kind, name), len(names)))), list(names)


def _shape(op: Op, graph: Graph, slices: set[Load]) -> object:
    """Equal for two ops that can share code. Their windows, exports, offsets and slices may differ."""

    def unsliced(expr: Const | Load | Dot) -> Expr:
        return replace(expr, index=replace(expr.index, offset=0)) if isinstance(expr, Load) and expr in slices else expr

    numbered, names = _numbered(_rewritten(op, unsliced) if slices else op)
    if isinstance(numbered, Attention):
        numbered = replace(numbered, shape=replace(numbered.shape, window=0))
    if isinstance(numbered, Product | Map):
        numbered = replace(numbered, exports=())
    if isinstance(numbered, Recurrent):
        numbered = replace(numbered, offsets=())
    forms: dict[str, Mapping[str, object]] = {"weight": graph.parameters, "table": graph.tables}
    return replace(numbered, label=""), tuple(forms[kind][name] for kind, name in names if kind in forms)


def _versions(passes: _Versions) -> Iterator[tuple[Op, ...]]:
    """Each op of a stage, as it is in every pass."""
    return zip(*([op for phase in phases for op in phase] for phases in passes), strict=True)


def _named(versions: tuple[Op, ...]) -> Iterator[tuple[str, tuple[str, ...]]]:
    """For each thing that an op names: its kind, and its name in every pass."""
    for named in zip(*(_numbered(op)[1] for op in versions), strict=True):
        yield named[0][0], tuple(name for _, name in named)


def _share_buffers(stages: list[_Versions]) -> UnionFind:
    buffers = UnionFind()
    for passes in stages:
        for versions in _versions(passes):
            for kind, names in _named(versions):
                if kind == "buffer":
                    buffers.union(*names)
    return buffers


def _keeps_values(phases: Phases, buffers: UnionFind) -> bool:
    """Whether every value is still in its buffer when it is read."""
    holds: dict[str, str] = {}
    sizes: dict[str, int] = {}
    for phase in phases[:-1]:
        writers = {buffers[op.output]: op for op in phase if not isinstance(op, SplitKV | Sample | Choose)}
        if len(writers) < len(phase):
            return False
        for op in phase:
            for load in (load for load in operands(op) if load.space == "buffer"):
                writer = writers.get(buffers[load.name])
                if holds[buffers[load.name]] != load.name or (writer and not (writer is op and _in_place(op, load))):
                    return False
            route = op.experts.route if isinstance(op, Product) and op.experts else None
            if route and (holds[buffers[route]] != route or buffers[route] in writers):
                return False
        for buffer, op in writers.items():
            holds[buffer] = op.output
            if sizes.setdefault(buffer, output_size(op)) != output_size(op):
                return False
    return True


def _in_place(op: Op, load: Load) -> bool:
    """A thread may overwrite the one word that it has read itself."""
    if isinstance(op, Product):
        staged = loads(op.input) + [x for x in loads(op.result) if x not in loads(op.result, into_totals=False)]
        return load.index == IDENTITY and load not in staged
    return isinstance(op, Map) and op.width == 1 and load.index == IDENTITY


def output_size(op: Work) -> int:
    match op:
        case Product():
            return op.rows
        case Attention():
            return op.shape.heads * op.shape.head_size
        case Convolution():
            return op.channels
        case Recurrence():
            return op.shape.heads * op.shape.value_size
        case Map():
            return op.size
        case Route():
            return 2 * op.count
        case _:
            unhandled(op)


def _with_passes(versions: tuple[Op, ...], skips: tuple[int, ...]) -> Op:
    """The first version, with all but the names that differs from pass to pass."""
    op = _with_shifts(versions)
    if isinstance(op, Attention):
        alike = [version for version in versions if isinstance(version, Attention)]
        windows, caches = tuple(own.shape.window for own in alike), list(dict.fromkeys(own.cache for own in alike))
        layers = tuple(caches.index(own.cache) for own in alike) if len(caches) < len(alike) else ()
        return replace(op, windows=windows if len(set(windows)) > 1 else (), layers=layers)
    if isinstance(op, Recurrent):
        return replace(op, offsets=tuple(own.offsets[0] for own in versions if isinstance(own, Recurrent)))
    if isinstance(op, Product | Map):
        starts = ((*own.exports, -1)[0] for own in versions if isinstance(own, Product | Map))
        exports = tuple(-1 if layer in skips else start for layer, start in enumerate(starts))
        return replace(op, exports=exports if max(exports) >= 0 else ())
    return op


def _name(stages: list[Passes], filled: list[_Versions], buffers: UnionFind, graph: Graph) -> Program:
    weights: dict[tuple[int, tuple[str, ...]], Weight] = {}
    tables: dict[tuple[str, ...], Table] = {
        (name,): Table(name, width, states=STATE_TABLES.get(name)) for name, width in graph.tables.items()
    }
    chosen: dict[str, str] = {}

    def unique(value: str, wish: str) -> str:
        if value not in chosen:
            chosen[value] = wish if wish not in chosen.values() else f"{wish}#{len(chosen)}"
        return chosen[value]

    def roll_op(stage: int, versions: tuple[Op, ...], skips: tuple[int, ...]) -> Op:
        op = _with_passes(versions, skips)
        label = op.label if len(versions) == 1 else re.sub(r"\.\d+(?=\.|$)", ".*", op.label, count=1)
        new: dict[_Name, str] = {}
        for kind, names in _named(versions):
            if kind == "weight":
                parameter = graph.parameters[names[0]]
                weight = Weight(
                    f"weight{len(weights)}", names, parameter.shape, parameter.dtype, format=parameter.format
                )
                new[kind, names[0]] = weights.setdefault((stage, names), weight).name
            elif kind == "table":
                table = Table(f"table{len(tables)}", graph.tables[names[0]], names)
                new[kind, names[0]] = tables.setdefault(names if len(set(names)) > 1 else names[:1], table).name
            elif kind == "buffer":
                new[kind, names[0]] = unique(buffers[names[0]], label)
            elif isinstance(op, Attention):
                new[kind, names[0]] = unique(f"{op.output}:kv", f"{label}:kv")
        return replace(_rename(op, lambda kind, name: new[kind, name]), label=label)

    rolled = []
    for stage, (passes, versions) in enumerate(zip(stages, filled, strict=True)):
        skips = [tuple(k for k, place in enumerate(column) if place is None) for column in zip(*passes, strict=True)]
        each = _versions(versions)
        body = [[roll_op(stage, next(each), own) for _ in phase] for phase, own in zip(versions[0], skips, strict=True)]
        rolled.append(Loop(len(passes), body, dict(enumerate(skips))))
    return Program(rolled, tuple(weights.values()), tuple(tables.values()))
