"""Launches that draft, verify and accept: what they are asked to do, and what they tell."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch

from megac.codegen.arguments import Pacing
from megac.ir.schedule import Schedule
from megac.ir.speculation import MOST_DRAFTS, MOST_NGRAM, MOST_TOKENS, TARGET_PROGRAMS, Method, Program, Speculation
from megac.runtime.kv import KVCache
from megac.runtime.request import Member
from megac.runtime.weights import Tensors


@dataclass(frozen=True)
class Pace:
    """How long the drafts are."""

    lengths: tuple[int, ...]  # at each level of acceptance
    trial: int  # of one that only tests whether drafts pay again

    @staticmethod
    def fixed(length: int) -> "Pace":
        return Pace((length,) * Pacing.LEVELS, length)


@dataclass(frozen=True)
class DraftRequest:
    """One sequence goes on from the end of `text`. Its cache holds all of that but the last token."""

    member: Member  # its marks must have the whole text
    text: list[int]
    new_tokens: int
    pace: Pace
    ngram_size: int = 0
    drafter_cache: KVCache | None = None
    token_map: torch.Tensor | None = None  # int32: the target's token for each of the drafter's
    mask_token: int = 0
    block_rows: int = 0
    keep_logits: tuple[Program, ...] = ()
    timed: bool = False  # by the GPU's own clock

    @property
    def followed(self) -> int:
        return len(self.drafter_cache.tokens) if self.drafter_cache else 0

    def topic(self) -> object:
        """What all ranks must have alike."""
        return self.member.topic(), hash(tuple(self.text)), self.new_tokens, self.pace, self.ngram_size, self.followed

    def most_steps(self, program: Program) -> int:
        catching_up = (len(self.text) - self.followed + self.new_tokens) // (MOST_DRAFTS + 1) + 1
        others = {Program.FOLLOW: self.new_tokens + catching_up, Program.DRAFT: MOST_DRAFTS * self.new_tokens}
        return others.get(program, self.new_tokens)


class NewToken(NamedTuple):
    token: int
    drafted: int  # in its round, if it is that round's first token
    kept: bool  # whether it was a draft
    followed: int  # positions that the drafter's cache holds after its round


class DraftFlight(Protocol):
    def __iter__(self) -> Iterator[NewToken]: ...

    def logits(self, program: Program) -> torch.Tensor:
        """fp32 [steps, rows, vocabulary], once all tokens are taken. Past the steps that ran it may hold anything."""


class Bindable(Protocol):
    schedule: Schedule

    def bind(self, weights: Tensors, tables: Tensors) -> None:
        """Use these tensors, where they lie, for the launches that follow."""


class Speculator(Protocol):
    speculation: Speculation

    @property
    def programs(self) -> Sequence[Bindable]: ...

    def launch(self, request: DraftRequest) -> AbstractContextManager[DraftFlight]:
        """Leaving the context ends the launch, if it has not ended."""


def token_logits(flight: DraftFlight, tokens: list[NewToken]) -> torch.Tensor:
    """The target's logits from which each token was chosen."""
    steps = {program: iter(flight.logits(program)) for program in TARGET_PROGRAMS}
    found, rows = [], iter(torch.empty(0))
    for before, new in zip([None, *tokens], tokens, strict=False):
        if not (before and before.kept):
            rows = iter(next(steps[Program.VERIFY if new.drafted else Program.PLAIN]))
        found.append(next(rows))
    return torch.stack(found)


def check_request(speculation: Speculation, request: DraftRequest) -> None:
    """What the validator's proof takes for granted. The callers see to it, so a failure here is a bug."""
    method, programs, member, length = speculation.method, speculation.programs, request.member, len(request.text)
    size, end, longest = (
        programs[0].vocabulary(),
        length + request.new_tokens - 1,
        max(*request.pace.lengths, request.pace.trial),
    )

    def has_room(cache: KVCache | None, own: tuple[Schedule, ...], positions: int) -> bool:
        return cache is not None and positions <= min(cache.capacity, *(program.max_context for program in own))

    fits = 1 <= request.new_tokens <= MOST_TOKENS and length > 1 and 0 <= min(request.text) <= max(request.text) < size
    fits &= has_room(member.cache, programs[:2], end) and bool(member.cache and len(member.cache.tokens) == length - 1)
    fits &= len(request.pace.lengths) == Pacing.LEVELS and min(request.pace.lengths) >= 0 and longest <= MOST_DRAFTS
    fits &= all(program.samples() == (member.sampling is not None) for program in programs)
    fits &= (member.marks is None or member.marks.shape == (size, 2)) and member.mask is None
    fits &= member.sampling is None or not (member.sampling.frequency or member.sampling.presence)
    if method is Method.LOOKUP:
        fits &= 1 <= request.ngram_size <= MOST_NGRAM
    else:
        fits &= has_room(request.drafter_cache, programs[2:], end + MOST_DRAFTS * (method is Method.BLOCK))
        fits &= length - MOST_TOKENS <= request.followed < length - method.shift
        sizes = {program.vocabulary() for program in programs[2 + (method is Method.BLOCK) :]}
        fits &= max(program.vocabulary() for program in programs[2:]) <= size or request.token_map is not None
        fits &= sizes == {size if request.token_map is None else len(request.token_map)}
    if method is Method.BLOCK:
        fits &= longest < request.block_rows <= MOST_DRAFTS + 1 and 0 <= request.mask_token < size
        fits &= request.token_map is None
    if not fits:
        raise AssertionError("a launch lies outside what its programs were certified for")
