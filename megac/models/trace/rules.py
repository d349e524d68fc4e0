"""How each aten op is spelled in the op graph's primitives. To add an op, add its rule here."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from megac.errors import UnsupportedModelError
from megac.ir import block
from megac.ir.graph import Conv, Delta
from megac.models.trace import routing
from megac.models.trace.builder import CannotLower, Value

MAX_VECTOR = 1 << 20  # elements of a parameter that the kernel uses other than as a matrix

# Ops that only move elements. They run as they are, on element ids.
TRANSPOSITIONS = frozenset({"t", "transpose", "permute", "alias", "detach"})
MOVEMENTS = TRANSPOSITIONS | {
    *("view", "_unsafe_view", "reshape", "expand", "squeeze", "unsqueeze"),
    *("slice", "select", "split", "split_with_sizes", "unbind", "clone", "repeat", "flip"),
}


def op_name(node: fx.Node) -> str:
    return getattr(node.target, "__name__", str(node.target)).split(".")[0]


# What an op with no rule usually means, for a user who does not know ATen.
_MEANINGS = {
    **dict.fromkeys(("bmm", "baddbmm"), "It multiplies activations, as Mamba-1 or a model's own attention code does. "),
    "convolution": "megac takes convolutions only as the recurrent layers of transformers' cache have them. ",
}


def refusal(node: fx.Node, detail: str = "") -> UnsupportedModelError:
    op = f"{getattr(node.target, 'namespace', 'python')}.{op_name(node)} {detail}".strip()
    return UnsupportedModelError(
        f"{node.meta['module']} uses {op}, which megac cannot lower. {_MEANINGS.get(op_name(node), '')}"
        "Run this model with transformers instead."
    )


def _power(x: Value, exponent: float | Value) -> Value:
    if exponent in (0.5, -0.5):
        return x.apply("sqrt" if exponent == 0.5 else "rsqrt")
    if isinstance(exponent, Value) or exponent not in (1, 2, 3, 4):
        raise CannotLower("with an exponent other than 1, 2, 3, 4, 0.5 or -0.5")
    return x if exponent == 1 else _power(x, exponent - 1) * x


def _divide(x: Value, y: Value | float, rounding_mode: str | None = None) -> Value:
    if rounding_mode:
        raise CannotLower("with rounding")
    return x / y


def _convert(x: Value, dtype: torch.dtype | None = None, **_: Any) -> Value:
    if dtype is torch.bool:
        return routing.negation(routing.negation(x))
    if dtype not in (None, torch.float32):
        raise CannotLower(f"to convert an activation to {dtype}")
    return x


def _sum(x: Value, dim: list[int] | None = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Value:
    return x.builder.sum(_convert(x, dtype), dim, keepdim)


def _mean(x: Value, dim: list[int] | None = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Value:
    total = _sum(x, dim, keepdim, dtype)
    return total * (total.ids.numel() / x.ids.numel())


def _layer_norm(x: Value, shape: list[int], gain: Value | None, bias: Value | None, eps: float) -> list[Value]:
    dims = list(range(-len(shape), 0))
    mean = _mean(x, dims, True)
    centred = x - mean
    scale = (_mean(centred * centred, dims, True) + eps).apply("rsqrt")
    result = centred * scale if gain is None else centred * scale * gain
    return [result if bias is None else result + bias, mean, scale]


def _gelu(x: Value, approximate: str = "none") -> Value:
    if approximate == "tanh":
        return x * 0.5 * (((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)).apply("tanh") + 1)
    return x * 0.5 * ((x * math.sqrt(0.5)).apply("erf") + 1)


def _softplus(x: Value, beta: float = 1, threshold: float = 20) -> Value:
    if threshold < 20:  # from there on, the function is x to within fp32's precision
        raise CannotLower("with a threshold under 20")
    y = x * beta
    return (y.apply("maximum", 0) + (y.apply("abs").apply("neg").apply("exp") + 1).apply("log")) / beta


def _clamp(x: Value, min: Value | float | None = None, max: Value | float | None = None) -> Value:
    x = x if min is None else x.apply("maximum", min)
    return x if max is None else x.apply("minimum", max)


def _stack(values: list[Value], dim: int = 0) -> Value:
    return values[0].builder.concatenate([v.moved(v.ids.unsqueeze(dim)) for v in values], dim)


def _slice_scatter(
    x: Value, part: Value, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Value:
    first, stop, _ = slice(start, end).indices(x.ids.shape[dim])
    if step != 1:
        raise CannotLower("with a step")
    before, _, after = map(x.moved, x.ids.tensor_split([first, stop], dim))
    return x.builder.concatenate([before, part, after], dim)


def _select_scatter(x: Value, part: Value, dim: int, index: int) -> Value:
    first = index % x.ids.shape[dim]
    return _slice_scatter(x, part.moved(part.ids.unsqueeze(dim)), dim, first, first + 1)


def _softmax(x: Value, dim: int, half_to_float: bool) -> Value:
    powers = (x - x.builder.top(x, 1, dim)[0]).apply("exp")
    result = powers / _sum(powers, [dim], True)
    x.builder.softmaxes[result.node] = x.builder.flat(x)  # a top-k of it takes it in
    return result


def _batched_product(x: Value, y: Value) -> Value:
    """Small blocks, as some adapters have. The translator sees to it that one side is the same for every token."""
    if x.ids.numel() * y.ids.shape[2] > MAX_VECTOR:
        raise CannotLower(f"for more than {MAX_VECTOR} products")
    return _sum(x.moved(x.ids[:, :, None]) * y.moved(y.ids.mT[:, None]), [-1])


def _convolution(x: Value, taps: Value) -> Value:
    if taps.ids.shape[1] > block.MAX_TAPS:
        raise CannotLower(f"over more than {block.MAX_TAPS} positions")
    return x.builder.value(Conv(taps.ids.shape[1]), tuple(map(x.builder.flat, (x, taps))), tuple(x.ids.shape))


def _delta_rule(query: Value, key: Value, value: Value, decay: Value, rate: Value, corrects: bool) -> Value:
    (groups, key_size), (heads, value_size) = key.ids.shape[2:], value.ids.shape[2:]
    if key_size % 4 or key_size > block.MAX_KEY_SIZE:
        raise CannotLower(f"with a state size that is not a multiple of 4 up to {block.MAX_KEY_SIZE}")
    if query.ids.shape != key.ids.shape or heads % groups or not decay.ids.numel() == rate.ids.numel() == heads:
        raise CannotLower("with something other than one decay and one rate for each head")
    args = tuple(map(value.builder.flat, (query, key, value, decay, rate)))
    return value.builder.value(Delta(heads, groups, key_size, value_size, corrects), args, tuple(value.ids.shape))


def _primitive(function: str) -> Callable[..., Value]:
    return lambda x, *others: x.apply(function, *others)


RULES: dict[str, Callable[..., Any]] = {
    **{
        name: _primitive(name)
        for name in ("neg", "abs", "exp", "expm1", "log", "log1p", "sqrt", "rsqrt", "tanh", "erf")
    },
    **{name: _primitive(name) for name in ("mul", "maximum", "minimum", "gt")},
    "lt": lambda x, y: x.builder.apply("gt", y, x),
    "where": routing.where,
    "masked_fill": lambda x, mask, number: routing.where(mask, number, x),
    "logical_not": routing.negation,
    "add": lambda x, y, alpha=1: x + (y if alpha == 1 else y * alpha),
    "sub": lambda x, y, alpha=1: x - (y if alpha == 1 else y * alpha),
    "rsub": lambda x, y, alpha=1: x * -alpha + y,
    "div": _divide,
    "reciprocal": lambda x: 1 / x,
    "pow": _power,
    "clamp": _clamp,
    "relu": lambda x: _clamp(x, 0),
    "sigmoid": lambda x: 1 / (x.apply("neg").apply("exp") + 1),
    "silu": lambda x: x / (x.apply("neg").apply("exp") + 1),
    "gelu": _gelu,
    "softplus": _softplus,
    "_softmax": _softmax,
    "topk": routing.topk,
    "max": routing.maximum,
    "gather": routing.gather,
    "scatter": routing.scatter,
    "bmm": _batched_product,
    "zeros_like": lambda x, **_: x.builder.constant(0, tuple(x.ids.shape)),
    "sum": _sum,
    "mean": _mean,
    "native_layer_norm": _layer_norm,
    "cat": lambda values, dim=0: values[0].builder.concatenate(values, dim),
    "stack": _stack,
    "slice_scatter": _slice_scatter,
    "select_scatter": _select_scatter,
    "copy": lambda x, source, *_: source.moved(source.ids.expand(x.ids.shape)),
    "_to_copy": _convert,
    "conv": _convolution,
    "delta": _delta_rule,
}
