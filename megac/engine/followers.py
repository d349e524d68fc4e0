"""A server on several ranks. Only the first takes requests, and the others keep their `Batcher`s in step with it."""

from dataclasses import replace
from itertools import count
from typing import cast

import numpy as np

from megac.engine.batcher import Adopt, Batcher, Outcome
from megac.engine.drafter import Drafting
from megac.engine.engine import Engine
from megac.engine.sequence import Rules, Sequence

_Order = tuple[int, tuple[list[int], Rules, bool, bool] | None]  # a sequence's number, and how it joins; or it leaves


class Leader(Batcher):
    """Before each `advance` it passes on who has joined and who has left."""

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._orders: list[_Order] = []
        self._numbers: dict[Sequence, int] = {}
        self._count = count()
        self._resting = True  # whether the followers have no sequence
        self._advancing = False

    @property
    def busy(self) -> bool:
        return bool(self.sequences) or not self._resting

    def join(self, prompt: list[int], rules: Rules, adopt: Adopt | None = None) -> Sequence:
        sequence = super().join(prompt, rules, adopt)
        self._numbers[sequence] = number = next(self._count)
        portable = replace(rules, guide=None, drafting=None)
        self._orders.append((number, (prompt, portable, bool(rules.guide), bool(rules.drafting))))
        return sequence

    def cancel(self, sequence: Sequence) -> None:
        if not sequence.finished:
            self._orders.append((self._numbers[sequence], None))
        super().cancel(sequence)

    def advance(self) -> list[Outcome]:
        ranks, orders, self._orders = self.engine.backend.ranks, self._orders, []
        if self._resting:
            ranks.tell(True)
        self._resting, self._advancing = False, True
        ranks.first("orders", orders)
        made, self._advancing = super().advance(), False
        self._numbers, self._resting = {own: self._numbers[own] for own in self.sequences}, not self.sequences
        return made

    def end(self) -> None:
        """After an error, followers that are at work learn it when this rank leaves the context that they share."""
        super().end()
        if self._resting:
            self.engine.backend.ranks.tell(False)
        elif not self._advancing:
            self.engine.backend.ranks.first("orders", None)


class _Anything:
    """A follower's guide. The first rank's tokens hold, so only that one needs the grammar."""

    def __init__(self, vocabulary: int) -> None:
        self._allowed = np.full(-(-vocabulary // 32), 2**32 - 1, np.uint32)

    def allowed(self) -> np.ndarray:
        return self._allowed

    def take(self, token: int) -> None:
        pass


def follow(engine: Engine, drafting: Drafting | None) -> None:
    batcher, ranks, guide = Batcher(engine), engine.backend.ranks, _Anything(engine.schedule.vocabulary())
    running: dict[int, Sequence] = {}
    try:
        while batcher.busy or ranks.tell(False):
            if (orders := ranks.first("orders", cast(list[_Order] | None, None))) is None:
                break
            for number, joins in orders:
                if joins:
                    prompt, rules, guided, drafted = joins
                    rules = replace(rules, guide=guide if guided else None, drafting=drafting if drafted else None)
                    running[number] = batcher.join(prompt, rules)
                elif number in running and not running[number].finished:
                    batcher.cancel(running[number])
            batcher.advance()
            running = {number: sequence for number, sequence in running.items() if not sequence.finished}
    finally:
        batcher.end()
