"""One sequence: its tokens so far, and how it goes on."""

from dataclasses import dataclass, field, replace

import numpy as np
import torch

from megac.codegen.arguments import Mark
from megac.engine.drafter import DraftCounts, Drafting
from megac.engine.pool import History
from megac.ir import block
from megac.runtime.memory import upload
from megac.runtime.request import Member, Sampling


@dataclass(frozen=True)
class Rules:
    new_tokens: int  # at most
    stops: tuple[int, ...] = ()
    sampling: Sampling | None = None  # None for plain greedy decoding
    seen: list[int] = field(default_factory=list)  # what the penalty covers, beside the new tokens
    banned: tuple[int, ...] = ()  # for the first `sampling.banned_steps` new tokens
    padding: int = 0  # positions that count towards a change of RoPE and the context's end, as a batch's padding does
    drafting: Drafting | None = None  # while it is the session's only sequence
    known: list[int] = field(default_factory=list)  # for drafts: the first tokens, where the prompt has UNKNOWN
    embeddings: torch.Tensor | None = None  # of the prompt's last positions, which are then UNKNOWN


class Sequence:
    cache: History  # from when it first runs

    def __init__(self, prompt: list[int], rules: Rules) -> None:
        self.tokens, self.prompt_length, self.rules = list(prompt), len(prompt), rules
        self.admitted = self.finished = False
        self.reused = 0  # of the prompt's tokens, which were cached already
        self.drafts = DraftCounts()

    @property
    def new(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    @property
    def made(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def padded_length(self) -> int:
        return len(self.tokens) + self.rules.padding

    @property
    def pending(self) -> list[int]:
        """The tokens that the cache does not hold yet."""
        return self.tokens[len(self.cache.tokens) :]

    def text(self) -> list[int]:
        """For a drafter. Any token will do for one that is not known."""
        known = self.rules.known if self.rules.embeddings is None else []
        return known + self.tokens[len(known) :] if self.tokens[len(known)] >= 0 else [max(t, 0) for t in self.tokens]

    def append(self, token: int) -> None:
        """After a step that took the pending tokens."""
        self.cache.tokens += self.pending
        self.tokens.append(token)
        self.finished = token in self.rules.stops or self.made >= self.rules.new_tokens

    def member(self, vocabulary: int, device: torch.device) -> Member:
        """For a launch that goes on from here."""
        rules, sampling = self.rules, self.rules.sampling
        if sampling is None:
            return Member(self.cache, rules.stops)
        banned_steps = min(max(0, sampling.banned_steps - self.made), block.MAX_STEPS)
        first_draw = (sampling.first_draw + self.made * sampling.draw_stride) % 2**32
        marks = None
        # A launch marks tokens ahead of those that the host has taken, so the next one cannot use its marks.
        if sampling.penalty != 1 or (banned_steps and rules.banned):
            marked = np.zeros(vocabulary + -vocabulary % 4, np.uint8)
            marked[rules.seen + self.new] = Mark.SEEN
            marked[list(rules.banned)] |= Mark.BANNED.value
            marks = upload(marked, device)
        return Member(
            self.cache, rules.stops, replace(sampling, banned_steps=banned_steps, first_draw=first_draw), marks
        )
