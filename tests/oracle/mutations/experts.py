"""Mutations that need a product with experts."""

from contextlib import suppress
from dataclasses import replace

from megac.ir.expr import Const
from megac.ir.ops import Map, Product, Route
from megac.ir.schedule import Wait
from tests.oracle.edit import (
    ops_of,
    routed,
    sharing,
    with_arena,
    with_buffer,
    with_op,
    with_phases,
    with_tasks,
    with_weight,
)
from tests.oracle.failure import Failure
from tests.oracle.mutations.pick import (
    change_op,
    redeclare,
    shift_first_rows,
    some_counter,
    some_tasks,
    some_waits,
    with_edge,
)


def drop_lead(schedule, rng):
    return some_waits(schedule, rng, lambda wait: (), "lead")


def retarget_lead(schedule, rng):
    name = some_counter(schedule, rng)
    return some_waits(schedule, rng, lambda wait: (replace(wait, counter=name),), "lead")


def flip_lead_acquire(schedule, rng):
    return some_waits(schedule, rng, lambda wait: (replace(wait, acquire=not wait.acquire),), "lead")


def miscount_lead(schedule, rng):
    change = rng.choice((-schedule.sms, -2, -1, -1, 1, 1, 2))
    return some_waits(schedule, rng, lambda wait: (replace(wait, extra=wait.extra + change),), "lead")


def add_lead(schedule, rng):
    """Sometimes to a task with no experts, whose producer ignores it."""
    wait, anywhere = (
        Wait(some_counter(schedule, rng), rng.random() < 0.5, rng.choice((0, 0, 1, -1))),
        rng.random() < 0.2,
    )
    return some_tasks(schedule, rng, lambda t: replace(t, lead=(*t.lead, wait)), lambda t: t.lead or anywhere)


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
    return some_tasks(schedule, rng, edit, lambda task: task.lead)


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

    return some_tasks(schedule, rng, lambda task: replace(task, waits=task.waits[kept]), writes)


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
    return with_edge(schedule, place, right, edge)


def shift_experts_edge(schedule, rng):
    """Two tasks meet at another row, which need not start a copy."""
    place, op = rng.choice(routed(schedule))
    phase = schedule.phases()[place]
    if not (tasks := [task for task in phase.tasks if phase.ops[task.op] is op and task.start]):
        return schedule
    right = rng.choice(tasks)
    return with_edge(schedule, place, right, max(0, right.start + rng.choice((-8, -4, -1, 1, 4, 8))))


def change_experts(schedule, rng):
    """A product chooses more or fewer, stacks them the other way, follows another buffer, or has none."""
    place, op = rng.choice(routed(schedule))
    experts = op.experts
    changed = (
        replace(experts, count=max(0, experts.count + rng.choice((-2, -1, -1, 1, 1, experts.count)))),
        replace(experts, axis="rows" if experts.axis == "columns" else "columns"),
        replace(experts, route=rng.choice(schedule.arena.buffers).name),
    )
    return change_op(schedule, rng, place, op, experts=rng.choice((*changed, *changed, None)))


def change_route(schedule, rng):
    """A route has more or fewer scores or choices, or writes another buffer."""
    if not (routes := ops_of(schedule, Route)):
        return schedule
    (place, op), step = rng.choice(routes), rng.choice((-1, 1))
    size, count, output = max(0, op.size + step), max(0, op.count + step), rng.choice(schedule.arena.buffers).name
    changes = ({"size": size}, {"size": size, "score": Const(1.0)}, {"count": count}, {"output": output})
    return change_op(schedule, rng, place, op, **rng.choice(changes))


def recount_experts(schedule, rng):
    """A route and all its products agree on another count, which cuts their matrices elsewhere."""
    experts = rng.choice(routed(schedule))[1].experts
    count = max(1, experts.count + rng.choice((-2, -1, 1, experts.count)))
    for place, op in ops_of(schedule, Route | Product):
        if isinstance(op, Route) and op.output == experts.route:
            schedule = redeclare(with_op(schedule, place, op, count=count), place, lambda task: task)
        elif isinstance(op, Product) and op.experts and op.experts.route == experts.route:
            changed = with_op(schedule, place, op, experts=replace(op.experts, count=count))
            schedule = redeclare(changed, place, lambda task: task)
    return with_buffer(schedule, experts.route, size=2 * count)


def forge_route(schedule, rng):
    """A map writes a route's words in its place, or any other op writes to its buffer."""
    name = rng.choice(routed(schedule))[1].experts.route
    place, op = rng.choice(ops_of(schedule, Route | Map) or routed(schedule))
    if not isinstance(op, Route):
        return change_op(schedule, rng, place, op, output=name)
    phases, forged = schedule.phases(), Map(op.label, Const(1e6), 2 * op.count, 1, op.output)
    number = phases[place].ops.index(op)
    phases[place] = replace(phases[place], ops=tuple(forged if other is op else other for other in phases[place].ops))
    schedule = with_phases(schedule, phases)
    return redeclare(schedule, place, lambda task: replace(task, stop=forged.size) if task.op == number else task)


def reshape_experts(schedule, rng):
    """A weight has more or fewer experts, rows or columns, or no experts at all."""
    name = rng.choice(rng.choice(routed(schedule))[1].matrices)
    shape = list(next(weight.shape for weight in schedule.weights if weight.name == name))
    side = rng.choice((0, 0, -2, -1))
    shape[side] = max(1, shape[side] + rng.choice((-1, -1, 1, -8, 8, 64, shape[side])))
    return with_weight(schedule, name, shape=tuple(shape[-2:] if rng.random() < 0.1 else shape))


def change_sharing(schedule, rng):
    """The rows begin or cease to share their experts. The tasks mostly declare that, and lose their leads."""
    schedule = replace(schedule, ring=replace(schedule.ring, share=not schedule.ring.share))
    if rng.random() < 0.8:
        with suppress(Failure):  # these experts cannot be shared
            schedule = sharing(schedule, schedule.ring.share)
    return with_tasks(schedule, None, lambda task: replace(task, lead=())) if rng.random() < 0.7 else schedule


def shift_experts_rows(schedule, rng):
    return shift_first_rows(schedule, rng, *rng.choice(routed(schedule)))


EXPERT_ORDER = (
    *(drop_lead, retarget_lead, flip_lead_acquire, miscount_lead, add_lead, confuse_lead, change_hand_over),
    *(hurry_route, hurry_route, reorder_experts, repeat_route, idle_experts, change_sharing),
)


EXPERT_FORM = (
    *(change_experts, change_experts, change_route, change_route, recount_experts, forge_route, reshape_experts),
    *(shift_experts_rows, shift_experts_edge, shift_experts_edge),
)
