"""Expressions: the prologues and epilogues of ops. Each gives one fp32 value for an index i."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

from megac.ir.index import Index

Space = Literal["buffer", "weight", "embedding", "table"]


@dataclass(frozen=True)
class Const:
    value: float


@dataclass(frozen=True)
class Load:
    """Element `index(i)` of a buffer, a weight, the token's row of a weight, or the position's row of a table."""

    space: Space
    name: str
    index: Index
    shifts: tuple[int, ...] = ()  # for each pass, what is added to the index, where layers take slices of one buffer


@dataclass(frozen=True)
class Apply:
    function: str
    args: tuple[Expr, ...]


@dataclass(frozen=True)
class Select:
    """The first argument where `index(i) < bound`, else the second. Both are loaded."""

    index: Index
    bound: int
    args: tuple[Expr, ...]


@dataclass(frozen=True)
class Lookup:
    """The first argument loads from row 0 of a weight. This is that element of the row that the second one names.

    The number is clamped to the weight's `rows`, which lie `width` elements apart.
    """

    rows: int
    width: int
    args: tuple[Expr, ...]


@dataclass(frozen=True)
class Total:
    """The sum of its one argument over all of a product's columns, or over the head that holds i."""

    args: tuple[Expr, ...]


@dataclass(frozen=True)
class Dot:
    """Row i of a product's matrix number `matrix`, times its input."""

    matrix: int


Expr = Const | Load | Apply | Select | Lookup | Total | Dot


def walk(expr: Expr, into_totals: bool = True) -> Iterator[Expr]:
    """Yield every subexpression, arguments first."""
    if isinstance(expr, Apply | Select | Lookup) or (into_totals and isinstance(expr, Total)):
        for arg in expr.args:
            yield from walk(arg, into_totals)
    yield expr


def loads(*exprs: Expr, into_totals: bool = True) -> list[Load]:
    return list(dict.fromkeys(e for expr in exprs for e in walk(expr, into_totals) if isinstance(e, Load)))


def lookups(*exprs: Expr) -> list[Lookup]:
    return list(dict.fromkeys(e for expr in exprs for e in walk(expr) if isinstance(e, Lookup)))


def totals(*exprs: Expr) -> list[Total]:
    """The distinct totals, each after those that it uses."""
    return list(dict.fromkeys(e for expr in exprs for e in walk(expr) if isinstance(e, Total)))


def rewrite(expr: Expr, leaf: Callable[[Const | Load | Dot], Expr]) -> Expr:
    if isinstance(expr, Apply | Select | Lookup | Total):
        return replace(expr, args=tuple(rewrite(arg, leaf) for arg in expr.args))
    return leaf(expr)
