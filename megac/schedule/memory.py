"""Plan memory: which buffers carry tags, where they lie in the arena, the inbox, the caches and the ring."""

from dataclasses import replace
from math import ceil

import numpy as np

from megac.errors import UnsupportedModelError
from megac.ir import block
from megac.ir.graph import ITEM_BYTES, DType
from megac.ir.ops import Attention, Choose, Exchange, Map, Op, Product, Sample
from megac.ir.schedule import Arena, Buffer, Cache, Counter, Schedule, Stage, Weight, program_order, shortened

_SHORT_RING = 4  # slots
_LINE_WORDS = 32  # counters and buffers start on cache lines of their own


def buffer_sizes(stages: tuple[Stage, ...]) -> dict[str, int]:
    phases = [phase for stage in stages for phase in stage.phases]
    caches = {op.cache for phase in phases for op in phase.ops if isinstance(op, Attention)}
    sizes: dict[str, int] = {}
    for region in (region for phase in phases for task in phase.tasks for region in task.writes):
        if region.buffer not in caches:
            sizes[region.buffer] = max(sizes.get(region.buffer, 0), region.stop)
    return sizes


def taggable(stages: tuple[Stage, ...], sizes: dict[str, int]) -> set[str]:
    """The buffers whose every write is read whole, so that no old tag can linger. Picks and ordinals need all bits."""
    phases = [phase for stage in stages for phase in stage.phases]
    ops = [op for phase in phases for op in phase.ops]
    refused = {op.picks for op in ops if isinstance(op, Sample | Choose)} | {
        op.ordinals for op in ops if isinstance(op, Sample)
    }
    unread = {name: np.zeros(size, bool) for name, size in sizes.items()}
    for place, _ in program_order(shortened(stages, 3)):
        tasks = phases[place].tasks
        for region in {region for task in tasks for region in task.reads if region.buffer in sizes}:
            unread[region.buffer][region.start : region.stop] = False
        for name in {region.buffer for task in tasks for region in task.writes} & sizes.keys():
            if unread[name].any():
                refused.add(name)
            unread[name][:] = True
    return {name for name in sizes if not unread[name].any()} - refused


def plan_arena(
    stages: tuple[Stage, ...], sizes: dict[str, int], tagged: set[str], stamped: set[str], batch: int
) -> Arena:
    tasks = [task for stage in stages for phase in stage.phases for task in phase.tasks]
    names = dict.fromkeys(task.signal.counter for task in tasks if task.signal)
    counters = tuple(Counter(name, _LINE_WORDS * k) for k, name in enumerate(names))
    end = cleared = _LINE_WORDS * len(counters)
    buffers = []
    for name in sorted(sizes, key=lambda name: name not in tagged | stamped):
        buffers.append(Buffer(name, end, sizes[name], name in tagged, name in stamped))
        end = -(-buffers[-1].end(batch) // _LINE_WORDS) * _LINE_WORDS
        cleared = end if name in tagged | stamped else cleared
    return Arena(end, cleared, counters, tuple(buffers))


def with_inbox(schedule: Schedule) -> Schedule:
    """Give each exchange its words. Several ranks exchange their choice too."""
    end = 0

    def placed(op: Op) -> Op:
        nonlocal end
        if isinstance(op, Choose) or (isinstance(op, Product | Map) and op.exchange):
            op = replace(op, exchange=Exchange(end))
            end += -(-block.inbox_words(op, schedule) // _LINE_WORDS) * _LINE_WORDS
        return op

    if schedule.ranks == 1:
        return schedule
    stages = (
        replace(s, phases=tuple(replace(p, ops=tuple(map(placed, p.ops))) for p in s.phases)) for s in schedule.stages
    )
    return replace(schedule, stages=tuple(stages), inbox=end)


def plan_caches(stages: tuple[Stage, ...], positions: int, dtype: DType) -> tuple[Cache, ...]:
    return tuple(
        Cache(
            op.cache,
            max(op.layers) + 1 if op.layers else stage.repeat,
            op.shape.kv_heads,
            positions,
            op.shape.head_size,
            dtype,
            1 if op.shape.latent else 2,
        )
        for stage in stages
        for phase in stage.phases
        for op in phase.ops
        if isinstance(op, Attention)
    )


def packed(weights: tuple[Weight, ...], stages: tuple[Stage, ...]) -> tuple[Weight, ...]:
    """Pack each matrix that is whole units by whole strips, and that its products take so."""
    products = [op for stage in stages for phase in stage.phases for op in phase.ops if isinstance(op, Product)]
    starts = [(name, first) for op in products for name, first in op.starts()]
    aligned = {name for name, _ in starts} - {name for name, first in starts if first % block.UNIT_ROWS}
    aligned -= {name for op in products if op.blocks > 1 for name in op.matrices}

    def whole(weight: Weight) -> bool:
        rows, row_bytes = weight.shape[0], weight.shape[-1] * ITEM_BYTES[weight.dtype]
        return (
            len(weight.shape) == 2
            and not weight.format
            and not rows % block.UNIT_ROWS
            and not row_bytes % block.STRIP_BYTES
        )

    return tuple(replace(weight, packed=weight.name in aligned and whole(weight)) for weight in weights)


def least_chunk(stages: tuple[Stage, ...], most: int) -> int:
    """The least that stages each input in as few chunks as `most` does. The ring gets the room that is saved."""
    widths = [op.columns for stage in stages for phase in stage.phases for op in phase.ops if isinstance(op, Product)]
    return max(ceil(width / ceil(width / most) / block.CHUNK_STEP) for width in widths) * block.CHUNK_STEP


def fit_ring(schedule: Schedule, reserved: int = 0) -> Schedule:
    """Shrink the ring to the shared memory that is left. A short ring takes room from the rounds' sums."""
    wide = any(isinstance(op, Attention) and block.is_wide(op.shape) for _, op in schedule.ops())
    least = block.WIDE_SLOTS if wide else 1
    for slots in range(max(least, schedule.ring.slots), least - 1, -1):
        for dots in block.ROUND_DOTS[: 1 if slots > _SHORT_RING else None]:
            in_flight = min(slots, schedule.ring.in_flight)
            ahead = min(in_flight, schedule.ring.ahead)
            ring = replace(schedule.ring, slots=slots, in_flight=in_flight, ahead=ahead, round_dots=dots)
            if block.shared_bytes(replace(schedule, ring=ring)) + reserved <= schedule.target.shared_bytes:
                return replace(schedule, ring=ring)
    advice = ' They take less with precision="fast".' * (schedule.precision == "exact")
    raise UnsupportedModelError(
        f"This model's activations do not fit the shared memory of {schedule.target.name}.{advice}"
    )
