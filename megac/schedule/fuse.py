"""Fuse the op graph into ops, and sort the ops into phases.

Here an op's output is named after its node, and its weights after the model's parameters.
"""

from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import takewhile
from math import prod

import numpy as np

from megac.errors import UnsupportedModelError
from megac.ir import block
from megac.ir.expr import Apply, Const, Dot, Expr, Load, Lookup, Select, Total, loads, rewrite, totals
from megac.ir.graph import (
    Constant,
    Conv,
    Delta,
    Elementwise,
    Graph,
    Heads,
    Join,
    MatVec,
    Node,
    Rows,
    Source,
    Sum,
    Top,
    View,
)
from megac.ir.index import Index, Ints, Mask, fit
from megac.ir.ops import (
    Attention,
    Choose,
    Convolution,
    Exchange,
    Experts,
    Map,
    Op,
    Product,
    Recurrence,
    Recurrent,
    Route,
    Work,
    buffers_read,
)
from megac.schedule.cuts import node_depths, stored_nodes


def fuse(graph: Graph, sms: int, decoding: bool = True) -> list[list[Op]]:
    """Each op goes into the first phase that follows its inputs and has an SM to spare.

    `decoding` repeats work in several ops, and reorders it, where that saves a wait.
    """
    phases: list[list[Op]] = []
    ready: dict[str, int] = {}
    for op in _ops(graph, decoding):
        place = max((ready[name] for name in buffers_read(op)), default=0)
        while place < len(phases) and len(phases[place]) >= sms:
            place += 1
        if place == len(phases):
            phases.append([])
        phases[place].append(op)
        ready[op.output] = place + 1
    head = phases[-1][-1]
    if not isinstance(head, Product) or head.experts or head.blocks > 1 or (graph.exports and len(phases[-1]) > 1):
        raise _refusal(head.label, "makes the logits by more than elementwise work on a matrix product")
    return [*phases, [Choose("choose", head.output)]]


def _ops(graph: Graph, decoding: bool) -> list[Work]:
    """The ops that the logits need. Where index maps compose to no short one, each gets a phase of its own."""
    depths, forced = node_depths(graph), set(graph.exports) and set(graph.exports) - stored_nodes(graph, set()).keys()
    forced |= _rotated_beside_latents(graph) if decoding else set()
    while True:
        stored, ops = stored_nodes(graph, forced), []
        needed = {f"node{root}" for root in (*graph.exports, len(graph.nodes) - 1)}
        for root in reversed(stored):
            if f"node{root}" in needed:
                inliner = _Inliner(graph, stored, forced, depths, root, decoding)
                try:
                    ops.append(_exporting(inliner.op(), root, graph))
                except _Irregular:
                    if inliner.moves <= forced:
                        raise _refusal(inliner.node.module, "takes elements in an irregular order") from None
                    forced |= inliner.moves
                    break
                if (
                    decoding
                    and _is_interleaved(ops[-1])
                    and (vector := graph.nodes[stored[root][0]].args[0]) not in forced
                ):
                    forced.add(vector)
                    break
                needed.update(buffers_read(ops[-1]))
        else:
            return _with_offsets(ops[::-1])


def _is_interleaved(op: Work) -> bool:
    """Whether it takes experts' gates and ups in turn. Every SM would load those word by word, so a map is quicker."""
    strides = (load.index.terms for load in loads(op.input)) if isinstance(op, Product) and op.experts else ()
    return any((1, 2) in terms for terms in strides)


def _rotated_beside_latents(graph: Graph) -> set[int]:
    """The short end of each absorbed query. Inlined, its RoPE would load operands for all the elements of the head."""
    nodes = graph.nodes
    queries = (nodes[node.args[0]] for node in nodes if isinstance(node.operation, Heads) and node.operation.latent)
    ends = (nodes[query.args[1]] for query in queries if isinstance(query.operation, Join))
    return {end.args[0] for end in ends if isinstance(end.operation, View)}


def _with_offsets(ops: list[Work]) -> list[Work]:
    """The recurrent state is laid out in the model's order, so every schedule and the prefill agree on it."""
    end = 0
    for place, op in enumerate(ops):
        if isinstance(op, Recurrent):
            ops[place], end = replace(op, offsets=(end,)), end + block.recurrent_words(op)
    return ops


