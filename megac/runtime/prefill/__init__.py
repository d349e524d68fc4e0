"""Prefill: the model's ops for many tokens at once, by matrix-matrix products, into the sequences' caches.

Launched from Python, a short prefill would be bound by the host. So on a GPU its length is padded to a bucket, and
from a bucket's second use on, the steps between one attention and the next are replayed as a CUDA graph. For the
short start of one sequence even that is bound by the host, so there attention is in the graph too.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import cached_property, partial
from itertools import groupby
from typing import NamedTuple

import torch

from megac.errors import DeviceError
from megac.ir import cost
from megac.ir.cost import cache_dtype
from megac.ir.graph import Graph, Parameter
from megac.ir.ops import Product, Work
from megac.ir.schedule import Schedule
from megac.runtime import watchdog
from megac.runtime.attend import true_fp32
from megac.runtime.backend import Backend, Recorder
from megac.runtime.kv import KVCache
from megac.runtime.memory import room_for
from megac.runtime.prefill.frame import MOST_SEGMENTS, Frame, Step, workspace_bytes
from megac.runtime.prefill.plan import Plan
from megac.runtime.weights import Tensors

BUCKETS = (16, 32, 64, 128, 192, 256, 384, 512, 640, 768, 896, 1024, 1280, 1536, 1792, 2048)  # tokens
MOST_BYTES = 160 << 20  # of the activations that the graphs share; a bucket that needs more has no graphs
MOST_WHOLE = 256  # tokens of a pass whose attention is in the graph

_CHUNK = {"cuda": 16384, "cpu": 1024}  # tokens at a time, which bounds the activations' memory

Hidden = dict[str, torch.Tensor]  # what the head reads for one token, in fp32
Job = list[tuple[KVCache, list[int]]]  # caches, and the tokens to append to each

log = logging.getLogger("megac")


class Form(NamedTuple):
    tokens: int  # with the padding
    whole: bool = False  # whether the frame has a cache of its own


class Prefill:
    def __init__(self, ops: list[Work], graph: Graph, schedule: Schedule, backend: Backend) -> None:
        self._ops, self._graph, self._schedule, self._backend = ops, graph, schedule, backend
        self._cached: torch.dtype = getattr(torch, cache_dtype(graph, schedule.precision))
        self.narrow = schedule.precision == "fast" and backend.device.type == "cuda"
        self._seen: set[Form] = set()
        self._recorded: dict[Form, tuple[Frame, list[Callable[[], object]]]] = {}
        self._memory: tuple[torch.Tensor, torch.Tensor] | None = None  # their workspace and scratch
        self._can_record = True
        self.most_tokens = watchdog.PREFILL_TOKENS if backend.watchdog else _CHUNK[backend.device.type]  # in one pass

    def with_ops(self, ops: list[Work], graph: Graph) -> "Prefill":
        """For another forward of the same model."""
        return Prefill(ops, graph, self._schedule, self._backend)

    @cached_property
    def plan(self) -> Plan:
        return Plan(self._ops, self._graph, self._backend, self.narrow, self._cached)

    @cached_property
    def buckets(self) -> list[int]:
        fitting = [count for count in BUCKETS if workspace_bytes(self.plan.token_bytes, count) <= MOST_BYTES]
        return fitting if self._backend.recorder else []

    def takes_weights_as_they_are(self) -> bool:
        """For a short prompt."""

        def as_it_is(known: Parameter) -> bool:
            if known.format:
                return known.format.lossless and self.narrow and len(known.shape) == 2
            return self.narrow or known.dtype == "float32"

        products = (op for op in self._ops if isinstance(op, Product))
        return all(as_it_is(self._graph.parameters[name]) for op in products for name in op.matrices)

    def forget_graphs(self) -> None:
        """They hold the weights' addresses."""
        self._seen, self._recorded, self._memory = set(), {}, None

    def only_replays(self, job: Job) -> bool:
        """Whether `run` would take no weight by its name, since the graphs have their addresses."""
        first, *others = self._chunks(job)
        return not others and self._form(first) in self._recorded and not self.plan.names_weights

    def run(self, weights: Tensors, tables: Tensors, job: Job) -> list[Hidden]:
        """The caches must have room. Returns the state of each one's last token. A GPU may still be working on it."""
        device, found = self._backend.device, {}
        with self._room(), true_fp32(device), self._backend.current(), torch.inference_mode():
            for chunk in self._chunks(job):
                hidden = self._run_chunk(weights, tables, chunk)
                for k, (cache, tokens) in enumerate(chunk):
                    cache.tokens += tokens
                    found[cache] = {name: lines[k] for name, lines in hidden.items()}
        return [found[cache] for cache, _ in job]

    def _room(self) -> AbstractContextManager[None]:
        return room_for("the prompt's activations", None, self._backend.device, "Free some, or shorten the prompt.")

    def _chunks(self, job: Job) -> Iterator[Job]:
        size, chunk = self.most_tokens, Job()
        for cache, tokens in job:
            for first in range(0, len(tokens), size):
                piece = tokens[first : first + size]
                if len(chunk) == MOST_SEGMENTS or sum(len(others) for _, others in chunk) + len(piece) > size:
                    yield chunk
                    chunk = []
                chunk.append((cache, piece))
        if chunk:
            yield chunk

    def _run_chunk(self, weights: Tensors, tables: Tensors, chunk: Job) -> Hidden:
        form, recorder = self._form(chunk), self._backend.recorder
        if recorder and self._can_record and form in self._seen and form not in self._recorded:
            self._record(recorder, form, weights)
        if recorder and form in self._recorded:
            with recorder.replaying():
                return self._pass(*self._recorded[form], weights, tables, chunk)
        self._seen |= {form} if form.tokens in self.buckets else set()
        frame = self._frame(*self._allocate(form), form)
        return self._pass(frame, [partial(_run_steps, self.plan.steps, frame)], weights, tables, chunk)

    def _form(self, chunk: Job) -> Form:
        """A frame's own cache takes the part of the graphs' workspace that only longer passes use."""
        count = sum(len(tokens) for _, tokens in chunk)
        if (bucket := next((bucket for bucket in self.buckets if bucket >= count), None)) is None:
            return Form(count)
        whole = bucket <= MOST_WHOLE and len(chunk) == 1 and not chunk[0][0].tokens and not self._schedule.recurrent
        return Form(bucket, whole and self._bytes(Form(bucket, True)) <= self._bytes(Form(self.buckets[-1])))

    def _bytes(self, form: Form) -> int:
        cached = cost.cache_bytes(self._schedule, form.tokens) if form.whole else 0
        return workspace_bytes(self.plan.token_bytes, form.tokens) + cached

    def _frame(self, workspace: torch.Tensor, scratch: torch.Tensor, form: Form) -> Frame:
        rest = workspace[self._bytes(Form(form.tokens)) :]
        cache = KVCache(self._schedule, form.tokens, workspace.device, rest) if form.whole else None
        return Frame(workspace, scratch, form.tokens, cache)

    def _pass(
        self, frame: Frame, pieces: list[Callable[[], object]], weights: Tensors, tables: Tensors, chunk: Job
    ) -> Hidden:
        try:
            with (ranks := self._backend.ranks).together(), self._room(), ranks.uninterrupted():
                frame.enter(weights, tables, chunk)
                ranks.meet(ranks.count > 1 and [(hash(tuple(cache.tokens)), tokens) for cache, tokens in chunk])
                try:
                    for piece in pieces:
                        piece()
                except Exception:  # The other ranks wait in these sums, and only after them can they hear of the error.
                    _run_steps(self.plan.reductions[frame.reductions :], frame)
                    raise
                hidden = {name: frame.used(own).to(torch.float32, copy=True) for name, own in self.plan.hidden.items()}
            for segment in frame.segments:
                if state := segment.cache.recurrent:
                    state.length = segment.positions.stop
                    state.keep(segment.snapshots)
            if frame.cache:
                chunk[0][0].copy_from(frame.cache, len(chunk[0][1]))
            return hidden
        finally:
            frame.leave()

    def _allocate(self, form: Form) -> tuple[torch.Tensor, torch.Tensor]:
        new = partial(torch.empty, dtype=torch.uint8, device=self._backend.device)
        return new(self._bytes(form)), new(self.plan.scratch_bytes)

    def _record(self, recorder: Recorder, form: Form, weights: Tensors) -> None:
        """Without graphs the same kernels run, so a failure here costs only time."""
        try:
            self._memory = self._memory or self._allocate(Form(self.buckets[-1]))
        except torch.OutOfMemoryError:  # there may be room next time
            return
        frame, pieces = self._frame(*self._memory, form), []
        try:
            frame.weights = weights
            for recordable, steps in groupby(self.plan.steps, frame.can_record):
                piece = partial(_run_steps, list(steps), frame)
                pieces.append(recorder.record(piece) if recordable else piece)
            self._recorded[form] = frame, pieces
        except DeviceError as error:
            log.warning("megac cannot record a CUDA graph, so the first token takes longer. %s", error)
            self._can_record = False
        finally:
            frame.leave()


def _run_steps(steps: list[Step], frame: Frame) -> None:
    for step in steps:
        step.run(frame)
