"""What a launch is asked to do."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from megac.ir import block
from megac.ir.schedule import Schedule
from megac.runtime.kv import KVCache
from megac.runtime.marks import Mask


@dataclass(frozen=True)
class Sampling:
    """transformers' processors of these names, in its order. A temperature of 0 takes the best token."""

    penalty: float = 1.0
    banned_steps: int = 0  # for how many new tokens those that are marked as banned cannot be chosen
    temperature: float = 0.0
    top_k: int = 0  # 0 for no limit
    top_p: float = 1.0
    min_p: float = 0.0
    # The noise of the n-th new token depends on the seed and on `first_draw + n * draw_stride` alone.
    seed: int = 0
    first_draw: int = 0
    draw_stride: int = 1
    # OpenAI's penalties, after the repetition penalty: for each time that a token was chosen, and if it ever was.
    frequency: float = 0.0
    presence: float = 0.0


@dataclass(frozen=True)
class Member:
    """One sequence of a launch."""

    cache: KVCache | None  # None for a schedule that keeps nothing
    stops: tuple[int, ...] = ()
    sampling: Sampling | None = None
    marks: torch.Tensor | None = None  # from `marks_for`; the launch marks what it chooses
    mask: Mask | None = None  # with the first choice's posted

    def topic(self) -> object:
        return self.stops, self.cache and hash(tuple(self.cache.tokens))


@dataclass(frozen=True)
class Run:
    """A member's rows in one step. Where they lie below its earlier rows, they replace those and all that follow."""

    member: int
    position: int  # of the first
    tokens: list[int]

    @property
    def end(self) -> int:
        return self.position + len(self.tokens)


class Row(NamedTuple):
    """As the kernel's struct of this name."""

    token: int
    position: int
    member: int
    first: int
    run_length: int


@dataclass(frozen=True)
class Request:
    """The first steps take the runs that are given. The last of those has every member, and chooses a token for each.

    Each later step has a row for each member, with the token that was chosen last.
    """

    members: list[Member]
    given: list[list[Run]]
    new_tokens: int = 1  # at most; the launch ends once every member has chosen one of its stops
    keep_logits: bool = False
    timed: bool = False  # by the GPU's own clock
    stepwise: bool = False  # whether it stops at each choice, until the caller `feed`s it tokens of its own

    @property
    def steps(self) -> int:
        return len(self.given) + self.new_tokens - 1

    def topic(self) -> object:
        """What all ranks must have alike. The sampling may differ, since the first rank's tokens hold."""
        return self.given, self.new_tokens, self.stepwise, [member.topic() for member in self.members]

    def last_runs(self) -> list[Run]:
        """In the order of the members."""
        return sorted(self.given[-1], key=lambda run: run.member)

    def last_rows(self) -> list[int]:
        """For each member, the row of the last given step from which it chooses."""
        found = {row.member: k for k, row in enumerate(rows_of(self.given[-1]))}
        return [found[member] for member in range(len(self.members))]


def rows_of(runs: list[Run]) -> Iterator[Row]:
    first = 0
    for run in runs:
        for k, token in enumerate(run.tokens):
            yield Row(token, run.position + k, run.member, first, len(run.tokens))
        first += len(run.tokens)


def in_steps(runs: list[Run], batch: int) -> list[list[Run]]:
    """Cut a run of any length for each member into the fewest steps of `batch` rows, with all members in the last."""
    left, steps = [len(run.tokens) for run in runs], list[list[Run]]()
    while any(left):  # from the last step back
        reserved = int(not steps)
        room, step = batch - reserved * len(runs), []
        for k, run in enumerate(runs):
            if count := min(left[k], reserved + room):
                left[k], room = left[k] - count, room - count + reserved
                step.append(Run(run.member, run.position + left[k], run.tokens[left[k] : left[k] + count]))
        steps.append(step)
    return steps[::-1]


def check_request(schedule: Schedule, request: Request) -> None:
    """What the validator's proof takes for granted. The callers see to it, so a failure here is a bug."""
    members, size = request.members, schedule.vocabulary()
    most = min([schedule.max_context, *(cache.positions for cache in schedule.caches)])
    rooms = [min(member.cache.capacity, most) if member.cache else most for member in members]
    ends = [len(member.cache.tokens) if member.cache else most for member in members]  # of what is written
    floors = [end if schedule.recurrent else 0 for end in ends]  # a recurrent state goes back only within the last run
    fits = 1 <= request.new_tokens <= request.steps <= block.MAX_STEPS and len(request.given[-1]) == len(members)
    for step, runs in enumerate(request.given):
        fits &= (
            len({run.member for run in runs}) == len(runs) and 1 <= sum(len(r.tokens) for r in runs) <= schedule.batch
        )
        for run in runs:
            # A lone row never goes back.
            lowest = ends[run.member] if step and schedule.batch == 1 else floors[run.member]
            fits &= run.member >= 0 and lowest <= run.position <= ends[run.member]
            fits &= run.position < run.end <= rooms[run.member] and all(0 <= token < size for token in run.tokens)
            ends[run.member], floors[run.member] = run.end, run.position if schedule.recurrent else 0
    for member, end, room in zip(members, ends, rooms, strict=True):
        fits &= end + request.new_tokens - 1 <= room and (
            member.cache is not None or not (schedule.caches or schedule.recurrent)
        )
        fits &= member.cache is None or member.cache.shift <= 0
        fits &= (member.sampling is None and member.mask is None) or schedule.samples()
        fits &= member.marks is None or member.marks.shape == (size, 2)
    if not fits:
        raise AssertionError("a launch lies outside what its schedule was certified for")
