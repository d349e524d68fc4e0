"""Prefill: the same ops for many tokens at once, by matrix-matrix products, straight into the sequences' caches."""

from dataclasses import dataclass
from itertools import accumulate

import torch
from torch.nn.functional import linear

from megac.codegen.prefill import Elementwise
from megac.ir.expr import Const, Dot, Expr, Load, loads, rewrite
from megac.ir.index import IDENTITY
from megac.ir.ops import Attention, Map, Op, Product, Route, Work, buffers_read
from megac.quantise.coded import Coded
from megac.runtime import watchdog
from megac.runtime.attend import attend, true_fp32
from megac.runtime.backend import Backend, Evaluate
from megac.runtime.experts import Chosen, choose
from megac.runtime.memory import room_for
from megac.runtime.sequence import Sequence
from megac.runtime.weights import Tensors

_CHUNK = {"cuda": 16384, "cpu": 1024}  # tokens at a time, which bounds the activations' memory

_Source = tuple[str, str]  # a load's space and name; "dot" is the space of a product's own results


@dataclass(frozen=True)
class _Segment:
    layers: list[torch.Tensor]
    start: int  # its first position
    rows: slice  # of the chunk


class _Formula:
    """An expression with its operands numbered, so that every layer shares its kernel."""

    def __init__(self, expr: Expr, size: int, columns: int = 0) -> None:
        numbers: dict[_Source, int] = {}

        def number(leaf: Const | Load | Dot) -> Expr:
            if isinstance(leaf, Const):
                return leaf
            source = ("dot", str(leaf.matrix)) if isinstance(leaf, Dot) else (leaf.space, leaf.name)
            return Load("buffer", str(numbers.setdefault(source, len(numbers))), getattr(leaf, "index", IDENTITY))

        self.expr, self.size, self.columns = rewrite(expr, number), size, columns
        self.sources = list(numbers)
        self.shared = [space == "weight" for space, _ in self.sources]  # by all tokens
        self.is_copy = self.expr == Load("buffer", "0", IDENTITY) and not self.shared[0]
        self.kernels: dict[object, Evaluate] = {}  # by the operands' dtypes, which is quicker than by the expression


class Prefill:
    """`ops` are fused and not rolled. With `narrow`, products and attention run in the weights' dtype."""

    def __init__(self, ops: list[Op], backend: Backend, narrow: bool) -> None:
        self.backend, self.narrow = backend, narrow
        self.layers = {op.cache: k for k, op in enumerate(op for op in ops if isinstance(op, Attention))}
        self.ops: list[tuple[Work, list[_Formula], set[str]]] = []  # with what dies after each
        self.feeds: dict[str, str | None] = {}  # the matrix that a buffer goes to unchanged, if that is its only use
        self._inputs: dict[tuple[Expr, int], _Formula] = {}  # products with one input share one formula
        for op in reversed(ops):
            if isinstance(op, Attention) or (isinstance(op, Product | Map | Route) and op.output in self.feeds):
                self._add(op)
        self.ops.reverse()
        self._kernels: dict[Elementwise, Evaluate] = {}

    def _add(self, op: Work) -> None:
        """Only what reaches a cache is computed, so the last layer ends at its keys and values."""
        read = set(buffers_read(op))
        if isinstance(op, Product):
            formulas = [
                self._inputs.setdefault((op.input, op.columns), _Formula(op.input, op.columns, op.columns)),
                _Formula(op.result, op.rows),
            ]
        elif isinstance(op, Map):
            formulas = [_Formula(op.term, op.size * op.width)]
        elif isinstance(op, Route):
            formulas = [_Formula(op.score, op.size)]
        else:
            formulas = [_Formula(expr, op.shape.kv_heads * op.shape.head_size) for expr in (op.key, op.value)]
            if op.output in self.feeds:
                formulas.append(_Formula(op.query, op.shape.heads * op.shape.head_size))
            else:
                read = {load.name for load in loads(op.key, op.value) if load.space == "buffer"}
        self.ops.append((op, formulas, read - self.feeds.keys()))
        self.feeds |= {name: None if name in self.feeds else _matrix_fed(op, name) for name in read}

    def run(self, weights: Tensors, tables: Tensors, work: list[tuple[Sequence, list[int]]]) -> None:
        """Append tokens to sequences, which must have room for them."""
        device = self.backend.device
        size = watchdog.PREFILL_TOKENS if self.backend.watchdog else _CHUNK[device.type]
        chunk: list[tuple[Sequence, list[int]]] = []
        room = room_for("the prompt's activations", None, device, "Free some, or shorten the prompt.")
        with room, true_fp32(device), self.backend.current():
            for sequence, tokens in work:
                for first in range(0, len(tokens), size):
                    piece = tokens[first : first + size]
                    if sum(len(others) for _, others in chunk) + len(piece) > size:
                        _Pass(self, weights, tables, chunk).run()
                        chunk = []
                    chunk.append((sequence, piece))
            if chunk:
                _Pass(self, weights, tables, chunk).run()

    def kernel(self, work: Elementwise) -> Evaluate:
        if work not in self._kernels:
            self._kernels[work] = self.backend.formula(work)
        return self._kernels[work]


