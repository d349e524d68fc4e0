"""What the CPU and the GPU both offer."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol, SupportsInt

import torch

from megac.codegen.prefill import Elementwise
from megac.errors import InputError
from megac.ir import block
from megac.ir.graph import Graph, Parameter
from megac.ir.schedule import Schedule, Weight
from megac.quantise.coded import Coded, parts_of
from megac.runtime.memory import room_for
from megac.runtime.sequence import Sequence
from megac.validator.certify import Certified

Tensors = Mapping[str, torch.Tensor]
Evaluate = Callable[[list[torch.Tensor], torch.Tensor], None]


@dataclass(frozen=True)
class Sampling:
    """transformers' processors of these names, in its order. A temperature of 0 takes the best token."""

    penalty: float = 1.0
    banned_steps: int = 0  # for how many steps the tokens marked as banned cannot be chosen
    temperature: float = 0.0
    top_k: int = 0  # 0 for no limit
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0


@dataclass(frozen=True)
class Member:
    """One sequence of a launch. It goes on from the end of its cache."""

    sequence: Sequence
    given: list[int]  # the tokens of the first steps: at least one, and as many for every member
    finished: bool = False
    marks: torch.Tensor | None = None  # uint8, one for each token of the vocabulary; the launch marks what it is fed


@dataclass(frozen=True)
class Request:
    members: list[Member]
    steps: int  # at most; the launch ends once every member has chosen one of the stops
    stops: tuple[int, ...] = ()
    sampling: Sampling | None = None
    keep_logits: bool = False
    timed: bool = False  # by the GPU's own clock


class Flight(Protocol):
    def __iter__(self) -> Iterator[list[int]]:
        """The members' next tokens, step by step as they come."""

    def logits(self) -> torch.Tensor:
        """fp32 [steps, members, vocabulary], before any processor. On a GPU they are ready in stream order."""


class Executor(Protocol):
    schedule: Schedule

    def bind(self, weights: Tensors, tables: Tensors) -> None:
        """Use these tensors, where they lie, for the launches that follow."""

    def launch(self, request: Request) -> AbstractContextManager[Flight]:
        """Leaving the context ends the launch, if it has not ended."""


class Backend(Protocol):
    device: torch.device
    most_given: int  # for up to this many tokens, decode steps are quicker than a prefill
    watchdog: bool  # whether a kernel is killed after a few seconds

    def executor(self, certified: Certified) -> Executor: ...

    def current(self) -> AbstractContextManager[None]:
        """The context in which to call what `formula` returns."""

    def formula(self, work: Elementwise) -> Evaluate:
        """A function of contiguous operands that fills an output of [tokens, size] or [tokens, pieces, piece]."""

    def dense(self, matrix: Coded, dtype: torch.dtype) -> torch.Tensor:
        """Of a matrix in its stored form. Call it in the context `current`."""

    def checksum(self, tensors: list[torch.Tensor]) -> SupportsInt:
        """A GPU works on it until it is converted."""


def check_request(schedule: Schedule, request: Request) -> None:
    """What the validator's proof takes for granted. The callers see to it, so a failure here is a bug."""
    members, size = request.members, schedule.vocabulary()
    most = min([schedule.max_context, *(cache.positions for cache in schedule.caches)])
    fits = 1 <= len(members) <= schedule.batch and 1 <= request.steps <= block.MAX_STEPS
    for member in members:
        fits &= len(member.sequence.tokens) + request.steps <= min(member.sequence.capacity, most)
        fits &= len(member.given) == len(members[0].given) and all(0 <= token < size for token in member.given)
    if not fits or (request.sampling is not None) != schedule.samples():
        raise AssertionError("a launch lies outside what its schedule was certified for")


def check_tensor(name: str, tensor: torch.Tensor | None, known: Parameter | Weight, device: torch.device) -> None:
    """It must be as it was compiled."""
    if tensor is None or (tensor.shape, tensor.dtype, tensor.device) != (
        known.shape,
        getattr(torch, known.dtype),
        device,
    ):
        now = "gone" if tensor is None else f"{tuple(tensor.shape)}, {tensor.dtype}, on {tensor.device}"
        raise InputError(
            f"{name} was compiled as {known.shape}, {known.dtype}, on {device}, and is now {now}. "
            "Compile the model again."
        )
    coded = isinstance(tensor, Coded)
    if getattr(tensor, "format", None) != known.format or (coded and {p.device for p in parts_of(tensor)} != {device}):
        raise InputError(f"{name} is not quantised as it was when it was compiled. Compile the model again.")
    if device.type == "cuda" and any(
        t.data_ptr() % block.ROW_ALIGNMENT or not t.is_contiguous() for t in parts_of(tensor)
    ):
        raise InputError(
            f"{name} is not contiguous and aligned to {block.ROW_ALIGNMENT} bytes. "
            "Replace its data with `.clone(memory_format=torch.contiguous_format)`."
        )


def bound_weights(schedule: Schedule, weights: Tensors, device: torch.device) -> dict[str, list[torch.Tensor]]:
    """The tensors of each of the schedule's weights, pass by pass."""
    for weight in schedule.weights:
        for name in weight.tensors:
            check_tensor(name, weights.get(name), weight, device)
    return {weight.name: [weights[name] for name in weight.tensors] for weight in schedule.weights}


@torch.inference_mode(False)  # they outlive the call
def copy_weights(graph: Graph, weights: Tensors) -> dict[str, torch.Tensor]:
    """The matrices that the kernel cannot read where they lie."""
    copies = {}
    for name, copy in graph.copies.items():
        matrix = weights[copy.tensor].detach()
        matrix = matrix.mT if copy.transposed else matrix
        with room_for(f"a copy of {copy.tensor}", matrix.nbytes, matrix.device, "Free some."):
            copies[name] = matrix.new_zeros(graph.parameters[name].shape)
        copies[name][..., : matrix.shape[-2], : matrix.shape[-1]] = matrix
    return copies


def stored_forms(graph: Graph, weights: Tensors) -> dict[str, torch.Tensor]:
    """The quantised matrices as the graph knows them. Nothing is copied."""
    return {name: matrix.stored() for name in graph.parameters if isinstance(matrix := weights.get(name), Coded)}


def packed_name(tensor: str) -> str:
    return f"{tensor}:packed"


@torch.inference_mode(False)
def pack_weights(schedule: Schedule, weights: Tensors) -> dict[str, torch.Tensor]:
    """Those of the schedule's packed copies that `weights` lacks, as [units, strips, rows, columns]."""
    copies = {}
    for name in (name for weight in schedule.weights if weight.packed for name in weight.tensors):
        if packed_name(name) not in weights:
            matrix = weights[name].detach()
            units = matrix.unflatten(1, (-1, block.STRIP_BYTES // matrix.element_size())).unflatten(
                0, (-1, block.UNIT_ROWS)
            )
            with room_for(f"a packed copy of {name}", matrix.nbytes, matrix.device, "Free some, or do not pack."):
                copies[packed_name(name)] = units.transpose(1, 2).clone(memory_format=torch.contiguous_format)
    return copies
