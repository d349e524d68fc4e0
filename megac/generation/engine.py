"""What a compiled model keeps between calls: its kernels, tables and earlier sequences."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial

import torch

from megac.errors import InputError
from megac.ir import block
from megac.models.trace import Traced
from megac.quantise.coded import tensors_of
from megac.runtime import watchdog
from megac.runtime.backend import Backend, Executor, Flight
from megac.runtime.memory import room_for
from megac.runtime.prefill import Prefill
from megac.runtime.request import Request
from megac.runtime.sequence import UNKNOWN, Pool, Sequence
from megac.runtime.weights import Tensors, check_tensor, copy_weights, pack_weights, stored_forms
from megac.schedule.fuse import fuse
from megac.schedule.knobs import Variant
from megac.validator.certify import Certified

Planner = Callable[[Variant, int], Certified]  # for a call with prompts this long; it keeps what it returns

GROUP = max(block.BATCHES)

_RESERVED = 4096  # new positions that a cache makes room for at a time


class Engine:
    def __init__(self, traced: Traced, certified: Certified, backend: Backend, planner: Planner) -> None:
        self.traced, self.schedule, self.backend, self.planner = traced, certified.schedule, backend, planner
        self.executors = {id(self.schedule): backend.executor(certified)}
        ops = [op for phase in fuse(traced.graph, self.schedule.sms, decoding=False) for op in phase]
        self.prefill = Prefill(ops, backend, narrow=self.schedule.precision == "fast" and backend.device.type == "cuda")
        self.pool = Pool(self.schedule, backend.device)
        self.tables: Tensors = {}
        self.positions, self.long = 0, False  # that the tables hold, and whether they are the model's long ones
        self.copies: Tensors | None = None  # derived tensors, and matrices that the kernel cannot read where they lie
        self.packed: dict[str, torch.Tensor] = {}  # copies of the matrices that a schedule packs
        self.most_steps = cache(partial(watchdog.most_steps, self.schedule))
        self._weights_seen: object = None
        self._lock, self._busy = threading.RLock(), False

    def executor(self, variant: Variant, length: int) -> Executor:
        """The kernel for a batch size, for sampling or for a tuned context is made when it is first needed."""
        certified = self.planner(variant, length)
        if id(certified.schedule) not in self.executors:
            self.executors[id(certified.schedule)] = self.backend.executor(certified)
        return self.executors[id(certified.schedule)]

    def extend_tables(self, positions: int, weights: Tensors) -> None:
        if positions > self.positions:
            positions = min(max(positions, 2 * self.positions, 1024), self.schedule.max_context)
            with room_for("the position tables", None, self.backend.device, "Free some."):
                tables = (self.long and self.traced.tables.long) or self.traced.tables
                self.tables = tables.compute(positions, weights, self.backend.device)
            self.positions = positions

    def release(self) -> None:
        """Give back the memory that is not needed to start again without compiling."""
        if self._lock.acquire(blocking=False):  # another thread may be in a call
            if not self._busy:
                self._forget()
                self.tables, self.positions = {}, 0
            self._lock.release()

    def _forget(self) -> None:
        """Drop all that came from the weights."""
        self.pool.kept.clear()
        self.packed.clear()
        self.copies, self.positions = None, 0 if self.traced.tables.lookups else self.positions

    @contextmanager
    def session(self, weights: Tensors) -> Iterator["Session"]:
        with self._lock:
            if self._busy:
                raise InputError("generate() was called from inside its own streamer, processor or stopping criterion.")
            session = Session(self, weights)
            before, self._weights_seen = self._weights_seen, None
            try:
                self._busy = True
                session.forget_if_changed = self._watch(weights, before)
                session.weights = {**weights, **self._derive(weights, session.forget_if_changed)}
                yield session
            finally:
                self._busy = False
                self.pool.keep([] if session.forget_if_changed() and not session.current else session.sequences)

    def _derive(self, weights: Tensors, forget_if_changed: Callable[[], bool]) -> Tensors:
        """The copies. They, and tables that come from a weight, are made again when the weights have changed."""
        if self.traced.graph.copies or self.traced.derived.names or self.traced.tables.lookups:
            forget_if_changed()
        if self.copies is None:
            derived = self.traced.derived.compute(weights, self.backend.device)
            self.copies = derived | copy_weights(self.traced.graph, {**weights, **derived})
        return {**self.copies, **stored_forms(self.traced.graph, weights)}

    def _watch(self, weights: Tensors, before: object) -> Callable[[], bool]:
        """Start a checksum of the weights, since `p.data += ...` leaves a parameter's version as it was.

        The function that is returned waits for it, and tells whether the weights have changed since the last call. If
        so, it first drops the kept sequences and all else that came from the old ones.
        """
        for name, known in self.traced.sources.items():
            check_tensor(name, weights.get(name), known, self.backend.device)
        tensors = [part for name in self.traced.sources for part in tensors_of(weights[name])]
        pointers = [tensor.data_ptr() for tensor in tensors]
        checksum = self.backend.checksum(list(dict(zip(pointers, tensors, strict=True)).values()))

        @cache
        def forget_if_changed() -> bool:
            seen = pointers, int(checksum)
            if seen != before:
                self._forget()
            self._weights_seen = seen
            return seen != before

        return forget_if_changed


class Session:
    """One call's sequences. A *row* is a sequence's tokens without padding."""

    def __init__(self, engine: Engine, weights: Tensors) -> None:
        self.engine, self.weights = engine, weights
        self.sequences: list[Sequence] = []
        self.forget_if_changed: Callable[[], bool] = lambda: True  # see Engine._watch
        self.current = False  # whether the sequences are known to hold nothing from older weights
        self._bound: dict[Variant, Tensors] = {}
        self._length = 0  # of the longest row at the first launch: a call keeps to the kernels that this chooses

    def open(self, rows: list[list[int]], new_tokens: int) -> None:
        self.choose_tables(max(map(len, rows)))
        for row in rows:
            positions = min(len(row) + min(new_tokens, _RESERVED), self.engine.schedule.max_context)
            self.sequences.append(self.engine.pool.take(row, positions, self.sequences, self.engine.long))

    def choose_tables(self, longest: int) -> bool:
        """As in transformers, the longest row decides for all. Returns whether that has emptied the caches."""
        engine, long = self.engine, longest > self.engine.traced.tables.switch
        if long == engine.long:
            return False
        engine.long, engine.positions = long, 0
        for sequence in self.sequences:
            sequence.tokens, sequence.long = [], long
        return True

    def tokens_ahead(self, longest: int) -> int:
        """How many tokens may follow the longest row before the tables change or the context ends."""
        end = self.engine.schedule.max_context
        if longest >= end:
            raise InputError(
                f"The reply had not ended at {end} tokens, and more do not fit this model's {end}: there its learned "
                "positions end, or it changes its RoPE. Shorten the prompt, or lower max_new_tokens."
            )
        return (end if self.engine.long else min(end, self.engine.traced.tables.switch + 1)) - longest

    def reserve(self, place: int, length: int, new_tokens: int) -> int:
        """Make room for a row of this length to go on, and return for how many tokens there is room."""
        wanted = length + min(new_tokens, _RESERVED)
        if self.sequences[place].capacity <= length or new_tokens <= _RESERVED:
            self.sequences[place] = self.engine.pool.grown(self.sequences[place], wanted)
        self.engine.extend_tables(self.sequences[place].capacity, self.weights)
        return min(new_tokens, self.sequences[place].capacity - length)

    def catch_up(self, rows: list[list[int]], most_given: int) -> int:
        """Bring each cache to the same distance from its row's end, at most `most_given`, and return that distance."""
        reused = {k: len(s.tokens) for k, s in enumerate(self.sequences) if s.tokens[:1] not in ([], [UNKNOWN])}
        given = self._catch_up(rows, most_given)  # meanwhile a GPU reads the weights for their checksum
        finite = (self.sequences[k].is_finite(length) for k, length in reused.items())
        if reused and not self.current and (self.forget_if_changed() or not all(finite)):
            for sequence in self.sequences:
                sequence.tokens.clear()
            given = self._catch_up(rows, most_given)
        self.current = True
        return given

    def _catch_up(self, rows: list[list[int]], most_given: int) -> int:
        for place, row in enumerate(rows):
            del self.sequences[place].tokens[min(self.sequences[place].shared_length(row), len(row) - 1) :]
            self.sequences[place] = self.engine.pool.grown(self.sequences[place], len(row))
            self.engine.extend_tables(len(row), self.weights)
        pairs = list(zip(self.sequences, rows, strict=True))
        given = max(len(row) - len(sequence.tokens) for sequence, row in pairs)
        if given <= most_given and all(len(row) >= given and row[-given] >= 0 for row in rows):
            for sequence, row in pairs:
                del sequence.tokens[len(row) - given :]
            return given
        # Equal rows, as num_return_sequences makes, are computed once. Tokens from outside are not comparable.
        firsts: dict[object, Sequence] = {}
        sources = [firsts.setdefault(tuple(row) if row[0] >= 0 and len(rows) > 1 else id(s), s) for s, row in pairs]
        work = [(s, row[len(s.tokens) : -1]) for (s, row), source in zip(pairs, sources, strict=True) if source is s]
        self.engine.prefill.run(self.weights, self.engine.tables, work)
        for sequence, source in zip(self.sequences, sources, strict=True):
            if source is not sequence:
                sequence.copy_from(source, len(source.tokens))
        return 1

    def most_new_tokens(self, rows: int, longest: int) -> int:
        """For one launch."""
        if not self.engine.backend.watchdog:
            return block.MAX_STEPS
        return self.engine.most_steps(rows, longest - longest % watchdog.SPAN)

    def launch(self, request: Request) -> AbstractContextManager[Flight]:
        variant = Variant(next(n for n in block.BATCHES if n >= len(request.members)), request.sampling is not None)
        self._length = self._length or max(len(m.sequence.tokens) + len(m.given) for m in request.members)
        executor = self.engine.executor(variant, self._length)
        if self._bound.get(variant) is not self.engine.tables:
            self.bind(executor)
            self._bound[variant] = self.engine.tables
        return executor.launch(request)

    def bind(self, executor: Executor) -> None:
        if any(weight.packed for weight in executor.schedule.weights):
            self.forget_if_changed()
            self.engine.packed |= pack_weights(executor.schedule, {**self.weights, **self.engine.packed})
        executor.bind({**self.weights, **self.engine.packed}, self.engine.tables)

    @property
    def device(self) -> torch.device:
        return self.engine.backend.device


def groups(count: int) -> list[range]:
    """A large batch runs in groups that each share one read of the weights."""
    return [range(first, min(first + GROUP, count)) for first in range(0, count, GROUP)]