class _Pass:
    """One chunk through the ops."""

    def __init__(
        self, plan: Prefill, weights: Tensors, tables: Tensors, chunk: list[tuple[Sequence, list[int]]]
    ) -> None:
        self.plan, self.weights, self.chunk, self.device = plan, weights, chunk, plan.backend.device
        edges = list(accumulate((len(tokens) for _, tokens in chunk), initial=0))
        self.count = edges[-1]
        self.segments = [
            _Segment(s.layers(), len(s.tokens), slice(*edges[k : k + 2])) for k, (s, _) in enumerate(chunk)
        ]
        self.tokens = torch.tensor([token for _, tokens in chunk for token in tokens], device=self.device)
        self.values: dict[_Source, torch.Tensor] = {}
        for name, table in tables.items():
            rows = [table[s.start : s.start + s.rows.stop - s.rows.start] for s in self.segments]
            self.values["table", name] = torch.cat(rows)
        self.staged: tuple[_Formula, torch.Tensor] | None = None  # the last product's input, which the next may share
        self.chosen: tuple[torch.Tensor, Chosen] | None = None  # the last route, likewise

    @torch.inference_mode()
    def run(self) -> None:
        for op, formulas, dying in self.plan.ops:
            if isinstance(op, Product):
                self.product(op, *formulas)
            elif isinstance(op, Attention):
                self.attention(op, *formulas)
            elif isinstance(op, Route):
                self.values["buffer", op.output] = choose(op, self.compute(formulas[0], torch.float32))
            else:
                terms = self.compute(formulas[0], torch.float32)
                self.values["buffer", op.output] = (
                    terms.view(self.count, -1, op.width).sum(2) if op.width > 1 else terms
                )
            for name in dying:
                del self.values["buffer", name]
        for sequence, tokens in self.chunk:
            sequence.tokens += tokens

    def dtype_for(self, matrix: str | None) -> torch.dtype:
        return self.weights[matrix].dtype if matrix and self.plan.narrow else torch.float32

    def product(self, op: Product, input: _Formula, result: _Formula) -> None:
        dtype = self.dtype_for(op.matrices[0])
        if not self.staged or self.staged[1].dtype != dtype or self.staged[0] is not input:
            self.staged = input, self.compute(input, dtype)
        for k, dots in enumerate(self.multiply(op, self.staged[1])):
            self.values["dot", str(k)] = dots
        plain = isinstance(op.result, Dot)
        self.values["buffer", op.output] = self.compute(
            result, dtype if plain else self.dtype_for(self.plan.feeds[op.output])
        )
        for k in range(len(op.matrices)):
            del self.values["dot", str(k)]

    def multiply(self, op: Product, x: torch.Tensor) -> list[torch.Tensor]:
        named = {name: self.weights[name] for name in op.matrices}
        named |= {name: self.plan.backend.dense(w, x.dtype) for name, w in named.items() if isinstance(w, Coded)}
        weights = [named[matrix] for matrix in op.matrices]
        if op.experts:
            route = self.values["buffer", op.experts.route]
            if not self.chosen or self.chosen[0] is not route:
                self.chosen = route, Chosen(route, len(weights[0]))
            return self.chosen[1].dots(op, weights, x)
        if op.first_rows or len(weights[0]) != op.rows:
            weights = [named[matrix][first : first + op.rows] for matrix, first in op.starts()]
        return [linear(x, weight if weight.dtype == x.dtype else weight.to(x.dtype)) for weight in weights]

    def attention(self, op: Attention, key: _Formula, value: _Formula, query: _Formula | None = None) -> None:
        caches = [segment.layers[self.plan.layers[op.cache]] for segment in self.segments]
        for side, formula in enumerate((key, value)):
            inputs = self.operands(formula)
            for segment, cache in zip(self.segments, caches, strict=True):
                own = [
                    x if shared or len(caches) == 1 else x[segment.rows]
                    for x, shared in zip(inputs, formula.shared, strict=True)
                ]
                end = segment.start + segment.rows.stop - segment.rows.start
                self.fill(formula, own, cache[side, :, segment.start : end].transpose(0, 1))
        if query:
            queries = self.compute(query, caches[0].dtype if self.plan.narrow else torch.float32)
            queries = queries.view(self.count, op.shape.heads, -1)
            results = [
                attend(queries[s.rows], cache, s.start, op.shape)
                for s, cache in zip(self.segments, caches, strict=True)
            ]
            self.values["buffer", op.output] = results[0].contiguous() if len(results) == 1 else torch.cat(results)

    def operands(self, formula: _Formula) -> list[torch.Tensor]:
        found = []
        for space, name in formula.sources:
            if space == "weight":
                found.append(self.weights[name])
            else:
                found.append(self.weights[name][self.tokens] if space == "embedding" else self.values[space, name])
        return found

    def compute(self, formula: _Formula, dtype: torch.dtype) -> torch.Tensor:
        inputs = self.operands(formula)
        if formula.is_copy and (inputs[0].shape, inputs[0].dtype) == ((self.count, formula.size), dtype):
            return inputs[0]
        output = torch.empty(self.count, formula.size, dtype=dtype, device=self.device)
        self.fill(formula, inputs, output)
        return output

    def fill(self, formula: _Formula, inputs: list[torch.Tensor], output: torch.Tensor) -> None:
        dtypes = output.dtype, *(x.dtype for x in inputs)
        if dtypes not in formula.kernels:
            kinds = tuple(
                (_short(x.dtype), 0 if shared else x.shape[1]) for x, shared in zip(inputs, formula.shared, strict=True)
            )
            work = Elementwise(
                formula.expr, formula.size, formula.columns, kinds, _short(output.dtype), output.shape[-1]
            )
            formula.kernels[dtypes] = self.plan.kernel(work)
        formula.kernels[dtypes](inputs, output)


def _matrix_fed(op: Op, buffer: str) -> str | None:
    """The matrix that takes a buffer unchanged, if the op makes no other use of it."""
    if isinstance(op, Product) and op.input == Load("buffer", buffer, IDENTITY):
        return None if any(load.name == buffer for load in loads(op.result)) else op.matrices[0]
    return None


def _short(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
