"""Tensors of the trace as views of the op graph's flat nodes, and the arithmetic on them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce

import numpy as np
import torch

from megac.ir import block
from megac.ir.graph import Constant, Elementwise, Join, Node, Operation, Sum, Top, View
from megac.ir.index import Index, Ints, Mask, fit


class CannotLower(Exception):
    """Says what is wrong with one op. The tracer adds the op's name and module."""


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor whose elements are the `ids` of one node. Views and slices only move ids."""

    builder: Builder
    node: int
    ids: torch.Tensor

    def apply(self, function: str, *others: Value | float) -> Value:
        return self.builder.apply(function, self, *others)

    def moved(self, ids: torch.Tensor) -> Value:
        return Value(self.builder, self.node, ids)

    def padded(self, width: int) -> Value:
        """With zeros that extend its last side to `width`."""
        *others, own = self.ids.shape
        if own == width:
            return self
        return self.builder.concatenate([self, self.builder.constant(0, (*others, width - own))], -1)

    def __add__(self, other: Value | float) -> Value:
        return self.apply("add", other)

    def __sub__(self, other: Value | float) -> Value:
        return self.apply("sub", other)

    def __mul__(self, other: Value | float) -> Value:
        return self.apply("mul", other)

    def __truediv__(self, other: Value | float) -> Value:
        return self.apply("div", other)

    def __rtruediv__(self, other: float) -> Value:
        return self.builder.apply("div", other, self)


class Builder:
    """Collects nodes, and returns the earlier node where one is asked for twice."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.module = ""
        self.softmaxes: dict[int, int] = {}  # from a node that is a softmax of a whole node, to that node
        self._places: dict[tuple[Operation, tuple[int, ...], int], int] = {}

    def add(self, operation: Operation, args: tuple[int, ...], size: int) -> int:
        place = self._places.setdefault((operation, args, size), len(self.nodes))
        if place == len(self.nodes):
            self.nodes.append(Node(operation, args, size, self.module))
        return place

    def value(self, operation: Operation, args: tuple[int, ...], shape: tuple[int, ...]) -> Value:
        size = int(np.prod(shape))
        if not size:
            raise CannotLower("on an empty tensor")
        return Value(self, self.add(operation, args, size), torch.arange(size).view(shape))

    def constant(self, number: float, shape: tuple[int, ...] = ()) -> Value:
        return self.value(Constant(float(number)), (), shape)

    def flat(self, value: Value) -> int:
        """The node that holds the value's elements in row-major order."""
        return self._view(value.node, value.ids.flatten().numpy(), None)

    def origin(self, value: Value) -> Value:
        """The same elements in the earliest node that has them all, behind any views and concatenations."""
        node, ids = self.nodes[value.node], value.ids.numpy()
        match node.operation:
            case View(index):
                return self.origin(Value(self, node.args[0], torch.from_numpy(index.at(ids))))
            case Join(index, bound) if len(sides := np.unique(index.at(ids) >= bound)) == 1:
                return self.origin(Value(self, node.args[int(sides[0])], value.ids))
        return value

    def apply(self, function: str, *args: Value | float) -> Value:
        values = [arg if isinstance(arg, Value) else self.constant(arg) for arg in args]
        ids = torch.broadcast_tensors(*(value.ids for value in values))
        nodes = tuple(self.flat(value.moved(i)) for value, i in zip(values, ids, strict=True))
        return self.value(Elementwise(function), nodes, tuple(ids[0].shape))

    def sum(self, value: Value, dims: list[int] | None, keep: bool) -> Value:
        rank = value.ids.dim()
        summed = sorted({dim % rank for dim in dims}) if dims and rank else list(range(rank))
        kept = [dim for dim in range(rank) if dim not in summed]
        shape = tuple(1 if dim in summed else n for dim, n in enumerate(value.ids.shape) if keep or dim in kept)
        ids = value.ids.permute(*kept, *summed).reshape(*shape, -1)
        if isinstance(self.nodes[value.node].operation, Top):  # so few terms are not worth a phase
            return reduce(Value.__add__, map(value.moved, ids.unbind(-1)))
        rows = self.flat(value.moved(ids))
        return self.value(Sum(value.ids.numel() // int(np.prod(shape))), (rows,), shape)

    def top(self, value: Value, count: int, dim: int) -> list[Value]:
        """The largest values along the one side that is longer than 1, and their places."""
        shape, size = list(value.ids.shape), value.ids.numel()
        if not shape or shape[dim] != size:
            raise CannotLower("on several rows at once")
        if size > block.MAX_SCORES or count > block.MAX_CHOSEN:
            raise CannotLower(f"for more than {block.MAX_CHOSEN} of {block.MAX_SCORES} values")
        scores, shape[dim] = self.flat(value), count
        both = self.value(Top(count, scores in self.softmaxes), (self.softmaxes.get(scores, scores),), (2, *shape))
        return [both.moved(ids) for ids in both.ids]

    def concatenate(self, values: list[Value], dim: int) -> Value:
        values = [self._whole(value) for value in values if value.ids.numel()]
        result = values[0]
        for value in values[1:]:
            ids = torch.cat([result.ids, value.ids], dim)
            along = np.indices(ids.shape, sparse=True)[dim]
            places, bound = np.broadcast_to(along, ids.shape).flatten(), result.ids.shape[dim]
            first = self._view(result.node, ids.flatten().numpy(), places < bound)
            second = self._view(value.node, ids.flatten().numpy(), places >= bound)
            result = self.value(Join(_fitted(places, None), bound), (first, second), tuple(ids.shape))
        return result

    def _whole(self, value: Value) -> Value:
        return Value(self, self.flat(value), torch.arange(value.ids.numel()).view(value.ids.shape))

    def _view(self, node: int, ids: Ints, care: Mask | None) -> int:
        operation = self.nodes[node].operation
        if isinstance(operation, Constant):
            return self.add(operation, (), len(ids))
        if len(ids) == self.nodes[node].size and np.array_equal(ids, np.arange(len(ids))):
            return node
        return self.add(View(_fitted(ids, care)), (node,), len(ids))


def _fitted(ids: Ints, care: Mask | None) -> Index:
    index = fit(ids, care)
    if index is None:
        raise CannotLower("on elements in an irregular order")
    return index
