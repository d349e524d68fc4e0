"""Random changes to a schedule. Some break it and some are harmless: only the oracle says which."""

from dataclasses import replace

from megac.ir.expr import Const
from megac.ir.ops import Attention, Choose, Map, Product, Route, Sample, Scan
from megac.ir.schedule import Counter, Signal, Wait
from tests.oracle.accesses import kernel_of, stride
from tests.oracle.edit import (
    declared,
    ops_of,
    routed,
    silenced,
    with_arena,
    with_buffer,
    with_op,
    with_phases,
    with_tasks,
    with_weight,
)
from tests.oracle.failure import Failure


def mutate(schedule, rng, count, form_share):
    """Apply `count` mutations. Those of ORDER keep the declarations honest. Experts and scans get most of them."""
    for _ in range(count):
        if ops_of(schedule, Scan) and rng.random() < 0.4:
            choices = SCAN_FORM if rng.random() < 0.4 else SCAN_ORDER
        elif routed(schedule) and rng.random() < 0.6:
            choices = EXPERT_FORM if rng.random() < 0.35 else EXPERT_ORDER
        else:
            choices = FORM if rng.random() < form_share else ORDER
        schedule = rng.choice(choices)(schedule, rng)
    return schedule


def _some_tasks(schedule, rng, change, eligible=lambda task: True):
    """Change one task, or all the eligible ones of its phase."""
    found = [(k, task) for k, phase in enumerate(schedule.phases()) for task in phase.tasks if eligible(task)]
    if not found:
        return schedule
    (place, chosen), whole = rng.choice(found), rng.random() < 0.3
    return with_tasks(schedule, place, lambda t: change(t) if t is chosen or (whole and eligible(t)) else t)


def _some_waits(schedule, rng, change, field="waits"):
    number = rng.randrange(60)

    def edit(task):
        waits = getattr(task, field)
        k = number % len(waits)
        return replace(task, **{field: waits[:k] + change(waits[k]) + waits[k + 1 :]})

    return _some_tasks(schedule, rng, edit, lambda task: getattr(task, field))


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
        return replace(task, signal=replace(task.signal, release=not task.signal.release))

    return _some_tasks(schedule, rng, flip, lambda task: task.signal)


def signal_early(schedule, rng):
    """A signal of any op goes early, mostly without its release."""
    early, fenced = rng.choice((1, 2, 3, 9)), rng.random() < 0.4

    def change(task):
        return replace(task, signal=replace(task.signal, early=early, release=fenced and task.signal.release))

    return _some_tasks(schedule, rng, change, lambda task: task.signal)


def acquire_late(schedule, rng):
    """The next step acquires attention's appends, and the choice may no longer. That is too late for a producer."""
    phases = schedule.phases()
    places = [k for k, _ in ops_of(schedule, Attention)]
    late = {task.signal.counter for k in places for task in phases[k].tasks if task.signal}

    def release(task):
        return replace(task, signal=Signal(task.signal.counter, True)) if task.signal else task

    for place in places:
        schedule = with_tasks(schedule, place, release)
    if rng.random() < 0.7:
        schedule = with_tasks(
            schedule, len(phases) - 1, lambda t: replace(t, waits=tuple(w for w in t.waits if w.counter not in late))
        )
    waits = tuple(Wait(name, True) for name in sorted(late))
    return with_tasks(schedule, rng.choice((0, *places)), lambda task: replace(task, waits=task.waits + waits))


def retarget_signal(schedule, rng):
    name = _counter(schedule, rng)
    return _some_tasks(schedule, rng, lambda t: replace(t, signal=Signal(name, not t.signal or t.signal.release)))


def merge_counters(schedule, rng):
    old, new = _counter(schedule, rng), _counter(schedule, rng)

    def rename(use):
        return replace(use, counter=new) if use and use.counter == old else use

    def change(task):
        waits, lead = (tuple(map(rename, uses)) for uses in (task.waits, task.lead))
        return replace(task, waits=waits, lead=lead, signal=rename(task.signal))

    return with_tasks(schedule, None, change)


def _redeclare(schedule, place, change):
    ops, kernel = schedule.phases()[place].ops, kernel_of(schedule)
    try:
        return with_tasks(schedule, place, lambda t: declared(ops[t.op], change(t), kernel))
    except Failure:  # a tile now loads before the start of a buffer, so it keeps its old regions
        return with_tasks(schedule, place, change)


