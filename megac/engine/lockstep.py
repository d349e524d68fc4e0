"""One launch a token, for a caller that chooses each token by itself from the logits."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

import torch

from megac.engine.engine import MOST_ROWS
from megac.engine.sequence import Sequence
from megac.engine.session import Session
from megac.runtime.backend import Flight


@dataclass
class _Step:
    flights: list[Flight]
    rows: list[tuple[Flight, int]]  # where each sequence's logits are
    context: ExitStack


@contextmanager
def lockstep(session: Session) -> Iterator["Lockstep"]:
    session.pause()
    session.confirm()
    steps = Lockstep(session)
    try:
        yield steps
        steps.drop_queued()
    finally:
        steps.close()


class Lockstep:
    """For each token, call `logits` and then `take`.

    The next step reads its tokens from the device, so it is queued before the host has seen them. The GPU thus runs it
    while the host streams those tokens and queues its work on that step's logits.
    """

    def __init__(self, session: Session) -> None:
        self._session, self._sequences = session, session.sequences
        self._steps: list[_Step] = []  # that are queued, the oldest first
        self._sound: dict[Sequence, int] = {}  # what each cache held before a step that may yet fail

    def logits(self) -> torch.Tensor:
        """fp32 [sequences, vocabulary]. On a GPU they are ready in stream order."""
        if not self._steps:
            self._queue(None)
        return torch.stack([flight.logits()[-1, row] for flight, row in self._steps[0].rows])

    def take(self, told: torch.Tensor, goes_on: bool = True) -> list[list[int]]:
        """`told` is int64 [any, sequences] on the device, and its first line the tokens. Returns it as a list."""
        copied = told.to("cpu", non_blocking=True)
        arrival = torch.cuda.current_stream(told.device).record_event() if told.is_cuda else None
        for sequence in self._sequences:
            self._sound[sequence] = len(sequence.cache.tokens)
            sequence.append(0)  # until it is known
            sequence.cache.stands_at(len(sequence.cache.tokens))
        if goes_on and len(self._sequences) <= MOST_ROWS and all(map(self._only_appends, self._sequences)):
            self._queue(told[0])
        if arrival:
            arrival.synchronize()
        self._end_oldest()
        self._sound, lines = {}, copied.tolist()
        for sequence, token in zip(self._sequences, lines[0], strict=True):
            sequence.tokens[-1] = token
        return lines

    def drop_queued(self) -> None:
        """A step whose tokens nobody wants. A recurrent state can always go back over its last step."""
        if self._steps:
            self._end_oldest()
            for sequence in self._sequences:
                sequence.cache.stands_at(len(sequence.cache.tokens))

    def close(self) -> None:
        for step in self._steps:
            step.context.close()
        for sequence, length in self._sound.items():
            del sequence.cache.tokens[length:]
            sequence.cache.stands_at(None)

    def _only_appends(self, sequence: Sequence) -> bool:
        """Whether its next step is one row, and so needs no token on the host."""
        room = sequence.padded_length < self._session.engine.schedule.max_context
        return room and not sequence.finished and self._session.is_long(sequence) == sequence.cache.long

    def _queue(self, fed: torch.Tensor | None) -> None:
        session, flights, rows = self._session, [], dict[Sequence, tuple[Flight, int]]()
        with ExitStack() as context:
            while batch := session.next_batch([sequence for sequence in self._sequences if sequence not in rows]):
                served, executor, request = session.prepare(batch, ahead=False)
                flights.append(context.enter_context(executor.launch(replace(request, keep_logits=True, fed=fed))))
                rows |= {own: (flights[-1], row) for own, row in zip(served, request.last_rows(), strict=True)}
            session.engine.weights.start_checksum()
            self._steps.append(_Step(flights, [rows[sequence] for sequence in self._sequences], context.pop_all()))

    def _end_oldest(self) -> None:
        with (step := self._steps.pop(0)).context:
            for flight in step.flights:
                list(flight)  # raises if the kernel gave up
