"""Test whether a schedule computes what an op graph does, however it was fused and rolled.

Both are evaluated on noise, modulo a prime. Sums and products keep their laws there, so they may be regrouped
freely; every other function is a hash of its arguments. Programs that differ agree about once in a billion.
"""

import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from megac.ir.expr import Apply, Const, Dot, Expr, Load, Lookup, Select, Total
from megac.ir.graph import (
    Axis,
    Constant,
    Conv,
    Delta,
    Elementwise,
    Graph,
    Heads,
    Join,
    MatVec,
    Rows,
    Source,
    Sum,
    Top,
    View,
)
from megac.ir.index import Ints
from megac.ir.ops import (
    Attention,
    Choose,
    Convolution,
    Map,
    Product,
    Recurrence,
    Route,
    Sample,
    SplitKV,
    cache_layer,
    formulas,
    unhandled,
)
from megac.ir.schedule import Schedule, program_order
from megac.validator.form import domain

_PRIME = 2**31 - 1


def _noise(key: object, *args: Ints) -> Ints:
    x = np.full(1, zlib.crc32(repr(key).encode()), np.uint64)
    for arg in args:
        x = (x ^ x >> 29) * 0xBF58476D1CE4E5B9 + arg.astype(np.uint64)
        x = (x ^ x >> 32) * 0x94D049BB133111EB
    return ((x ^ x >> 31) % _PRIME).astype(np.int64)


def _sums(x: Ints, width: int) -> Ints:
    return x.reshape(-1, width).sum(1) % _PRIME


def _apply(function: str, *args: Ints) -> Ints:
    exact = {"add": np.add, "mul": np.multiply}.get(function)
    return exact(*args) % _PRIME if exact else _noise(function, *args)


def _opaque(key: object, size: int, *args: Ints) -> Ints:
    """Each element depends on all of every argument."""
    return _noise(key, np.arange(size), *(_sums(_noise(k, np.arange(len(x)), x), len(x)) for k, x in enumerate(args)))


