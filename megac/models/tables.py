"""The parts of a trace that depend on neither the token nor a parameter. torch itself evaluates them."""

from operator import attrgetter
from typing import Any

import torch
from torch import fx

from megac.errors import InputError
from megac.models.capture import Capture


class Tables:
    """Values that depend at most on the position, such as RoPE's cosines, as a row for each position."""

    def __init__(self, capture: Capture) -> None:
        self._capture = capture
        self._names: dict[fx.Node, str] = {}
        self.widths: dict[str, int] = {}

    def name(self, node: fx.Node) -> str:
        name = self._names.setdefault(node, f"table{len(self._names)}")
        self.widths[name] = node.meta["val"].numel()
        return name

    def evaluate(self, node: fx.Node, position: torch.Tensor) -> torch.Tensor:
        known: dict[fx.Node, Any] = {**self._capture.buffers, self._capture.position: position.view(1, 1)}

        def run(node: fx.Node) -> Any:
            if node not in known and node.op == "get_attr":
                known[node] = attrgetter(str(node.target))(self._capture.module)
            elif node not in known:
                args, kwargs = fx.map_arg((node.args, node.kwargs), run)
                known[node] = node.target(*args, **kwargs)  # type: ignore[operator]
            return known[node]

        with torch.autocast("cpu", enabled=False):
            return run(node).float().flatten()

    def compute(self, positions: int) -> dict[str, torch.Tensor]:
        """Each table as fp32 [positions, width], on the CPU."""
        rows = torch.vmap(self.evaluate, in_dims=(None, 0))
        places = torch.arange(positions, device="cpu")
        try:
            return {name: rows(node, places).contiguous() for node, name in self._names.items()}
        except IndexError as error:
            raise InputError(
                f"The model has no values for {positions} positions ({error}). Lower max_context."
            ) from error
