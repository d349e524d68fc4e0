"""What a launch is asked to do."""

from dataclasses import dataclass

import torch

from megac.ir import block
from megac.ir.schedule import Schedule
from megac.runtime.sequence import Sequence


@dataclass(frozen=True)
class Sampling:
    """transformers' processors of these names, in its order. A temperature of 0 takes the best token."""

    penalty: float = 1.0
    banned_steps: int = 0  # for how many steps the tokens marked as banned cannot be chosen
    temperature: float = 0.0
    top_k: int = 0  # 0 for no limit
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0


@dataclass(frozen=True)
class Member:
    """One sequence of a launch. It goes on from the end of its cache."""

    sequence: Sequence
    given: list[int]  # the tokens of the first steps: at least one, and as many for every member
    finished: bool = False
    marks: torch.Tensor | None = None  # uint8, one for each token of the vocabulary; the launch marks what it is fed


@dataclass(frozen=True)
class Request:
    members: list[Member]
    steps: int  # at most; the launch ends once every member has chosen one of the stops
    stops: tuple[int, ...] = ()
    sampling: Sampling | None = None
    keep_logits: bool = False
    timed: bool = False  # by the GPU's own clock


def check_request(schedule: Schedule, request: Request) -> None:
    """What the validator's proof takes for granted. The callers see to it, so a failure here is a bug."""
    members, size = request.members, schedule.vocabulary()
    most = min([schedule.max_context, *(cache.positions for cache in schedule.caches)])
    fits = 1 <= len(members) <= schedule.batch and 1 <= request.steps <= block.MAX_STEPS
    for member in members:
        fits &= len(member.sequence.tokens) + request.steps <= min(member.sequence.capacity, most)
        fits &= len(member.given) == len(members[0].given) and all(0 <= token < size for token in member.given)
    if not fits or (request.sampling is not None) != schedule.samples():
        raise AssertionError("a launch lies outside what its schedule was certified for")