def _change_op(schedule, rng, place, op, **changes):
    """The tasks mostly declare what they now touch."""
    changed = with_op(schedule, place, op, **changes)
    return _redeclare(changed, place, lambda task: task) if rng.random() < 0.8 else changed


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
    return _move_edge(schedule, place, right, min(right.stop, right.start + rng.choice((1, 1, 8, 8, 16))))


def _move_edge(schedule, place, right, edge):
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
    ending = _ending(schedule)
    place, op = rng.choice(ending)
    names = [name for _, o in ending for name in (getattr(o, "output", None), getattr(o, "ranks", None)) if name]
    name = rng.choice(names if rng.random() < 0.7 else [buffer.name for buffer in schedule.arena.buffers])
    if isinstance(op, Sample):
        sequences = op.sequences + rng.choice((-1, 1))
        change = rng.choice(({"ranks": name}, {"picks": name}, {"output": name}, {"sequences": sequences}))
    else:
        change = {"picks": name} if isinstance(op, Choose) else {"ranks": rng.choice((name, name, None))}
    return _change_op(schedule, rng, place, op, **change)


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


def _shift_first_rows(schedule, rng, place, op):
    firsts = list(op.first_rows or (0,) * len(op.matrices))
    firsts[rng.randrange(len(firsts))] += rng.choice((-8, -1, 1, 1, 8, 8, 16, 24))
    return with_op(schedule, place, op, first_rows=tuple(firsts + [0] * (rng.random() < 0.05)))


def change_first_rows(schedule, rng):
    """A matrix starts at another row, and its weight may grow by a few."""
    place, op = rng.choice(ops_of(schedule, Product))
    for weight in schedule.weights if rng.random() < 0.5 else ():
        if weight.name in op.matrices:
            *experts, rows, columns = weight.shape
            schedule = with_weight(schedule, weight.name, shape=(*experts, rows + 8, columns))
    return _shift_first_rows(schedule, rng, place, op)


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
    if not (found := ops_of(schedule, Attention | Scan)):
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


# These need a scan.


def _scan(schedule, rng):
    return rng.choice(ops_of(schedule, Scan))


def silence_scans(schedule, rng):
    return silenced(schedule)


def rely_on_scan(schedule, rng):
    """A later task leaves its waits to the scan on its SM, which skips them while idle unless it signals."""
    (place, _), phases = _scan(schedule, rng), schedule.phases()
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


def voice_scan(schedule, rng):
    """A scan signals on a counter of its own, and the next phase may wait for that alone."""
    (place, _), arena, release = _scan(schedule, rng), schedule.arena, rng.random() < 0.5
    name, kept = f"scan{len(arena.counters)}", rng.choice((slice(0), slice(None)))
    counters, words = (*arena.counters, Counter(name, arena.words)), arena.words + 32
    schedule = with_arena(schedule, counters=counters, words=words, cleared=words)
    schedule = with_tasks(schedule, place, lambda task: replace(task, signal=task.signal or Signal(name, release)))
    following = (place + 1) % len(schedule.phases())
    return with_tasks(schedule, following, lambda task: replace(task, waits=(*task.waits[kept], Wait(name, release))))


def hurry_scan(schedule, rng):
    """A scan waits for less, so that it may read an old query or overwrite parts that are not yet merged."""
    (place, _), kept = _scan(schedule, rng), rng.choice((slice(0), slice(1, None), slice(-1)))
    return with_tasks(schedule, place, lambda task: replace(task, waits=task.waits[kept]))


def move_scan(schedule, rng):
    """A scan goes after its attention, or further ahead of it."""
    (place, _), phases = _scan(schedule, rng), schedule.phases()
    phases.insert(max(0, place + rng.choice((-2, -1, -1, 1, 1, 2))), phases.pop(place))
    return with_phases(schedule, phases)


def rehome_scan(schedule, rng):
    """A scan's tasks, or its attention's, move to other SMs."""
    place = min(_scan(schedule, rng)[0] + rng.randrange(2), len(schedule.phases()) - 1)
    homes = dict(enumerate(rng.sample(range(schedule.sms), schedule.sms)))
    return _redeclare(schedule, place, lambda task: replace(task, sm=homes.get(task.sm, task.sm)))


def repeat_scan(schedule, rng):
    """A scan, or the phase after it, runs once more somewhere in its stage."""
    phases = schedule.phases()
    again = phases[min(_scan(schedule, rng)[0] + rng.randrange(2), len(phases) - 1)]

    def extend(stage):
        k = rng.randint(0, len(stage.phases))
        return replace(stage, phases=(*stage.phases[:k], again, *stage.phases[k:]))

    return replace(schedule, stages=tuple(extend(s) if again in s.phases else s for s in schedule.stages))


