"""What the sampler knows of each token of the vocabulary: its marks, and whether a mask allows it."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from megac.codegen.arguments import Mark
from megac.runtime.memory import upload

_EVERY_CHOICE = 2**32 - 1


def marks_for(
    vocabulary: int, marked: Mapping[Mark, Sequence[int]], bias: Mapping[int, float], device: torch.device
) -> torch.Tensor:
    """int32 [vocabulary, 2]: the bits of `Mark`, and those of the bias. Only the tokens that have any are sent."""
    lists = [np.array(tokens, np.int64) for tokens in marked.values()]
    # A prompt may hold an image's placeholder, which the vocabulary lacks.
    lists = [*(tokens[(tokens >= 0) & (tokens < vocabulary)] for tokens in lists), np.array(list(bias), np.int64)]
    tokens = np.unique(np.concatenate(lists))
    marks = np.zeros((len(tokens), 2), np.int32)
    for mark, listed in zip(marked, lists, strict=False):
        counts = np.bincount(tokens.searchsorted(listed), minlength=len(tokens))
        marks[:, 0] += mark.value * (counts if mark is Mark.COUNTED else counts > 0)
    with np.errstate(over="ignore"):
        marks.view(np.float32)[tokens.searchsorted(lists[-1]), 1] = list(bias.values())
    whole = torch.zeros(vocabulary, 2, dtype=torch.int32, device=device)
    return whole.index_copy_(0, upload(tokens, device), upload(marks, device))


class Mask:
    """The tokens that a launch may choose next for one sequence. The host writes it while the kernel runs.

    Each 64-bit word has the bits of 32 tokens, and above them how many masks have been posted. So it needs no fence.
    """

    def __init__(self, vocabulary: int, device: torch.device) -> None:
        self.shared = torch.zeros(
            -(-vocabulary // 32), dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda"
        )
        self._words, self._vocabulary, self._posted = self.shared.numpy().view(np.uint64), vocabulary, 0

    def post(self, allowed: np.ndarray) -> None:
        """For the next choice, once the last one's token has arrived. `allowed` are uint32, the first token lowest."""
        self._posted += 1
        np.bitwise_or(allowed, np.uint64(self._posted << 32), out=self._words)

    def lift(self) -> None:
        """Allow anything from now on, so that the launch does not wait for a sequence that has left."""
        self._words.fill(_EVERY_CHOICE << 32 | _EVERY_CHOICE)

    def allowed(self) -> torch.Tensor:
        """bool [vocabulary]"""
        bits = np.unpackbits(self._words.astype("<u4").view(np.uint8), count=self._vocabulary, bitorder="little")
        return torch.from_numpy(bits).bool()
