"""The decoding loop inside the kernel. The host only follows the tokens as they arrive."""

from dataclasses import replace
from itertools import chain

import torch

from megac.codegen.arguments import NO_DRAW, Mark
from megac.errors import SamplingError
from megac.generation.call import Call, Result
from megac.generation.engine import Session, groups
from megac.generation.settings import Settings
from megac.ir import block
from megac.runtime.request import Member, Request, Sampling


def decode(session: Session, rows: list[list[int]], call: Call, settings: Settings) -> Result:
    marks, longest, made = _marks(session, call, settings), max(map(len, rows)), 0
    followers = [_Follower(call, settings, group) for group in groups(len(rows))]
    while any(follower.left for follower in followers):  # once, unless the model changes its tables on the way
        session.choose_tables(longest + made)
        made += session.tokens_ahead(longest + made)
        count = session.catch_up(rows, session.engine.backend.most_given)
        given = [_decode_group(session, [rows[k][-count:] for k in f.group], marks, f, made) for f in followers]
        rows = [sequence.tokens + rest for sequence, rest in zip(session.sequences, chain(*given), strict=True)]
    outputs = [tokens for follower in followers for tokens in follower.outputs]
    new = [tokens + [followers[0].pad or 0] * (max(map(len, outputs)) - len(tokens)) for tokens in outputs]
    return Result(torch.cat([call.input_ids, torch.tensor(new, device=call.input_ids.device)], 1))


class _Follower:
    """Does for a group what transformers' loop does after it has chosen each token."""

    def __init__(self, call: Call, settings: Settings, group: range) -> None:
        self.call, self.settings, self.group, self.pad = call, settings, group, call.pad
        self.outputs: list[list[int]] = [[] for _ in group]
        self.finished = [False] * len(group)
        self.left = call.new_tokens
        self.ids = call.input_ids.cpu() if settings.watched else None
        for criterion in settings.watched:  # its first call may copy from the GPU, which would wait for the kernel
            criterion(self.ids, None)

    def take(self, tokens: list[int]) -> None:
        if self.pad is not None:
            tokens = [self.pad if done else token for token, done in zip(tokens, self.finished, strict=True)]
        if NO_DRAW in tokens:
            raise SamplingError
        for output, token in zip(self.outputs, tokens, strict=True):
            output.append(token)
        ends = [[token in self.settings.stops for token in tokens], self.finished]
        if self.ids is not None:
            self.ids = torch.cat([self.ids, torch.tensor(tokens, device="cpu")[:, None]], 1)
            ends += [criterion(self.ids, None).tolist() for criterion in self.settings.watched]
        self.finished = list(map(any, zip(*ends, strict=True)))
        self.left = 0 if all(self.finished) else self.left - 1
        if self.call.streamer is not None:
            self.call.streamer.put(torch.tensor(tokens, device="cpu"))


def _decode_group(
    session: Session, given: list[list[int]], marks: torch.Tensor | None, follower: _Follower, until: int
) -> list[list[int]]:
    """Decode until there are that many new tokens at most, and return those that the caches do not hold yet.

    It is one launch, unless the caches must grow on the way or the GPU has a watchdog.
    """
    group = follower.group
    while left := min(follower.left, until - (made := len(follower.outputs[0]))):
        skipped = len(given[0]) - 1
        lengths = [len(session.sequences[k].tokens) + skipped + 1 for k in group]
        room = min(session.reserve(k, length, left) for k, length in zip(group, lengths, strict=True))
        room = min(room, session.most_new_tokens(len(group), max(lengths)))
        members = [
            Member(session.sequences[k], tokens, done, None if marks is None else marks[k])
            for k, tokens, done in zip(group, given, follower.finished, strict=True)
        ]
        sampling = follower.settings.sampling and _for_launch(follower.settings.sampling, skipped - made)
        fed = [tokens[0] for tokens in given]
        request = Request(members, min(skipped + room, block.MAX_STEPS), follower.settings.stops, sampling)
        with session.launch(request) as flight:
            for step, tokens in enumerate(flight):
                for member, token in zip(members, fed, strict=True):
                    member.sequence.tokens.append(token)
                fed = [0 if token == NO_DRAW else token for token in tokens]  # a finished row may go on from there
                if step >= skipped:
                    follower.take(tokens)
                if not follower.left and step + 1 < request.steps:
                    break
        given = [[token] for token in fed]
    return given


def _for_launch(sampling: Sampling, offset: int) -> Sampling:
    seed = int(torch.randint(2**62, (), device="cpu")) if sampling.temperature else 0
    banned_steps = min(sampling.banned_steps + offset, block.MAX_STEPS) if sampling.banned_steps else 0
    return replace(sampling, seed=seed, banned_steps=banned_steps)


def _marks(session: Session, call: Call, settings: Settings) -> torch.Tensor | None:
    """As in transformers, the penalty covers every id of `input_ids`. Some of its releases leave out the padding."""
    if not settings.sampling or (settings.sampling.penalty == 1 and not settings.banned):
        return None
    ids = call.input_ids.to(session.device, torch.long)
    if settings.penalised is not None:
        ids = ids.where(settings.penalised.to(session.device), ids[:, -1:])
    marks = torch.zeros(len(ids), session.engine.schedule.vocabulary(), dtype=torch.uint8, device=session.device)
    marks.scatter_(1, ids, Mark.SEEN)
    if settings.banned:
        marks[:, list(settings.banned)] |= Mark.BANNED
    return marks