def change_stamps(schedule, rng):
    """The parts lose their stamps or gain tags, or another buffer gains stamps."""
    name = _scan(schedule, rng)[1].output
    if rng.random() < 0.2:
        return with_buffer(schedule, rng.choice(schedule.arena.buffers).name, stamped=True)
    schedule = with_buffer(schedule, name, stamped=rng.random() < 0.3, tagged=rng.random() < 0.5)
    return _move_parts(schedule, rng, name) if rng.random() < 0.5 else schedule


def unclear_stamps(schedule, rng):
    return _move_parts(schedule, rng, _scan(schedule, rng)[1].output)


def _move_parts(schedule, rng, name):
    """To the end of the arena, where the launch may clear only some of them, and perhaps to an odd word."""
    buffer = next(buffer for buffer in schedule.arena.buffers if buffer.name == name)
    offset = schedule.arena.words + rng.choice((0, 0, 0, 1, 2))
    end = offset + (schedule.batch - 1) * stride(buffer) + buffer.size
    cleared = rng.choice((offset, offset + buffer.size, end - 1, end))
    return with_arena(with_buffer(schedule, name, offset=offset), words=max(end, cleared), cleared=cleared)


def mismatch_scan(schedule, rng):
    """A scan, or an attention, gets other windows or another shape."""
    place, op = rng.choice(ops_of(schedule, Scan) + ops_of(schedule, Attention))
    shape, window, passes = op.shape, rng.choice((0, 1, 2, 4, 18)), max(stage.repeat for stage in schedule.stages)
    changes = (
        {"shape": replace(shape, window=window)},
        {"windows": tuple(rng.choice((window, shape.window)) for _ in op.windows or range(passes))},
        {"windows": op.windows[::-1] if rng.random() < 0.5 else ()},
        {"shape": replace(shape, kv_heads=1 if shape.kv_heads > 1 else shape.heads)},
        {"shape": replace(shape, head_size=shape.head_size // 2)},
    )
    return _change_op(schedule, rng, place, op, **rng.choice(changes))


def change_split(schedule, rng):
    """A scan cuts the past elsewhere, or counts another number of sequences."""
    (place, op), step = _scan(schedule, rng), rng.choice((-1, 1))
    cuts = (
        {"above": rng.choice((-1, 0, 1, 3, 17, 99))},
        {"step": rng.choice((0, 1, 8, 32))},
        {"most": op.split.most + step},
    )
    changes = *({"split": replace(op.split, **cut)} for cut in cuts), {"sequences": op.sequences + step}
    return _change_op(schedule, rng, place, op, **rng.choice(changes))


def rewire_parts(schedule, rng):
    """Attention merges nothing or another buffer, a scan writes another, or some other op writes the parts."""
    name = rng.choice(schedule.arena.buffers).name
    place, op = rng.choice(ops_of(schedule, Scan | Attention) * 2 + ops_of(schedule, Map))
    if isinstance(op, Attention):
        return _change_op(schedule, rng, place, op, parts=rng.choice((None, name)))
    return _change_op(schedule, rng, place, op, output=name if isinstance(op, Scan) else _scan(schedule, rng)[1].output)


# The rest need a product with experts.


def drop_lead(schedule, rng):
    return _some_waits(schedule, rng, lambda wait: (), "lead")


def retarget_lead(schedule, rng):
    name = _counter(schedule, rng)
    return _some_waits(schedule, rng, lambda wait: (replace(wait, counter=name),), "lead")


def flip_lead_acquire(schedule, rng):
    return _some_waits(schedule, rng, lambda wait: (replace(wait, acquire=not wait.acquire),), "lead")


def miscount_lead(schedule, rng):
    change = rng.choice((-schedule.sms, -2, -1, -1, 1, 1, 2))
    return _some_waits(schedule, rng, lambda wait: (replace(wait, extra=wait.extra + change),), "lead")


def add_lead(schedule, rng):
    """Sometimes to a task with no experts, whose producer ignores it."""
    wait, anywhere = Wait(_counter(schedule, rng), rng.random() < 0.5, rng.choice((0, 0, 1, -1))), rng.random() < 0.2
    return _some_tasks(schedule, rng, lambda t: replace(t, lead=(*t.lead, wait)), lambda t: t.lead or anywhere)


def confuse_lead(schedule, rng):
    """The compute threads wait in the producer's place, or the producer in theirs."""
    edit = rng.choice(
        (
            lambda t: replace(t, waits=t.waits + t.lead, lead=()),
            lambda t: replace(t, waits=(), lead=t.lead + t.waits),
            lambda t: replace(t, waits=t.lead, lead=t.waits),
            lambda t: replace(t, lead=t.waits),
        )
    )
    return _some_tasks(schedule, rng, edit, lambda task: task.lead)


def change_hand_over(schedule, rng):
    """A route gains or loses its tags, and its leads and their signals gain or lose their fences."""
    name = rng.choice(routed(schedule))[1].experts.route
    tagged, acquire, release = (rng.random() < share for share in (0.4, 0.6, 0.7))
    counters = {wait.counter for phase in schedule.phases() for task in phase.tasks for wait in task.lead}

    def change(task):
        signal = replace(task.signal, release=release) if task.signal and task.signal.counter in counters else None
        lead = tuple(replace(wait, acquire=acquire) for wait in task.lead)
        return replace(task, lead=lead, signal=signal or task.signal)

    schedule = with_arena(with_buffer(schedule, name, tagged=tagged), cleared=schedule.arena.words)
    return with_tasks(schedule, None, change)


def hurry_route(schedule, rng):
    """A route's writer waits for less, so that it may overwrite numbers that a producer has yet to read."""
    name = rng.choice(routed(schedule))[1].experts.route
    kept = rng.choice((slice(0), slice(1, None), slice(-1)))

    def writes(task):
        return any(region.buffer == name for region in task.writes)

    return _some_tasks(schedule, rng, lambda task: replace(task, waits=task.waits[kept]), writes)


def reorder_experts(schedule, rng):
    """A route or a product with experts moves by a phase or two."""
    phases = schedule.phases()
    place, _ = rng.choice(routed(schedule) + ops_of(schedule, Route))
    phases.insert(max(0, place + rng.choice((-2, -1, 1, 2))), phases.pop(place))
    return with_phases(schedule, phases)


def repeat_route(schedule, rng):
    """A route runs once more somewhere in its stage, with or without its waits and signal."""
    if not (routes := ops_of(schedule, Route)):
        return schedule
    (place, op), bare = rng.choice(routes), rng.random() < 0.5
    phase, sm = schedule.phases()[place], rng.randrange(max(schedule.sms, 1))
    own = [replace(task, op=0, sm=sm) for task in phase.tasks if phase.ops[task.op] is op]
    again = replace(phase, ops=(op,), tasks=tuple(replace(t, waits=(), signal=None) if bare else t for t in own))

    def extend(stage):
        k = rng.randint(0, len(stage.phases))
        return replace(stage, phases=(*stage.phases[:k], again, *stage.phases[k:]))

    return replace(schedule, stages=tuple(extend(s) if phase in s.phases else s for s in schedule.stages))


def idle_experts(schedule, rng):
    """A task hands all its rows to a neighbour. Its producer still reads the route, and nothing waits for that."""
    place, op = rng.choice(routed(schedule))
    phase = schedule.phases()[place]
    tasks = [task for task in phase.tasks if phase.ops[task.op] is op]
    pairs = [(a, b) for a in tasks for b in tasks if a is not b and a.stop == b.start]
    if not pairs:
        return schedule
    left, right = rng.choice(pairs)
    edge = rng.choice((left.start, right.stop))
    return _move_edge(schedule, place, right, edge)


def shift_experts_edge(schedule, rng):
    """Two tasks meet at another row, which need not start a copy."""
    place, op = rng.choice(routed(schedule))
    phase = schedule.phases()[place]
    if not (tasks := [task for task in phase.tasks if phase.ops[task.op] is op and task.start]):
        return schedule
    right = rng.choice(tasks)
    return _move_edge(schedule, place, right, max(0, right.start + rng.choice((-8, -4, -1, 1, 4, 8))))


def change_experts(schedule, rng):
    """A product chooses more or fewer, stacks them the other way, follows another buffer, or has none."""
    place, op = rng.choice(routed(schedule))
    experts = op.experts
    changed = (
        replace(experts, count=max(0, experts.count + rng.choice((-2, -1, -1, 1, 1, experts.count)))),
        replace(experts, axis="rows" if experts.axis == "columns" else "columns"),
        replace(experts, route=rng.choice(schedule.arena.buffers).name),
    )
    return _change_op(schedule, rng, place, op, experts=rng.choice((*changed, *changed, None)))


def change_route(schedule, rng):
    """A route has more or fewer scores or choices, or writes another buffer."""
    if not (routes := ops_of(schedule, Route)):
        return schedule
    (place, op), step = rng.choice(routes), rng.choice((-1, 1))
    size, count, output = max(0, op.size + step), max(0, op.count + step), rng.choice(schedule.arena.buffers).name
    changes = ({"size": size}, {"size": size, "score": Const(1.0)}, {"count": count}, {"output": output})
    return _change_op(schedule, rng, place, op, **rng.choice(changes))


def recount_experts(schedule, rng):
    """A route and all its products agree on another count, which cuts their matrices elsewhere."""
    experts = rng.choice(routed(schedule))[1].experts
    count = max(1, experts.count + rng.choice((-2, -1, 1, experts.count)))
    for place, op in ops_of(schedule, Route | Product):
        if isinstance(op, Route) and op.output == experts.route:
            schedule = _redeclare(with_op(schedule, place, op, count=count), place, lambda task: task)
        elif isinstance(op, Product) and op.experts and op.experts.route == experts.route:
            changed = with_op(schedule, place, op, experts=replace(op.experts, count=count))
            schedule = _redeclare(changed, place, lambda task: task)
    return with_buffer(schedule, experts.route, size=2 * count)


def forge_route(schedule, rng):
    """A map writes a route's words in its place, or any other op writes to its buffer."""
    name = rng.choice(routed(schedule))[1].experts.route
    place, op = rng.choice(ops_of(schedule, Route | Map) or routed(schedule))
    if not isinstance(op, Route):
        return _change_op(schedule, rng, place, op, output=name)
    phases, forged = schedule.phases(), Map(op.label, Const(1e6), 2 * op.count, 1, op.output)
    number = phases[place].ops.index(op)
    phases[place] = replace(phases[place], ops=tuple(forged if other is op else other for other in phases[place].ops))
    schedule = with_phases(schedule, phases)
    return _redeclare(schedule, place, lambda task: replace(task, stop=forged.size) if task.op == number else task)


def reshape_experts(schedule, rng):
    """A weight has more or fewer experts, rows or columns, or no experts at all."""
    name = rng.choice(rng.choice(routed(schedule))[1].matrices)
    shape = list(next(weight.shape for weight in schedule.weights if weight.name == name))
    side = rng.choice((0, 0, -2, -1))
    shape[side] = max(1, shape[side] + rng.choice((-1, -1, 1, -8, 8, 64, shape[side])))
    return with_weight(schedule, name, shape=tuple(shape[-2:] if rng.random() < 0.1 else shape))


def shift_experts_rows(schedule, rng):
    return _shift_first_rows(schedule, rng, *rng.choice(routed(schedule)))


ORDER = (
    *(drop_wait, drop_wait, retarget_wait, flip_acquire, change_extra, change_extra, add_wait),
    *(drop_signal, flip_release, retarget_signal, merge_counters, move_task, move_edge, swap_phases, flip_tagged),
    *(loosen_ending, signal_early, signal_early, acquire_late),
)
FORM = (
    *(shift_tile, shift_tile, misplace_task, drop_task, hide_regions, move_buffer, move_counter, resize_buffer),
    *(shrink_arena, shrink_constant, change_ring, change_counts),
    *(rewire_ending, rewire_ending, rewire_ending, change_batch, change_batch, crowd_copy, crowd_copy),
    *(change_first_rows, drop_pass, pack_weight, pack_weight, change_together, empty_task),
)
SCAN_ORDER = (
    *(silence_scans, rely_on_scan, rely_on_scan, voice_scan, hurry_scan, move_scan, rehome_scan, repeat_scan),
    signal_early,
)
SCAN_FORM = (change_stamps, unclear_stamps, mismatch_scan, mismatch_scan, change_split, rewire_parts, change_together)
EXPERT_ORDER = (
    *(drop_lead, retarget_lead, flip_lead_acquire, miscount_lead, add_lead, confuse_lead, change_hand_over),
    *(hurry_route, hurry_route, reorder_experts, repeat_route, idle_experts),
)
EXPERT_FORM = (
    *(change_experts, change_experts, change_route, change_route, recount_experts, forge_route, reshape_experts),
    *(shift_experts_rows, shift_experts_edge, shift_experts_edge),
)
