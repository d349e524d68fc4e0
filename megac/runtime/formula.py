"""Evaluate an expression in torch, for several tokens at once."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch

from megac.ir.expr import Apply, Const, Dot, Expr, Load, Select, Total, walk
from megac.ir.graph import FUNCTIONS
from megac.ir.index import Index

_FUNCTIONS = {name: getattr(torch, name) for name in FUNCTIONS}


@dataclass
class Operands:
    source: Callable[[str, str], torch.Tensor]  # from a load's space and name to [tokens or 1, width]
    dots: list[torch.Tensor] = field(default_factory=list)
    totals: dict[int, torch.Tensor] = field(default_factory=dict)  # computed so far, by the identity of the expression


class Formula:
    """An expression over [start, stop), whose totals run over `columns`, or over each `head` elements."""

    def __init__(self, expr: Expr, start: int, stop: int, columns: int = 0, head: int = 0) -> None:
        self.start, self.stop, self.columns, self.head = start, stop, columns, head
        places = {node: k for k, node in enumerate(dict.fromkeys(walk(expr, into_totals=False)))}
        self.steps = [
            (self._step(node), [places[arg] for arg in node.args] if isinstance(node, Apply | Select) else [])
            for node in places
        ]

    def __call__(self, operands: Operands) -> torch.Tensor:
        """fp32 [tokens or 1, stop - start]."""
        values: list[torch.Tensor] = []
        for function, args in self.steps:
            values.append(function(*[values[k] for k in args]) if args else function(operands))
        return values[-1].expand(-1, self.stop - self.start)

    def _step(self, node: Expr) -> Callable[..., torch.Tensor]:
        match node:
            case Const(value):
                constant = torch.tensor([[value]], dtype=torch.float32, device="cpu")
                return lambda _: constant
            case Load(space, name, index):
                places = _places(index, self.start, self.stop)
                return lambda operands: operands.source(space, name)[:, places].float()
            case Apply(function):
                return _FUNCTIONS[function]
            case Select(index, bound):
                below = torch.from_numpy(index.over(self.start, self.stop) < bound)
                return lambda a, b: torch.where(below, a, b)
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


def _places(index: Index, start: int, stop: int) -> slice | torch.Tensor:
    places = index.over(start, stop)
    return slice(int(places[0]), int(places[-1]) + 1) if (np.diff(places) == 1).all() else torch.from_numpy(places)
