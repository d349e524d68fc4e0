"""The pool that keeps finished sequences' caches for the prompts that continue or fork them."""

from collections.abc import Callable

import torch

from megac.errors import DeviceError
from megac.ir.schedule import Schedule
from megac.runtime.kv import UNKNOWN, KVCache
from megac.runtime.memory import is_shortage
from megac.runtime.prefill import Hidden
from megac.runtime.ranks import ALONE, Ranks

_GRAIN = 256  # positions
_MOST_KEPT = 16  # caches
_KEPT_SHARE = 0.1  # of the GPU's memory, beyond the last call's caches
_KEPT_CPU_BYTES = 1 << 30
_LEAST_FORK = 16  # tokens. Unrelated prompts share a BOS token or so, and reusing that is not worth a checksum.


class History(KVCache):
    """A cache, and how it came about."""

    long = False  # whether its keys come from the model's long tables
    unchecked = 0  # where its last prefill ended, until it is known that no NaN spoiled the positions before
    prompt_length = 0
    # How the prompt's end was computed: by a prefill that left this state, or as this many rows of the kernel.
    # The same prompt again goes the same way, so that it rounds alike and gives the same tokens.
    ending: Hidden | int = 1

    def is_sound(self) -> bool:
        if self.unchecked and self.is_finite(min(self.unchecked, len(self.tokens))):
            self.unchecked = 0
        return not self.unchecked

    def take_over(self, other: "History", length: int) -> None:
        self.copy_from(other, length)
        self.long, self.unchecked = other.long, other.unchecked
        self.prompt_length, self.ending = other.prompt_length, other.ending


class Pool:
    def __init__(self, schedule: Schedule, device: torch.device, ranks: Ranks = ALONE) -> None:
        self.schedule, self.device, self.ranks = schedule, device, ranks
        self.kept: list[History] = []  # the most recent last
        on_gpu = device.type == "cuda"
        self.budget = _KEPT_SHARE * torch.cuda.get_device_properties(device).total_memory if on_gpu else _KEPT_CPU_BYTES

    def new(self, positions: int) -> History:
        capacity = min(-(-positions // _GRAIN) * _GRAIN, self.schedule.max_context)
        try:
            return self._allocated(capacity)
        except DeviceError:
            self.kept.clear()
        return self._allocated(capacity)

    def _allocated(self, capacity: int) -> History:
        with self.ranks.together():  # if one lacks the memory, all must do without
            return History(self.schedule, capacity, self.device)

    def grown(self, cache: History, positions: int) -> History:
        if min(positions, self.schedule.max_context) <= cache.capacity:
            return cache
        larger = self.new(max(positions, cache.capacity * 5 // 4))
        larger.take_over(cache, len(cache.tokens))
        return larger

    def take(
        self, prompt: list[int], positions: int, long: bool, in_use: list[History], verify: Callable[[], None]
    ) -> History:
        """A cache that holds as much of the prompt as is of use. `verify` is called before a kept one is relied on."""
        had_kept = bool(self.kept)
        try:
            return self._take(prompt, positions, long, in_use, verify)
        except DeviceError as error:  # The kept cache that it started from has held memory until now.
            if not (had_kept and is_shortage(error)):
                raise
        return self._take(prompt, positions, long, in_use, verify)

    def _take(
        self, prompt: list[int], positions: int, long: bool, in_use: list[History], verify: Callable[[], None]
    ) -> History:
        source, shared = self._best(prompt, long, in_use)
        if source in self.kept:
            verify()
            if source not in self.kept:
                source, shared = self._best(prompt, long, in_use)
        ending = source.ending if source and shared == source.prompt_length == len(prompt) else 1
        usable = min(shared, len(prompt) - (ending if isinstance(ending, int) else 0))
        if source and source in self.kept and shared >= source.prompt_length:  # it goes on, and takes that one's place
            self.kept.remove(source)
            source.cut(usable)
            cache = self.grown(source, positions)
        else:
            cache = self.new(positions)
            cache.copy_from(source or cache, usable)
        cache.long, cache.prompt_length, cache.ending = long, len(prompt), ending
        if cache.recurrent:
            cache.recurrent.fork = shared
        return cache

    def _best(self, prompt: list[int], long: bool, in_use: list[History]) -> tuple[History | None, int]:
        source, shared = None, 0
        # Of two that hold the whole prompt, one that had this very prompt comes first.
        for other in sorted((*reversed(self.kept), *in_use), key=lambda other: other.prompt_length != len(prompt)):
            if other.long == long and shared < len(prompt) and other.tokens[shared : shared + 1] == [prompt[shared]]:
                length = other.shared_length(prompt)
                if length > shared and length >= min(_LEAST_FORK, other.prompt_length) and other.is_sound():
                    source, shared = other, length
        return source, shared

    def keep(self, caches: list[History]) -> None:
        """Keep a call's caches, and as many earlier ones as the budget allows."""
        latest = [cache for cache in caches if cache.tokens and cache.tokens[0] != UNKNOWN and cache.is_sound()]
        earlier = self.kept[max(0, len(self.kept) + len(latest) - _MOST_KEPT) :]
        while sum(cache.nbytes for cache in earlier) > self.budget:
            del earlier[0]
        self.kept = earlier + latest
