"""Tensor parallel: turn an op graph into the one that every rank runs on its own share of the weights.

Nothing here knows a layer. Any product may be split by columns, and any sum by terms, if the ranks then add up their
results; the head is split by rows. Each such *split* wants other elements of its input on each rank. Those wants go
back through the graph as far as the products that make them, which are then split by rows:

    gate, up --- rows --> SiLU, times --- elements --> down --- columns, reduced --> the residual, whole on every rank
    q, k, v ---- rows --> RoPE, attention --- heads --> o ----- columns, reduced --> the same

Two ranks that want one KV head both get it. All ranks run one kernel, so a node's elements must lie alike on all of
them. Where they would not, as when a split wants part of the residual, that split is refused and its work replicated.
"""

from dataclasses import dataclass, field, replace
from math import lcm

import numpy as np

from megac.ir import block
from megac.ir.graph import (
    ITEM_BYTES,
    Constant,
    Conv,
    Delta,
    Elementwise,
    Graph,
    Heads,
    Join,
    MatVec,
    Node,
    Operation,
    Parameter,
    Rows,
    Share,
    Source,
    Sum,
    View,
    weights_read,
)
from megac.ir.index import IDENTITY, Index, Ints, Mask, fit

_TALLEST = 8  # rows for each column. A taller matrix, such as LoRA's second, is not worth an exchange of its results.
_HEAD = -1  # names the head's split. The others are named by their nodes.


def shard(graph: Graph, ranks: int) -> tuple[Graph, dict[str, Share]]:
    """A rank's graph, and what it takes of `graph`'s parameters for each of its own that is not whole."""
    refused: set[int] = set()
    while True:
        attempt = _Attempt(graph, ranks, refused)
        own = attempt.run()
        if not attempt.blamed:
            return own, attempt.shares
        refused |= attempt.blamed


class _Unlike(Exception):
    """The ranks would need different code."""


@dataclass(frozen=True)
class _Want:
    """Elements of a node, in the order in which they are used. The ids are [ranks, count], or None for all."""

    node: int
    ids: Ints | None = None
    care: Mask | None = None  # the places at which the value matters, if not all
    zeros: tuple[int, int] | None = None  # each run of so many elements is to be padded to so many


@dataclass(frozen=True)
class _Part:
    """What a rank computes of a node."""

    operation: Operation
    args: list[_Want]
    ids: Ints | None = None  # in rising order
    splits: frozenset[int] = frozenset()  # that it serves


