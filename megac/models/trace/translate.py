"""Translate a captured aten graph into the op graph."""

import operator
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_map_only

from megac.ir.graph import CONSTANT, Node, Rows, Source
from megac.models.trace import routing
from megac.models.trace.attention import attention
from megac.models.trace.builder import Builder, CannotLower, Value
from megac.models.trace.capture import Capture
from megac.models.trace.derived import Derived, followers
from megac.models.trace.matrices import Matrices
from megac.models.trace.replay import replay
from megac.models.trace.rules import MAX_VECTOR, MOVEMENTS, RULES, TRANSPOSITIONS, op_name, refusal
from megac.models.trace.tables import Tables

_TOKEN, _OF_TOKEN = object(), object()  # the token's id, and a function of it alone

# What a model that sees does to the ids, to keep the placeholders of images out of its embedding. All are elementwise.
_ON_IDS = MOVEMENTS | {"eq", "ne", "ge", "gt", "le", "lt", "where", "masked_fill"}
_ON_IDS |= {f"{kind}_{name}" for kind in ("bitwise", "logical") for name in ("and", "or", "not")}


@dataclass(frozen=True, eq=False)
class _Parameter:
    """A view of a parameter, kept as strides since a matrix has too many elements for ids."""

    name: str
    shape: torch.Size
    view: torch.Tensor  # on the meta device


@dataclass(frozen=True)
class _Complex:
    pairs: Value  # with one more side, of the real and the imaginary part


