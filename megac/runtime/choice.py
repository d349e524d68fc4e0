"""The reference for the kernel's sampler: from a row's logits to its token."""

from collections.abc import Callable

import torch

from megac.codegen.arguments import NO_DRAW, Mark
from megac.runtime.request import Sampling

_KEPT_DRAWS = 16  # a round of drafts goes back over half as many


class Noise:
    """Draw n of a seed is the n-th vector that a generator with that seed gives."""

    def __init__(self, vocabulary: int) -> None:
        self._vocabulary = vocabulary
        self._streams: dict[int, tuple[torch.Generator, dict[int, torch.Tensor]]] = {}  # each with its last draws

    def gumbel(self, sampling: Sampling, made: int) -> torch.Tensor:
        """For the new token that has `made` before it."""
        seed, draw = sampling.seed, sampling.first_draw + made * sampling.draw_stride
        if seed not in self._streams or draw < min(self._streams[seed][1]):
            self._streams[seed] = torch.Generator().manual_seed(seed), {}
        generator, draws = self._streams[seed]
        for number in range(max(draws, default=-1) + 1, draw + 1):
            draws[number] = torch.empty(self._vocabulary, dtype=torch.float32, device="cpu")
            draws[number].exponential_(generator=generator)
            draws.pop(number - _KEPT_DRAWS, None)
        return -draws[draw].log()


def chosen(
    logits: torch.Tensor, marks: torch.Tensor | None, sampling: Sampling, made: int, gumbel: Callable[[], torch.Tensor]
) -> int:
    if marks is not None:
        bits, counts = marks[:, 0], marks[:, 0] // Mark.COUNTED
        logits = logits + marks.view(torch.float32)[:, 1]
        penalised = torch.where(logits < 0, logits * sampling.penalty, logits / sampling.penalty)
        logits = torch.where((bits & Mark.SEEN).bool(), penalised, logits)
        logits = torch.where(counts > 0, logits - (counts.float() * sampling.frequency + sampling.presence), logits)
        bars = Mark.SUPPRESSED | Mark.BANNED * (made < sampling.banned_steps) | Mark.NOT_FIRST * (made == 0)
        logits = logits.masked_fill((bits & bars).bool(), -torch.inf)
    if not sampling.temperature:
        return int(logits.argmax())
    if not logits.max().isfinite():
        return NO_DRAW
    scores = (logits - logits.max()) / sampling.temperature
    ordered = scores.sort(descending=True).values
    if sampling.top_k:
        ordered = ordered[ordered >= ordered[: sampling.top_k][-1]]
    if sampling.top_p < 1:
        shares = ordered.softmax(0)
        ordered = ordered[: max(1, int((shares.cumsum(0) - shares < sampling.top_p).sum()))]
    kept = (scores >= ordered[-1]) & (scores.exp() >= sampling.min_p)
    return int((scores + gumbel()).masked_fill(~kept, -torch.inf).argmax())
