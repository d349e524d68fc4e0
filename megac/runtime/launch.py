"""The host's side of the decode kernel: its memory, its argument and its results."""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Protocol, cast

import numpy as np
import torch

from megac.codegen.arguments import Launch, Moment, RowArgument, SamplingArgument, SequenceArgument
from megac.codegen.layout import Layout
from megac.ir import cost
from megac.ir.schedule import Schedule
from megac.quantise.coded import Coded, tensors_of
from megac.runtime.inbox import inboxes_for
from megac.runtime.kv import KVCache
from megac.runtime.memory import room_for, upload
from megac.runtime.prefetch import prefetches
from megac.runtime.ranks import ALONE, Ranks
from megac.runtime.request import Request, Row, Run, Sampling, check_request, rows_of
from megac.runtime.stall import stall_error
from megac.runtime.tensor_maps import TensorMap, cache_map, packed_map, tensor_map
from megac.runtime.weights import Tensors, bound_weights, packed_name
from megac.validator.certify import Certified

Encode = Callable[[TensorMap], bytes]  # its 128 bytes

_NOT_YET = -1


class Running(Protocol):
    def ended(self) -> bool:
        """Whether the kernel has ended. If it has not, this takes a moment."""


class Mailbox(ABC):
    """The kernel writes its tokens into the host's memory, where they are polled."""

    running: Running | None = None

    def __init__(self, words: torch.Tensor, rows: int, width: int, used: int) -> None:
        """`words` are on the device, and start with `halt` and `end`. The kernel fills `used` words of each row."""
        self.words, self.complete = words, False
        # The host and the kernel both reach this memory. It holds the word that cancels, and then the rows.
        self.shared = torch.empty(1 + rows * width, dtype=torch.int32, device="cpu", pin_memory=words.is_cuda)
        shared = self.shared.numpy()
        self.cancelled, tokens = shared[:1], shared[1:]
        self.cancelled[:], tokens[:] = 0, _NOT_YET
        self.arrived = tokens.reshape(-1, width)[:, :used]

    @abstractmethod
    def step_at(self, number: int) -> tuple[Schedule, str]:
        """The schedule that a step ran, and where in the launch that was."""

    def pointers(self) -> dict[str, int]:
        words, shared = self.words.data_ptr(), self.shared.data_ptr()
        return {"halt": words, "end": words + 8, "cancel": shared, "tokens": shared + 4}

    @contextmanager
    def ending(self) -> Iterator[None]:
        try:
            yield
        finally:
            if not self.complete:  # else nothing is left for it but to exit
                self.cancel()

    def cancel(self) -> None:
        """Stop the kernel at the end of its step, and wait: it must not outlive the tensors that it uses."""
        self.cancelled[:], ended = 1, False
        while self.running and not ended:
            with suppress(KeyboardInterrupt):
                ended = self.running.ended()

    def rows(self) -> Iterator[list[int]]:
        assert self.running
        for row in self.arrived:
            ended = False
            while _NOT_YET in (tokens := row.tolist()):
                if ended:
                    if halt := int(self.words[:2].view(torch.int64)):
                        raise stall_error(halt, self.step_at)
                    return
                ended = self.running.ended()
            yield tokens
        self.complete = True