class Translator:
    def __init__(self, capture: Capture, tensors: dict[str, torch.Tensor]) -> None:
        self.capture, self.tables, self.builder = capture, Tables(capture), Builder()
        self.derived = Derived(capture)
        self.exports: list[int] = []
        self.kept: dict[fx.Node, str] = {}
        self.matrices = Matrices(self.builder, tensors | self.derived.shapes())
        self.positional, self.by_token = followers(capture, capture.position), followers(capture, capture.token)
        self.saved = followers(capture, *capture.saved) - self.positional
        self.values: dict[fx.Node, Any] = {capture.token: _TOKEN}  # all that depends on the token or a parameter
        for node, name in (capture.parameters | self.derived.names).items():
            shape = node.meta["val"].shape
            self.values[node] = _Parameter(name, shape, torch.empty(shape, device="meta"))

    def run(self) -> tuple[Node, ...]:
        graph = self.capture.module.graph
        for node in graph.nodes:
            wanted = node.op == "call_function" and node in self.derived.live and node not in self.values
            if wanted and any(arg in self.values for arg in node.all_input_nodes):
                self.builder.module = node.meta["module"]
                try:
                    self.values[node] = self.translate(node)
                except CannotLower as error:
                    raise refusal(node, str(error)) from None
        (output,) = graph.find_nodes(op="output")
        return tuple(self.builder.nodes[: self.builder.flat(self.vector(output.all_input_nodes[0])) + 1])

    def translate(self, node: fx.Node) -> Any:
        name, args = op_name(node), node.args
        inputs = [self.values.get(arg) for arg in node.all_input_nodes if arg in self.values or arg in self.positional]
        if name in _ON_IDS and all(x is _TOKEN or x is _OF_TOKEN for x in inputs):
            return inputs[0] if name in MOVEMENTS else _OF_TOKEN
        if name == "view_as_complex":
            return _Complex(self.vector(args[0]))
        if name == "view_as_real":
            return self.complex(args[0])
        if name == "mul" and node.meta["val"].is_complex():
            return _Complex(_complex_product(*map(self.complex, args)))
        if name == "index":
            return self.index(*args)
        if name == "bitwise_not" and node.meta["val"].dtype is torch.bool:
            return routing.negation(self.vector(args[0]))
        if node.target is operator.getitem or name in MOVEMENTS:
            return self.move(node)
        if name == "embedding":
            return self.embed(node)
        if name == "experts":
            return self.multiply_experts(*args)
        if name == "states":
            self.tables.widths[str(args[1])] = node.meta["val"].numel()
            return self.builder.value(Source("table", str(args[1])), (), tuple(node.meta["val"].shape))
        if name == "export":
            self.exports.append(self.builder.flat(exported := self.vector(args[0])))
            return exported
        if name == "mm":
            return self.multiply(*args)
        if name == "addmm" and not node.kwargs:
            return self.multiply(*args[1:]) + self.vector(args[0])
        # A product of two activations is attention that bypasses the hook, and whose cache the trace would hide.
        rule = partial(attention, self.matrices) if name == "attention" else RULES.get(name)
        if not rule or (name == "bmm" and self.by_token.issuperset(node.all_input_nodes)):
            raise CannotLower
        args, kwargs = tree_map_only(fx.Node, self.vector, (tuple(args), dict(node.kwargs)))
        return rule(*args, **kwargs)

    def move(self, node: Any) -> Any:
        source = self.operand(node.args[0])
        if isinstance(source, list):
            return source[node.args[1]]
        if any(isinstance(arg, torch.dtype) for arg in node.args):
            raise CannotLower("to reinterpret bits")
        if isinstance(source, _Parameter) and op_name(node) in TRANSPOSITIONS:
            return _Parameter(source.name, source.shape, node.target(source.view, *node.args[1:], **node.kwargs))
        value = self.vector(node.args[0])
        ids = node.target(value.ids.contiguous(), *node.args[1:], **node.kwargs)
        if isinstance(ids, torch.Tensor):
            return value.moved(ids)
        return self.matrices.halves(value, [value.moved(part) for part in ids])

    def embed(self, node: Any) -> Value:
        weight, index, shape = self.operand(node.args[0]), node.args[1], tuple(node.meta["val"].shape)
        if not isinstance(weight, _Parameter) or not weight.view.is_contiguous():
            raise CannotLower("on something other than a parameter")
        if index not in self.values:
            return self.builder.value(
                Source("table", self.tables.lookup(node, weight.name, weight.shape[0])), (), shape
            )
        if self.values[index] not in (_TOKEN, _OF_TOKEN) or prod(shape) != weight.shape[1]:
            raise CannotLower("for something other than the token's or the position's row")
        if self.values[index] is _OF_TOKEN and not torch.equal(
            rows := self.for_each_token(index), torch.arange(len(rows))
        ):
            if rows.min() < 0 or rows.max() >= weight.shape[0]:
                raise CannotLower("for rows that its weight lacks")
            number = self.builder.add(Source("embedding", self.keep(index, rows[:, None])), (), 1)
            return self.builder.value(Rows(weight.name), (number,), shape)
        return self.builder.value(Source("embedding", weight.name), (), shape)

    def for_each_token(self, node: fx.Node) -> torch.Tensor:
        capture, (output,) = self.capture, self.capture.module.graph.find_nodes(op="output")

        def one(token: torch.Tensor) -> torch.Tensor:
            return replay(node, (capture.buffers | {capture.token: token.view(1, 1)}).get, capture.module).reshape(())

        return torch.vmap(one)(torch.arange(output.all_input_nodes[0].meta["val"].numel()))

    def keep(self, node: fx.Node, values: torch.Tensor) -> str:
        """As a weight, which unlike a constant or a table may differ from layer to layer at no cost."""
        name = self.kept.setdefault(node, f"{self.builder.module}{CONSTANT}{len(self.kept)}")
        self.derived.constants[name] = self.matrices.tensors[name] = values.to(torch.float32, copy=True)
        return name

    def index(self, source: Any, indices: Any) -> Value:
        if len(indices) != 1:
            raise CannotLower("along several sides")
        weight, places = self.operand(source), self.vector(indices[0])
        if source.meta["val"].dim() == 1:
            return routing.gather(self.vector(source), 0, places)
        if not isinstance(weight, _Parameter) or weight.view.shape != weight.shape or not weight.view.is_contiguous():
            raise CannotLower("on something other than a parameter")
        if indices[0].meta["val"].is_floating_point() or indices[0].meta["val"].dtype is torch.bool:
            raise CannotLower("with a mask")
        if routing.choices(places) > weight.shape[0]:
            raise CannotLower("for rows that its weight lacks")
        return self.builder.value(
            Rows(weight.name), (self.builder.flat(places),), (*places.ids.shape, *weight.shape[1:])
        )

    def complex(self, node: Any) -> Value:
        """As pairs."""
        if isinstance(known := self.values.get(node), _Complex):
            return known.pairs
        if known is not None or not isinstance(node, fx.Node) or not node.meta["val"].is_complex():
            raise CannotLower("on a complex number and a real one")
        if op_name(node) in MOVEMENTS:
            pairs = self.complex(node.args[0])
            moved = (node.target(ids.contiguous(), *node.args[1:], **node.kwargs) for ids in pairs.ids.unbind(-1))  # type: ignore[operator]
            return pairs.moved(torch.stack(list(moved), -1))
        return self.builder.value(Source("table", self.tables.name(node)), (), (*node.meta["val"].shape, 2))

    def multiply(self, left: Any, right: Any) -> Value:
        weight, x = self.operand(right), self.vector(left)
        if not isinstance(weight, _Parameter) or x.ids.shape[0] != 1:
            raise CannotLower("for something other than one vector times a parameter")
        as_stored = weight.view.shape[::-1] == weight.shape and weight.view.T.is_contiguous()
        return self.matrices.multiply(x, weight.name, transposed=not as_stored)

    def multiply_experts(self, x: Any, experts: Any, chosen: Any, transposed: Any) -> Value:
        weight = self.operand(experts)
        if not isinstance(weight, _Parameter) or not weight.view.is_contiguous():
            raise CannotLower("on something other than a parameter")
        return self.matrices.multiply_experts(self.vector(x), weight.name, self.vector(chosen), transposed)

    def operand(self, node: Any) -> Any:
        """A translated node as it is. Any other becomes a constant or a view of a table."""
        if node in self.values:
            return self.values[node]
        if op_name(node) in MOVEMENTS and node.op == "call_function" and isinstance(node.meta["val"], torch.Tensor):
            return self.move(node)
        shape = tuple(node.meta["val"].shape)
        if node not in self.positional:
            numbers = self.tables.evaluate(node, torch.tensor(0)).float()
            if node in self.saved:
                return self.builder.value(Source("weight", self.keep(node, numbers)), (), shape)
            if len(numbers.unique()) <= 1:
                return self.builder.constant(numbers[:1].sum().item(), shape)
        return self.builder.value(Source("table", self.tables.name(node)), (), shape)

    def vector(self, node: Any) -> Value:
        operand = self.operand(node)
        if isinstance(operand, Value):
            return operand
        if not isinstance(operand, _Parameter):
            raise CannotLower("on complex numbers" if isinstance(operand, _Complex) else "on the token id")
        if operand.view.numel() > MAX_VECTOR:
            raise CannotLower(f"on the whole of {operand.name}")
        whole = self.builder.value(Source("weight", operand.name), (), tuple(operand.shape))
        return whole.moved(whole.ids.as_strided(operand.view.shape, operand.view.stride()))


def _complex_product(x: Value, y: Value) -> Value:
    (a, b), (c, d) = (map(pairs.moved, pairs.ids.unbind(-1)) for pairs in (x, y))
    return RULES["stack"]([a * c - b * d, a * d + b * c], -1)