def _multiply(weight: str, first: int, rows: int, x: Ints, axis: Axis | None, route: Ints | None) -> Ints:
    """A matrix has rank one, and an expert is a multiple of it."""
    factors = np.ones(1, np.int64) if route is None else _noise(weight, route[len(route) // 2 :])
    pieces = x.reshape(len(factors) if axis == "columns" else 1, -1)
    dots = (pieces * _noise((weight, "in"), np.arange(pieces.shape[1])) % _PRIME).sum(1) % _PRIME * factors % _PRIME
    dots = dots if axis == "rows" else _sums(dots, len(dots))
    return np.outer(dots, _noise((weight, "out"), first + np.arange(rows // len(dots)))).flatten() % _PRIME


def _in_blocks(weight: str, first: int, rows: int, x: Ints, blocks: int, *experts: Any) -> Ints:
    own = rows // blocks
    return np.concatenate(
        [_multiply(weight, first + k * own, own, x, *experts) for k, x in enumerate(np.split(x, blocks))]
    )


def _reduced(x: Ints, reduced: object) -> Ints:
    """The other ranks' share is some multiple of this one's."""
    return x * _noise("ranks") % _PRIME if reduced else x


def of_graph(graph: Graph) -> list[int]:
    values: list[Ints] = []
    attentions = 0
    for node in graph.nodes:
        args, places = [values[arg] for arg in node.args], np.arange(node.size)
        match node.operation:
            case Constant(number):
                value = _noise(number, 0 * places)
            case Source(space, name):
                value = _noise((space, name), places)
            case Rows(name):
                width = node.size // len(args[0])
                value = _noise(
                    (graph.parameters[name].shape[0], width),
                    _noise(("weight", name), places % width),
                    args[0].repeat(width),
                )
            case Elementwise(function):
                value = _apply(function, *args)
            case View(index):
                value = args[0].take(index.at(places), mode="clip")
            case Join(index, bound):
                value = np.where(index.at(places) < bound, args[0], args[1])
            case Sum(width, reduced):
                value = _reduced(_sums(args[0], width), reduced)
            case Conv() | Delta() as rule:
                value = _opaque(rule, node.size, *args)
            case MatVec(weight, first, axis, blocks, reduced):
                value = _in_blocks(weight, first, node.size, args[0], blocks, axis, args[1] if axis else None)
                value = _reduced(value, reduced)
            case Top(count, softmax):
                value = _opaque((count, softmax), node.size, *args)
            case Heads() as shape:
                value, attentions = _opaque((shape, attentions), node.size, *args), attentions + 1
        values.append(value)
    return [*values[-1].tolist(), graph.vocabulary]


def of_schedule(schedule: Schedule) -> list[int]:
    """The schedule must be certified."""
    buffers = {buffer.name: np.zeros(buffer.size, np.int64) for buffer in schedule.arena.buffers}
    tensors = {weight.name: weight.tensors for weight in schedule.weights}
    passes = {table.name: table.passes for table in schedule.tables}
    phases, attentions, logits = schedule.phases(), 0, list[int]()
    appended: dict[tuple[str, int], Ints] = {}

    def load(layer: int, leaf: Load, places: Ints) -> Ints:
        if leaf.space == "buffer":
            return buffers[leaf.name][places + (leaf.shifts[layer] if leaf.shifts else 0)]
        names = passes[leaf.name] if leaf.space == "table" else tensors[leaf.name]
        return _noise((leaf.space, names[layer] if names else leaf.name), places)

    for place, layer in program_order(schedule.stages):
        evaluate = partial(_evaluate, partial(load, layer))
        for op in phases[place].ops:
            if isinstance(op, Product):
                x = evaluate(op.input, op.columns * op.blocks, op.columns)
                axis, route = (
                    (op.experts.axis, buffers[op.experts.route][: 2 * op.experts.count]) if op.experts else (None, None)
                )
                dots = [_in_blocks(tensors[m][layer], k, op.rows, x, op.blocks, axis, route) for m, k in op.starts()]
                dots = [_reduced(dot, op.exchange and not op.picks) for dot in dots]
                value = evaluate(op.result, op.rows, op.columns, dots)
                if op.picks:
                    logits = [*value.tolist(), op.vocabulary]
                    continue
            elif isinstance(op, Attention):
                args = [evaluate(expr, domain(op, field), op.shape.head_size) for field, expr in formulas(op).items()]
                value, attentions = _opaque((op.shape_in(layer), attentions), len(args[0]), *args), attentions + 1
                own = _opaque("appended", 1, *args[1:3])  # passes that share a layer of the cache must append alike
                value = (value + own - appended.setdefault((op.cache, cache_layer(op, layer)), own)) % _PRIME
                if op.partials is not None:  # they must come from this very query
                    value = (value + buffers[op.partials][0] - _opaque("query", 1, args[0])) % _PRIME
            elif isinstance(op, SplitKV):
                value = _opaque("query", 1, evaluate(op.query, op.shape.heads * op.shape.head_size, op.shape.head_size))
            elif isinstance(op, Convolution):
                args = [evaluate(expr, domain(op, field), 0) for field, expr in formulas(op).items()]
                value = _opaque(Conv(op.taps), op.channels, *args)
            elif isinstance(op, Recurrence):
                args = [evaluate(expr, domain(op, field), op.shape.key_size) for field, expr in formulas(op).items()]
                value = _opaque(op.shape, len(args[2]), *args)
            elif isinstance(op, Map):
                value = _reduced(_sums(evaluate(op.term, op.size * op.width, 0), op.width), op.exchange)
            elif isinstance(op, Route):
                args = [evaluate(expr, op.size, 0) for expr in formulas(op).values()]
                value = _opaque((op.count, op.softmax), 2 * op.count, *args)
            elif isinstance(op, Sample | Choose):  # the validator's rule `ending` covers these
                continue
            else:
                unhandled(op)
            buffers[op.output][: len(value)] = value
    return logits


def _evaluate(
    load: Callable[[Load, Ints], Ints], expr: Expr, size: int, span: int, dots: list[Ints] | None = None
) -> Ints:
    """Totals run over each `span` elements; in a result, which has `dots`, over one such run."""
    places = np.arange(size)
    match expr:
        case Const(number):
            return _noise(number, 0 * places)
        case Load():
            return load(expr, expr.index.at(places))
        case Dot(matrix):
            return (dots or [])[matrix]
        case Total(args):
            sums = _sums(_evaluate(load, args[0], span if dots else size, span), span)
            return sums.repeat(size // len(sums))
    values = [_evaluate(load, arg, size, span, dots) for arg in expr.args]
    if isinstance(expr, Select):
        return np.where(expr.index.at(places) < expr.bound, values[0], values[1])
    if isinstance(expr, Lookup):
        return _noise((expr.rows, expr.width), *values)
    assert isinstance(expr, Apply)
    return _apply(expr.function, *values)
