"""Mutations of any schedule."""

from dataclasses import replace

from megac.ir.ops import Attention, Choose, Product, Sample, SplitKV
from megac.ir.schedule import Signal, Wait
from tests.oracle.accesses import stride
from tests.oracle.edit import (
    ops_of,
    with_arena,
    with_buffer,
    with_op,
    with_phases,
    with_tasks,
    with_weight,
)
from tests.oracle.mutations.formats import quantise_weight
from tests.oracle.mutations.pick import (
    change_op,
    redeclare,
    shift_first_rows,
    some_counter,
    some_tasks,
    some_waits,
    with_edge,
)


def drop_wait(schedule, rng):
    return some_waits(schedule, rng, lambda wait: ())


def retarget_wait(schedule, rng):
    name = some_counter(schedule, rng)
    return some_waits(schedule, rng, lambda wait: (replace(wait, counter=name),))


def flip_acquire(schedule, rng):
    def flip(task):
        acquire = not any(wait.acquire for wait in task.waits)
        return replace(task, waits=tuple(replace(wait, acquire=acquire) for wait in task.waits))

    return some_tasks(schedule, rng, flip, lambda task: task.waits)


def change_extra(schedule, rng):
    change = rng.choice((-schedule.sms, -2, -1, -1, 1, 1, 2, schedule.sms))
    return some_waits(schedule, rng, lambda wait: (replace(wait, extra=wait.extra + change),))


def add_wait(schedule, rng):
    wait = Wait(some_counter(schedule, rng), rng.random() < 0.5, rng.choice((0, 0, 0, 1, -1)))
    return some_tasks(schedule, rng, lambda task: replace(task, waits=(*task.waits, wait)))


def drop_signal(schedule, rng):
    return some_tasks(schedule, rng, lambda task: replace(task, signal=None), lambda task: task.signal)


def flip_release(schedule, rng):
    def flip(task):
        return replace(task, signal=replace(task.signal, release=not task.signal.release))

    return some_tasks(schedule, rng, flip, lambda task: task.signal)


def signal_early(schedule, rng):
    """A signal of any op goes early, mostly without its release."""
    early, fenced = rng.choice((1, 2, 3, 9)), rng.random() < 0.4

    def change(task):
        return replace(task, signal=replace(task.signal, early=early, release=fenced and task.signal.release))

    return some_tasks(schedule, rng, change, lambda task: task.signal)


def retarget_signal(schedule, rng):
    name = some_counter(schedule, rng)
    return some_tasks(schedule, rng, lambda t: replace(t, signal=Signal(name, not t.signal or t.signal.release)))


def merge_counters(schedule, rng):
    old, new = some_counter(schedule, rng), some_counter(schedule, rng)

    def rename(use):
        return replace(use, counter=new) if use and use.counter == old else use

    def change(task):
        waits, lead = (tuple(map(rename, uses)) for uses in (task.waits, task.lead))
        return replace(task, waits=waits, lead=lead, signal=rename(task.signal))

    return with_tasks(schedule, None, change)


def move_task(schedule, rng):
    """Two SMs trade their tasks of a phase. One of them may have had none."""
    a, b = rng.sample(range(max(schedule.sms, 2)), 2)
    place = rng.randrange(len(schedule.phases()))
    return redeclare(schedule, place, lambda task: replace(task, sm={a: b, b: a}.get(task.sm, task.sm)))


def move_edge(schedule, rng):
    """One tile grows and its neighbour shrinks, perhaps to nothing."""
    phases = schedule.phases()
    found = [(k, task) for k, phase in enumerate(phases) for task in phase.tasks if 0 < task.start < task.stop]
    if not found:
        return schedule
    place, right = rng.choice(found)
    return with_edge(schedule, place, right, min(right.stop, right.start + rng.choice((1, 1, 8, 8, 16))))


def swap_phases(schedule, rng):
    phases = schedule.phases()
    k = rng.randrange(max(1, len(phases) - 2))
    phases[k], phases[k + 1] = phases[k + 1], phases[k]
    return with_phases(schedule, phases)


def flip_tagged(schedule, rng):
    buffer = rng.choice(schedule.arena.buffers)
    return with_arena(with_buffer(schedule, buffer.name, tagged=not buffer.tagged), cleared=schedule.arena.words)


def _ending(schedule):
    """The picking product, the sampler and the choice, as (the phase's place, the op)."""
    return [
        (place, op)
        for place, phase in enumerate(schedule.phases())
        for op in phase.ops
        if isinstance(op, Sample | Choose) or (isinstance(op, Product) and op.picks)
    ]


