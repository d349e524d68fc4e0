"""Run any schedule of a model from any position of one random text, below generate()."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import PreTrainedModel

from megac.errors import InputError
from megac.generation.adapter import engine_and_weights
from megac.generation.engine import Session
from megac.measure.verify import Rows, random_prompts
from megac.runtime.backend import Executor
from megac.runtime.request import Member, Request


class Rig:
    """The caches hold the text, and every run leaves them as they were."""

    def __init__(self, session: Session, rows: Rows) -> None:
        self.session, self.rows, self.length = session, rows, len(rows[0]) - 1

    @contextmanager
    def launch(self, executor: Executor, position: int, steps: int, **options: Any) -> Iterator[Any]:
        sequences, span = self.session.sequences, slice(position, position + steps)
        appended = [cache[..., span, :] for sequence in sequences for cache in sequence.caches.values()]
        saved = [rows.clone() for rows in appended]
        members = [Member(sequence, row[span]) for sequence, row in zip(sequences, self.rows, strict=True)]
        try:
            for sequence, row in zip(sequences, self.rows, strict=True):
                sequence.tokens = row[:position]
            self.session.bind(executor)
            with executor.launch(Request(members, steps, **options)) as flight:
                yield flight
                list(flight)  # a kernel that gave up says so here
        finally:
            for rows, before in zip(appended, saved, strict=True):
                rows.copy_(before)

    def logits(self, executor: Executor, position: int, steps: int) -> torch.Tensor:
        """[steps, sequences, vocabulary]."""
        with self.launch(executor, position, steps, keep_logits=True) as flight:
            return flight.logits()

    def step_seconds(self, executor: Executor, position: int, steps: int) -> float:
        """On a GPU."""
        with self.launch(executor, position, steps, timed=True) as flight:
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
    with torch.no_grad(), engine.session(weights) as session:
        try:
            session.open(rows, 0)
            session.catch_up(rows, 1)
            yield Rig(session, rows)
        finally:
            session.sequences.clear()
