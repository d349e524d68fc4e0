"""The host's side of the decode kernel: its tensor maps, its argument and its results."""

import struct
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from math import prod
from typing import Protocol

import torch

from megac.codegen.arguments import Launch, Moment, SamplingArgument, SequenceArgument
from megac.codegen.layout import Layout, box_strips
from megac.ir import block, cost
from megac.ir.schedule import Schedule
from megac.quantise.coded import tensors_of
from megac.runtime.memory import room_for
from megac.runtime.request import Request, Sampling, check_request
from megac.runtime.stall import stall_error
from megac.runtime.weights import Tensors, bound_weights, packed_name
from megac.validator.certify import Certified

_NOT_YET = -1


@dataclass(frozen=True)
class TensorMap:
    """A matrix as the copy engine sees it, innermost side first. Boxes land with the 128-byte swizzle."""

    address: int
    item_bytes: int
    sides: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes, of all sides but the first
    box: tuple[int, ...]

    def plain(self) -> bytes:
        """For a kernel without bulk copies, as copies.cuh reads it."""
        sides, strides = (*self.sides, 1)[:3], (*self.strides, 0)
        return struct.pack("2Q4I96x", self.address, strides[1], *sides, strides[0])


def tensor_map(matrix: torch.Tensor) -> TensorMap:
    """Experts lie one below another."""
    shape, matrix = matrix.shape, tensors_of(matrix)[0]
    columns, item = matrix.shape[-1], matrix.element_size()
    rows = matrix.numel() // columns
    strip = block.STRIP_BYTES // item
    if columns % strip:
        return TensorMap(matrix.data_ptr(), item, (columns, rows), (columns * item,), (strip, block.UNIT_ROWS))
    sides, box = (strip, rows, columns // strip), (strip, block.UNIT_ROWS, box_strips(shape, item))
    return TensorMap(matrix.data_ptr(), item, sides, (columns * item, block.STRIP_BYTES), box)


def packed_map(copy: torch.Tensor) -> TensorMap:
    """The copy is [units, strips, rows, columns], and its map runs through all the strips."""
    units, strips, rows, columns = copy.shape
    strides, box = (block.STRIP_BYTES, rows * block.STRIP_BYTES), (columns, rows, min(block.WARPS, strips))
    return TensorMap(copy.data_ptr(), copy.element_size(), (columns, rows, units * strips), strides, box)


def cache_map(cache: torch.Tensor) -> TensorMap:
    """Each head's keys or values are a plane, so that a box that starts before position 0 gets zeros."""
    layers, sides, heads, capacity, size = cache.shape
    item = cache.element_size()
    strides, box = (size * item, capacity * size * item), (block.STRIP_BYTES // item, block.KV_ROWS, 1)
    return TensorMap(cache.data_ptr(), item, (size, capacity, layers * sides * heads), strides, box)


class Running(Protocol):
    def ended(self) -> bool:
        """Whether the kernel has ended. If it has not, this takes a moment."""


class KernelFlight:
    """A launch's own tensors. The kernel writes its tokens into the host's memory, where they are polled."""

    running: Running
    timeline: torch.Tensor | None = None  # int32 [steps, phases a step, SMs, moments]

    def __init__(self, schedule: Schedule, request: Request, device: torch.device) -> None:
        self.schedule, self.request, members = schedule, request, request.members
        self.starts = [len(member.sequence.tokens) for member in members]
        self.views = [member.sequence.view(schedule) for member in members]
        self.halt = torch.empty(1, dtype=torch.int64, device=device)
        shape = request.steps, schedule.batch
        # The host and the kernel both reach this memory: the tokens, and after them the word that cancels.
        self.shared = torch.empty(prod(shape) + 1, dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda")
        self.arrived = self.shared.numpy()[:-1].reshape(shape)[:, : len(members)]
        self.arrived[:], self.shared.numpy()[-1] = _NOT_YET, 0
        self.all_logits = self.halt.new_empty(
            (*shape, schedule.vocabulary() * request.keep_logits), dtype=torch.float32
        )
        self.stops = [token for token in request.stops if 0 <= token < schedule.vocabulary()]
        given = [member.given[1:] for member in members]
        given += given[:1] * (schedule.batch - len(members))
        words = self.stops + [token for step in zip(*given, strict=True) for token in step]
        self.words = torch.tensor(words, dtype=torch.int32, device=device)
        self.complete = False

    def argument(self) -> Launch:
        request, sampling = self.request, self.request.sampling or Sampling()
        launch = Launch(
            halt=self.halt.data_ptr(),
            cancel=self.shared.data_ptr() + self.shared.nbytes - 4,
            stops=self.words.data_ptr(),
            given=self.words.data_ptr() + 4 * len(self.stops),
            tokens=self.shared.data_ptr(),
            logits=self.all_logits.data_ptr() if request.keep_logits else None,
            timeline=None if self.timeline is None else self.timeline.data_ptr(),
            stop_count=len(self.stops),
            given_steps=len(request.members[0].given) - 1,
            steps=request.steps,
            sampling=SamplingArgument(**vars(sampling)),
        )
        for k in range(self.schedule.batch):
            launch.sequences[k].finished = True
        for k, member in enumerate(request.members):
            tensors = member.sequence.storage, self.views[k].maps, member.marks
            state = member.sequence.capacity, self.starts[k], member.given[0], member.finished
            launch.sequences[k] = SequenceArgument(*(None if t is None else t.data_ptr() for t in tensors), *state)
        return launch

    def cancel(self) -> None:
        """Stop the kernel at the end of its step, and wait: it must not outlive the tensors that it uses."""
        self.shared.numpy()[-1], ended = 1, False
        while not ended:
            with suppress(KeyboardInterrupt):
                ended = self.running.ended()

    def logits(self) -> torch.Tensor:
        return self.all_logits[:, : len(self.request.members)]

    def __iter__(self) -> Iterator[list[int]]:
        for row in self.arrived:
            ended = False
            while _NOT_YET in (tokens := row.tolist()):
                if ended:
                    if halt := int(self.halt):
                        raise stall_error(self.schedule, halt, self.starts)
                    return
                ended = self.running.ended()
            yield tokens
        self.complete = True


class KernelExecutor(ABC):
    """Runs the generated kernel on the model's own tensors. Only a schedule that packs weights reads copies."""

    def __init__(self, certified: Certified, device: torch.device, timeline: bool = False) -> None:
        self.records_timeline = timeline
        self.schedule, self.layout, self.device = certified.schedule, Layout(certified.schedule), device
        with room_for("the activations", 4 * self.schedule.arena.words, device, "Free some."):
            self.arena = torch.empty(self.schedule.arena.words, dtype=torch.int32, device=device)
        self.bound_to: list[int] = []
        self.addresses = self.maps = self.arena[:0]

    @abstractmethod
    def encode(self, description: TensorMap) -> bytes:
        """The 128 bytes of a tensor map."""

    @abstractmethod
    def start(self, launch: Launch, flight: KernelFlight) -> Running:
        """Clear the halt word, the counters and the tags, and start the kernel."""

    def bind(self, weights: Tensors, tables: Tensors) -> None:
        bound = bound_weights(self.schedule, weights, self.device)
        addresses = [tensor.data_ptr() for weight in self.layout.vectors for tensor in bound[weight.name]]
        addresses += [tensors_of(t)[1].data_ptr() for weight in self.layout.quantised for t in bound[weight.name]]
        addresses += [tables[name].data_ptr() for table in self.schedule.tables for name in table.sources()]
        matrices = [
            (packed_map, weights[packed_name(name)]) if weight.packed else (tensor_map, weights[name])
            for weight in self.layout.matrices
            for name in weight.tensors
        ]
        pointers = addresses + [tensors_of(matrix)[0].data_ptr() for _, matrix in matrices]
        if pointers != self.bound_to:
            self.bound_to = []
            self.addresses = torch.tensor([*addresses, 0], dtype=torch.int64, device=self.device)
            self.maps = self._upload([describe(matrix) for describe, matrix in matrices])
            self.bound_to = pointers

    def _upload(self, descriptions: list[TensorMap]) -> torch.Tensor:
        maps = bytearray().join(map(self.encode if self.schedule.target.bulk_copies else TensorMap.plain, descriptions))
        return torch.frombuffer(maps, dtype=torch.uint8).to(self.device, copy=True)

    @contextmanager
    def launch(self, request: Request) -> Iterator[KernelFlight]:
        check_request(self.schedule, request)
        with room_for("a launch's tokens and logits", None, self.device, "Free some."):
            flight = KernelFlight(self.schedule, request, self.device)
            for view in flight.views:
                if view.maps is None and view.caches:
                    view.maps = self._upload([cache_map(cache) for cache in view.caches.values()])
            if self.records_timeline:
                turns = cost.phase_count(self.schedule)
                flight.timeline = self.arena.new_zeros(request.steps, turns, self.schedule.sms, len(Moment))
        launch = flight.argument()
        launch.arena, launch.addresses, launch.maps = (t.data_ptr() for t in (self.arena, self.addresses, self.maps))
        flight.running = self.start(launch, flight)
        try:
            yield flight
        finally:
            if not flight.complete:  # else nothing is left for it but to exit
                flight.cancel()