def _exporting(op: Work, root: int, graph: Graph) -> Work:
    if root not in graph.exports:
        return op
    if graph.exports.count(root) > 1 or not isinstance(op, Product | Map):
        raise _refusal(op.label, "gives a hidden state that a drafter reads twice, or that is no layer's result")
    return replace(op, exports=(sum(graph.nodes[n].size for n in graph.exports[: graph.exports.index(root)]),))


def _refusal(module: str, cause: str) -> UnsupportedModelError:
    return UnsupportedModelError(f"{module} {cause}, which megac cannot lower. Run it with transformers instead.")


class _Irregular(Exception):
    pass


@dataclass
class _Inliner:
    """Builds the op of one stored node, pushing index maps down to the loads."""

    graph: Graph
    stored: dict[int, tuple[int, ...]]
    forced: set[int]
    depths: list[int]
    root: int
    decoding: bool
    moves: set[int] = field(default_factory=set)  # the views and joins that were inlined

    # While an input that may have totals is built: its depth, and the elements that those run over, or 0.
    # The op computes maps of that depth again, and does not wait for them. Those of depth 0 start the loop.
    depth: int = 0
    span: int = 0

    @property
    def node(self) -> Node:
        return self.graph.nodes[self.root]

    def op(self) -> Work:
        node, output = self.node, f"node{self.root}"
        if self.stored[self.root]:
            return self.product(output)
        match node.operation:
            case Heads(head_size=size) if size > block.MAX_HEAD_SIZE:
                raise _refusal(node.module, f"has heads of size {size}, above {block.MAX_HEAD_SIZE}")
            case Heads() as shape:
                query, key, value = (self.input(arg, shape.head_size) for arg in node.args[:3])
                sink = self.fixed(node.args[3], "sinks") if node.args[3:] else None
                # Layers with the very same keys and values name one cache.
                cache = "cache{}_{}".format(*node.args[1:3])
                return Attention(node.module, query, key, value, shape, cache, output, sink=sink)
            case Conv(taps):
                weights = self.fixed(node.args[1], "taps")
                return Convolution(node.module, self.whole(node.args[0]), weights, node.size, taps, output, ())
            case Delta() as rule:
                query, key = (self.input(arg, rule.key_size) for arg in node.args[:2])
                value, decay, rate = (self.input(arg, 0) for arg in node.args[2:])
                return Recurrence(node.module, query, key, value, decay, rate, rule, output, ())
            case Top(count, softmax):
                size, (score, *values) = self.graph.nodes[node.args[0]].size, map(self.whole, node.args)
                return Route(node.module, score, size, count, softmax, output, *values)
            case Sum(width, reduced):
                exchange = Exchange() if reduced else None
                return Map(node.module, self.whole(node.args[0]), node.size, width, output, exchange=exchange)
        return Map(node.module, self.whole(self.root), node.size, 1, output)

    def product(self, output: str) -> Product:
        nodes = self.graph.nodes
        dots = [nodes[place] for place in self.stored[self.root]]
        matrices = [dot.operation for dot in dots if isinstance(dot.operation, MatVec)]
        vector, *route = dots[0].args
        blocks, result = matrices[0].blocks, self.whole(self.root)
        x = self.input(vector, nodes[vector].size if blocks == 1 else 0)
        picks, reduced = self.root == len(nodes) - 1, matrices[0].reduced
        if self.decoding and not reduced:  # where each rank has a scale of its own
            x, result = _scale_after(x, result)
        axis, firsts = matrices[0].stack, tuple(matrix.first_row for matrix in matrices)
        return Product(
            _common_module(dots[0].module, dots[-1].module),
            x,
            tuple(matrix.weight for matrix in matrices),
            dots[0].size,
            nodes[vector].size // blocks,
            result,
            output,
            picks=picks,
            first_rows=firsts if any(firsts) else (),
            experts=Experts(f"node{route[0]}", nodes[route[0]].size // 2, axis) if axis else None,
            blocks=blocks,
            exchange=Exchange() if reduced or (picks and self.graph.vocabulary) else None,
            vocabulary=self.graph.vocabulary * picks,
        )

    def fixed(self, place: int, what: str) -> Expr:
        expr = self.whole(place)
        if any(load.space != "weight" for load in loads(expr)):
            raise _refusal(self.node.module, f"has {what} that change from token to token")
        return expr

    def input(self, place: int, span: int) -> Expr:
        self.depth, self.span = self.depths[place] * self.decoding, span
        expr = self.whole(place)
        self.depth = 0
        return expr

    def whole(self, place: int) -> Expr:
        size = self.graph.nodes[place].size
        return self.inline(place, np.arange(size), np.ones(size, bool))

    def recomputes(self, place: int, ids: Ints, care: Mask) -> bool:
        node = self.graph.nodes[place]
        if not self.depth or self.depths[place] != self.depth or self.stored[place] or place in self.forced:
            return False
        if isinstance(node.operation, Sum):
            runs = (node.operation, node.size * self.span) == (Sum(self.span), len(ids))
            return runs and bool((ids == np.arange(len(ids)) // self.span)[care].all())
        return isinstance(node.operation, Elementwise | Join)

    def inline(self, place: int, ids: Ints, care: Mask) -> Expr:
        """The expression for elements `ids` of a node. Where `care` is false, any value will do."""
        node = self.graph.nodes[place]
        if place in self.stored[self.root]:
            return Dot(self.stored[self.root].index(place))
        if place in self.stored and place != self.root and not self.recomputes(place, ids, care):
            return Load("buffer", f"node{place}", _fit(ids, care, node.size))
        match node.operation:
            case Constant(value):
                return Const(value)
            case Source(space, name):
                return Load(space, name, _fit(ids, care, node.size))
            case Rows(name):
                rows, *others = self.graph.parameters[name].shape
                first = Load("weight", name, _fit(ids % (width := prod(others)), care, width))
                return Lookup(rows, width, (first, self.inline(node.args[0], ids // width, care)))
            case Elementwise(function):
                built = {arg: self.inline(arg, ids, care) for arg in set(node.args)}
                return Apply(function, tuple(built[arg] for arg in node.args))
            case View(index):
                self.moves.add(place)
                return self.inline(node.args[0], index.at(ids), care)
            case Sum():
                return Total((self.whole(node.args[0]),))
            case Join(index, bound):
                self.moves.add(place)
                places = index.at(ids)
                sides = zip(node.args, (care & (places < bound), care & (places >= bound)), strict=True)
                args = tuple(self.inline(arg, ids, side) for arg, side in sides if side.any())
                return args[0] if len(args) == 1 else Select(_fit(places, care, None), bound, args)
        raise AssertionError(f"node {place} is neither stored nor part of an epilogue")


def _fit(ids: Ints, care: Mask, size: int | None) -> Index:
    index = fit(ids, care, size)
    if index is None:
        raise _Irregular
    return index


def _common_module(first: str, second: str) -> str:
    pairs = zip(first.split("."), second.split("."), strict=False)
    return ".".join(part for part, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)) or first


def _scale_after(x: Expr, result: Expr) -> tuple[Expr, Expr]:
    """Move a norm's scale from a product's input to its result, so that the product need not wait for it."""
    factors = _factors(x)
    scales = [factor for factor in factors if totals(factor) and _uniform(factor)]
    rest = [factor for factor in factors if factor not in scales]
    if not scales or not loads(*rest):
        return x, result
    return _times(rest), rewrite(result, lambda leaf: _times([leaf, *scales]) if isinstance(leaf, Dot) else leaf)


def _factors(expr: Expr) -> list[Expr]:
    if isinstance(expr, Apply) and expr.function == "mul":
        return [factor for arg in expr.args for factor in _factors(arg)]
    return [expr]


def _uniform(expr: Expr) -> bool:
    return isinstance(expr, Const | Total) or (isinstance(expr, Apply) and all(map(_uniform, expr.args)))


def _times(factors: list[Expr]) -> Expr:
    return reduce(lambda a, b: Apply("mul", (a, b)), factors)