def loosen_ending(schedule, rng):
    """Weakens or redirects a hand-over from the head to the sampler, or to the choice."""
    place, _ = rng.choice(_ending(schedule))
    sms = {task.sm for task in schedule.phases()[place].tasks if rng.random() < 0.7}
    name = some_counter(schedule, rng)
    edit = rng.choice(
        (
            lambda t: replace(t, waits=t.waits[1:]),
            lambda t: replace(t, waits=tuple(replace(wait, acquire=False) for wait in t.waits)),
            lambda t: replace(t, waits=tuple(replace(wait, extra=wait.extra - 1) for wait in t.waits)),
            lambda t: replace(t, waits=tuple(replace(wait, counter=name) for wait in t.waits)),
            lambda t: replace(t, signal=t.signal and replace(t.signal, release=False)),
        )
    )
    return with_tasks(schedule, place, lambda task: edit(task) if task.sm in sms else task)


def rewire_ending(schedule, rng):
    """The head, the sampler or the choice names another buffer, or the sampler another number of rows."""
    ending = _ending(schedule)
    place, op = rng.choice(ending)
    names = [name for _, o in ending for name in (getattr(o, "output", None), getattr(o, "ordinals", None)) if name]
    name = rng.choice(names if rng.random() < 0.7 else [buffer.name for buffer in schedule.arena.buffers])
    if isinstance(op, Sample):
        rows = op.step_rows + rng.choice((-1, 1))
        change = rng.choice(({"ordinals": name}, {"picks": name}, {"output": name}, {"step_rows": rows}))
    else:
        change = {"picks": name} if isinstance(op, Choose) else {"ordinals": rng.choice((name, name, None))}
    return change_op(schedule, rng, place, op, **change)


