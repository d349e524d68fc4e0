"""One launch of rounds for one sequence: its kernel, the drafter's cache, and the counts."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import InitVar, dataclass
from functools import partial
from math import ceil, log2
from typing import Any

from megac.engine import pace
from megac.engine.drafter import Drafter, Drafting, Models
from megac.engine.engine import Engine
from megac.engine.pool import History
from megac.engine.sequence import Sequence
from megac.ir.graph import STATE_TABLES
from megac.ir.speculation import MOST_DRAFTS, MOST_NGRAM, MOST_TOKENS, Method
from megac.runtime import watchdog
from megac.runtime.speculation import DraftFlight, DraftRequest, NewToken, Pace, Speculator
from megac.runtime.weights import Tensors
from megac.schedule.knobs import Variant
from megac.validator.speculation import CertifiedSpeculation, certify_together

_MOST_BEHIND = 4 * (MOST_DRAFTS + 1)  # positions that a drafter catches up on in the kernel, and not by a prefill
_NEAR_START = 256  # positions, below which the KV cache adds too little to a step to change the pace

log = logging.getLogger("megac")


def certified(engine: Engine, method: Method, models: Models, samples: bool, length: int) -> CertifiedSpeculation:
    """The last of the engines keeps it, so that it goes when its drafter does."""
    engines = [engine, engine, *(own for own, _ in models)]
    programs = tuple(
        own.planner(Variant(rows, samples, speculates=True), length)
        for own, rows in zip(engines, method.rows, strict=True)
    )
    known, key = engines[-1].speculations, tuple(map(id, programs))
    if key not in known:
        known[key] = certify_together(method, programs)
    return known[key]


@dataclass(frozen=True)
class Ready:
    """A kernel, and how it is paced near one position."""

    certified: CertifiedSpeculation
    speculator: Speculator
    pace: Pace
    round_cost: float  # of the dearest round, in plain steps


def ready(
    engine: Engine, drafting: Drafting, models: Models, samples: bool, length: int, position: int
) -> Ready | None:
    """None for a drafter that would not pay even if every draft were kept. The results are kept, as by `certified`."""
    together = certified(engine, drafting.drafter.method, models, samples, length)
    owner = models[-1][0] if models else engine
    most, position = drafting.longest, 1 << round(log2(max(position, _NEAR_START)))
    if (key := (id(together), most, drafting.fixed, position)) not in owner.paces:
        costs = pace.round_costs(together.speculation, most, position)
        owner.paces[key] = Pace.fixed(most) if drafting.fixed else pace.best_pace(costs), max(costs)
        if not any(owner.paces[key][0].lengths):
            log.warning("megac: this drafter costs more than its drafts can save, so the model does without them.")
    if not any(owner.paces[key][0].lengths):
        return None
    if id(together) not in owner.speculators:
        owner.speculators[id(together)] = engine.backend.speculator(together)
    return Ready(together, owner.speculators[id(together)], *owner.paces[key])


def drafter_tables(engine: Engine, positions: int, target: History, own: History) -> Tensors:
    """The usual tables of a drafter's engine, and those that are the hidden states in these caches."""
    states, usual = {"target": target.states, "own": own.states}, engine.tables(positions, False)
    read = {name: states[whose] for name, whose in STATE_TABLES.items() if name in engine.traced.graph.tables}
    return {**usual, **{name: table for name, table in read.items() if table is not None}} if read else usual


def room(drafter: Drafter, models: Models, length: int) -> int:
    """For how many more tokens the drafter has positions."""
    ends = [min(own.schedule.max_context, own.traced.tables.switch) for own, _ in models]
    return min([MOST_TOKENS, *(end - length - MOST_DRAFTS * (drafter.method is Method.BLOCK) for end in ends)])


