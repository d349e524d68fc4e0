"""Follow a branch on the position, as dynamic RoPE takes, the way that it goes at a given position.

The trace then holds from there up to the first position at which any branch goes the other way.
"""

from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import fx
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, get_proxy_mode, get_proxy_slot
from torch.overrides import TorchFunctionMode

from megac.models.trace.hooks import PROBED_POSITIONS
from megac.models.trace.replay import NotFixed, replay


def first_raising(function: Callable[[torch.Tensor], object]) -> int:
    """The position from which a function of one position indexes past the end of something, if any does."""

    def raises(position: int) -> bool:
        try:
            function(torch.tensor(position, device="cpu"))
        except (IndexError, RuntimeError):
            return True
        return False

    return bisect_left(range(PROBED_POSITIONS), True, key=raises) if raises(PROBED_POSITIONS - 1) else PROBED_POSITIONS


def first_failing(holds: Callable[[torch.Tensor], torch.Tensor], start: int = 0) -> int:
    """The first position, from `start` on, at which a test of one position fails or raises."""
    end = first_raising(holds)
    for places in torch.arange(start, end, device="cpu").split(1 << 15) if start < end else ():
        if len(failing := places[~torch.vmap(holds)(places)]):
            return int(failing[0])
    return end


class Branches(TorchFunctionMode):
    """A trace's inputs are the tokens, their positions and the model's tensors: `buffers`, with None for a weight."""

    def __init__(self, buffers: list[torch.Tensor | None], tokens: int, start: int) -> None:
        super().__init__()
        self.buffers, self.tokens, self.start = buffers, tokens, start
        self.tests: list[Callable[[torch.Tensor], torch.Tensor]] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.Tensor.__bool__ and (taken := self._follow(args[0])) is not None:
            return taken
        if (
            function is torch.nn.functional.linear
            and args
            and args[0].dim() > 2
            and args[0].numel() == args[0].shape[-1]
        ):
            # A side of 1 may have any stride, and with some torch would not take this for a product with one matrix.
            args = args[0].flatten().view(args[0].shape), *args[1:]
        chooses = function is torch.where and len(args) == 3 and not args[0].dim()  # by one condition for all tokens
        if chooses and (taken := self._follow(args[0])) is not None:
            return torch.where(torch.full((), taken, device="cpu"), *args[1:])
        return function(*args, **kwargs or {})

    def _follow(self, condition: torch.Tensor) -> bool | None:
        mode: Any = get_proxy_mode()
        if mode and (traced := get_proxy_slot(condition, mode.tracer, None)):
            value = partial(self._value, mode.tracer, traced.proxy.node)
            with suppress(NotFixed), disable_proxy_modes_tracing(), unset_fake_temporarily():
                taken = bool(value(torch.tensor(self.start, device="cpu")))
                self.tests.append(lambda position: value(position) == taken)
                return taken
        return None

    def _value(self, tracer: Any, node: fx.Node, position: torch.Tensor) -> torch.Tensor:
        _, positions, *rest = node.graph.find_nodes(op="placeholder")
        known = {place: buffer for place, buffer in zip(rest, self.buffers, strict=True) if buffer is not None}
        return replay(node, (known | {positions: position.expand(1, self.tokens)}).get, tracer.root).reshape(()) != 0

    def positions(self) -> int:
        return min([PROBED_POSITIONS, *(first_failing(test, self.start) for test in self.tests)])
