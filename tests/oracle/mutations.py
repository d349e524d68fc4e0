"""Random changes to a schedule. Some break it and some are harmless: only the oracle says which."""

from dataclasses import replace

from megac.ir.ops import Choose, Product, Sample
from megac.ir.schedule import Signal, Wait
from tests.oracle.accesses import kernel_of, stride
from tests.oracle.edit import declared, with_arena, with_buffer, with_phases, with_tasks
from tests.oracle.failure import Failure


def mutate(schedule, rng, count, form_share):
    """Apply `count` mutations. Those of ORDER keep the declarations honest."""
    for _ in range(count):
        schedule = rng.choice(FORM if rng.random() < form_share else ORDER)(schedule, rng)
    return schedule


def _some_tasks(schedule, rng, change, eligible=lambda task: True):
    """Change one task, or all the eligible ones of its phase."""
    found = [(k, task) for k, phase in enumerate(schedule.phases()) for task in phase.tasks if eligible(task)]
    if not found:
        return schedule
    (place, chosen), whole = rng.choice(found), rng.random() < 0.3
    return with_tasks(schedule, place, lambda t: change(t) if t is chosen or (whole and eligible(t)) else t)


def _some_waits(schedule, rng, change):
    number = rng.randrange(60)

    def edit(task):
        k = number % len(task.waits)
        return replace(task, waits=task.waits[:k] + change(task.waits[k]) + task.waits[k + 1 :])

    return _some_tasks(schedule, rng, edit, lambda task: task.waits)


def _counter(schedule, rng):
    return rng.choice(schedule.arena.counters).name


def drop_wait(schedule, rng):
    return _some_waits(schedule, rng, lambda wait: ())


def retarget_wait(schedule, rng):
    name = _counter(schedule, rng)
    return _some_waits(schedule, rng, lambda wait: (replace(wait, counter=name),))


def flip_acquire(schedule, rng):
    def flip(task):
        acquire = not any(wait.acquire for wait in task.waits)
        return replace(task, waits=tuple(replace(wait, acquire=acquire) for wait in task.waits))

    return _some_tasks(schedule, rng, flip, lambda task: task.waits)


def change_extra(schedule, rng):
    change = rng.choice((-schedule.sms, -2, -1, -1, 1, 1, 2, schedule.sms))
    return _some_waits(schedule, rng, lambda wait: (replace(wait, extra=wait.extra + change),))


def add_wait(schedule, rng):
    wait = Wait(_counter(schedule, rng), rng.random() < 0.5, rng.choice((0, 0, 0, 1, -1)))
    return _some_tasks(schedule, rng, lambda task: replace(task, waits=(*task.waits, wait)))


def drop_signal(schedule, rng):
    return _some_tasks(schedule, rng, lambda task: replace(task, signal=None), lambda task: task.signal)


def flip_release(schedule, rng):
    def flip(task):
        return replace(task, signal=Signal(task.signal.counter, not task.signal.release))

    return _some_tasks(schedule, rng, flip, lambda task: task.signal)


def retarget_signal(schedule, rng):
    name = _counter(schedule, rng)
    return _some_tasks(schedule, rng, lambda t: replace(t, signal=Signal(name, not t.signal or t.signal.release)))


def merge_counters(schedule, rng):
    old, new = _counter(schedule, rng), _counter(schedule, rng)

    def rename(use):
        return replace(use, counter=new) if use and use.counter == old else use

    return with_tasks(schedule, None, lambda t: replace(t, waits=tuple(map(rename, t.waits)), signal=rename(t.signal)))


def _redeclare(schedule, place, change):
    ops, kernel = schedule.phases()[place].ops, kernel_of(schedule)
    try:
        return with_tasks(schedule, place, lambda t: declared(ops[t.op], change(t), kernel))
    except Failure:  # a tile now loads before the start of a buffer, so it keeps its old regions
        return with_tasks(schedule, place, change)


