"""The parts of a trace that depend on the position alone. torch itself evaluates them."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import fx

from megac.models.trace.branches import first_failing, first_raising
from megac.models.trace.capture import Capture
from megac.models.trace.hooks import PROBED_POSITIONS
from megac.models.trace.replay import replay


class Tables:
    """A row for each position: of values such as RoPE's cosines, or of a parameter such as learned positions."""

    def __init__(self, capture: Capture) -> None:
        self._capture = capture
        self._names: dict[fx.Node, str] = {}
        self.widths: dict[str, int] = {}
        self.lookups: dict[str, str] = {}  # the parameter that a table's rows come from, if any does
        self.positions = capture.positions  # that the model has values for
        self.switch = PROBED_POSITIONS  # the first position that needs the long tables
        self.long: Tables | None = None

    def ends_at_branch(self) -> bool:
        return self.positions == self._capture.positions < PROBED_POSITIONS

    def extend(self, long: "Tables") -> None:
        """Once a sequence reaches the end of these, all of its positions take the long ones, as in longrope."""
        self.switch, self.long, self.positions = self.positions, long, long.positions

    def name(self, node: fx.Node) -> str:
        if node not in self._names:
            self.positions = min(self.positions, first_raising(partial(self.evaluate, node)))
        return self._name(node)

    def _name(self, node: fx.Node) -> str:
        name = self._names.setdefault(node, f"table{len(self._names)}")
        self.widths[name] = node.meta["val"].numel() * (1 + node.meta["val"].is_complex())
        return name

    def lookup(self, node: fx.Node, parameter: str, rows: int) -> str:
        """`node` takes rows of a parameter, at places that depend on the position alone."""

        def inside(position: torch.Tensor) -> torch.Tensor:
            places = self.evaluate(node.all_input_nodes[1], position)
            return ((places >= 0) & (places < rows)).all()

        self.lookups[self._name(node)], self.positions = parameter, min(self.positions, first_failing(inside))
        return self._name(node)

    def evaluate(self, node: fx.Node, position: torch.Tensor) -> torch.Tensor:
        inputs = self._capture.buffers | {self._capture.position: position.view(1, 1)}
        values = replay(node, inputs.get, self._capture.module)
        return (torch.stack([values.real, values.imag], -1) if values.is_complex() else values).flatten()

    def compute(
        self, positions: int, weights: Mapping[str, torch.Tensor], device: torch.device
    ) -> dict[str, torch.Tensor]:
        """Each table as fp32 [positions, width]. Past the model's own positions, the last row repeats."""
        rows = torch.vmap(self.evaluate, in_dims=(None, 0))
        places = torch.arange(positions, device="cpu").clamp(max=self.positions - 1)
        tables = {}
        for node, name in self._names.items():
            if name in self.lookups:
                table = (
                    weights[self.lookups[name]].detach()[rows(node.all_input_nodes[1], places).to(device)].flatten(1)
                )
            else:
                table = rows(node, places)
            tables[name] = table.to(device, torch.float32).contiguous()
        return tables
