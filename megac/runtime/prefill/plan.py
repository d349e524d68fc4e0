"""Turn the fused ops into the prefill's steps: formulas, matrix-matrix products, attention and experts."""

from collections.abc import Callable
from functools import cache, partial
from math import prod

import torch

from megac.codegen.prefill import Elementwise
from megac.ir import block
from megac.ir.expr import Const, Dot, Expr, Load, loads, rewrite
from megac.ir.graph import STATE_TABLES, Graph
from megac.ir.index import IDENTITY, Index
from megac.ir.ops import (
    Attention,
    Convolution,
    Map,
    Product,
    Recurrence,
    Recurrent,
    Route,
    Work,
    buffers_read,
    formulas,
    operands,
    unhandled,
)
from megac.runtime.backend import Backend, Evaluate
from megac.runtime.formula import Formula
from megac.runtime.prefill import steps
from megac.runtime.prefill.frame import Frame, Reach, Step, Value, place
from megac.validator.form import domain

_Source = tuple[str, str]  # a load's space and name; "dot" is the space of a product's own results


class Plan:
    """`ops` are fused and not rolled, and end with the head. With `narrow`, work is done in the weights' dtype.

    After the last attention, recurrent op or export only each segment's last token goes on, as far as
    `hidden`: what the head reads.
    """

    def __init__(self, ops: list[Work], graph: Graph, backend: Backend, narrow: bool, cached: torch.dtype) -> None:
        self._graph, self._backend, self._narrow, self._cached = graph, backend, narrow, cached
        self._kernel: Callable[[Elementwise], Evaluate] = cache(backend.formula)  # all layers share theirs
        self._feeds: dict[str, str | None] = {}  # the matrix that a buffer goes to unchanged, if that is its only use
        for op in ops:
            for name in buffers_read(op):
                self._feeds[name] = None if name in self._feeds or op is ops[-1] else _matrix_fed(op, name)
        self._values: dict[_Source, Value] = {}
        self._inputs: dict[object, Value] = {}  # products with one input share it
        self._last, self._layer = False, 0
        self._absorbed = _absorbed_matrices(ops)
        self.steps: list[Step] = []
        self.reductions: list[Step] = []  # those of the steps that sum over the ranks
        self.scratch_bytes = 0
        # Whether a step that no graph holds takes a weight by its name.
        self.names_weights = any(getattr(op, field, None) for op in ops for field in ("experts", "sink", "weights"))
        self.names_weights |= bool(self._absorbed)

        self._gather(ops)
        tail = 1 + max(
            (k for k, op in enumerate(ops) if isinstance(op, Attention | Recurrent) or _exports(op)), default=-1
        )
        for k, op in enumerate(ops):
            if k == tail:
                self._keep_last_tokens(ops[tail:])
            if op is not ops[-1]:
                self._values["buffer", op.output] = self._lower(op)
            for start in _exports(op):
                self._add(partial(steps.export, start), [self._values["buffer", op.output]], [], "caches")
        self.hidden = {name: self._values[space, name] for space, name in _sources(ops[-1:]) if space != "embedding"}
        self.token_bytes = place([*self.steps, Step(id, list(self.hidden.values()), [])])

    def _new(self, width: int, dtype: torch.dtype) -> Value:
        return Value(width, dtype, self._last)

    def _add(self, run: Callable[..., object], reads: list[Value], writes: list[Value], reach: Reach = "frame") -> None:
        """`run` takes the frame, and then these values."""
        self.steps.append(Step(lambda frame: run(frame, *reads, *writes), reads, writes, reach))

    def _dtype_for(self, matrix: str | None) -> torch.dtype:
        return getattr(torch, self._graph.parameters[matrix].dtype) if matrix and self._narrow else torch.float32

    def _gather(self, ops: list[Work]) -> None:
        """A table moves when it grows, so no graph reads one."""
        for space, name in sorted(_sources(ops), reverse=True):
            if space == "table":
                dtype = self._cached if name in STATE_TABLES else torch.float32
                self._values[space, name] = value = self._new(self._graph.tables[name], dtype)
                self._add(partial(steps.take_positions, name), [], [value], "anything")
            elif space == "embedding":
                known = self._graph.parameters[name]
                self._values[space, name] = value = self._new(prod(known.shape[1:]), getattr(torch, known.dtype))
                self._add(partial(steps.embed, name), [], [value])

    def _keep_last_tokens(self, rest: list[Work]) -> None:
        self._last, self._inputs = True, {}
        for source in (source for source in _sources(rest) if source in self._values):
            whole = self._values[source]
            self._values[source] = self._new(whole.width, whole.dtype)
            self._add(steps.take_last, [whole], [self._values[source]])

    def _lower(self, op: Work) -> Value:
        match op:
            case Product() if op.blocks > 1:
                return self._absorbed_product(op)
            case Product():
                return self._product(op)
            case Attention():
                return self._attention(op)
            case Route():
                chosen = self._new(2 * op.count, torch.float32)
                parts = [self._formula(expr, op.size, torch.float32) for expr in formulas(op).values()]
                self._add(partial(steps.route, op), parts, [chosen], "anything")
                return chosen
            case Convolution():
                x, output = self._formula(op.input, op.channels, torch.float32), self._new(op.channels, torch.float32)
                taps = Formula(op.weights, 0, op.channels * op.taps, device=self._backend.device)
                self._add(partial(steps.convolve, op, taps), [x], [output], "anything")
                return output
            case Recurrence():
                parts = [self._formula(expr, domain(op, name), torch.float32) for name, expr in formulas(op).items()]
                self._add(
                    partial(steps.recur, op), parts, [output := self._new(parts[2].width, torch.float32)], "anything"
                )
                return output
            case Map():
                terms = self._formula(op.term, op.size * op.width, torch.float32)
                if op.width == 1:
                    return terms
                self._add(steps.add_up, [terms], [sums := self._new(op.size, torch.float32)])
                self._all_reduce(op, [sums])
                return sums
            case _:
                unhandled(op)

    def _product(self, op: Product) -> Value:
        dtype = self._dtype_for(op.matrices[0])
        if (key := (op.input, op.columns, dtype)) not in self._inputs:
            self._inputs[key] = self._formula(op.input, op.columns, dtype, op.columns)
        summed = op.experts and op.experts.axis == "columns"
        dots = [self._new(op.rows, torch.float32 if summed else dtype) for _ in op.matrices]
        if op.experts:
            reads = [self._inputs[key], self._values["buffer", op.experts.route]]
            self._add(partial(steps.multiply_experts, op, self._backend), reads, dots, "anything")
        else:
            x, format = self._inputs[key], self._graph.parameters[op.matrices[0]].format
            if format and format.ordered:
                self._add(partial(steps.sort_columns, op.matrices[0]), [x], [x := self._new(x.width, dtype)])
            self._add(partial(steps.multiply, op, self._backend), [x], dots)
            for known in (self._graph.parameters[name] for name in op.matrices):
                if known.format or getattr(torch, known.dtype) != dtype:  # codes come in whole units of rows
                    size = (known.shape[0] + 2 * block.UNIT_ROWS) * known.shape[1] * dtype.itemsize
                    self.scratch_bytes = max(self.scratch_bytes, size)
        self._all_reduce(op, dots)
        self._values |= {("dot", str(k)): value for k, value in enumerate(dots)}
        plain = isinstance(op.result, Dot)
        return self._formula(op.result, op.rows, dtype if plain else self._dtype_for(self._feeds[op.output]))

    def _all_reduce(self, op: Product | Map, values: list[Value]) -> None:
        for value in values if op.exchange else ():
            wide = Value(value.width, torch.float32, value.last)
            self._add(partial(steps.all_reduce, self._backend.ranks), [value], [wide], "anything")
            self.reductions.append(self.steps[-1])

    def _absorbed_product(self, op: Product) -> Value:
        """For many tokens it is cheaper to expand the latents, so attention itself takes both of these matrices."""
        if self._absorbed.keys() & buffers_read(op):
            self._values["dot", "0"] = self._values["buffer", next(iter(loads(op.input))).name]
            return self._formula(op.result, op.rows, self._dtype_for(self._feeds[op.output]))
        return self._formula(op.input, op.columns * op.blocks, self._cached if self._narrow else torch.float32)

    def _attention(self, op: Attention) -> Value:
        shape, self._layer = op.shape, self._layer + 1
        dtype = self._cached if self._narrow else torch.float32
        width = shape.kv_heads * shape.head_size
        sides = (op.key,) if shape.latent else (op.key, op.value)
        fresh = self._new(len(sides) * width, self._cached)
        for side, expr in enumerate(sides):
            self._fill(expr, width, 0, fresh, slice(side * width, (side + 1) * width))
        result = self._new(shape.heads * shape.head_size, dtype)
        sinks = Formula(op.sink, 0, shape.heads, device=self._backend.device) if op.sink else None
        if not shape.latent:
            queries = self._formula(op.query, result.width, dtype)
            self._add(
                partial(steps.append_and_attend, shape, self._layer - 1, sinks), [queries, fresh], [result], "caches"
            )
            return result
        before, after = self._absorbed[op.output]
        rest = rewrite(
            op.query, lambda leaf: Const(0) if isinstance(leaf, Load) and leaf.name == before.output else leaf
        )
        reads = [self._values["buffer", before.output], self._formula(rest, result.width, dtype), fresh]
        step = partial(steps.expand_and_attend, shape, self._layer - 1, sinks, before, after)
        self._add(step, reads, [result := self._new(after.rows, dtype)], "caches")
        return result

    def _formula(self, expr: Expr, size: int, dtype: torch.dtype, columns: int = 0) -> Value:
        """Its totals run over `columns`."""
        if isinstance(expr, Load | Dot) and _source(expr)[0] != "weight" and _index(expr) == IDENTITY:
            same = self._values[_source(expr)]
            if (same.width, same.dtype) == (size, dtype):
                return same
        self._fill(expr, size, columns, output := self._new(size, dtype), slice(0, size))
        return output

    def _fill(self, expr: Expr, size: int, columns: int, output: Value, part: slice) -> None:
        numbers: dict[_Source, int] = {}

        def number(leaf: Const | Load | Dot) -> Expr:
            if isinstance(leaf, Const):
                return leaf
            return Load("buffer", str(numbers.setdefault(_source(leaf), len(numbers))), _index(leaf))

        numbered = rewrite(expr, number)
        inputs = [name if space == "weight" else self._values[space, name] for space, name in numbers]
        kinds = [(self._graph.parameters[x].dtype, 0) if isinstance(x, str) else (_name(x), x.width) for x in inputs]
        evaluate = self._kernel(Elementwise(numbered, size, columns, tuple(kinds), _name(output), output.width))

        def run(frame: Frame, *_: Value) -> None:
            evaluate([frame.weights[x] if isinstance(x, str) else frame[x] for x in inputs], frame[output][:, part])

        self._add(run, [x for x in inputs if isinstance(x, Value)], [output])


