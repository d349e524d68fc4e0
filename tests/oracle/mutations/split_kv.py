"""Mutations that need a split-KV op."""

from dataclasses import replace

from megac.ir.expr import Const
from megac.ir.ops import Attention, Map, SplitKV
from megac.ir.schedule import Counter, Signal, Wait
from tests.oracle.accesses import extent, stride
from tests.oracle.edit import (
    ops_of,
    silenced,
    with_arena,
    with_buffer,
    with_op,
    with_phases,
    with_tasks,
)
from tests.oracle.mutations.general import change_together, signal_early
from tests.oracle.mutations.pick import (
    change_op,
    redeclare,
)


def _split_kv(schedule, rng):
    return rng.choice(ops_of(schedule, SplitKV))


def silence_split_kvs(schedule, rng):
    return silenced(schedule)


def rely_on_split_kv(schedule, rng):
    """A later task leaves its waits to the split-KV op on its SM, which skips them while idle unless it signals."""
    (place, _), phases = _split_kv(schedule, rng), schedule.phases()
    later = (place + rng.choice((1, 1, 1, 2, 3))) % len(phases)
    sms = {task.sm for task in phases[place].tasks}
    moved = {task.sm: task.waits for task in phases[later].tasks if task.sm in sms}
    own = {task.signal.counter for phase in phases[place:later] for task in phase.tasks if task.signal}

    def take(task):
        waits = task.waits + tuple(wait for wait in moved.get(task.sm, ()) if wait.counter not in own)
        return replace(task, waits=tuple(dict.fromkeys(waits)))

    def leave(task):
        return replace(task, waits=tuple(w for w in task.waits if w.counter in own)) if task.sm in sms else task

    return with_tasks(with_tasks(schedule, place, take), later, leave)


def voice_split_kv(schedule, rng):
    """A split-KV op signals on a counter of its own, and the next phase may wait for that alone."""
    (place, _), arena, release = _split_kv(schedule, rng), schedule.arena, rng.random() < 0.5
    name, kept = f"split{len(arena.counters)}", rng.choice((slice(0), slice(None)))
    counters, words = (*arena.counters, Counter(name, arena.words)), arena.words + 32
    schedule = with_arena(schedule, counters=counters, words=words, cleared=words)
    schedule = with_tasks(schedule, place, lambda task: replace(task, signal=task.signal or Signal(name, release)))
    following = (place + 1) % len(schedule.phases())
    return with_tasks(schedule, following, lambda task: replace(task, waits=(*task.waits[kept], Wait(name, release))))


def hurry_split_kv(schedule, rng):
    """A split-KV op waits for less, so that it may read an old query or overwrite partials that are not yet merged."""
    (place, _), kept = _split_kv(schedule, rng), rng.choice((slice(0), slice(1, None), slice(-1)))
    return with_tasks(schedule, place, lambda task: replace(task, waits=task.waits[kept]))


def move_split_kv(schedule, rng):
    """A split-KV op goes after its attention, or further ahead of it."""
    (place, _), phases = _split_kv(schedule, rng), schedule.phases()
    phases.insert(max(0, place + rng.choice((-2, -1, -1, 1, 1, 2))), phases.pop(place))
    return with_phases(schedule, phases)


def rehome_split_kv(schedule, rng):
    """A split-KV op's tasks, or its attention's, move to other SMs."""
    place = min(_split_kv(schedule, rng)[0] + rng.randrange(2), len(schedule.phases()) - 1)
    homes = dict(enumerate(rng.sample(range(schedule.sms), schedule.sms)))
    return redeclare(schedule, place, lambda task: replace(task, sm=homes.get(task.sm, task.sm)))


def repeat_split_kv(schedule, rng):
    """A split-KV op, or the phase after it, runs once more somewhere in its stage."""
    phases = schedule.phases()
    again = phases[min(_split_kv(schedule, rng)[0] + rng.randrange(2), len(phases) - 1)]

    def extend(stage):
        k = rng.randint(0, len(stage.phases))
        return replace(stage, phases=(*stage.phases[:k], again, *stage.phases[k:]))

    return replace(schedule, stages=tuple(extend(s) if again in s.phases else s for s in schedule.stages))


def change_stamps(schedule, rng):
    """The partials lose their stamps or gain tags, or another buffer gains stamps."""
    name = _split_kv(schedule, rng)[1].output
    if rng.random() < 0.2:
        return with_buffer(schedule, rng.choice(schedule.arena.buffers).name, stamped=True)
    schedule = with_buffer(schedule, name, stamped=rng.random() < 0.3, tagged=rng.random() < 0.5)
    return _move_partials(schedule, rng, name) if rng.random() < 0.5 else schedule


