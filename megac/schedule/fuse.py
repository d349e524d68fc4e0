"""Fuse the op graph into ops, and sort the ops into phases.

Here an op's output is named after its node, and its weights after the model's parameters.
"""

from functools import reduce
from itertools import takewhile

import numpy as np

from megac.errors import UnsupportedModelError
from megac.ir import block
from megac.ir.expr import Apply, Const, Dot, Expr, Load, Select, Total, loads, rewrite, totals
from megac.ir.graph import ITEM_BYTES, Constant, Elementwise, Graph, Heads, Join, MatVec, Source, Sum, View
from megac.ir.index import Index, Ints, Mask, fit
from megac.ir.ops import Attention, Choose, Map, Op, Product, operands
from megac.schedule.cuts import stored_nodes


def fuse(graph: Graph, sms: int, scale_after: bool = True) -> list[list[Op]]:
    """Each op goes into the first phase that follows its inputs and has an SM to spare."""
    stored = stored_nodes(graph)
    phases: list[list[Op]] = []
    ready: dict[str, int] = {}
    for root in stored:
        op = _Inliner(graph, stored, root, scale_after).op()
        place = max((ready[load.name] for load in operands(op) if load.space == "buffer"), default=0)
        while place < len(phases) and len(phases[place]) >= sms:
            place += 1
        if place == len(phases):
            phases.append([])
        phases[place].append(op)
        ready[op.output] = place + 1
    head = phases[-1][-1]
    if not isinstance(head, Product):
        raise _refusal(head.label, "makes the logits by more than elementwise work on a matrix product")
    return [*phases, [Choose("choose", head.output)]]


def _refusal(module: str, cause: str) -> UnsupportedModelError:
    return UnsupportedModelError(f"{module} {cause}, which megac cannot lower. Run it with transformers instead.")


class _Inliner:
    """Builds the op of one stored node, pushing index maps down to the loads."""

    def __init__(self, graph: Graph, stored: dict[int, tuple[int, ...]], root: int, scale_after: bool) -> None:
        self.graph, self.stored, self.root, self.scale_after = graph, stored, root, scale_after
        self.node = graph.nodes[root]

    def op(self) -> Product | Attention | Map:
        node, output = self.node, f"node{self.root}"
        if self.stored[self.root]:
            return self.product(output)
        match node.operation:
            case Heads(head_size=size) if size % 8 or size > block.MAX_HEAD_SIZE:
                raise _refusal(node.module, f"has heads of size {size}, not a multiple of 8 up to 256")
            case Heads() as shape:
                query, key, value = map(self.whole, node.args)
                return Attention(node.module, query, key, value, shape, f"cache{self.root}", output)
            case Sum(width):
                return Map(node.module, self.whole(node.args[0]), node.size, width, output)
        return Map(node.module, self.whole(self.root), node.size, 1, output)

    def product(self, output: str) -> Product:
        dots = [self.graph.nodes[place] for place in self.stored[self.root]]
        matrices = tuple(dot.operation.weight for dot in dots if isinstance(dot.operation, MatVec))
        label = _common_module(dots[0].module, dots[-1].module)
        parameter = self.graph.parameters[matrices[0]]
        rows, columns = parameter.shape
        if columns * ITEM_BYTES[parameter.dtype] % block.ROW_ALIGNMENT:
            raise _refusal(label, f"has rows of {columns} {parameter.dtype} weights, not a multiple of 16 bytes")
        x, result = self.whole(dots[0].args[0]), self.whole(self.root)
        if self.scale_after:
            x, result = _scale_after(x, result)
        return Product(label, x, matrices, rows, columns, result, output, self.root == len(self.graph.nodes) - 1)

    def whole(self, place: int) -> Expr:
        size = self.graph.nodes[place].size
        return self.inline(place, np.arange(size), np.ones(size, bool))

    def inline(self, place: int, ids: Ints, care: Mask) -> Expr:
        """The expression for elements `ids` of a node. Where `care` is false, any value will do."""
        node = self.graph.nodes[place]
        if place in self.stored[self.root]:
            return Dot(self.stored[self.root].index(place))
        if place in self.stored and place != self.root:
            return Load("buffer", f"node{place}", self.fit(ids, care, node.size))
        match node.operation:
            case Constant(value):
                return Const(value)
            case Source(space, name):
                return Load(space, name, self.fit(ids, care, node.size))
            case Elementwise(function):
                built = {arg: self.inline(arg, ids, care) for arg in set(node.args)}
                return Apply(function, tuple(built[arg] for arg in node.args))
            case View(index):
                return self.inline(node.args[0], index.at(ids), care)
            case Sum():
                return Total((self.whole(node.args[0]),))
            case Join(index, bound):
                places = index.at(ids)
                sides = zip(node.args, (care & (places < bound), care & (places >= bound)), strict=True)
                args = tuple(self.inline(arg, ids, side) for arg, side in sides if side.any())
                return args[0] if len(args) == 1 else Select(self.fit(places, care, None), bound, args)
        raise AssertionError(f"node {place} is neither stored nor part of an epilogue")

    def fit(self, ids: Ints, care: Mask, size: int | None) -> Index:
        index = fit(ids, care, size)
        if index is None:
            raise _refusal(self.node.module, "takes elements in an irregular order")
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