@dataclass
class Rounds:
    """A launch that goes on from the end of a sequence, whose cache holds all but its last token."""

    engine: Engine
    sequence: Sequence
    drafting: Drafting
    models: Models
    new_tokens: int
    ready: InitVar[Ready]

    def __post_init__(self, ready: Ready) -> None:
        engine, position = self.engine, len(self.sequence.tokens)
        self.start = position - 1
        self.certified, self.speculator, self.pace = ready.certified, ready.speculator, ready.pace
        if engine.backend.watchdog:
            steps = engine.most_steps(1, position - position % watchdog.SPAN)
            self.new_tokens = min(self.new_tokens, ceil(steps / ready.round_cost))

    @contextmanager
    def tokens(self) -> Iterator[Iterator[list[int]]]:
        """As a launch without drafts gives them."""
        with self.launch() as (_, made):
            yield ([new.token] for new in made)

    @contextmanager
    def launch(self, **options: Any) -> Iterator[tuple[DraftFlight, Iterator[NewToken]]]:
        engine, sequence, drafter = self.engine, self.sequence, self.drafting.drafter
        if self.models:
            engine.weights.verify()  # the drafter's kept caches may come from the target's earlier weights
        text, programs = sequence.text(), self.speculator.programs
        tables = engine.tables(len(text) + self.new_tokens, sequence.cache.long)
        for program in programs[:2]:
            engine.bind(program, tables)
        with ExitStack() as ending:
            for own, weights in dict(self.models).items():
                ending.enter_context(own.serving(weights))
            cache = self._prepare_drafter(text) if self.models else None
            request = DraftRequest(
                sequence.member(engine.schedule.vocabulary(), engine.backend.device),
                text,
                self.new_tokens,
                self.pace,
                min(self.drafting.ngram_size, MOST_NGRAM),
                cache,
                drafter.token_map,
                drafter.mask_token,
                drafter.block_rows,
                **options,
            )
            self.taken: list[NewToken] = []
            if cache:
                ending.callback(self._keep, cache, text)
            sequence.cache.stands_at(None)
            flight = ending.enter_context(self.speculator.launch(request))
            yield flight, map(self._count, flight)

    def _count(self, new: NewToken) -> NewToken:
        counts = self.sequence.drafts
        counts.rounds += new.drafted > 0
        counts.drafted += new.drafted
        counts.kept += new.kept
        self.taken.append(new)
        if len(self.taken) == self.new_tokens or new.token in self.sequence.rules.stops:
            self.sequence.cache.stands_at(self.start + len(self.taken))
        return new

    def _prepare_drafter(self, text: list[int]) -> History:
        """Bind its programs, and bring its cache to within a few steps of the text's end."""
        (follower, _), _ = self.models
        tokens, positions = text[self.drafting.drafter.method.shift :], len(text) + self.new_tokens + MOST_DRAFTS
        self.engine.drafters.add(follower)
        cache = follower.pool.take(keys := self._keys(text), positions, False, [], lambda: None)
        tables = partial(drafter_tables, positions=positions, target=self.sequence.cache, own=cache)
        if len(tokens) - len(cache.tokens) > _MOST_BEHIND:
            cache.unchecked = len(tokens)
            follower.prefill.run(
                follower.weights.tensors(), tables(follower), [(cache, tokens[len(cache.tokens) : -1])]
            )
        cache.tokens, cache.ending = keys[: len(cache.tokens)], len(tokens) - len(cache.tokens)
        for program, (own, _) in zip(self.speculator.programs[2:], self.models, strict=True):
            own.bind(program, tables(own))
        return cache

    def _keys(self, text: list[int]) -> list[int]:
        """By which the pool knows its rows. Where row t takes token t + 1, row 0 has two tokens in its key."""
        return [text[0] << 32 | text[1], *text[2:]] if self.drafting.drafter.method.shift else text

    def _keep(self, cache: History, text: list[int]) -> None:
        """The kernel may have run ahead of the tokens that were taken, but it changed none of their positions."""
        if self.taken:
            cache.tokens = self._keys(text + [new.token for new in self.taken])[: self.taken[-1].followed]
        cache.prompt_length = min(cache.prompt_length, len(cache.tokens))
        self.models[0][0].pool.keep([cache])
