"""The decoding loop inside the kernel. The host only follows the tokens as they arrive."""

from dataclasses import replace

import torch

from megac.engine.engine import MOST_ROWS
from megac.engine.sequence import Rules
from megac.engine.session import Session
from megac.generation.call import Call, Result
from megac.generation.criteria import HostCriteria, are_users
from megac.generation.prompt import Prompt
from megac.generation.report import Stopwatch
from megac.generation.settings import Settings


def draw_seeds(prompt: Prompt, settings: Settings, peek: bool = False) -> list[int]:
    """One for each MOST_ROWS sequences. With `peek`, torch's generator stays as it is."""
    groups = range(0, len(prompt.rows), MOST_ROWS)
    if not settings.rules.sampling or not settings.rules.sampling.temperature:
        return [0 for _ in groups]
    generator = torch.default_generator.clone_state() if peek else None
    return [int(torch.randint(2**62, (), generator=generator, device="cpu")) for _ in groups]


def rules_for(call: Call, prompt: Prompt, settings: Settings, seeds: list[int]) -> list[Rules]:
    """Each MOST_ROWS sequences share a seed, and take its draws in turn."""
    plain, sampling, count = settings.rules, settings.rules.sampling, len(prompt.rows)
    if sampling is None:
        return [plain] * count
    ids = prompt.input_ids.cpu()
    if settings.penalised is not None:  # some releases of transformers leave out the padding
        ids = ids.where(settings.penalised, ids[:, -1:])
    rules = []
    for group, seed in zip(ids.split(MOST_ROWS), seeds, strict=True):
        # The stride is that of megac 0.1's kernels and of its CPU executor, so that a seed keeps its tokens.
        stride = len(group) if call.input_ids.is_cpu else 1 << (len(group) - 1).bit_length()
        for k, seen in enumerate(group.tolist()):
            rules.append(
                replace(plain, sampling=replace(sampling, seed=seed, first_draw=k, draw_stride=stride), seen=seen)
            )
    return rules


def starts_ahead(settings: Settings) -> bool:
    """A user's criterion first shows, with the GPU free, whether it needs the GPU."""
    return not are_users(settings.watched)


def decode(session: Session, call: Call, settings: Settings, watch: Stopwatch) -> Result:
    """Does what transformers' loop does after it has chosen each token."""
    sequences, pad, made = session.sequences, call.pad, 0
    criteria = (
        HostCriteria(settings.watched, call.input_ids, session.device, session.pause) if settings.watched else None
    )
    done, ahead = [False] * len(sequences), starts_ahead(settings)
    while stepped := session.step(ahead):
        watch.count(len(stepped))
        if call.streamer is None and not criteria:
            continue
        tokens = [sequence.tokens[-1] if sequence.made > made else pad or 0 for sequence in sequences]
        made += 1
        if call.streamer is not None:
            call.streamer.put(torch.tensor(tokens, device="cpu"))
        if criteria:
            met = session.engine.backend.ranks.first("criteria", criteria(tokens))  # they may ask the clock
            done = [was or now or s.finished for was, now, s in zip(done, met, sequences, strict=True)]
            for sequence, ended in zip(sequences, done, strict=True):
                if ended and (pad is not None or all(done)):  # with nothing to pad with, a row goes on
                    session.cancel(sequence)
            ahead = not criteria.needs_gpu
            if criteria.needs_gpu:
                watch.route, watch.reason = "by_token", f"the stopping criterion {criteria.needs_gpu} uses the GPU"
    longest = max(sequence.made for sequence in sequences)
    new = [sequence.new + [pad or 0] * (longest - sequence.made) for sequence in sequences]
    return Result(torch.cat([call.input_ids, torch.tensor(new, device=call.input_ids.device)], 1))