def change_batch(schedule, rng):
    """The arena may grow to fit. The sampler keeps its rows."""
    batch, arena = rng.choice((1, 2, 2, 4, 4, 8, 8, 0, 3, 16)), schedule.arena
    if rng.random() < 0.5:
        scale = max(1, -(-batch // max(1, schedule.batch)))
        buffers, counters = (
            tuple(replace(item, offset=item.offset * scale) for item in items)
            for items in (arena.buffers, arena.counters)
        )
        words, cleared = arena.words * scale, arena.cleared * scale
        schedule = with_arena(schedule, buffers=buffers, counters=counters, words=words, cleared=cleared)
    return replace(schedule, batch=batch)


def crowd_copy(schedule, rng):
    """Something starts, or the arena or its cleared words end, at the edge of one row's copy of a buffer."""
    arena = schedule.arena
    buffer = rng.choice(arena.buffers)
    edge = buffer.offset + rng.randrange(max(1, schedule.batch)) * stride(buffer)
    edge += rng.choice((0, buffer.size - 1, buffer.size))
    if rng.random() < 0.4:
        return with_buffer(schedule, rng.choice(arena.buffers).name, offset=edge)
    counters = (replace(arena.counters[0], offset=edge), *arena.counters[1:])
    ends = {"words": edge, "cleared": min(edge, arena.cleared)}
    return with_arena(schedule, **rng.choice(({"cleared": edge}, ends, {"counters": counters})))


def shift_tile(schedule, rng):
    """Moves either end of a tile, and may leave its declarations as they were."""
    place = rng.randrange(len(schedule.phases()))
    sm, front, back = rng.randrange(max(schedule.sms, 1)), rng.choice((0, 1, -1, 8)), rng.choice((0, 1, -1, -8, 8))

    def change(task):
        return replace(task, start=max(0, task.start + front), stop=max(0, task.stop + back)) if task.sm == sm else task

    return (redeclare if rng.random() < 0.5 else with_tasks)(schedule, place, change)


def misplace_task(schedule, rng):
    sm = rng.randrange(schedule.sms + 1)
    return some_tasks(schedule, rng, lambda task: replace(task, sm=sm))


def drop_task(schedule, rng):
    return some_tasks(schedule, rng, lambda task: None)


def hide_regions(schedule, rng):
    field = rng.choice(("reads", "writes"))
    return some_tasks(schedule, rng, lambda task: replace(task, **{field: getattr(task, field)[1:]}))


def move_buffer(schedule, rng):
    arena = schedule.arena
    offset = rng.choice([item.offset for item in arena.buffers + arena.counters] + [arena.words])
    return with_buffer(schedule, rng.choice(arena.buffers).name, offset=offset + rng.choice((0, 0, 1, -2, 4)))


def move_counter(schedule, rng):
    arena, name = schedule.arena, some_counter(schedule, rng)
    offset = rng.choice(arena.buffers + arena.counters).offset + rng.choice((0, 0, 1))
    return with_arena(
        schedule, counters=tuple(replace(c, offset=offset) if c.name == name else c for c in arena.counters)
    )


def resize_buffer(schedule, rng):
    buffer = rng.choice(schedule.arena.buffers)
    return with_buffer(schedule, buffer.name, size=max(1, buffer.size + rng.choice((-1, -2, -4, 1))))


def shrink_arena(schedule, rng):
    field = rng.choice(("cleared", "cleared", "words"))
    return with_arena(schedule, **{field: rng.randrange(getattr(schedule.arena, field) + 1)})


def shrink_constant(schedule, rng):
    """A cache, table or weight becomes smaller."""
    group = rng.choice([group for group in ("caches", "tables", "weights") if getattr(schedule, group)])
    items = list(getattr(schedule, group))
    k = rng.randrange(len(items))
    if group == "weights":
        shape = list(items[k].shape)
        shape[rng.randrange(len(shape))] -= 1
        items[k] = replace(items[k], shape=tuple(shape))
    else:
        field = "width" if group == "tables" else rng.choice(("layers", "heads", "positions", "head_size"))
        items[k] = replace(items[k], **{field: getattr(items[k], field) - 1})
    return replace(schedule, **{group: tuple(items)})


def change_ring(schedule, rng):
    field = rng.choice(("slots", "in_flight", "ahead", "chunk"))
    value = rng.choice((512, 1024, 1536, 2048)) if field == "chunk" else rng.randrange(-(field == "ahead"), 18)
    return replace(schedule, ring=replace(schedule.ring, **{field: value}))


def change_counts(schedule, rng):
    target, change = schedule.target, rng.choice((-1, 1))
    return rng.choice(
        (
            replace(schedule, sms=schedule.sms + change),
            replace(schedule, max_context=schedule.max_context + change),
            replace(schedule, target=replace(target, sms=schedule.sms + change)),
            replace(schedule, target=replace(target, shared_bytes=rng.randrange(target.shared_bytes))),
        )
    )


def change_first_rows(schedule, rng):
    """A matrix starts at another row, and its weight may grow by a few."""
    place, op = rng.choice(ops_of(schedule, Product))
    for weight in schedule.weights if rng.random() < 0.5 else ():
        if weight.name in op.matrices:
            *experts, rows, columns = weight.shape
            schedule = with_weight(schedule, weight.name, shape=(*experts, rows + 8, columns))
    return shift_first_rows(schedule, rng, place, op)


def drop_pass(schedule, rng):
    """A table, or an attention's windows, lose their last pass."""
    windowed = [(place, op) for place, op in ops_of(schedule, Attention) if op.windows]
    if windowed and rng.random() < 0.5:
        place, op = rng.choice(windowed)
        return with_op(schedule, place, op, windows=op.windows[:-1])
    return replace(schedule, tables=tuple(replace(table, passes=table.passes[:-1]) for table in schedule.tables))


def pack_weight(schedule, rng):
    """A matrix is packed, and may then start at another row."""
    _, op = rng.choice(ops_of(schedule, Product))
    schedule = with_weight(schedule, rng.choice(op.matrices), packed=True)
    return rng.choice((change_first_rows, move_edge, lambda same, _: same))(schedule, rng)


def change_together(schedule, rng):
    if not (found := ops_of(schedule, Attention | SplitKV)):
        return schedule
    return with_op(schedule, *rng.choice(found), together=rng.choice((0, 1, 2, 3, 8, 9)))


def empty_task(schedule, rng):
    """An SM that had no task in a phase gets one with no range, which may signal early."""
    phases, early = schedule.phases(), rng.choice((0, 1))
    free = [(k, sm) for k, p in enumerate(phases) for sm in range(schedule.sms) if sm not in {t.sm for t in p.tasks}]
    if not (free := [(k, sm) for k, sm in free if phases[k].tasks]):
        return schedule
    place, sm = rng.choice(free)
    task = rng.choice(phases[place].tasks)
    signal = task.signal and replace(task.signal, early=early * (not task.signal.release))
    empty = replace(task, sm=sm, stop=task.start, reads=(), writes=(), signal=signal)
    phases[place] = replace(phases[place], tasks=(*phases[place].tasks, empty))
    return with_phases(schedule, phases)


ORDER = (
    *(drop_wait, drop_wait, retarget_wait, flip_acquire, change_extra, change_extra, add_wait),
    *(drop_signal, flip_release, retarget_signal, merge_counters, move_task, move_edge, swap_phases, flip_tagged),
    *(loosen_ending, signal_early, signal_early),
)


FORM = (
    *(shift_tile, shift_tile, misplace_task, drop_task, hide_regions, move_buffer, move_counter, resize_buffer),
    *(shrink_arena, shrink_constant, change_ring, change_counts),
    *(rewire_ending, rewire_ending, rewire_ending, change_batch, change_batch, crowd_copy, crowd_copy),
    *(change_first_rows, drop_pass, pack_weight, pack_weight, change_together, empty_task, quantise_weight),
)
