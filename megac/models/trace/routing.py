"""The rules for what routers do with the places of a top-k: gather other values, and mask whole groups."""

from functools import reduce

import torch

from megac.ir.graph import Constant, Top
from megac.models.trace.builder import CannotLower, Value

_MOST_ROWS = 32  # of a top-k, and places of a scatter: each takes code of its own


def topk(x: Value, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> list[Value]:
    """Each row, as each group of experts is, gets a route of its own."""
    if not largest:
        raise CannotLower("for the smallest values")
    if not x.ids.dim() or x.ids.shape[dim] == x.ids.numel():
        return x.builder.top(x, k, dim)
    ids = x.ids.movedim(dim, -1)
    if len(rows := ids.flatten(0, -2)) > _MOST_ROWS:
        raise CannotLower(f"on more than {_MOST_ROWS} rows at once")
    tops = zip(*(x.builder.top(x.moved(row), k, 0) for row in rows), strict=True)
    joined = (x.builder.concatenate(list(parts), 0) for parts in tops)
    return [part.moved(part.ids.view(*ids.shape[:-1], k).movedim(-1, dim)) for part in joined]


def maximum(x: Value, dim: int | None = None, keepdim: bool = False) -> list[Value]:
    if not isinstance(dim, int):
        raise CannotLower("over a whole tensor")
    return [part if keepdim else part.moved(part.ids.squeeze(dim)) for part in topk(x, 1, dim)]


def _top_of(places: Value) -> tuple[int, int]:
    """The count and the scores of the top-k whose places these are."""
    node = places.builder.nodes[places.node]
    if not isinstance(top := node.operation, Top) or (places.ids < top.count).any():
        raise CannotLower("at places that are not the indices of one top-k")
    return top.count, node.args[0]


def choices(places: Value) -> int:
    return places.builder.nodes[_top_of(places)[1]].size


def gather(x: Value, dim: int, places: Value) -> Value:
    """A second route over the same scores, so it waits for nothing that the first does not."""
    builder, (count, scores) = x.builder, _top_of(places)
    if not x.ids.shape[dim] == x.ids.numel() == builder.nodes[scores].size:
        raise CannotLower("from something other than one value for each score")
    return builder.value(Top(count, False), (scores, builder.flat(x)), (2 * count,)).moved(places.ids - count)


def scatter(x: Value, dim: int, places: Value, number: Value | float) -> Value:
    builder, (count, scores), size = x.builder, _top_of(places), x.ids.numel()
    if isinstance(number, Value) or not x.ids.shape[dim] == builder.nodes[scores].size == size <= _MOST_ROWS:
        raise CannotLower(f"for something other than a mask of up to {_MOST_ROWS} groups")
    if len(places.ids.unique()) == count == size:
        return builder.constant(number, tuple(x.ids.shape))
    numbers = builder.concatenate([builder.constant(k, (1,)) for k in range(size)], 0)
    hits = (numbers.moved(numbers.ids.view(x.ids.shape)).apply("eq", places.moved(k)) for k in places.ids.flatten())
    return where(reduce(Value.__add__, hits), number, x)


def _known(x: Value) -> float | None:
    operation = x.builder.nodes[x.node].operation
    return operation.value if isinstance(operation, Constant) else None


def negation(x: Value) -> Value:
    return x.apply("eq", 0) if _known(x) is None else x.builder.constant(_known(x) == 0, tuple(x.ids.shape))


def where(condition: Value, first: Value | float, second: Value | float) -> Value:
    """With one group the mask is a constant, and costs nothing."""
    if _known(condition) is not None and isinstance(chosen := first if _known(condition) else second, Value):
        shapes = (x.ids.shape for x in (condition, first, second) if isinstance(x, Value))
        return chosen.moved(chosen.ids.expand(torch.broadcast_shapes(*shapes)))
    return condition.apply("where", first, second)
