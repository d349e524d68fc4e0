"""Run, on real tensors, a part of a trace that does not depend on the token."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_map_only

_CPU = torch.device("cpu")


class NotFixed(Exception):
    """The value depends on chance, or on an input that was not given."""


def replay(
    node: fx.Node, given: Callable[[fx.Node], torch.Tensor | None], root: torch.nn.Module, device: torch.device = _CPU
) -> torch.Tensor:
    """`given` has the values of the trace's inputs, on the device."""
    known: dict[fx.Node, Any] = {}

    def run(node: fx.Node) -> Any:
        if node not in known:
            known[node] = evaluate(node)
        return known[node]

    def evaluate(node: fx.Node) -> Any:
        if node.op == "get_attr":
            return attrgetter(str(node.target))(root).to(device)
        if node.op == "placeholder" and (value := given(node)) is not None:
            return value
        if node.op == "placeholder" or torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            raise NotFixed
        args, kwargs = fx.map_arg((node.args, node.kwargs), run)
        return node.target(*args, **tree_map_only(torch.device, lambda _: device, dict(kwargs)))  # type: ignore[operator]

    try:
        with torch.autocast(device.type, enabled=False):
            return run(node)
    finally:
        known.clear()  # the two functions form a cycle, which would hold the tensors until it is collected
