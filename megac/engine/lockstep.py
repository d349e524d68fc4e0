"""One launch a token, for a caller that chooses each token by itself from the logits."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

import torch

from megac.engine.sequence import Sequence
from megac.engine.session import Session
from megac.runtime.backend import Flight
from megac.runtime.graphs import overtaking


@dataclass
class _Group:
    """Sequences that share their steps."""

    places: list[int]  # among the session's
    flight: Flight
    ends: Iterator[object]  # of its steps. Taking one waits for it, and raises if the kernel gave up.
    rows: list[int]  # of the latest step, which have their logits


@contextmanager
def lockstep(session: Session) -> Iterator["Lockstep"]:
    session.pause()
    session.confirm()
    steps = Lockstep(session)
    with steps.launches:
        yield steps
        steps.drop_queued()


class Lockstep:
    """For each token, call `logits` and then `take`.

    The next step reads its tokens from the device, so it is queued before the host has seen them. The GPU thus runs it
    while the host streams those tokens and queues its work on that step's logits.
    """

    def __init__(self, session: Session) -> None:
        self._session, self._sequences = session, session.sequences
        self.launches = ExitStack()
        self._groups: list[_Group] = []  # each with a step queued
        self._left = 0  # steps that their caches have room for

    def logits(self) -> torch.Tensor:
        """fp32 [sequences, vocabulary]. On a GPU they are ready in stream order."""
        if not self._groups:
            self._begin()
        first, *others = self._groups
        if not others and first.rows == first.places == list(range(len(first.rows))):
            return first.flight.logits()[-1, : len(first.rows)]
        found = {k: g.flight.logits()[-1, row] for g in self._groups for k, row in zip(g.places, g.rows, strict=True)}
        return torch.stack([found[place] for place in sorted(found)])

    def take(self, told: torch.Tensor, goes_on: bool = True) -> list[list[int]]:
        """`told` is int64 [any, sequences] on the device, and its first line the tokens. Returns it as a list."""
        arrival = torch.cuda.current_stream(told.device).record_event() if told.is_cuda else None
        self._left = self._left - 1 if goes_on else 0
        for group in self._groups if self._left else ():
            first, count = group.places[0], len(group.places)
            adjacent = group.places == list(range(first, first + count))
            group.flight.feed(told[0, first : first + count] if adjacent else told[0, group.places])
            group.rows = list(range(count))
        if arrival:
            arrival.synchronize()
        for group in self._groups:
            next(group.ends)
        with overtaking(told.device):  # A copy that was queued earlier would need pinned memory: see `staged`.
            lines = told.tolist()
        for sequence, token in zip(self._sequences, lines[0], strict=True):
            sequence.append(token)
        if not self._left:
            self._end()
        return lines

    def drop_queued(self) -> None:
        """A step whose tokens nobody wants. A recurrent state can always go back over its last step."""
        for group in self._groups:
            next(group.ends)
        self._end()

    def _begin(self) -> None:
        session, waiting, rooms = self._session, list[Sequence](self._sequences), []
        while batch := session.next_batch(waiting):
            served, executor, request = session.prepare(batch, ahead=True)
            flight = self.launches.enter_context(executor.launch(replace(request, keep_logits=True, stepwise=True)))
            flight.logits()  # The CPU runs a step only when asked, and the next group's head takes the same tables.
            places = [self._sequences.index(sequence) for sequence in served]
            self._groups.append(_Group(places, flight, iter(flight), request.last_rows()))
            waiting = [sequence for sequence in waiting if sequence not in served]
            rooms.append(request.new_tokens)
        self._left = min(rooms)
        session.engine.weights.start_checksum()

    def _end(self) -> None:
        self.launches.close()
        for sequence in self._sequences if self._groups else ():
            sequence.cache.stands_at(len(sequence.cache.tokens))
        self._groups = []
