"""A session that never ends: sequences join and leave between steps, and one's failure touches no other.

Whenever the set of sequences changes, the launch winds down and the next is planned. Its last tokens are still taken,
so no work is lost and no recurrent state goes back to a snapshot.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

import torch

from megac.codegen.arguments import NO_DRAW
from megac.engine.engine import Engine
from megac.engine.pool import History
from megac.engine.sequence import Rules, Sequence
from megac.engine.session import Launch, Session
from megac.errors import MegacError, SamplingError
from megac.ir import block
from megac.runtime.backend import Flight
from megac.runtime.memory import is_shortage, room_for
from megac.runtime.request import Sampling

LEAST_PIECE, MOST_PIECE = 256, 2048  # tokens of a prompt at a time, while other sequences run
_PIECE_SECONDS = 0.06  # that such a piece should take
_TURN_STEPS = 4  # that running sequences get before other work has its turn again
_DRAFTED_TOKENS = 32  # of a recurrent model's launch with drafts. It cannot wind down, so an arrival waits for its end.

Adopt = Callable[[], tuple[list[int], History]]  # a prompt, and a cache that holds what it has as UNKNOWN


@dataclass(frozen=True)
class Logprobs:
    """Of the model's own logits, before any bias, penalty or filter."""

    chosen: float
    top: list[tuple[int, float]]


@dataclass(frozen=True)
class Outcome:
    """A sequence has a new last token, or else it has ended with this error."""

    sequence: Sequence
    error: Exception | None = None
    logprobs: Logprobs | None = None


