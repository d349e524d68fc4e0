"""The decoding loop inside the kernel. The host only follows the tokens as they arrive."""

from dataclasses import replace

import torch

from megac.generation.call import Call, Result
from megac.generation.engine import Session, groups
from megac.generation.settings import Settings
from megac.ir import block
from megac.runtime.arguments import BANNED, SEEN
from megac.runtime.executor import Member, Request, Sampling


def decode(session: Session, rows: list[list[int]], call: Call, settings: Settings) -> Result:
    marks, given = _marks(session, call, settings), session.catch_up(rows, session.engine.backend.most_given)
    outputs: list[list[int]] = []
    for group in groups(len(rows)):
        follower = _Follower(call, settings, group)
        _decode_group(session, group, [rows[k][-given:] for k in group], marks, follower)
        outputs += follower.outputs
    longest = max(map(len, outputs))
    new = [tokens + [follower.pad or 0] * (longest - len(tokens)) for tokens in outputs]
    return Result(torch.cat([call.input_ids, torch.tensor(new, device=call.input_ids.device)], 1))


class _Follower:
    """Does for a group what transformers' loop does after it has chosen each token."""

    def __init__(self, call: Call, settings: Settings, group: range) -> None:
        self.call, self.settings, self.pad = call, settings, call.pad
        self.outputs: list[list[int]] = [[] for _ in group]
        self.finished = [False] * len(group)
        self.left = call.new_tokens
        self.ids = call.input_ids.cpu() if settings.watched else None
        for criterion in settings.watched:  # its first call may copy from the GPU, which would wait for the kernel
            criterion(self.ids, None)

    def take(self, tokens: list[int]) -> None:
        if self.pad is not None:
            tokens = [self.pad if done else token for token, done in zip(tokens, self.finished, strict=True)]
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
    session: Session, group: range, given: list[list[int]], marks: torch.Tensor | None, follower: _Follower
) -> None:
    """One launch, unless the caches must grow on the way."""
    while follower.left:
        skipped, made = len(given[0]) - 1, len(follower.outputs[0])
        room = min(session.reserve(k, len(session.sequences[k].tokens) + skipped + 1, follower.left) for k in group)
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
                fed = tokens
                if step >= skipped:
                    follower.take(tokens)
                if not follower.left and step + 1 < request.steps:
                    break
        given = [[token] for token in fed]


def _for_launch(sampling: Sampling, offset: int) -> Sampling:
    seed = int(torch.randint(2**62, (), device="cpu")) if sampling.temperature else 0
    banned_steps = min(sampling.banned_steps + offset, block.MAX_STEPS) if sampling.banned_steps else 0
    return replace(sampling, seed=seed, banned_steps=banned_steps)


def _marks(session: Session, call: Call, settings: Settings) -> torch.Tensor | None:
    """As in transformers, the penalty covers every id of `input_ids`, pads included."""
    if not settings.sampling or (settings.sampling.penalty == 1 and not settings.banned):
        return None
    ids = call.input_ids.to(session.device, torch.long)
    marks = torch.zeros(len(ids), session.engine.schedule.vocabulary(), dtype=torch.uint8, device=session.device)
    marks.scatter_(1, ids, SEEN)
    if settings.banned:
        marks[:, list(settings.banned)] |= BANNED
    return marks
