"""The engine's loop: add a sequence, step, cancel.

A launch runs on between calls of `step`, which only take its tokens as they arrive. It ends when the set of sequences
that should run changes, and the next one goes on from the tokens that the host has taken.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

import torch

from megac.codegen.arguments import NO_DRAW
from megac.engine import speculate
from megac.engine.drafter import Drafting, Models
from megac.engine.embedded import EmbeddedPrefill
from megac.engine.engine import MOST_ROWS, Engine
from megac.engine.pool import History
from megac.engine.sequence import Rules, Sequence
from megac.engine.weights import Look, OutdatedError
from megac.errors import InputError, SamplingError
from megac.ir import block
from megac.runtime import watchdog
from megac.runtime.backend import Executor
from megac.runtime.kv import UNKNOWN
from megac.runtime.prefill import Hidden, Job
from megac.runtime.request import Request, Run, in_steps
from megac.runtime.weights import Tensors
from megac.schedule.knobs import Variant

_RESERVED = 4096  # new positions that a cache makes room for at a time


@dataclass
class Launch:
    sequences: list[Sequence]
    tokens: Iterator[list[int]]
    left: int  # steps
    context: ExitStack

    def give(self, sequence: Sequence, token: int) -> None:
        sequence.append(token)
        if self.left == 1 or token in sequence.rules.stops:  # the kernel takes it no further
            sequence.cache.stands_at(len(sequence.cache.tokens))


@contextmanager
def open_session(engine: Engine, weights: Tensors | Look) -> Iterator["Session"]:
    """At the end, the sequences' caches are kept for later prompts.

    With a `Look` it begins on trust that the model is as in its last session: see `Session.confirm`.
    """
    with engine.serving(weights), engine.together():
        session = Session(engine)
        try:
            yield session
        finally:
            session.close()


class Session:
    """Up to MOST_ROWS sequences run at a time, in the order in which they were added."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self.device = engine, engine.backend.device
        self.sequences: list[Sequence] = []
        self._launch: Launch | None = None
        self._reused_on_trust = False
        # Kernels round differently. So while any sequence is unfinished, a session keeps to the one that these choose.
        self._rows, self._length = 1, 0

    def add(self, prompt: list[int], rules: Rules, cache: History | None = None) -> Sequence:
        """`cache` may hold the start of the prompt, which then has UNKNOWN for those tokens."""
        if all(sequence.finished for sequence in self.sequences):
            self._rows, self._length = 1, 0
        self.sequences.append(sequence := Sequence(prompt, rules))
        if cache:
            sequence.cache, sequence.admitted, sequence.reused = cache, True, len(cache.tokens)
            cache.long = self.is_long(sequence)
        return sequence

    def step(self, ahead: bool = True) -> list[Sequence]:
        """Give some sequences a token, and return those: none once all have finished.

        Sequences that were added together, and can run together, get theirs together. Without `ahead`, a new launch
        makes just this token, so that the GPU is free until the next call.
        """
        self.start(ahead)
        if not (launch := self._launch):
            return []
        if (tokens := next(launch.tokens, None)) is None:  # only another rank can have ended it, and says why
            self.engine.backend.ranks.meet("tokens")
            raise AssertionError("a launch has ended early")
        stepped = [pair for pair in zip(launch.sequences, tokens, strict=True) if not pair[0].finished]
        if any(token == NO_DRAW for _, token in stepped):
            raise SamplingError
        for sequence, token in stepped:
            launch.give(sequence, token)
        self._end_step(launch)
        return [sequence for sequence, _ in stepped]

    def start(self, ahead: bool = True) -> None:
        """Queue the launch for the next `step`, unless it runs already."""
        batch = self.next_batch([sequence for sequence in self.sequences if not sequence.finished])
        if self._launch and not (batch and set(batch) <= set(self._launch.sequences)):
            self.pause()
        if batch and not self._launch:
            self._launch = self._new_launch(batch, ahead)
        self.confirm()

    def confirm(self) -> None:
        """Check what was taken on trust. The work for the first token goes first, and hides the time that this takes.

        That work reads only memory that the session holds. All that needs the tensors themselves waits.
        """
        self.engine.weights.confirm()
        if not self._caches_hold():
            raise OutdatedError

    def cancel(self, sequence: Sequence) -> None:
        sequence.finished = True
        if self._launch and all(other.finished for other in self._launch.sequences):
            self.pause()

    def pause(self) -> None:
        """End the launch that is running, if any, at the end of its step."""
        launch, self._launch = self._launch, None
        if launch:
            launch.context.close()

    def fill(self, wanted: dict[Sequence, list[int]]) -> None:
        """Make each sequence's cache hold just these tokens, by a prefill of those that it lacks."""
        self.pause()
        for sequence, tokens in wanted.items():
            sequence.tokens = list(tokens)
            self._give_cache(sequence)
            sequence.cache.cut(sequence.cache.shared_length(tokens))
        self._prefill([sequence for sequence in wanted if sequence.pending])

    def rounds(self, sequence: Sequence) -> speculate.Rounds | None:
        """The launch that goes on from here with drafts, if the sequence is ready for one and the drafter can help."""
        drafting = sequence.rules.drafting
        if not drafting or not sequence.made:
            return None
        new_tokens, models = self._make_room(sequence), drafting.drafter.models()
        new_tokens = min(new_tokens, speculate.room(drafting.drafter, models, len(sequence.tokens)))
        if new_tokens < 1 or len(sequence.pending) != 1 or not (ready := self._ready(sequence, drafting, models)):
            return None
        return speculate.Rounds(self.engine, sequence, drafting, models, new_tokens, ready)

    def close(self) -> None:
        self.pause()
        self.engine.weights.verify()
        if self._caches_hold() and not self.engine.weights.on_trust:
            self.engine.pool.keep([sequence.cache for sequence in self.sequences if sequence.admitted])

    def _end_step(self, launch: Launch) -> None:
        launch.left -= 1
        if not launch.left:
            next(launch.tokens, None)  # it is then complete, and nobody waits for its exit
            self.pause()

    def _ready(self, sequence: Sequence, drafting: Drafting, models: Models) -> speculate.Ready | None:
        samples = sequence.rules.sampling is not None
        return speculate.ready(self.engine, drafting, models, samples, self._length, len(sequence.tokens))

    def _before_reuse(self) -> None:
        """Of a cache that an earlier session left."""
        if self.engine.weights.on_trust:
            self._reused_on_trust = True
            self.engine.weights.start_checksum()
        else:
            self.engine.weights.verify()

    def _caches_hold(self) -> bool:
        return not self._reused_on_trust or self.engine.weights.verify()

    def is_long(self, sequence: Sequence) -> bool:
        return sequence.padded_length > self.engine.traced.tables.switch

    def next_batch(self, waiting: list[Sequence]) -> list[Sequence]:
        """A launch has one set of tables."""
        long = bool(waiting) and self.is_long(waiting[0])
        return [sequence for sequence in waiting if self.is_long(sequence) == long][:MOST_ROWS]

    def _new_launch(self, batch: list[Sequence], ahead: bool) -> Launch:
        """The checksum goes behind the first token, and ahead of what the caller may do to the weights on seeing it.

        Queuing it may block until the GPU is idle, as when CUDA first loads a kernel. So that launch makes one token.
        """
        weights = self.engine.weights
        ahead, drafts = ahead and not weights.checksum_is_due(), len(self.sequences) == 1 and batch[0].rules.drafting
        with ExitStack() as context:
            if ahead and drafts and (rounds := self.rounds(batch[0])):
                return Launch(batch, context.enter_context(rounds.tokens()), rounds.new_tokens, context.pop_all())
            # The first token takes no drafts, and so does not wait for a drafter's prefill.
            later_drafts = None if batch[0].made else drafts
            sequences, executor, request = self.prepare(batch, ahead and not later_drafts)
            flight = context.enter_context(executor.launch(request))
            weights.start_checksum()
            if later_drafts and batch[0].rules.new_tokens > 1:
                self.confirm()  # If there is a kernel to compile, the wait comes before the reply and not within it.
                self._ready(batch[0], later_drafts, later_drafts.drafter.models())
            return Launch(sequences, iter(flight), request.new_tokens, context.pop_all())

    def prepare(self, batch: list[Sequence], ahead: bool) -> tuple[list[Sequence], Executor, Request]:
        """The next launch, and the sequences that it serves. A few pending tokens are its rows; more are prefilled."""
        engine, samples = self.engine, any(sequence.rules.sampling for sequence in batch)
        new_tokens = min([self._make_room(sequence) for sequence in batch])
        self._rows = max(self._rows, next(rows for rows in block.BATCHES if rows >= len(batch)))
        self._length = self._length or max(len(sequence.tokens) for sequence in batch)
        runs = [Run(k, len(sequence.cache.tokens), sequence.pending) for k, sequence in enumerate(batch)]
        count = sum(len(run.tokens) for run in runs)
        if not all(run.tokens and run.tokens[0] != UNKNOWN for run in runs) or (
            count > self._rows and not engine.takes_as_rows(count, samples, self._length)
        ):
            return self._prepare_head([s for s in batch if len(s.pending) != 1 or not s.made], samples)
        rows = self._rows if count <= self._rows else MOST_ROWS
        for sequence in (sequence for sequence in batch if not sequence.made):
            sequence.cache.ending = len(sequence.pending)
            sequence.cache.snapshot()
        given, longest = in_steps(runs, rows), max(len(sequence.tokens) for sequence in batch)
        if engine.backend.watchdog:
            new_tokens = min(new_tokens, engine.most_steps(len(batch), longest - longest % watchdog.SPAN))
        new_tokens = min(new_tokens, block.MAX_STEPS + 1 - len(given)) if ahead and rows == self._rows else 1
        if new_tokens > 1:
            self.confirm()
        executor = engine.executor(Variant(rows, samples), self._length)
        engine.bind(executor, engine.tables(longest + new_tokens, batch[0].cache.long))
        members = [sequence.member(engine.schedule.vocabulary(), self.device) for sequence in batch]
        for sequence in batch:
            sequence.cache.stands_at(None)
        return batch, executor, Request(members, given, new_tokens)

    def _prepare_head(self, sequences: list[Sequence], samples: bool) -> tuple[list[Sequence], Executor, Request]:
        engine = self.engine
        executor = engine.executor(Variant(self._rows, samples, head_alone=True), self._length)
        hidden = self._prefill([sequence for sequence in sequences if sequence.pending])
        for sequence in (sequence for sequence in hidden if not sequence.made):
            sequence.cache.ending = hidden[sequence]
            sequence.cache.snapshot()
        states = [hidden.get(sequence) or sequence.cache.ending for sequence in sequences]
        tables = engine.head_tables(executor)
        for name, table in tables.items():
            torch.stack([state[name] for state in states if isinstance(state, dict)], out=table[: len(states)])
        engine.bind(executor, tables)
        members = [replace(s.member(engine.schedule.vocabulary(), self.device), cache=None) for s in sequences]
        # Position k is line k of the tables.
        runs = [Run(k, k, [max(sequence.tokens[-1], 0)]) for k, sequence in enumerate(sequences)]
        return sequences, executor, Request(members, [runs])

    def _prefill(self, sequences: list[Sequence]) -> dict[Sequence, Hidden]:
        """Equal sequences, as several samples of one prompt are, are computed once."""
        embedded = {s: self._prefill_embeddings(s) for s in sequences if s.pending[0] == UNKNOWN}
        if not (sequences := [sequence for sequence in sequences if sequence.pending]):
            return embedded
        engine, firsts = self.engine, dict[object, Sequence]()
        comparable = len(sequences) > 1 and all(sequence.tokens[0] != UNKNOWN for sequence in sequences)
        sources = {s: firsts.setdefault(tuple(s.tokens) if comparable else s, s) for s in sequences}
        tables = engine.tables(max(len(sequence.tokens) for sequence in sequences), sequences[0].cache.long)
        for sequence in sequences:
            sequence.cache.unchecked = len(sequence.tokens)
        job: Job = [(sequence.cache, sequence.pending) for sequence in firsts.values()]
        if not (engine.weights.on_trust and engine.prefill.only_replays(job)):
            self.confirm()
        weights = {} if engine.weights.on_trust else engine.weights.tensors()
        hidden = dict(zip(firsts.values(), engine.prefill.run(weights, tables, job), strict=True))
        for sequence, source in sources.items():
            if source is not sequence:
                sequence.cache.copy_from(source.cache, len(source.tokens))
        return embedded | {sequence: hidden[source] for sequence, source in sources.items()}

    def _prefill_embeddings(self, sequence: Sequence) -> Hidden:
        engine, cache, embeddings = self.engine, sequence.cache, sequence.rules.embeddings
        assert isinstance(engine.embedded, EmbeddedPrefill) and embeddings is not None
        lacking, cache.unchecked = embeddings[len(cache.tokens) - sequence.prompt_length :], sequence.prompt_length
        return engine.embedded.run(engine.weights.tensors(), engine.tables(cache.unchecked, cache.long), cache, lacking)

    def _give_cache(self, sequence: Sequence, new_tokens: int = 0) -> None:
        """One that has room for the sequence's tokens and so many more, and that was made with the right tables."""
        pool, long, positions = self.engine.pool, self.is_long(sequence), len(sequence.tokens) + new_tokens
        if not sequence.admitted and sequence.rules.embeddings is not None:
            sequence.cache, sequence.admitted = pool.new(positions), True
        if not sequence.admitted:
            in_use = [other.cache for other in self.sequences if other.admitted]
            sequence.cache = pool.take(sequence.tokens, positions, long, in_use, self._before_reuse)
            sequence.admitted, sequence.reused = True, len(sequence.cache.tokens)
        if sequence.cache.long != long:
            if sequence.tokens[0] == UNKNOWN and sequence.rules.embeddings is None:
                raise InputError(
                    f"At {self.engine.traced.tables.switch} tokens the model changes its RoPE, and the prompt's images "
                    "would have to be computed again. Ask for a shorter reply."
                )
            sequence.cache.tokens, sequence.cache.long, sequence.cache.ending = [], long, 1
        sequence.cache.cut(len(sequence.cache.tokens))  # a launch that was ended may have run ahead
        sequence.cache = pool.grown(sequence.cache, positions)

    def _make_room(self, sequence: Sequence) -> int:
        """For how many tokens it can go on in one launch: until its cache is full, or its tables change."""
        end, length = self.engine.schedule.max_context, sequence.padded_length
        if length >= end:
            raise InputError(
                f"The reply had not ended at {end} tokens, and more do not fit this model's {end}: there its learned "
                "positions end, or it changes its RoPE. Shorten the prompt, or lower max_new_tokens."
            )
        end = end if self.is_long(sequence) else min(end, self.engine.traced.tables.switch + 1)
        left = min(sequence.rules.new_tokens - sequence.made, end - length)
        has_room = sequence.admitted and sequence.cache.capacity > len(sequence.tokens)
        self._give_cache(sequence, 1 if has_room and left > _RESERVED else min(left, _RESERVED))
        return min(left, sequence.cache.capacity - len(sequence.tokens))