@dataclass
class _Attempt:
    graph: Graph
    ranks: int
    refused: set[int]
    blamed: set[int] = field(default_factory=set)
    shares: dict[str, Share] = field(default_factory=dict)
    parameters: dict[str, Parameter] = field(default_factory=dict)
    parts: dict[int, _Part] = field(default_factory=dict)
    nodes: list[Node] = field(default_factory=list)  # the rank's
    places: dict[object, int] = field(default_factory=dict)  # in those, by a node's contents or by its old place

    def run(self) -> Graph:
        graph, last = self.graph, len(self.graph.nodes) - 1
        size = graph.nodes[last].size
        gathers = _HEAD not in self.refused and size >= self.ranks
        logits = _Want(last, self.windows(size, -(-size // self.ranks)) if gathers else None)
        self.plan(_Part(Constant(0), [logits, *map(_Want, graph.exports)], splits=frozenset([_HEAD] * gathers)))
        for place, part in sorted(self.parts.items()):
            node, args = graph.nodes[place], tuple(self.taken(want, part.splits) for want in part.args)
            count = node.size if part.ids is None else part.ids.shape[1]
            self.places[place] = self.add(part.operation, args, count, node.module)
        exports = tuple(self.taken(_Want(place), frozenset()) for place in graph.exports)
        known = graph.parameters | self.parameters
        used = {name: known[name] for name in weights_read(self.nodes)}
        return Graph(tuple(self.nodes), used, graph.tables, {}, exports, self.ranks, size * gathers)

    def windows(self, size: int, width: int) -> Ints:
        """Where the ranks do not divide the size, the last ones repeat some of the one before."""
        return np.minimum(np.arange(self.ranks) * width, size - width)[:, None] + np.arange(width)

    # From the logits back

    def plan(self, results: _Part) -> None:
        wanted: dict[int, tuple[Mask, set[int]]] = {}

        def note(part: _Part) -> None:
            for want in part.args:
                base, ids = self.behind_views(want)
                node = self.graph.nodes[base]
                if not isinstance(node.operation, Constant):
                    mask, splits = wanted.setdefault(base, (np.zeros((self.ranks, node.size), bool), set()))
                    mask[np.arange(self.ranks)[:, None], ids if want.care is None else ids[:, want.care]] = True
                    splits |= part.splits

        note(results)
        head = max(place for place, node in enumerate(self.graph.nodes) if isinstance(node.operation, MatVec))
        for place, node in reversed(list(enumerate(self.graph.nodes))):
            if place not in wanted:
                continue
            mask, splits = wanted.pop(place)
            part = _whole(node)
            try:
                if (mask != mask[0]).any():
                    part = replace(
                        self.part_of(node, _stacked([np.flatnonzero(own) for own in mask])), splits=frozenset(splits)
                    )
                elif place not in self.refused and place != head and (reduced := self.reduced(node)):
                    part = replace(reduced, splits=frozenset([place]))
            except _Unlike:
                self.blamed |= splits
            self.parts[place] = part
            note(part)

    def behind_views(self, want: _Want) -> tuple[int, Ints]:
        place, node = want.node, self.graph.nodes[want.node]
        ids = np.arange(node.size)[None] if want.ids is None else want.ids
        while isinstance(node.operation, View):
            ids, place = node.operation.index.at(ids), node.args[0]
            node = self.graph.nodes[place]
        return place, ids

    def reduced(self, node: Node) -> _Part | None:
        """Of a node that every rank needs whole, if each can add a part of it."""
        match node.operation:
            case Sum(width) if not width % self.ranks and width > self.ranks:
                own = width // self.ranks
                terms = _in_each(node.size, width, self.windows(width, own))
                return _Part(Sum(own, reduced=True), [_Want(node.args[0], terms)])
            case MatVec(stack=None | "columns", blocks=1) as product:
                return self.by_columns(node, product)
        return None

    def by_columns(self, node: Node, product: MatVec) -> _Part | None:
        known, x = self.graph.parameters[product.weight], self.graph.nodes[node.args[0]]
        stored, format = known.shape[-1], known.format
        columns = self.unpadded(x, stored)
        step = block.STRIP_BYTES if product.stack or (format and format.codes == "mxfp4") else block.ROW_ALIGNMENT
        step //= 1 if format else ITEM_BYTES[known.dtype]
        group = format.group if format and format.group and not format.ordered else 1
        wide = width = _rounded(-(-columns // self.ranks), lcm(step, group))
        if format and format.ordered:  # A rank has any number of each group's columns, and pads that to smaller groups.
            wide = _rounded(width + (block.GROUPS[1] - 1) * -(-stored // format.group), block.STRIP_BYTES)
            format = replace(format, group=block.GROUPS[1])
        if wide >= columns or columns % group or node.size > _TALLEST * x.size:
            return None
        places = self.windows(columns, width)
        repeated = tuple(min(width, k * width - int(first)) for k, first in enumerate(places[:, 0]))
        own = Parameter((*known.shape[:-1], wide), known.dtype, format)
        weight = self.share(Share(product.weight, "columns", places, repeated), own)
        taken = _Want(node.args[0], _in_each(x.size // stored, stored, places), None, (width, wide))
        return _Part(replace(product, weight=weight, reduced=True), [taken, *map(_Want, node.args[1:])])

    def unpadded(self, x: Node, stored: int) -> int:
        """How many of a matrix's columns its input does not fill with zeros."""
        pads = isinstance(x.operation, Join) and self.graph.nodes[x.args[1]].operation == Constant(0)
        if pads and isinstance(join := x.operation, Join):
            return join.bound if (join.index.over(0, x.size) == np.arange(x.size) % stored).all() else stored
        return stored

    def part_of(self, node: Node, ids: Ints) -> _Part:
        """At least these elements, and all that one op makes together with them."""

        def taking(*each: Ints) -> list[_Want]:
            return [_Want(arg, own) for arg, own in zip(node.args, each, strict=False)]

        match node.operation:
            case Elementwise():
                return _Part(node.operation, taking(ids, ids, ids), ids)
            case Join(index, bound):
                first = _same(index.at(ids) < bound)
                if first.all() or not first.any():
                    return _Part(View(IDENTITY), [_Want(node.args[not first[0]], ids)], ids)
                levels, places = np.unique(index.at(ids[0]), return_inverse=True)
                sides = [_Want(node.args[0], ids, first), _Want(node.args[1], ids, ~first)]
                return _Part(Join(_fitted(places, None), int((levels < bound).sum())), sides, ids)
            case Sum(width):
                return _Part(node.operation, taking(_runs(ids, width)), ids)
            case Conv(taps):
                return _Part(node.operation, taking(ids, _runs(ids, taps)), ids)
            case Heads(head_size=size) as shape:
                heads, owners = _heads(ids // size, shape.heads // shape.kv_heads)
                own, cached = replace(shape, heads=heads.shape[1], kv_heads=owners.shape[1]), _runs(owners, size)
                return _Part(own, taking(_runs(heads, size), cached, cached, heads), _runs(heads, size))
            case Delta() as rule:
                heads, owners = _heads(ids // rule.value_size, rule.heads // rule.groups)
                keys, values = _runs(owners, rule.key_size), _runs(heads, rule.value_size)
                rule = replace(rule, heads=heads.shape[1], groups=owners.shape[1])
                return _Part(rule, taking(keys, keys, values, heads, heads), values)
            case MatVec() as product:
                return self.by_rows(node, product, ids)
            case Source("weight", name):
                known = replace(self.graph.parameters[name], shape=ids.shape[1:])
                return _Part(Source("weight", self.share(Share(name, "elements", ids), known)), [], ids)
            case Rows(name) if len((known := self.graph.parameters[name]).shape) == 2:
                rows, width = known.shape
                columns = _distinct(ids % width)
                weight = self.share(Share(name, "columns", columns), replace(known, shape=(rows, columns.shape[1])))
                return _Part(Rows(weight), [_Want(node.args[0])], _in_each(node.size // width, width, columns))
        raise _Unlike

    def by_rows(self, node: Node, product: MatVec, ids: Ints) -> _Part:
        known, args = self.graph.parameters[product.weight], list(map(_Want, node.args))
        if product.blocks > 1:
            blocks = _distinct(ids // (each := node.size // product.blocks))
            rows = ids = _runs(blocks, each)
            args[0] = _Want(node.args[0], _runs(blocks, known.shape[-1]))
            if (product := replace(product, blocks=blocks.shape[1])).blocks == 1:  # the prefill knows them by that
                raise _Unlike
        else:
            experts = self.graph.nodes[node.args[1]].size // 2 if product.stack == "rows" else 1
            rows = _distinct(ids % (each := node.size // experts))
            ids = _in_each(experts, each, rows)
            if product.stack and rows.shape[1] % (block.UNIT_ROWS * (known.format.depth if known.format else 1)):
                raise _Unlike
        own = replace(known, shape=(*known.shape[:-2], rows.shape[1], known.shape[-1]))
        weight = self.share(Share(product.weight, "rows", product.first_row + rows), own)
        return _Part(replace(product, weight=weight, first_row=0), args, ids)

    def share(self, share: Share, known: Parameter) -> str:
        number = 0
        while self.shares.setdefault(name := f"{share.parameter}:share{number}", share) != share:
            number += 1
        self.parameters[name] = known
        return name

    # From the token on

    def add(self, operation: Operation, args: tuple[int, ...], size: int, module: str) -> int:
        if operation == View(IDENTITY) and self.nodes[args[0]].size == size:
            return args[0]
        place = self.places.setdefault((operation, args, size), len(self.nodes))
        if place == len(self.nodes):
            self.nodes.append(Node(operation, args, size, module))
        return place

    def taken(self, want: _Want, splits: frozenset[int]) -> int:
        """The rank's node that has these elements in this order."""
        (base, ids), module = self.behind_views(want), self.graph.nodes[want.node].module
        if isinstance(constant := self.graph.nodes[base].operation, Constant):
            return self.padded(self.add(constant, (), ids.shape[1], module), want.zeros)
        part = self.parts[base]
        if part.ids is None and want.ids is None:
            return self.copied(want.node)
        if part.ids is not None:
            ids = np.stack(list(map(np.searchsorted, part.ids, np.broadcast_to(ids, (self.ranks, ids.shape[1])))))
        try:
            index = _fitted(_same(ids if want.care is None else ids * want.care), want.care)
        except _Unlike:
            self.blamed |= splits | (frozenset() if part.ids is None else part.splits)
            index = Index()
        return self.padded(self.add(View(index), (self.places[base],), ids.shape[1], module), want.zeros)

    def copied(self, place: int) -> int:
        node = self.graph.nodes[place]
        if isinstance(node.operation, View | Constant):
            return self.add(node.operation, tuple(map(self.copied, node.args)), node.size, node.module)
        return self.places[place]

    def padded(self, place: int, zeros: tuple[int, int] | None) -> int:
        if zeros is None or zeros[0] == zeros[1]:
            return place
        (width, wide), node = zeros, self.nodes[place]
        runs, along = np.divmod(np.arange(node.size // width * wide), wide)
        spread = self.add(View(_fitted(runs * width + along, along < width)), (place,), len(runs), node.module)
        sides = spread, self.add(Constant(0), (), len(runs), node.module)
        return self.add(Join(_fitted(along, None), width), sides, len(runs), node.module)


def _whole(node: Node) -> _Part:
    if isinstance(join := node.operation, Join):
        first = join.index.over(0, node.size) < join.bound
        return _Part(join, [_Want(node.args[0], care=first), _Want(node.args[1], care=~first)])
    return _Part(node.operation, list(map(_Want, node.args)))


def _rounded(count: int, step: int) -> int:
    return count + -count % step


def _runs(numbers: Ints, width: int) -> Ints:
    """The elements of these runs."""
    return (numbers[..., None] * width + np.arange(width)).reshape(len(numbers), -1)


def _in_each(count: int, width: int, places: Ints) -> Ints:
    """These places of each of so many runs."""
    return (np.arange(count)[:, None] * width + places[:, None]).reshape(len(places), -1)


def _stacked(rows: list[Ints]) -> Ints:
    if len({len(own) for own in rows}) > 1:
        raise _Unlike
    return np.stack(rows)


def _distinct(numbers: Ints) -> Ints:
    return _stacked([np.unique(own) for own in numbers])


def _same(by_rank: np.ndarray) -> np.ndarray:
    if (by_rank != by_rank[0]).any():
        raise _Unlike
    return by_rank[0]


def _heads(numbers: Ints, group: int) -> tuple[Ints, Ints]:
    """The distinct heads, and their groups' KV heads. A rank must have as many heads of each of those."""
    heads = _distinct(numbers)
    owners = _distinct(heads // group)
    if not np.array_equal(owners.repeat(heads.shape[1] // owners.shape[1], 1), heads // group):
        raise _Unlike
    return heads, owners


def _fitted(ids: Ints, care: Mask | None) -> Index:
    if care is None and np.array_equal(ids, np.arange(len(ids))):
        return IDENTITY
    if (index := fit(ids, care)) is None:
        raise _Unlike
    return index
