"""What the CPU and the GPU both offer."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Protocol, SupportsInt

import torch

from megac.codegen.prefill import Elementwise
from megac.quantise.coded import Coded
from megac.runtime.ranks import Ranks
from megac.runtime.request import Request
from megac.runtime.speculation import Bindable, Speculator
from megac.validator.certify import Certified
from megac.validator.speculation import CertifiedSpeculation

Evaluate = Callable[[list[torch.Tensor], torch.Tensor], None]
Spans = dict[int, int]  # of the device's memory: the bytes at each address


class Flight(Protocol):
    def __iter__(self) -> Iterator[list[int]]:
        """The members' new tokens, step by step as they come. They end early if a mask came late."""

    def wind_down(self) -> None:
        """Ask the launch to end soon. Its tokens still come, and leave every cache and state in step with them."""

    def feed(self, tokens: torch.Tensor) -> None:
        """Queue a stepwise request's next step. The members' tokens are int64 on the device; one out of range is 0."""

    def logits(self) -> torch.Tensor:
        """fp32 [steps, rows, vocabulary], before any processor, since the last `feed`. They are in stream order."""


class Executor(Bindable, Protocol):
    def launch(self, request: Request) -> AbstractContextManager[Flight]:
        """Leaving the context ends the launch, if it has not ended."""


class Recorder(Protocol):
    def record(self, work: Callable[[], object]) -> Callable[[], object]:
        """A function that repeats the kernels of `work`, on the same addresses. Recording runs none of them."""

    def replaying(self) -> AbstractContextManager[object]:
        """The context in which to call such functions."""


class Backend(Protocol):
    device: torch.device
    ranks: Ranks
    recorder: Recorder | None
    watchdog: bool  # whether a kernel is killed after a few seconds

    def executor(self, certified: Certified) -> Executor: ...

    def speculator(self, certified: CertifiedSpeculation) -> Speculator: ...

    def current(self) -> AbstractContextManager[None]:
        """The context in which to call what `formula` returns."""

    def formula(self, work: Elementwise) -> Evaluate:
        """A function of contiguous operands that fills an output of [tokens, size]."""

    def dense(self, matrix: Coded, room: torch.Tensor) -> torch.Tensor:
        """A stored form's values, in its codes' order, at the start of the flat `room`. Call it in `current`."""

    def multiply(self, matrix: Coded, first: int, x: torch.Tensor, y: torch.Tensor, room: torch.Tensor) -> None:
        """Fill y with x times a lossless matrix's rows from `first`, in bf16. It may overwrite `room`."""

    def checksum(self, spans: Spans) -> SupportsInt:
        """A GPU works on it until it is converted. The caller holds the memory."""