def _absorbed_matrices(ops: list[Work]) -> dict[str, tuple[Product, Product]]:
    """By each latent attention's output: the products with blocks that make its query, and that take its result."""
    blocks = [op for op in ops if isinstance(op, Product) and op.blocks > 1]
    makers, takers = {op.output: op for op in blocks}, {name: op for op in blocks for name in buffers_read(op)}
    latents = (op for op in ops if isinstance(op, Attention) and op.shape.latent)
    return {op.output: (next(makers[n] for n in buffers_read(op) if n in makers), takers[op.output]) for op in latents}


def _sources(ops: list[Work]) -> list[_Source]:
    """What the ops read for each token."""
    loaded = [_source(load) for op in ops for load in operands(op) if load.space != "weight"]
    return list(dict.fromkeys(loaded + [("buffer", name) for op in ops for name in buffers_read(op)]))


def _exports(op: Work) -> tuple[int, ...]:
    return op.exports if isinstance(op, Product | Map) else ()


def _source(leaf: Load | Dot) -> _Source:
    return ("dot", str(leaf.matrix)) if isinstance(leaf, Dot) else (leaf.space, leaf.name)


def _index(leaf: Load | Dot) -> Index:
    return IDENTITY if isinstance(leaf, Dot) else leaf.index


def _name(value: Value) -> str:
    return str(value.dtype).removeprefix("torch.")


def _matrix_fed(op: Work, buffer: str) -> str | None:
    """The matrix that takes a buffer unchanged, if the op makes no other use of it."""
    if isinstance(op, Product) and op.input == Load("buffer", buffer, IDENTITY):
        return None if any(load.name == buffer for load in loads(op.result)) else op.matrices[0]
    return None
