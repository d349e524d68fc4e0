"""One sequence's KV cache, and whatever else it keeps of its past."""

from dataclasses import dataclass, field
from functools import cached_property

import torch

from megac.errors import InputError
from megac.ir import cost
from megac.ir.schedule import Cache, Schedule
from megac.runtime.memory import room_for
from megac.runtime.snapshots import RecurrentState

UNKNOWN = -1  # stands for a token whose keys and values came from outside

_COMPARED = 256  # tokens at a time: slices compare far faster than a loop


@dataclass
class View:
    """The storage as a schedule's caches."""

    caches: dict[str, torch.Tensor]
    maps: dict[bool, torch.Tensor] = field(default_factory=dict)  # their tensor maps, with bulk copies and without


def _layout(schedule: Schedule) -> object:
    return cost.cache_places(schedule), cost.recurrent_places(schedule)


class KVCache:
    """`tokens` are those whose keys and values it holds. `storage` has the schedule's caches, then its states."""

    @torch.inference_mode(False)  # it outlives the call, and a later one may be outside that mode
    def __init__(
        self, schedule: Schedule, capacity: int, device: torch.device, room: torch.Tensor | None = None
    ) -> None:
        """It takes the start of `room`, which are bytes, in place of memory of its own."""
        self.schedule, self.capacity = schedule, capacity
        self.tokens: list[int] = []
        self.shift = 0  # from each new position to its row of the tables. An image may take fewer rows than tokens.
        size = cost.cache_bytes(schedule, capacity)
        with room_for(f"a KV cache of {capacity} positions", size, device, "Free some, or use a shorter context."):
            self.storage = torch.empty(size, dtype=torch.uint8, device=device) if room is None else room[:size]
        self._views: dict[tuple[Cache, ...], View] = {}
        self.caches = self.view(schedule).caches
        self.states: torch.Tensor | None = None  # [capacity, width]
        if schedule.states:
            rest = self.storage[capacity * cost.kv_bytes(schedule) :]
            self.states = rest.view(getattr(torch, schedule.states_dtype())).view(capacity, -1)
        self.recurrent = RecurrentState(schedule.recurrent, device) if schedule.recurrent else None

    @property
    def nbytes(self) -> int:
        return self.storage.nbytes + (self.recurrent.nbytes if self.recurrent else 0)

    def view(self, schedule: Schedule) -> View:
        """Another schedule of the model may group its layers into other caches, if each layer keeps its place."""
        if schedule.caches not in self._views:
            if schedule is not self.schedule and _layout(schedule) != _layout(self.schedule):
                raise InputError("This schedule lays out the KV cache unlike the model's first. Compile it on its own.")
            with torch.inference_mode(False):
                sizes = [self.capacity * cost.position_bytes(cache) for cache in schedule.caches]
                parts = self.storage[: sum(sizes)].split(sizes)
                caches = {
                    c.name: part.view(getattr(torch, c.dtype)).view(
                        c.layers, c.sides, c.heads, self.capacity, c.head_size
                    )
                    for c, part in zip(schedule.caches, parts, strict=True)
                }
            self._views[schedule.caches] = View(caches)
        return self._views[schedule.caches]

    @cached_property
    def layers(self) -> list[torch.Tensor]:
        """Each attention's [sides, heads, capacity, head_size], in the model's order."""
        with torch.inference_mode(False):
            passes = {name: cache.unbind() for name, cache in self.caches.items()}
        return [passes[op.cache][layer] for op, layer in cost.attentions(self.schedule)]

    def unpadded_layers(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """The two halves of each, as transformers has them. Of a latent key, those are the latent and the rest."""
        halves = []
        for layer, (op, _) in zip(self.layers, cost.attentions(self.schedule), strict=True):
            shape, size = op.shape, op.shape.head_size - op.shape.padding
            keys, values = (
                layer[0, ..., : shape.latent or size],
                layer[-1, ..., shape.latent : size - shape.value_padding],
            )
            halves.append((keys, values))
        return halves

    def resumable(self, length: int) -> int:
        """The greatest length, up to this one, that it can be cut to."""
        return self.recurrent.resumable(length) if self.recurrent else length

    def cut(self, length: int) -> None:
        """Keep as many of its tokens as it can, up to this many."""
        del self.tokens[self.resumable(min(length, len(self.tokens))) :]
        if self.recurrent:
            self.recurrent.take(self.recurrent, len(self.tokens))

    def stands_at(self, length: int | None) -> None:
        """Say how far a launch has brought the recurrent state. While it may be ahead of the tokens, that is None."""
        if self.recurrent:
            self.recurrent.length = length

    def snapshot(self) -> None:
        if self.recurrent:
            self.recurrent.snapshot()

    def copy_from(self, other: "KVCache", length: int) -> None:
        """As much as the other could be cut to."""
        length = other.resumable(length)
        if self.recurrent and other.recurrent:
            self.recurrent.take(other.recurrent, length)
        for name, cache in self.caches.items() if length else ():
            cache[..., :length, :] = other.caches[name][..., :length, :]
        if length and self.states is not None and other.states is not None:
            self.states[:length] = other.states[:length]
        self.tokens, self.shift = other.tokens[:length], other.shift

    def is_finite(self, length: int) -> bool:
        """Of the first positions. In a prefill, a NaN spoils those before it too, since a masked weight of 0 keeps it.

        A spoiled position stays so through all later layers and spreads to all of its values, so a few of those tell.
        """
        return all(bool(cache[-1, -1, 0, :length, 0].isfinite().all()) for cache in self.caches.values())

    def shared_length(self, tokens: list[int]) -> int:
        most = min(len(self.tokens), len(tokens))
        for first in range(0, most, _COMPARED):
            run = slice(first, min(first + _COMPARED, most))
            if self.tokens[run] != tokens[run]:
                return next(k for k in range(first, most) if self.tokens[k] != tokens[k])
        return most