class Batcher(Session):
    """All its kernels sample, so that one for each number of rows serves any mix of rules."""

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self.capacity = max(rows for rows in block.BATCHES if engine.fits_rows(rows, samples=True, length=1))
        self._adopters: dict[Sequence, Adopt] = {}
        self._pieces: dict[Sequence, int] = {}  # the size of a long prompt's next one
        self._failed: list[Outcome] = []
        self._flight: Flight | None = None  # of the launch, unless that has drafts
        self._logit_rows: list[int] = []  # of its sequences, if it keeps its logits
        self._changed = self._has_token = False  # since the launch began
        # Kinds of work that take turns.
        self._prompts_turn = self._pieces_turn = self._long_turn = False

    def join(self, prompt: list[int], rules: Rules, adopt: Adopt | None = None) -> Sequence:
        """`adopt` is called once the sequence has a row, with the device free."""
        sequence = self.add(prompt, replace(rules, sampling=rules.sampling or Sampling()))
        self._adopters |= {sequence: adopt} if adopt else {}
        self._changed |= len(self.sequences) <= self.capacity
        return sequence

    def cancel(self, sequence: Sequence) -> None:
        sequence.finished = True
        self._changed |= sequence in self.sequences[: self.capacity]
        if not sequence.admitted and sequence in self.sequences:
            self._forget(sequence)
        if sequence.mask:
            sequence.mask.lift()

    @property
    def busy(self) -> bool:
        return bool(self.sequences)

    def advance(self) -> list[Outcome]:
        """Take one step's tokens, or do some other work, such as a piece of a prompt. Call it while `busy`."""
        if self._launch and self._changed:
            wanted = not all(sequence.finished for sequence in self._launch.sequences)
            if not wanted or not (self._flight or self.engine.schedule.recurrent):
                self.pause()
            # Before its first token, the host could not tell how many of the given steps have run.
            elif self._flight and self._has_token:
                self._flight.wind_down()
        if not self._launch:
            self._plan()
        made = self._take(self._launch) if self._launch and not self._failed else []
        failed, self._failed = self._failed, []
        return made + failed

    def end(self) -> None:
        self.pause()

    def _take(self, launch: Launch) -> list[Outcome]:
        if (tokens := next(launch.tokens, None)) is None:  # it has wound down, or a mask came late
            for sequence in (sequence for sequence in launch.sequences if not sequence.finished):
                sequence.cache.stands_at(len(sequence.cache.tokens))
            self.pause()
            return []
        rows = [k for k, sequence in enumerate(launch.sequences) if not sequence.finished]
        made = []
        for k in [k for k in rows if self._append(launch, launch.sequences[k], tokens[k])]:
            if (count := (sequence := launch.sequences[k]).rules.top_logprobs) is None:
                made.append(Outcome(sequence))
            else:
                with self._failing([sequence]):
                    made.append(Outcome(sequence, logprobs=self._logprobs(k, sequence.tokens[-1], count)))
        self._has_token = True
        self._end_step(launch)
        return made

    def _append(self, launch: Launch, sequence: Sequence, token: int) -> bool:
        """The kernel is in its next step by now, and will want that step's mask."""
        try:
            if token == NO_DRAW:
                raise SamplingError
            launch.give(sequence, token)
            if (guide := sequence.rules.guide) and sequence.mask and not sequence.finished:
                guide.take(token)
                if launch.left > 1:
                    sequence.mask.post(guide.allowed())
        except MegacError as error:
            self._fail([sequence], error)
            return False
        self._changed |= sequence.finished
        return True

    def _logprobs(self, member: int, token: int, count: int) -> Logprobs:
        assert self._flight
        logprobs = self._flight.logits()[-1, self._logit_rows[member]].log_softmax(0)
        values, tokens = logprobs.topk(min(count, len(logprobs)))
        chosen, *best = torch.cat([logprobs[token, None], values]).tolist()
        return Logprobs(chosen, list(zip(tokens.tolist(), best, strict=True)))

    def _plan(self) -> None:
        """With the device free: start a launch, or prefill a piece."""
        self._retire()
        self._changed = self._has_token = False
        active = [sequence for sequence in self.sequences[: self.capacity] if self._admit(sequence)]
        running = [sequence for sequence in active if sequence.made and len(sequence.pending) == 1]
        prompts = [sequence for sequence in active if sequence not in running]
        self._prompts_turn = bool(prompts) and not (running and self._prompts_turn)
        if self._prompts_turn:
            self._take_prompts(prompts, running)
        elif running:
            self._long_turn = not self._long_turn  # a launch has one set of tables
            batch = [sequence for sequence in running if sequence.cache.long == self._long_turn] or running
            self._begin(batch, block.MAX_STEPS if batch == active else _TURN_STEPS)

    def _retire(self) -> None:
        """Only the pool may hold a finished sequence's cache, so that it can free that for another."""
        self._flight = None
        if finished := [sequence for sequence in self.sequences if sequence.finished]:
            with self._failing([]):
                self.engine.pool.keep([sequence.cache for sequence in finished if sequence.admitted])
        for sequence in finished:
            self._forget(sequence)

    def _follows(self, sequence: Sequence) -> bool:
        """Whether it waits for another with the same prompt, whose cache it can then copy."""
        if sequence.admitted or sequence in self._adopters:
            return False
        others = (other for other in self.sequences[: self.capacity] if other.admitted and not other.finished)
        return any(not other.made and other.tokens == sequence.tokens for other in others)

    def _admit(self, sequence: Sequence) -> bool:
        """Whether it has a cache, with room to go on."""
        if self._follows(sequence):
            return False
        with self._failing([sequence]):
            if adopt := self._adopters.pop(sequence, None):
                sequence.tokens, sequence.cache = adopt()
                sequence.admitted, sequence.cache.long = True, self.is_long(sequence)
            self._make_room(sequence)
            if guide := sequence.rules.guide:
                guide.allowed()  # if it has failed, it must do so outside the launch that others share
        return not sequence.finished

    def _take_prompts(self, prompts: list[Sequence], running: list[Sequence]) -> None:
        """As many whole prompts as one piece holds, with their first tokens; or else a piece of the oldest other."""
        whole, share = list[Sequence](), 0.0
        for sequence in prompts:
            size = self._pieces.get(sequence, LEAST_PIECE) if running else self.engine.prefill.most_tokens
            if share + len(sequence.pending) / size <= 1:
                whole.append(sequence)
                share += len(sequence.pending) / size
        others = [sequence for sequence in prompts if sequence not in whole]
        self._pieces_turn = not whole or (bool(others) and not self._pieces_turn)
        if self._pieces_turn and self._take_piece(others[0], alone=not running):
            return
        self._begin(self.next_batch((others[:1] if self._pieces_turn else whole) + running), 1)

    def _take_piece(self, sequence: Sequence, alone: bool) -> bool:
        """False if the rest of its prompt is no more than one. Each piece's time sets the size of the next."""
        size = self.engine.prefill.most_tokens if alone else self._pieces.get(sequence, LEAST_PIECE)
        if len(sequence.pending) <= size:
            return False
        tokens, start = sequence.tokens, time.perf_counter()
        with self._failing([sequence]):
            sequence.tokens = tokens[: len(sequence.cache.tokens) + size]
            for value in self._prefill([sequence])[sequence].values():
                value.cpu()  # waits for the device
        sequence.tokens, fitting = tokens, int(size * _PIECE_SECONDS / (time.perf_counter() - start))
        fitting = self.engine.backend.ranks.first("piece", fitting)
        self._pieces[sequence] = max(LEAST_PIECE, min(fitting - fitting % LEAST_PIECE, 2 * size, MOST_PIECE))
        return True

    def _begin(self, batch: list[Sequence], steps: int) -> None:
        """If the launch fails, the longest prompt ends, or else the newest sequence. The others then try again."""
        prompts = {s: len(s.cache.tokens) for s in batch if len(s.pending) != 1 or not s.made}
        with self._failing([max(prompts or reversed(batch), key=lambda sequence: len(sequence.pending))]):
            self._launch = self._launched(batch, steps)
        for sequence, length in () if self._launch else prompts.items():  # their prefill may have ended halfway
            sequence.cache.stands_at(None)
            sequence.cache.cut(length)

    def _launched(self, batch: list[Sequence], steps: int) -> Launch:
        """The kernel with the fewest rows that serves the batch, for up to so many tokens."""
        self._rows, self._length = 1, max(len(sequence.tokens) for sequence in batch)
        rules = [sequence.rules for sequence in batch]
        wants_logits = any(own.top_logprobs is not None for own in rules)
        if wants_logits or (self.engine.backend.watchdog and any(own.guide for own in rules)):
            steps = 1
        with ExitStack() as context:
            if steps == block.MAX_STEPS and len(batch) == 1 and (rounds := self.rounds(batch[0])):
                if self.engine.schedule.recurrent:
                    rounds.new_tokens = min(rounds.new_tokens, _DRAFTED_TOKENS)
                return Launch(batch, context.enter_context(rounds.tokens()), rounds.new_tokens, context.pop_all())
            served, executor, request = self.prepare(batch, ahead=steps > 1)
            request = replace(request, new_tokens=min(request.new_tokens, steps), keep_logits=wants_logits)
            self._flight = context.enter_context(executor.launch(request))
            self._logit_rows = request.last_rows() if wants_logits else []
            return Launch(served, iter(self._flight), request.new_tokens, context.pop_all())

    @contextmanager
    def _failing(self, sequences: list[Sequence]) -> Iterator[None]:
        """Bad input or too little memory ends these sequences alone. A device that has failed ends the session."""
        try:
            room = room_for("this sequence", None, self.device, "Try again when fewer are running.")
            with self.engine.backend.ranks.together(), room:
                yield
        except MegacError as error:
            if not (isinstance(error, ValueError) or is_shortage(error)):
                raise
            self._fail(sequences, error)

    def _fail(self, sequences: list[Sequence], error: MegacError) -> None:
        for sequence in sequences:
            self.cancel(sequence)
            self._failed.append(Outcome(sequence, error.with_traceback(None)))

    def _forget(self, sequence: Sequence) -> None:
        self.sequences.remove(sequence)
        self._adopters.pop(sequence, None)
        self._pieces.pop(sequence, None)
