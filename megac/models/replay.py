"""Run, on real tensors, a part of a trace that depends on neither the token nor a parameter."""

from operator import attrgetter
from typing import Any

import torch
from torch import fx


class NotFixed(Exception):
    """The value depends on the token, on a parameter or on chance."""


def replay(node: fx.Node, inputs: dict[fx.Node, Any], root: torch.nn.Module) -> torch.Tensor:
    known = dict(inputs)

    def run(node: fx.Node) -> Any:
        random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        if random or (node not in known and node.op == "placeholder"):
            raise NotFixed
        if node not in known and node.op == "get_attr":
            known[node] = attrgetter(str(node.target))(root)
        elif node not in known:
            args, kwargs = fx.map_arg((node.args, node.kwargs), run)
            known[node] = node.target(*args, **kwargs)  # type: ignore[operator]
        return known[node]

    with torch.autocast("cpu", enabled=False):
        return run(node)
