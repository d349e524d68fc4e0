"""What attention and split-KV ops do at a given position, and the positions that a run must cover."""

from dataclasses import replace
from typing import NamedTuple

from megac.ir.ops import Attention, SplitKV
from tests.oracle.accesses import Accesses, head_groups, merged_words, split_items
from tests.oracle.copies import KV_ROWS, past_slots

STEPS_BEFORE = 2  # that a launch takes before a split-KV op changes


class Start(NamedTuple):
    """The first `live` sequences start at `position`. The rest only fill the batch, and stay at position 0."""

    position: int
    live: int


class Turn(NamedTuple):
    """One run of a task."""

    found: Accesses
    cached: tuple = ()  # (KV heads, the first position, the stop) of what the producer copies
    slots: int = 0  # of the ring, that those copies take
    about: tuple = ()  # the past that its parts stand for


def starts(schedule, kernel, steps):
    """Launches that cross the first two and the last of the positions at which some number of parts changes.

    A batch crosses the last once more with one live sequence, which leaves other tasks idle.
    """
    cuts = {
        (_window(op, layer), split)
        for stage, op in schedule.ops()
        if isinstance(op, Attention | SplitKV) and (split := _split(op, kernel))
        for layer in range(min(stage.repeat, len(op.windows) or 1))
    }
    changes = {
        position
        for window, split in cuts
        for position in range(1, schedule.max_context)
        if _count(split, _length(window, position)) != _count(split, _length(window, position - 1))
    }
    firsts = sorted({max(0, min(position - STEPS_BEFORE, schedule.max_context - steps)) for position in changes})
    full = [Start(first, schedule.batch) for first in firsts[:2] + firsts[-1:] or [0]]
    return list(dict.fromkeys(full + [Start(first, 1) for first in firsts[-1:]]))


def turn(task, op, found, kernel, caches, layer, position, live):
    if not isinstance(op, Attention | SplitKV):
        return Turn(found)
    shape, cache, length = op.shape, caches[op.cache], _length(_window(op, layer), position)
    count = _count(_split(op, kernel), length)
    about = op.cache, layer, position, length, count, shape.heads, shape.kv_heads, shape.head_size
    if isinstance(op, Attention):
        found = replace(found, parts={op.partials: merged_words(op, task, kernel, count, live)} if count else {})
        if count or not length or not found.past:
            return Turn(found, about=about)
        slots = len(head_groups(op, task.start, task.stop)) * past_slots(cache, length)
        return Turn(found, ((found.past, position - length, position),), slots)
    items, cached, slots = [], [], 0
    blocks, reads = -(-length // KV_ROWS), len(head_groups(op, 0, shape.heads // shape.kv_heads))
    for item in range(task.start, task.stop):
        part, sequence = divmod(item // shape.kv_heads, kernel.batch)
        if part < count and sequence < live:
            near, far = (min(length, k * blocks // count * KV_ROWS) for k in (part, part + 1))
            items.append(item)
            cached += [(1 << item % shape.kv_heads, position - far, position - near)] * (near < far)
            slots += reads * past_slots(cache, far - near)
    found = replace(split_items(op, tuple(items), kernel), waits=bool(items or task.signal))
    return Turn(found, tuple(cached), slots, about)


def _split(op, kernel):
    return op.split if isinstance(op, SplitKV) else kernel.split_of(op.partials)


def _window(op, layer):
    return op.windows[layer] if op.windows else op.shape.window


def _length(window, position):
    return min(position, window - 1) if window else position


def _count(split, length):
    return min(split.most, -(-length // split.step)) if split and length > split.above else 0
