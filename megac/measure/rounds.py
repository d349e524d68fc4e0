"""Time a drafter's rounds beside a plain step, by the GPU's own clock, and find where they break even."""

from bisect import bisect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel

from megac.engine import pace
from megac.engine.drafter import Drafting
from megac.engine.sequence import Rules
from megac.engine.session import Session, open_session
from megac.errors import InputError, MegacError
from megac.generation.adapter import engine_and_weights, engine_of
from megac.ir import cost
from megac.ir.speculation import MOST_DRAFTS, Method, Speculation
from megac.measure import first_token
from megac.measure.rig import rig
from megac.measure.verify import random_prompts
from megac.runtime.speculation import NewToken, Pace, Speculator
from megac.schedule.knobs import Variant

TOKENS = 48  # of a timed launch

_TAIL = MOST_DRAFTS + 1  # tokens at a launch's end, whose drafts are cut short
_REPEATS = 3


@dataclass(frozen=True)
class Round:
    drafts: int
    ms: float
    ceiling_ms: float  # for the bytes that its programs read
    steps: float  # its time in plain steps, and so the tokens that it must give to break even
    break_even: float | None  # the chance with which each draft must be kept for that; None if none is enough


class RoundRig:
    """Launches rounds again and again from one position of a random text."""

    def __init__(self, session: Session, prompt: list[int], drafting: Drafting) -> None:
        self.sequence = sequence = session.add(prompt, Rules(1 + TOKENS, drafting=drafting))
        session.step(ahead=False)
        rounds = session.rounds(sequence)
        if not rounds or rounds.new_tokens < TOKENS:
            raise InputError(f"There is no room for {TOKENS} tokens after {len(prompt)}. Lower --context.")
        self.rounds, self.speculator = rounds, rounds.speculator
        self.most = drafting.longest
        sequence.cache.snapshot()
        if drafting.drafter.method is Method.LOOKUP:  # it must find something, so the answer stands in for the prompt
            answer = sequence.new + [new.token for new in self.run(0)[1]]
            sequence.rules = replace(sequence.rules, known=answer[: len(prompt)])

    def run(
        self, drafts: int, speculator: Speculator | None = None, tokens: int = TOKENS, **options: Any
    ) -> tuple[Any, list[NewToken]]:
        rounds = self.rounds
        self.sequence.cache.cut(rounds.start)
        rounds.pace, rounds.speculator, rounds.new_tokens = Pace.fixed(drafts), speculator or self.speculator, tokens
        with rounds.launch(**options) as (flight, made):
            return flight, list(made)

    def seconds(self, drafts: int, speculator: Speculator | None = None) -> float:
        """Of a round: a long launch less a short one, so that their starts and tails cancel. On a GPU."""

        def totals(tokens: int) -> tuple[float, int, int]:
            flight, made = self.run(drafts, speculator, tokens, timed=True)
            rounds, drafted = sum(not new.kept for new in made), sum(new.drafted > 0 for new in made)
            return flight.running.seconds(), drafted, rounds - drafted

        seconds, drafted, plain = (long - short for long, short in zip(totals(TOKENS), totals(_TAIL), strict=True))
        if not drafts:
            return seconds / plain
        if drafted < 1:
            raise MegacError("The drafter made no drafts to time.")
        return (seconds - (plain and plain * self.seconds(0, speculator))) / drafted


@contextmanager
def round_rig(model: PreTrainedModel, position: int) -> Iterator[RoundRig]:
    """For the model's own drafter. A lookup's prompt must hold its answer, so its rounds may start later."""
    engine, weights = engine_and_weights(model)
    assert engine.drafter
    (prompt,) = random_prompts(model, [max(position, TOKENS * (engine.drafter.method is Method.LOOKUP))])
    with torch.no_grad(), open_session(engine, weights) as session:
        try:
            yield RoundRig(session, prompt, Drafting(engine.drafter, fixed=True))
        finally:
            session.sequences.clear()


def round_bytes(speculation: Speculation, drafts: int, position: int) -> int:
    """Of experts it counts one row's, which is the least that a step can read."""
    schedules = (speculation.programs[program] for program, _ in pace.round_steps(speculation.method, drafts))
    return sum(cost.weight_bytes(schedule) + cost.attended_bytes(schedule, position) for schedule in schedules)


def break_even(drafts: int, steps: float) -> float | None:
    """To a thousandth."""
    thousandths = bisect(range(1001), steps, key=lambda n: pace.tokens_a_round(drafts, n / 1000))
    return thousandths / 1000 if thousandths <= 1000 else None


def rounds(model: PreTrainedModel, position: int, bytes_a_second: float) -> tuple[float, list[Round]]:
    """The seconds of a step of the kernel that does not speculate, and a round for each length of draft."""
    with rig(model, position + TOKENS, 1) as ready:
        step = partial(ready.step_seconds, engine_of(model).executor(Variant(), position), position, TOKENS)
        plain = first_token.medians({"": step}, _REPEATS, warm=1)[""]
    with round_rig(model, position) as timed:
        timed.seconds(timed.most)  # to warm up
        timers = {str(drafts): partial(timed.seconds, drafts) for drafts in range(timed.most + 1)}
        times = first_token.medians(timers, _REPEATS, warm=0).values()
    sizes = [round_bytes(timed.speculator.speculation, drafts, position + TOKENS // 2) for drafts in range(len(times))]
    return plain, [
        Round(drafts, 1000 * time, 1000 * size / bytes_a_second, time / plain, break_even(drafts, time / plain))
        for drafts, (time, size) in enumerate(zip(times, sizes, strict=True))
    ]