class KernelFlight(Mailbox):
    """A launch's own tensors."""

    timeline: torch.Tensor | None = None  # int32 [steps, phases a step, SMs, moments]
    launch: Launch
    executor: "KernelExecutor"

    def __init__(self, schedule: Schedule, request: Request, device: torch.device) -> None:
        self.schedule, self.request, members, size = schedule, request, request.members, schedule.vocabulary()
        self.given = [_row_arguments(runs, schedule.batch) for runs in request.given]
        self.stops = [[token for token in member.stops if 0 <= token < size] for member in members]
        # What goes to the GPU: the words `halt` and `end`, the rows after the first step's, and the members' stops.
        words = [0, 0, 0, *np.frombuffer(b"".join(map(bytes, self.given[1:])), np.int32), *chain(*self.stops)]
        super().__init__(upload(np.array(words, np.int32), device), request.new_tokens, schedule.batch, len(members))
        self.steps = len(request.given) if request.stepwise else request.steps  # of the first launch
        self.fed = 0  # steps
        shape = self.steps, schedule.batch, size
        self.kept = self.words.new_empty(shape, dtype=torch.float32) if request.keep_logits else None

    def argument(self, maps: list[torch.Tensor | None]) -> Launch:
        """`maps` are those of each member's cache."""
        request, given_steps = self.request, len(self.request.given) - 1
        launch = Launch(
            **self.pointers(),
            given=self.words.data_ptr() + 12,
            logits=address(self.kept),
            timeline=address(self.timeline),
            given_steps=given_steps,
            steps=self.steps,
            rows=tuple(self.given[0]),
        )
        stops = launch.given + given_steps * ctypes.sizeof(self.given[0])
        for k, (member, run) in enumerate(zip(request.members, request.last_runs(), strict=True)):
            launch.sequences[k] = SequenceArgument(
                cache=member.cache and member.cache.storage.data_ptr(),
                state=state_address(member.cache),
                maps=address(maps[k]),
                marks=address(member.marks),
                mask=member.mask and member.mask.shared.data_ptr(),
                stops=stops,
                stop_count=len(self.stops[k]),
                capacity=member.cache.capacity if member.cache else self.schedule.max_context,
                shift=member.cache.shift if member.cache else 0,
                start=run.end - 1 - given_steps,
                sampling=SamplingArgument(**vars(member.sampling or Sampling())),
            )
            stops += 4 * len(self.stops[k])
        return launch

    def step_at(self, number: int) -> tuple[Schedule, str]:
        given, end = self.request.given, self.request.last_runs()[0].end
        return (
            self.schedule,
            f"at position {given[number][0].position if number < len(given) else end + number - len(given)}",
        )

    def feed(self, tokens: torch.Tensor) -> None:
        """The same argument serves again, for a row of each member at its next position."""
        launch, runs = self.launch, self.request.last_runs()
        assert self.request.stepwise and self.fed + 1 < self.request.new_tokens and tokens.is_contiguous()
        assert (tokens.shape, tokens.dtype, tokens.device) == ((len(runs),), torch.int64, self.words.device)
        launch.rows[: self.schedule.batch] = _row_arguments(
            [Run(r.member, r.end + self.fed, [0]) for r in runs], self.schedule.batch
        )
        for run in runs:
            launch.sequences[run.member].start = run.end + self.fed
        if self.kept is not None:  # the caller may still hold the last step's
            self.kept = self.kept.new_empty(1, *self.kept.shape[1:])
        launch.fed, launch.logits, launch.given_steps, launch.steps = tokens.data_ptr(), address(self.kept), 0, 1
        launch.tokens += 4 * self.schedule.batch
        self.fed += 1
        self.executor.go(self, self.fed)

    def wind_down(self) -> None:
        self.cancelled[:] = 1

    def logits(self) -> torch.Tensor:
        assert self.kept is not None
        return self.kept

    def __iter__(self) -> Iterator[list[int]]:
        return self.rows()