def move_task(schedule, rng):
    """Two SMs trade their tasks of a phase. One of them may have had none."""
    a, b = rng.sample(range(max(schedule.sms, 2)), 2)
    place = rng.randrange(len(schedule.phases()))
    return _redeclare(schedule, place, lambda task: replace(task, sm={a: b, b: a}.get(task.sm, task.sm)))


def move_edge(schedule, rng):
    """One tile grows and its neighbour shrinks, perhaps to nothing."""
    phases = schedule.phases()
    found = [(k, task) for k, phase in enumerate(phases) for task in phase.tasks if 0 < task.start < task.stop]
    if not found:
        return schedule
    place, right = rng.choice(found)
    edge = min(right.stop, right.start + rng.choice((1, 1, 8, 8, 16)))

    def change(task):
        if task is right:
            return replace(task, start=edge)
        return replace(task, stop=edge) if (task.op, task.stop) == (right.op, right.start) else task

    return _redeclare(schedule, place, change)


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
    name = _counter(schedule, rng)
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
    """The head, the sampler or the choice names another buffer, or the sampler another number of sequences."""
    ending, phases = _ending(schedule), schedule.phases()
    place, op = rng.choice(ending)
    names = [name for _, o in ending for name in (getattr(o, "output", None), getattr(o, "ranks", None)) if name]
    name = rng.choice(names if rng.random() < 0.7 else [buffer.name for buffer in schedule.arena.buffers])
    if isinstance(op, Sample):
        sequences = op.sequences + rng.choice((-1, 1))
        change = rng.choice(({"ranks": name}, {"picks": name}, {"output": name}, {"sequences": sequences}))
    else:
        change = {"picks": name} if isinstance(op, Choose) else {"ranks": rng.choice((name, name, None))}
    ops = tuple(replace(op, **change) if other is op else other for other in phases[place].ops)
    phases[place] = replace(phases[place], ops=ops)
    return (_redeclare if rng.random() < 0.8 else with_tasks)(with_phases(schedule, phases), place, lambda task: task)


def change_batch(schedule, rng):
    """The arena may grow to fit. The sampler keeps its sequences."""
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
    """Something starts, or the arena or its cleared words end, at the edge of one sequence's copy of a buffer."""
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

    return (_redeclare if rng.random() < 0.5 else with_tasks)(schedule, place, change)


def misplace_task(schedule, rng):
    sm = rng.randrange(schedule.sms + 1)
    return _some_tasks(schedule, rng, lambda task: replace(task, sm=sm))


def drop_task(schedule, rng):
    return _some_tasks(schedule, rng, lambda task: None)


def hide_regions(schedule, rng):
    field = rng.choice(("reads", "writes"))
    return _some_tasks(schedule, rng, lambda task: replace(task, **{field: getattr(task, field)[1:]}))


def move_buffer(schedule, rng):
    arena = schedule.arena
    offset = rng.choice([item.offset for item in arena.buffers + arena.counters] + [arena.words])
    return with_buffer(schedule, rng.choice(arena.buffers).name, offset=offset + rng.choice((0, 0, 1, -2, 4)))


def move_counter(schedule, rng):
    arena, name = schedule.arena, _counter(schedule, rng)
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
    field = rng.choice(("slots", "in_flight", "chunk"))
    value = rng.choice((512, 1024, 1536, 2048)) if field == "chunk" else rng.randrange(18)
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


ORDER = (
    *(drop_wait, drop_wait, retarget_wait, flip_acquire, change_extra, change_extra, add_wait),
    *(drop_signal, flip_release, retarget_signal, merge_counters, move_task, move_edge, swap_phases, flip_tagged),
    loosen_ending,
)
FORM = (
    *(shift_tile, shift_tile, misplace_task, drop_task, hide_regions, move_buffer, move_counter, resize_buffer),
    *(shrink_arena, shrink_constant, change_ring, change_counts),
    *(rewire_ending, rewire_ending, rewire_ending, change_batch, change_batch, crowd_copy, crowd_copy),
)
