"""Run any schedule of a model from any position of one random text, below generate()."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import PreTrainedModel

from megac.engine.sequence import Rules
from megac.engine.session import Session, open_session
from megac.errors import InputError
from megac.generation.adapter import engine_and_weights
from megac.measure.verify import Rows, random_prompts
from megac.runtime.backend import Executor
from megac.runtime.request import Member, Request, Run


class Rig:
    """The caches hold the texts, and every run leaves them as they were."""

    def __init__(self, session: Session, rows: Rows) -> None:
        self.session, self.rows, self.length = session, rows, len(rows[0]) - 1

    @contextmanager
    def launch(self, executor: Executor, position: int, steps: int, run: int = 0, **options: Any) -> Iterator[Any]:
        """A step takes a position of each text; or, with `run`, that many positions of the first text."""
        engine, rows, width = self.session.engine, self.rows[:1] if run else self.rows, run or 1
        caches, end = [sequence.cache for sequence in self.session.sequences[: len(rows)]], position + steps * width
        if engine.schedule.recurrent:
            self._recur_to(position)
        appended = [planes[..., position:end, :] for cache in caches for planes in cache.caches.values()]
        appended += [cache.recurrent.words for cache in caches if cache.recurrent]
        saved = [planes.clone() for planes in appended]
        given = [[Run(k, at, row[at : at + width]) for k, row in enumerate(rows)] for at in range(position, end, width)]
        try:
            for cache, row in zip(caches, rows, strict=True):
                cache.tokens = row[:position]
            engine.bind(executor, engine.tables(self.length, caches[0].long))
            with executor.launch(Request([Member(cache) for cache in caches], given, **options)) as flight:
                yield flight
                list(flight)  # a kernel that gave up says so here
        finally:
            for planes, before in zip(appended, saved, strict=True):
                planes.copy_(before)

    def _recur_to(self, position: int) -> None:
        """The KV caches still hold the rest of the texts afterwards."""
        self.session.fill({own: row[:position] for own, row in zip(self.session.sequences, self.rows, strict=True)})

    def logits(self, executor: Executor, position: int, steps: int, run: int = 0) -> torch.Tensor:
        """[steps, rows, vocabulary]."""
        with self.launch(executor, position, steps, run, keep_logits=True) as flight:
            return flight.logits()[:, : run or len(self.rows)]

    def step_seconds(self, executor: Executor, position: int, steps: int, run: int = 0) -> float:
        """On a GPU."""
        with self.launch(executor, position, steps, run, timed=True) as flight:
            return flight.running.seconds() / steps


@contextmanager
def rig(model: PreTrainedModel, length: int, batch: int) -> Iterator[Rig]:
    """Runs may take the positions below `length`."""
    engine, weights = engine_and_weights(model)
    if length >= engine.schedule.max_context:
        raise InputError(
            f"This takes {length} positions, and the model has {engine.schedule.max_context - 1}. Lower --context."
        )
    rows = random_prompts(model, [length + 1] * batch)
    with torch.no_grad(), open_session(engine, weights) as session:
        try:
            session.fill({session.add(row[:-1], Rules(1)): row[:-1] for row in rows})
            yield Rig(session, rows)
        finally:
            session.sequences.clear()