def address(tensor: torch.Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def state_address(cache: KVCache | None) -> int | None:
    return cache.recurrent.words.data_ptr() if cache and cache.recurrent else None


def _row_arguments(runs: list[Run], batch: int) -> ctypes.Array:
    rows = list(rows_of(runs))
    return (RowArgument * batch)(*rows, *(Row(0, 0, 0, k, 0) for k in range(len(rows), batch)))


class ProgramMemory:
    """A schedule's arena, and where it finds the model's own tensors, or else their packed copies."""

    def __init__(self, schedule: Schedule, device: torch.device, encode: Encode) -> None:
        self.schedule, self.layout, self.device = schedule, Layout(schedule), device
        self.encode = encode if schedule.target.bulk_copies else TensorMap.plain
        with room_for("the activations", 4 * schedule.arena.words, device, "Free some."):
            self.arena = torch.empty(schedule.arena.words, dtype=torch.int32, device=device)
        self.bound_to: list[int] = []
        self.addresses = self.maps = self.arena[:0]

    def bind(self, weights: Tensors, tables: Tensors) -> None:
        bound = bound_weights(self.schedule, weights, self.device)
        addresses = [tensor.data_ptr() for weight in self.layout.vectors for tensor in bound[weight.name]]
        addresses += [tensors_of(t)[1].data_ptr() for weight in self.layout.quantised for t in bound[weight.name]]
        for weight in self.layout.with_second:  # the order, or else the records
            addresses += [
                (t.codes if t.order is None else t.order).data_ptr() for t in cast(list[Coded], bound[weight.name])
            ]
        addresses += [tables[name].data_ptr() for table in self.schedule.tables for name in table.sources()]
        matrices = [
            (packed_map, weights[packed_name(name)]) if weight.packed else (tensor_map, weights[name])
            for weight in self.layout.matrices
            for name in weight.tensors
        ]
        pointers = addresses + [tensors_of(matrix)[0].data_ptr() for _, matrix in matrices]
        if pointers != self.bound_to:
            self.bound_to = []
            words = np.concatenate([np.array([*addresses, 0], np.int64), prefetches(self.schedule, weights).ravel()])
            self.addresses = torch.from_numpy(words).to(self.device)
            self.maps = self._upload([describe(matrix) for describe, matrix in matrices])
            self.bound_to = pointers

    def _upload(self, descriptions: list[TensorMap]) -> torch.Tensor:
        maps = bytearray().join(map(self.encode, descriptions))
        return upload(np.frombuffer(maps, np.uint8), self.device)

    def cache_maps(self, cache: KVCache) -> torch.Tensor:
        view, kind = cache.view(self.schedule), self.schedule.target.bulk_copies
        if kind not in view.maps:
            view.maps[kind] = self._upload([cache_map(planes) for planes in view.caches.values()])
        return view.maps[kind]

    def completed(self, launch: Launch) -> Launch:
        launch.arena, launch.addresses, launch.maps = (t.data_ptr() for t in (self.arena, self.addresses, self.maps))
        return launch


class KernelExecutor(ProgramMemory, ABC):
    """Runs the generated kernel."""

    def __init__(
        self, certified: Certified, device: torch.device, encode: Encode, timeline: bool = False, ranks: Ranks = ALONE
    ) -> None:
        super().__init__(certified.schedule, device, encode)
        self.records_timeline, self.inboxes = timeline, inboxes_for([certified.schedule], ranks, device)

    @abstractmethod
    def start(self, launch: Launch, flight: KernelFlight) -> None:
        """Clear the counters and the tags, start the kernel, and set `flight.running`."""

    @contextmanager
    def launch(self, request: Request) -> Iterator[KernelFlight]:
        check_request(self.schedule, request)
        with room_for("a launch's tokens and logits", None, self.device, "Free some."):
            flight = KernelFlight(self.schedule, request, self.device)
            maps = [self.cache_maps(m.cache) if m.cache and self.schedule.caches else None for m in request.members]
            if self.records_timeline:
                turns = cost.turn_count(self.schedule)
                flight.timeline = self.arena.new_zeros(request.steps, turns, self.schedule.sms, len(Moment))
        with flight.ending():
            flight.launch, flight.executor = flight.argument(maps), self
            self.go(flight, self.inboxes and request.topic())
            yield flight

    def go(self, flight: KernelFlight, topic: object) -> None:
        """Between two of a flight's launches, it may have been bound to longer tables."""
        if self.inboxes:
            self.inboxes.open([flight.launch], topic)
        self.start(self.completed(flight.launch), flight)
