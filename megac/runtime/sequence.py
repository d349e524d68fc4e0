"""One sequence's KV cache, and the pool that keeps finished sequences for the prompts that continue them."""

from dataclasses import dataclass
from itertools import accumulate

import torch

from megac.errors import DeviceError, InputError
from megac.ir import cost
from megac.ir.ops import Attention
from megac.ir.schedule import Schedule, program_order
from megac.runtime.memory import room_for

UNKNOWN = -1  # stands for a token whose keys and values came from outside

_GRAIN = 256  # positions
_MOST_KEPT = 16  # sequences
_KEPT_SHARE = 0.1  # of the GPU's memory, beyond the last call's sequences
_KEPT_CPU_BYTES = 1 << 30


@dataclass
class View:
    """A sequence's storage as one schedule's caches."""

    schedule: Schedule
    caches: dict[str, torch.Tensor]
    maps: torch.Tensor | None = None  # their tensor maps, once a kernel has needed them


def _places(schedule: Schedule) -> list[tuple[int, int, int, str]]:
    """Each attention's keys and values, in the model's order: their offset for one position, and their form."""
    starts = accumulate(map(cost.position_bytes, schedule.caches), initial=0)
    caches, phases = {c.name: (c, start) for c, start in zip(schedule.caches, starts, strict=False)}, schedule.phases()
    ops = ((op, layer) for place, layer in program_order(schedule.stages) for op in phases[place].ops)
    layers = ((*caches[op.cache], layer) for op, layer in ops if isinstance(op, Attention))
    return [
        (start + layer * cost.position_bytes(c) // c.layers, c.heads, c.head_size, c.dtype)
        for c, start, layer in layers
    ]


class Sequence:
    """`tokens` are those whose keys and values the cache holds. The schedule's caches lie in order in `storage`."""

    @torch.inference_mode(False)  # it outlives the call, and a later one may be outside that mode
    def __init__(self, schedule: Schedule, capacity: int, device: torch.device) -> None:
        self.schedule, self.capacity = schedule, capacity
        self.tokens: list[int] = []
        self.prompt_length = 0
        self.long = False  # whether its keys come from the model's long tables
        size = cost.cache_bytes(schedule, capacity)
        with room_for(f"a KV cache of {capacity} positions", size, device, "Free some, or use a shorter context."):
            self.storage = torch.empty(size, dtype=torch.uint8, device=device)
        self._view: View | None = None  # the last that was asked for
        self.caches = self.view(schedule).caches

    @torch.inference_mode(False)
    def view(self, schedule: Schedule) -> View:
        """Another schedule of the model may group its layers into other caches, if each layer keeps its place."""
        if self._view is None or self._view.schedule is not schedule:
            if schedule is not self.schedule and _places(schedule) != _places(self.schedule):
                raise InputError("This schedule lays out the KV cache unlike the model's first. Compile it on its own.")
            parts = self.storage.split([self.capacity * cost.position_bytes(cache) for cache in schedule.caches])
            caches = {
                c.name: part.view(getattr(torch, c.dtype)).view(c.layers, 2, c.heads, self.capacity, c.head_size)
                for c, part in zip(schedule.caches, parts, strict=True)
            }
            self._view = View(schedule, caches)
        return self._view

    def layers(self, padded: bool = True) -> list[torch.Tensor]:
        """Each attention's [2, heads, capacity, head_size], in the model's order."""
        phases = self.schedule.phases()
        ops = ((op, layer) for place, layer in program_order(self.schedule.stages) for op in phases[place].ops)
        found = [(self.caches[op.cache][layer], op.shape.padding) for op, layer in ops if isinstance(op, Attention)]
        return [kv[..., :-padding] if padding and not padded else kv for kv, padding in found]

    def copy_from(self, other: "Sequence", length: int) -> None:
        for name, cache in self.caches.items() if length else ():
            cache[..., :length, :] = other.caches[name][..., :length, :]
        self.tokens = other.tokens[:length]

    def is_finite(self, length: int) -> bool:
        """Of the first positions. In a prefill, a NaN spoils those before it too, since a masked weight of 0 keeps it.

        A spoiled position stays so through all later layers and spreads to all of its values, so a few of those tell.
        """
        return all(bool(cache[-1, 1, 0, :length, 0].isfinite().all()) for cache in self.caches.values())

    def shared_length(self, tokens: list[int]) -> int:
        most = min(len(self.tokens), len(tokens))
        for first in range(0, most, _GRAIN):  # slices compare far faster than a loop
            run = slice(first, min(first + _GRAIN, most))
            if self.tokens[run] != tokens[run]:
                return next(k for k in range(first, most) if self.tokens[k] != tokens[k])
        return most


class Pool:
    def __init__(self, schedule: Schedule, device: torch.device) -> None:
        self.schedule, self.device = schedule, device
        self.kept: list[Sequence] = []  # the most recent last
        on_gpu = device.type == "cuda"
        self.budget = _KEPT_SHARE * torch.cuda.get_device_properties(device).total_memory if on_gpu else _KEPT_CPU_BYTES

    def new(self, positions: int) -> Sequence:
        capacity = min(-(-positions // _GRAIN) * _GRAIN, self.schedule.max_context)
        try:
            return Sequence(self.schedule, capacity, self.device)
        except DeviceError:
            self.kept.clear()
        return Sequence(self.schedule, capacity, self.device)

    def grown(self, sequence: Sequence, positions: int) -> Sequence:
        if positions <= sequence.capacity:
            return sequence
        larger = self.new(max(positions, sequence.capacity * 5 // 4))
        larger.copy_from(sequence, len(sequence.tokens))
        larger.prompt_length, larger.long = sequence.prompt_length, sequence.long
        return larger

    def take(self, prompt: list[int], positions: int, in_use: list[Sequence], long: bool) -> Sequence:
        """A sequence that holds as much of the prompt, short of its last token, as any that is kept or in use."""
        source, shared = None, 0
        for other in (*reversed(self.kept), *in_use):
            may_be_longer = other.tokens[shared : shared + 1] == prompt[shared : shared + 1]
            if other.long == long and may_be_longer and (length := other.shared_length(prompt)) > shared:
                source, shared = other, length
        usable = min(shared, len(prompt) - 1)
        if (
            source and source in self.kept and shared >= source.prompt_length
        ):  # it goes on, so it takes that one's place
            self.kept.remove(source)
            del source.tokens[usable:]
            sequence = self.grown(source, positions)
        else:
            sequence = self.new(positions)
            sequence.copy_from(source or sequence, usable)
        sequence.prompt_length, sequence.long = len(prompt), long
        return sequence

    def keep(self, sequences: list[Sequence]) -> None:
        """Keep a call's sequences, and as many earlier ones as the budget allows."""
        latest = [sequence for sequence in sequences if sequence.tokens and sequence.tokens[0] != UNKNOWN]
        earlier = self.kept[max(0, len(self.kept) + len(latest) - _MOST_KEPT) :]
        while sum(sequence.storage.nbytes for sequence in earlier) > self.budget:
            del earlier[0]
        self.kept = earlier + latest