def unclear_stamps(schedule, rng):
    return _move_partials(schedule, rng, _split_kv(schedule, rng)[1].output)


def _move_partials(schedule, rng, name):
    """To the end of the arena, where the launch may clear only some of them, and perhaps to an odd word."""
    buffer = next(buffer for buffer in schedule.arena.buffers if buffer.name == name)
    offset = schedule.arena.words + rng.choice((0, 0, 0, 1, 2))
    end = offset + (schedule.batch - 1) * stride(buffer) + buffer.size
    cleared = rng.choice((offset, offset + buffer.size, end - 1, end))
    return with_arena(with_buffer(schedule, name, offset=offset), words=max(end, cleared), cleared=cleared)


def mismatch_split_kv(schedule, rng):
    """A split-KV op, or an attention, gets other windows or another shape."""
    place, op = rng.choice(ops_of(schedule, SplitKV) + ops_of(schedule, Attention))
    shape, window, passes = op.shape, rng.choice((0, 1, 2, 4, 18)), max(stage.repeat for stage in schedule.stages)
    changes = (
        {"shape": replace(shape, window=window)},
        {"windows": tuple(rng.choice((window, shape.window)) for _ in op.windows or range(passes))},
        {"windows": op.windows[::-1] if rng.random() < 0.5 else ()},
        {"shape": replace(shape, kv_heads=1 if shape.kv_heads > 1 else shape.heads)},
        {"shape": replace(shape, head_size=shape.head_size // 2)},
    )
    return change_op(schedule, rng, place, op, **rng.choice(changes))


def change_split(schedule, rng):
    """A split-KV op cuts the past elsewhere, or counts another number of rows or of items."""
    (place, op), step = _split_kv(schedule, rng), rng.choice((-1, 1))
    cuts = (
        {"above": rng.choice((-1, 0, 1, 3, 17, 99))},
        {"step": rng.choice((0, 1, 8, 32))},
        {"most": op.split.most + step},
    )
    changes = *({"split": replace(op.split, **cut)} for cut in cuts), {"step_rows": op.step_rows + step}
    changes += ({"kv_head_items": op.kv_head_items + step},)
    return change_op(schedule, rng, place, op, **rng.choice(changes))


def change_bundle(schedule, rng):
    """A split-KV op bundles other rows. Its partials may get the room for that, and their readers may declare it."""
    (place, op), most = _split_kv(schedule, rng), max(1, schedule.batch)
    bundle = rng.choice((-1, 0, most + 1, *[rng.randint(1, most)] * 6))
    schedule = change_op(schedule, rng, place, op, bundle=bundle)
    for merging, _ in ops_of(schedule, Attention) if rng.random() < 0.8 else ():
        schedule = redeclare(schedule, merging, lambda task: task)
    if rng.random() < 0.3:
        return schedule
    offset, size = (
        schedule.arena.words,
        max(1, extent(op) * replace(op, bundle=bundle).item_words - rng.choice((0, 0, 2))),
    )
    words = offset + -(-size // 32) * 32
    return with_arena(with_buffer(schedule, op.output, offset=offset, size=size), words=words, cleared=words)


def own_query(schedule, rng):
    """Attention stops reading its inputs, so only the split-KV op does, and only while it is active."""
    for place, op in ops_of(schedule, Attention):
        fields = rng.choice((("query",), ("query", "key", "value")))
        schedule = redeclare(
            with_op(schedule, place, op, **dict.fromkeys(fields, Const(1.0))), place, lambda task: task
        )
    return schedule


def rewire_partials(schedule, rng):
    """Attention merges nothing or another buffer, a split-KV op writes another, or another op writes the partials."""
    name = rng.choice(schedule.arena.buffers).name
    place, op = rng.choice(ops_of(schedule, SplitKV | Attention) * 2 + ops_of(schedule, Map))
    if isinstance(op, Attention):
        return change_op(schedule, rng, place, op, partials=rng.choice((None, name)))
    return change_op(
        schedule, rng, place, op, output=name if isinstance(op, SplitKV) else _split_kv(schedule, rng)[1].output
    )


SPLIT_KV_ORDER = (
    *(silence_split_kvs, rely_on_split_kv, rely_on_split_kv, voice_split_kv, hurry_split_kv, move_split_kv),
    *(rehome_split_kv, repeat_split_kv, signal_early, own_query),
)


SPLIT_KV_FORM = (
    *(change_stamps, unclear_stamps, mismatch_split_kv, mismatch_split_kv, change_split, rewire_partials),
    *(change_together, change_bundle, change_bundle, change_bundle),
)
