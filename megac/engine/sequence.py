"""One sequence: its tokens so far, and how it goes on."""

from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np
import torch

from megac.codegen.arguments import Mark
from megac.engine.drafter import DraftCounts, Drafting
from megac.engine.pool import History
from megac.ir import block
from megac.runtime.marks import Mask, marks_for
from megac.runtime.request import Member, Sampling


class Guide(Protocol):
    """Says which tokens may come next, as a grammar does. It serves one sequence."""

    def allowed(self) -> np.ndarray:
        """uint32 words with a bit for each token of the vocabulary. They hold until the next call."""

    def take(self, token: int) -> None: ...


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
    # These four need a `sampling`, as `seen` and `banned` do.
    bias: dict[int, float] = field(default_factory=dict)  # is added to the logits, before the penalties
    suppressed: tuple[int, ...] = ()
    not_first: tuple[int, ...] = ()  # are suppressed for the first new token
    guide: Guide | None = None
    top_logprobs: int | None = None  # a `Batcher` gives each token's log-probability, and those of so many best ones

    @property
    def can_draft(self) -> bool:
        """Whether a speculating kernel can follow them."""
        counts = self.sampling and (self.sampling.frequency or self.sampling.presence)
        return not (counts or self.guide) and self.top_logprobs is None


class Sequence:
    cache: History  # from when it first runs

    def __init__(self, prompt: list[int], rules: Rules) -> None:
        self.tokens, self.prompt_length, self.rules = list(prompt), len(prompt), rules
        self.admitted = self.finished = False
        self.reused = 0  # of the prompt's tokens, which were cached already
        self.drafts = DraftCounts()
        self.mask: Mask | None = None  # of its latest launch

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
        # A launch marks tokens ahead of those that the host has taken, so the next one cannot use its marks.
        marked = {
            Mark.SEEN: rules.seen + self.new if sampling.penalty != 1 else (),
            Mark.BANNED: rules.banned if banned_steps else (),
            Mark.NOT_FIRST: () if self.made else rules.not_first,
            Mark.SUPPRESSED: rules.suppressed,
            Mark.COUNTED: self.new if sampling.frequency or sampling.presence else (),
        }
        penalises = sampling.penalty != 1 or sampling.frequency or sampling.presence
        needed = penalises or rules.bias or any(marked.values())
        marks = marks_for(vocabulary, marked, rules.bias, device) if needed else None
        if rules.guide:
            self.mask = Mask(vocabulary, device)
            self.mask.post(rules.guide.allowed())
        sampling = replace(sampling, banned_steps=banned_steps, first_draw=first_draw)
        return Member(self.cache, rules.stops, sampling, marks, self.mask)
