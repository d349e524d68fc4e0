"""Expressions as the pieces of C that the template assembles into a formula struct."""

from dataclasses import dataclass
from math import prod

import numpy as np

from megac.codegen.layout import Layout
from megac.codegen.tally import Tally, affine, stepping
from megac.ir.expr import Apply, Const, Dot, Expr, Load, Lookup, Select, Total, loads, lookups
from megac.ir.index import Index
from megac.ir.schedule import Schedule


@dataclass(frozen=True)
class Operand:
    name: str
    type: str
    fixed: bool  # during a step
    address: str
    index: str
    tag: str  # empty for none


@dataclass(frozen=True)
class Body:
    lines: list[str]
    result: str


@dataclass(frozen=True)
class Formula:
    name: str
    operands: list[Operand]
    value: Body
    terms: list[Body]


class Formulas:
    def __init__(self, schedule: Schedule, layout: Layout, writes: Tally) -> None:
        self.schedule, self.layout, self.writes, self.batch = schedule, layout, writes, schedule.batch
        self.buffers = {buffer.name: buffer for buffer in schedule.arena.buffers}
        self.tables = {table.name: table for table in schedule.tables}

    def first_word(self, name: str) -> str:
        """Of a row's copy of a buffer."""
        return affine(self.buffers[name].offset, (self.buffers[name].stride * (self.batch > 1), "at.row"))

    def build(self, name: str, expr: Expr, place: int, size: int, totals: list[Total]) -> Formula:
        """A product's input is loaded four elements at a time, and computes the terms of its result's totals too."""
        terms = [total.args[0] for total in totals] if name != "Result" else []
        named = {load: f"a{k}" for k, load in enumerate(loads(expr, *terms, into_totals=False))}
        count, by_row = 4 if name == "Input" else 1, looked_up(expr, *terms)
        operands = [self._operand(named[load], load, place, size, count, load in by_row) for load in named]
        return Formula(name, operands, body(expr, named, totals), [body(term, named, totals) for term in terms])

    def _operand(self, name: str, load: Load, place: int, size: int, count: int, by_row: bool) -> Operand:
        run = count > 1 and in_aligned_runs(load.index, size, count) and not any(n % count for n in load.shifts)
        if load.space == "buffer":
            buffer = self.buffers[load.name]
            tag = self.writes.before(place, buffer.name) if buffer.tagged else ""
            places = load.index.over(0, size).reshape(-1, count)
            kind = f"Words<{1 if (places == places[:, :1]).all() else count}, {str(run).lower()}>"
            first = self.first_word(buffer.name) + (f" + ({stepping(load.shifts)})" if load.shifts else "")
            return Operand(name, kind, False, f"c.launch.arena + {first}", index_text(load.index), tag)
        loader = "AnyRow" if by_row else "Fixed"
        if load.space == "table":
            table = self.tables[load.name]
            slot = affine(self.layout.table_slots[load.name], (bool(table.passes), "c.layer"))
            dtype, width, row = "float32", table.width, "c.table_row(at.row)"
            if table.states:
                loader, dtype, row = (
                    "States",
                    self.schedule.states_dtype(),
                    f"(c.row(at.row).position - {int(table.states == 'own')})",
                )
        else:
            weight = self.layout.weights[load.name]
            slot = affine(self.layout.vector_slots[load.name], (len(weight.tensors) > 1, "c.layer"))
            dtype, width, row = (
                weight.dtype,
                prod(weight.shape[1:]) * (load.space == "embedding"),
                "c.shared.rows[at.row].token",
            )
        address = f"c.address<{dtype}>({slot})" + (f" + (u64){row} * {width}" if width else "")
        kind = f"{loader}<{dtype}, {count}, {str(run and width % count == 0).lower()}>"
        return Operand(name, kind, True, address, index_text(load.index), "")


def looked_up(*exprs: Expr) -> set[Expr]:
    """The loads that name row 0 for a lookup."""
    return {lookup.args[0] for lookup in lookups(*exprs)}


def literal(value: float) -> str:
    with np.errstate(over="ignore"):
        single = np.float32(value)
    return f"{single:.8e}f" if np.isfinite(single) else f"from_bits({single.view(np.uint32):#x})"


def in_aligned_runs(index: Index, size: int, count: int) -> bool:
    places = index.over(0, size).reshape(-1, count)
    return bool((places == places[:, :1] // count * count + np.arange(count)).all())


def index_text(index: Index) -> str:
    terms = ((stride, "(int)i" if divisor == 1 else f"(int)(i / {divisor})") for divisor, stride in index.terms)
    text = affine(index.offset, *terms)
    return text if index.top is None else f"lesser(greater({text}, 0), {index.top})"


def body(expr: Expr, operands: dict[Load, str], totals: list[Total]) -> Body:
    computed: dict[str, str] = {}

    def emit(node: Expr) -> str:
        match node:
            case Const(value):
                return literal(value)
            case Load():
                return f"{operands[node]}[j]"
            case Total():
                return f"totals[{totals.index(node)}]"
            case Dot(matrix):
                return f"dots[{matrix}]"
            case Apply(function, args):
                text = f"f_{function}({', '.join(map(emit, args))})"
            case Lookup(rows, width, (Load() as first, number)):
                text = f"{operands[first]}.at({emit(number)}, {rows}, {width}, j)"
            case Select(index, bound, args):
                text = f"{index_text(index)} < {bound} ? {' : '.join(map(emit, args))}"
        return computed.setdefault(text, f"v{len(computed)}")

    result = emit(expr)
    return Body([f"const float {name} = {text};" for text, name in computed.items()], result)
