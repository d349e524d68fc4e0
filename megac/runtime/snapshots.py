"""One sequence's recurrent state, and copies of it from earlier lengths.

A KV cache can be cut back to any length. A recurrent state can only be replaced by a *snapshot*, from which the
positions after it are computed again.
"""

from contextlib import suppress

import torch

from megac.runtime.memory import room_for
from megac.runtime.recurrent import CHUNK

MOST_SNAPSHOTS = 8  # of one sequence
MOST_BYTES = 1 << 30  # in those, but three may always be kept

_LAST = 2  # snapshots, that are always kept
_SPACING = 1024  # positions, at least, between the snapshots in the middle of a prompt
_TAIL = 16  # tokens. A chat template ends a prompt with a few that the next turn's prompt does not have.


class RecurrentState:
    """Snapshots are never written again, so sequences that fork share them."""

    @torch.inference_mode(False)  # it outlives the call
    def __init__(self, words: int, device: torch.device) -> None:
        with room_for("a recurrent state", 4 * words, device, "Free some, or use a smaller batch."):
            self.words = torch.empty(words, dtype=torch.float32, device=device)
        # The length that the words stand for; None from a launch's start until it is known to end well.
        self.length: int | None = 0
        self.snapshots: dict[int, torch.Tensor] = {}  # by length
        self.given = 0  # the length of a state that came from outside, which nothing can compute again
        self.fork = 0  # where the prompt left a kept one, as later prompts may too
        self.most = max(_LAST + 1, min(MOST_SNAPSHOTS, MOST_BYTES // self.words.nbytes))

    @property
    def nbytes(self) -> int:
        return self.words.nbytes * (1 + len(self.snapshots))

    def resumable(self, length: int) -> int:
        """The greatest length, up to this one, from which the sequence can go on."""
        return max(known for known in (0, self.length or 0, *self.snapshots) if known <= length)

    def take(self, source: "RecurrentState", length: int) -> None:
        """Stand for a length that is resumable in the source, which may be this very state."""
        if length and (source is not self or self.length != length):
            self.words.copy_(source.words if source.length == length else source.snapshots[length])
        self.snapshots = {known: words for known, words in source.snapshots.items() if known <= length}
        self.length, self.given = length, min(source.given, length)

    def snapshot(self) -> None:
        if self.length and self.length not in self.snapshots:
            self.keep({length: words.copy_(self.words) for length, words in self._blanks([self.length]).items()})

    def wanted(self, start: int, stop: int) -> dict[int, torch.Tensor]:
        """Room for the snapshots that a prefill of these positions should leave, at the edges of its chunks."""
        spacing = _SPACING * -(-stop // (_SPACING * self.most))
        lengths = [*range(spacing, stop, spacing), self.fork, stop - _TAIL]
        edges = sorted({length - (length - start) % CHUNK for length in lengths if start + CHUNK <= length < stop})
        return self._blanks(self._thinned(edges))

    def keep(self, snapshots: dict[int, torch.Tensor]) -> None:
        held = self.snapshots | snapshots
        self.snapshots = {length: held[length] for length in self._thinned(sorted(held))}

    def _thinned(self, lengths: list[int]) -> list[int]:
        """Without those that lie closest behind another, and so save the least."""
        while len(lengths) > self.most:
            gaps = {after: after - before for before, after in zip([0, *lengths], lengths[:-_LAST], strict=False)}
            lengths.remove(min(gaps, key=lambda length: (length == self.given, gaps[length])))
        return lengths

    @torch.inference_mode(False)
    def _blanks(self, lengths: list[int]) -> dict[int, torch.Tensor]:
        """A snapshot only saves time, so a full GPU does without, unless its state came from outside."""
        blanks = {}
        for length in lengths:
            with suppress(*[torch.OutOfMemoryError] * (length != self.given)):
                blanks[length] = torch.empty_like(self.words)
        return blanks
