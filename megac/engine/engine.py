"""What a compiled model keeps between calls: its kernels, tables and earlier sequences."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary, WeakSet

import torch

from megac.engine.drafter import Drafter
from megac.engine.embedded import EmbeddedPrefill
from megac.engine.pool import Pool
from megac.engine.weights import Look, Weights
from megac.errors import InputError, UnsafeScheduleError, UnsupportedModelError
from megac.ir import block
from megac.ir.cost import cache_dtype
from megac.runtime import watchdog
from megac.runtime.backend import Backend, Executor
from megac.runtime.memory import room_for
from megac.runtime.prefill import Prefill
from megac.runtime.speculation import Bindable, Pace, Speculator
from megac.runtime.weights import Tensors
from megac.schedule.head import prefill_ops
from megac.schedule.knobs import Variant
from megac.validator.certify import Certified
from megac.validator.speculation import CertifiedSpeculation

if TYPE_CHECKING:
    from megac.models.trace import Traced

Planner = Callable[[Variant, int], Certified]  # for a call with prompts this long; it keeps what it returns

MOST_ROWS = max(block.BATCHES)

_STEPS_A_CONVERSION = 4  # of rows, that take as long as a prefill which must first convert each matrix


class Engine:
    """It serves one `Session` at a time."""

    drafter_engine: Callable[["Traced"], "Engine"]  # makes one, for the same SMs and precision
    drafter: Drafter | None = None  # for the calls that bring none
    embedded: EmbeddedPrefill | str | None = None  # once a call has needed it; or why there is none
    exported: tuple[int, ...] = ()  # the hidden states that it keeps for its drafter

    def __init__(
        self, traced: "Traced", certified: Certified, backend: Backend, planner: Planner, frozen: bool = False
    ) -> None:
        self.traced, self.schedule, self.backend, self.planner = traced, certified.schedule, backend, planner
        self.executors: dict[int, Executor] = {}  # by schedule
        self.speculations: dict[tuple[int, ...], CertifiedSpeculation] = {}  # by programs
        self.speculators: dict[int, Speculator] = {}  # by those
        self.paces: dict[object, tuple[Pace, float]] = {}  # each with its dearest round's cost
        self.drafters: WeakSet[Engine] = WeakSet()  # whose caches may come from this model's states
        self.assistants: WeakKeyDictionary[torch.nn.Module, Any] = WeakKeyDictionary()  # the adapter's, for each
        self.prefill = Prefill(prefill_ops(traced.graph), traced.graph, self.schedule, backend)
        self.dtype: torch.dtype = getattr(torch, cache_dtype(traced.graph, self.schedule.precision))  # of the KV cache
        self.pool = Pool(self.schedule, backend.device, backend.ranks)
        self.weights = Weights(traced, backend, frozen, self._forget)
        self.most_steps = cache(partial(watchdog.most_steps, self.schedule))
        self.lock, self.busy = threading.RLock(), False
        self._tables: dict[bool, tuple[int, Tensors]] = {}  # the short and the long ones, with their positions
        self._head_tables: dict[int, Tensors] = {}  # by executor
        self._bound: WeakKeyDictionary[Bindable, Tensors] = WeakKeyDictionary()  # the tables, if the weights still hold
        converts = backend.device.type == "cuda" and not self.prefill.takes_weights_as_they_are()
        slow_rows = any(weight.format and weight.format.ordered for weight in self.schedule.weights)
        self._most_rows = MOST_ROWS * (_STEPS_A_CONVERSION if converts and not slow_rows else 1)

    @contextmanager
    def serving(self, weights: Tensors | Look) -> Iterator[None]:
        """Another thread waits here for its turn."""
        with self.lock:
            if self.busy:
                raise InputError("generate() was called from inside its own streamer, processor or stopping criterion.")
            try:
                self.busy = True
                self.weights.open(weights)
                yield
            finally:
                self.weights.close()
                self.busy = False

    @contextmanager
    def together(self) -> Iterator[None]:
        """A session of several ranks. If it fails, they may have taken different tokens, and so keep no caches."""
        try:
            with self.backend.ranks.together():
                yield
        except BaseException:
            if self.backend.ranks.count > 1:
                self._forget(moved=False)
            raise

    def executor(self, variant: Variant, length: int) -> Executor:
        """The kernel for a number of rows, for sampling or for a tuned context is made when it is first needed."""
        certified = self.planner(variant, length)
        if id(certified.schedule) not in self.executors:
            self.weights.confirm()
            self.executors[id(certified.schedule)] = self.backend.executor(certified)
        return self.executors[id(certified.schedule)]

    def fits_rows(self, rows: int, samples: bool, length: int) -> bool:
        """Whether the model can have a kernel of so many rows."""
        try:
            self.planner(Variant(rows, samples), length)
        except (UnsupportedModelError, UnsafeScheduleError):  # it is past this GPU's limits, or the validator's
            return False
        return True

    def fits_most_rows(self, samples: bool, length: int) -> bool:
        if self._most_rows and not self.fits_rows(MOST_ROWS, samples, length):
            self._most_rows = 0
        return self._most_rows > 0

    def takes_as_rows(self, tokens: int, samples: bool, length: int) -> bool:
        """Whether that kernel takes this many tokens sooner than a prefill does."""
        return tokens <= self._most_rows and self.fits_most_rows(samples, length)

    def tables(self, positions: int, long: bool) -> Tensors:
        held, tables = self._tables.get(long, (0, {}))
        if min(positions, self.schedule.max_context) > held:
            held = min(max(positions, 2 * held, 1024), self.schedule.max_context)
            with room_for("the position tables", None, self.backend.device, "Free some."):
                source = (long and self.traced.tables.long) or self.traced.tables
                tables = source.compute(held, self.weights.tensors(), self.backend.device)
            self._tables[long] = held, tables
        return tables

    @torch.inference_mode(False)  # they outlive the call
    def head_tables(self, executor: Executor) -> Tensors:
        """Those from which a schedule of the head alone reads: a line for each row."""
        if id(executor) not in self._head_tables:
            new = partial(torch.zeros, executor.schedule.batch, dtype=torch.float32, device=self.backend.device)
            self._head_tables[id(executor)] = {table.name: new(table.width) for table in executor.schedule.tables}
        return self._head_tables[id(executor)]

    def bind(self, executor: Bindable, tables: Tensors) -> None:
        if any(weight.packed for weight in executor.schedule.weights):
            self.weights.verify()
        if self._bound.get(executor) is not tables:
            executor.bind(self.weights.with_packed(executor.schedule), tables)
            self._bound[executor] = tables

    def release(self) -> None:
        """Give back the memory that is not needed to start again without compiling."""
        if self.lock.acquire(blocking=False):  # another thread may be in a call
            if not self.busy:
                self.weights.forget(moved=True)
                self._tables.clear()
                for engine in self.drafters:
                    engine.release()
            self.lock.release()

    def _forget(self, moved: bool) -> None:
        """Drop all that came from the weights."""
        for engine in (self, *self.drafters):
            engine.pool.kept.clear()
        if self.traced.tables.lookups:
            self._tables.clear()
        if moved:
            self._bound.clear()
            self.prefill.forget_graphs()
            if isinstance(self.embedded, EmbeddedPrefill):
                self.embedded.forget_graphs()
