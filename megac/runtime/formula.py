"""Evaluate an expression in torch, for several tokens at once."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch

from megac.ir.expr import Apply, Const, Dot, Expr, Load, Lookup, Select, Total, loads, walk
from megac.ir.graph import FUNCTIONS
from megac.ir.index import Index

_CPU = torch.device("cpu")
_FUNCTIONS: dict[str, Callable[..., torch.Tensor]] = {name: getattr(torch, name) for name in FUNCTIONS} | {
    "gt": lambda a, b: (a > b).float(),
    "eq": lambda a, b: (a == b).float(),
    "where": lambda condition, a, b: torch.where(condition != 0, a, b),
}


@dataclass
class Operands:
    source: Callable[[str, str], torch.Tensor]  # from a load's space and name to [tokens or 1, width]
    layer: int = 0
    dots: list[torch.Tensor] = field(default_factory=list)
    totals: dict[int, torch.Tensor] = field(default_factory=dict)  # computed so far, by the identity of the expression


class Formula:
    """An expression over [start, stop), whose totals run over `columns`, or over each `head` elements."""

    def __init__(
        self, expr: Expr, start: int, stop: int, columns: int = 0, head: int = 0, device: torch.device = _CPU
    ) -> None:
        self.start, self.stop, self.columns, self.head, self.device = start, stop, columns, head, device
        places = {node: k for k, node in enumerate(dict.fromkeys(walk(expr, into_totals=False)))}
        self.steps = [
            (self._step(node), [places[arg] for arg in node.args] if isinstance(node, Apply | Select | Lookup) else [])
            for node in places
        ]

    def __call__(self, operands: Operands) -> torch.Tensor:
        """fp32 [tokens or 1, stop - start]."""
        values: list[torch.Tensor] = []
        for function, args in self.steps:
            values.append(function(operands, *[values[k] for k in args]))
        return values[-1].expand(-1, self.stop - self.start)

    def _step(self, node: Expr) -> Callable[..., torch.Tensor]:
        match node:
            case Const(value):
                constant = torch.tensor([[value]], dtype=torch.float32, device=self.device)
                return lambda _: constant
            case Load(space, name, index, shifts):
                places = _places(index, self.start, self.stop, self.device)
                if shifts:
                    return lambda operands: operands.source(space, name)[:, shifts[operands.layer] :][:, places].float()
                return lambda operands: operands.source(space, name)[:, places].float()
            case Lookup(rows, width, args):
                (first,), columns = loads(args[0]), loads(args[0])[0].index.over(self.start, self.stop)

                def look_up(operands: Operands, _: torch.Tensor, numbers: torch.Tensor) -> torch.Tensor:
                    starts = numbers.nan_to_num(0).clamp(0, rows - 1).long() * width
                    return operands.source(first.space, first.name)[0, starts + torch.from_numpy(columns)].float()

                return look_up
            case Apply(function):
                return lambda _, *args: _FUNCTIONS[function](*args)
            case Select(index, bound):
                below = torch.from_numpy(index.over(self.start, self.stop) < bound).to(self.device)
                return lambda _, a, b: torch.where(below, a, b)
            case Total(args) if head := self.head:
                term = Formula(args[0], self.start, self.stop, head=head)
                return lambda operands: term(operands).unflatten(1, (-1, head)).sum(2).repeat_interleave(head, 1)
            case Total(args):
                term = Formula(args[0], 0, self.columns, self.columns)

                def total(operands: Operands) -> torch.Tensor:
                    if id(node) not in operands.totals:
                        operands.totals[id(node)] = term(operands).sum(1, keepdim=True)
                    return operands.totals[id(node)]

                return total
            case Dot(matrix):
                return lambda operands: operands.dots[matrix]


def _places(index: Index, start: int, stop: int, device: torch.device) -> slice | torch.Tensor:
    places = index.over(start, stop)
    return (
        slice(int(places[0]), int(places[-1]) + 1)
        if (np.diff(places) == 1).all()
        else torch.from_numpy(places).to(device)
    )
