"""The thread that owns the engine. Other threads hand it orders, and it hands back their tokens."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from queue import SimpleQueue
from typing import Any, Literal

import torch

from megac.engine import followers
from megac.engine.batcher import Batcher, Logprobs, Outcome
from megac.engine.sequence import Rules, Sequence
from megac.engine.warm import warm_batcher
from megac.errors import DeviceError, InputError, MegacError, UnsupportedModelError
from megac.generation.adapter import cache_for_media, engine_and_weights, engine_of
from megac.generation.drafts import own_drafting
from megac.generation.fallback import reason_in_trace
from megac.generation.leading import everywhere
from megac.runtime.memory import room_for


@dataclass(frozen=True)
class Order:
    """One choice of one request."""

    prompt: list[int]
    rules: Rules
    media: dict[str, torch.Tensor] | None = None  # with images: all that the processor returned, on the CPU


@dataclass(frozen=True)
class Token:
    id: int
    finish: Literal["stop", "length"] | None  # on an order's last
    cached: int  # of the prompt's tokens
    logprobs: Logprobs | None


class BusyError(MegacError):
    """The queue is full."""


class Ticket:
    """An order, from when it is submitted until it has ended."""

    def __init__(self, worker: "Worker", order: Order, deliver: Callable[[Token | Exception], None]) -> None:
        self._worker, self.order, self.deliver = worker, order, deliver
        self.sequence: Sequence | None = None

    def cancel(self) -> None:
        """From any thread, at any time."""
        self._worker.withdraw(self)


def _warm_and_serve(model: Any, serve: Callable[[], None] | None = None) -> None:
    """In tensor parallel, the ranks that have nothing to `serve` follow the first."""
    engine, weights = engine_and_weights(model)
    drafting = own_drafting(model, engine)
    with room_for("a step", None, engine.backend.device, "Free some."), torch.no_grad():
        warm_batcher(engine, weights, drafting)
        with engine.serving(weights):
            engine.weights.verify()
            serve() if serve else followers.follow(engine, drafting)


class Worker:
    """The model's weights must stay as they are while it runs."""

    def __init__(self, model: Any, max_queue: int) -> None:
        self._model, self._max_queue = model, max_queue
        self._engine = engine_of(model)
        if reason := reason_in_trace(self._engine.traced, rows=1):
            raise UnsupportedModelError(
                f"megac's kernel cannot serve {reason}, and the server has no other way to run."
            )
        self._drafting = own_drafting(model, self._engine)
        self._batcher = (followers.Leader if self._engine.backend.ranks.count > 1 else Batcher)(self._engine)
        self.vocabulary, self.context = self._engine.schedule.vocabulary(), self._engine.schedule.max_context
        self.device = self._engine.backend.device
        self.ready = threading.Event()
        self._lock, self._ended = threading.Lock(), False
        self._open: set[Ticket] = set()  # under the lock
        self._tickets: dict[Sequence, Ticket] = {}
        self._commands: SimpleQueue[Callable[[], None] | None] = SimpleQueue()

    @property
    def running(self) -> int:
        return min(len(self._open), self._batcher.capacity)

    @property
    def waiting(self) -> int:
        return max(len(self._open) - self._batcher.capacity, 0)

    def submit(self, orders: list[Order], deliver: Callable[[int, Token | Exception], None]) -> list[Ticket]:
        """All or none. `deliver` gets an order's index on the worker's thread, so it must never block."""
        tickets = [Ticket(self, order, partial(deliver, k)) for k, order in enumerate(orders)]
        if len(tickets) > (most := self._batcher.capacity + self._max_queue):
            raise InputError(f"The request has {len(tickets)} choices, and the server holds {most}. Ask for fewer.")
        with self._lock:
            if self._ended:
                raise DeviceError("The engine has stopped, and takes no more requests.")
            if len(self._open) + len(tickets) > most:
                raise BusyError(f"The server's queue of {self._max_queue} sequences has no room. Try again shortly.")
            self._open.update(tickets)
            self._commands.put(partial(self._join, tickets))
        return tickets

    def withdraw(self, ticket: Ticket) -> None:
        if self._close(ticket):
            self._commands.put(partial(self._leave, ticket))

    def stop(self) -> None:
        self._commands.put(None)

    def run(self) -> None:
        """Warm up, and then serve until `stop`, or until the device fails. Either way each open order gets an error."""
        reason: Exception = DeviceError("The server stopped before the reply had ended.")
        try:
            everywhere(self._model, _warm_and_serve, serve=self._serve)
        except Exception as error:
            reason = error
            raise
        finally:
            with self._lock:
                self._ended, left, self._open = True, self._open, set()
            for ticket in left:
                ticket.deliver(reason)

    def _serve(self) -> None:
        self.ready.set()
        try:
            while True:
                while not self._batcher.busy or not self._commands.empty():
                    if (command := self._commands.get()) is None:
                        return
                    command()
                self._advance()
        finally:
            self._batcher.end()

    def _advance(self) -> None:
        """Its locals end with it, and so hold no finished sequence's cache."""
        for outcome in self._batcher.advance():
            self._report(outcome)

    def _join(self, tickets: list[Ticket]) -> None:
        for ticket in tickets:
            order = ticket.order
            rules = replace(order.rules, drafting=self._drafting if order.rules.can_draft else None)
            adopt = partial(cache_for_media, self._model, self._batcher, order.media) if order.media else None
            ticket.sequence = self._batcher.join(order.prompt, rules, adopt)
            self._tickets[ticket.sequence] = ticket

    def _leave(self, ticket: Ticket) -> None:
        if ticket.sequence:
            self._batcher.cancel(ticket.sequence)
            del self._tickets[ticket.sequence]
            ticket.sequence = None

    def _report(self, outcome: Outcome) -> None:
        sequence = outcome.sequence
        ticket, token = self._tickets[sequence], sequence.tokens[-1]
        if sequence.finished:  # A client may hold its ticket for long, and that must not hold the cache.
            del self._tickets[sequence]
            ticket.sequence = None
            self._close(ticket)
        finish: Any = ("stop" if token in sequence.rules.stops else "length") if sequence.finished else None
        ticket.deliver(outcome.error or Token(token, finish, sequence.reused, outcome.logprobs))

    def _close(self, ticket: Ticket) -> bool:
        """Whether it was still open."""
        with self._lock:
            was_open = ticket in self._open
            self._open.discard(ticket)
        return was_open
