"""Refuse a model whose forward treats a run of tokens as more than its tokens one by one.

The op graph comes from a trace of one token. That trace cannot show a shift or a mean along the
sequence, or a use of its length, so it is compared with a trace of many.
"""

from itertools import zip_longest

from torch import fx

from megac.errors import UnsupportedModelError
from megac.models.trace.capture import Capture
from megac.models.trace.rules import MOVEMENTS, op_name

MANY = 1009  # a prime, so that a tensor's size shows whether it has the sequence axis

_REARRANGEMENTS = MOVEMENTS | {"getitem"}


def check_tokenwise(one: Capture, many: Capture) -> None:
    varying = {many.token, many.position}
    for node in _live(many):
        if varying.intersection(node.all_input_nodes):
            varying.add(node)
            if any(size % MANY for size in _sizes(node)):
                raise _refusal(node)
    computed = ([node for node in _live(trace) if op_name(node) not in _REARRANGEMENTS] for trace in (one, many))
    for short, long in zip_longest(*computed):
        if short is None or long is None or _signature(short) != _signature(long):
            raise _refusal(long or short)
        if long not in varying and _sizes(long) != _sizes(short):
            raise _refusal(long)


def _live(trace: Capture) -> list[fx.Node]:
    return [node for node in trace.module.graph.nodes if node.op == "call_function"]


def _sizes(node: fx.Node) -> list[int]:
    values = node.meta.get("val", ())  # torch notes none for a sparse tensor
    return [value.numel() for value in (values if isinstance(values, list | tuple) else [values])]


def _signature(node: fx.Node) -> tuple[str, list]:
    numbers = [arg for arg in (*node.args, *node.kwargs.values()) if isinstance(arg, int | float)]
    return op_name(node), numbers


def _refusal(node: fx.Node) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"{node.meta['module']} mixes positions outside attention, or depends on the sequence's length "
        f"(at {op_name(node)}), which megac cannot lower. Run this model with transformers instead."
    )
