"""What the mutations share: picking tasks and waits to change, and keeping the declarations honest."""

from dataclasses import replace

from tests.oracle.accesses import kernel_of
from tests.oracle.edit import (
    declared,
    with_op,
    with_tasks,
)
from tests.oracle.failure import Failure


def some_tasks(schedule, rng, change, eligible=lambda task: True):
    """Change one task, or all the eligible ones of its phase."""
    found = [(k, task) for k, phase in enumerate(schedule.phases()) for task in phase.tasks if eligible(task)]
    if not found:
        return schedule
    (place, chosen), whole = rng.choice(found), rng.random() < 0.3
    return with_tasks(schedule, place, lambda t: change(t) if t is chosen or (whole and eligible(t)) else t)


def some_waits(schedule, rng, change, field="waits"):
    number = rng.randrange(60)

    def edit(task):
        waits = getattr(task, field)
        k = number % len(waits)
        return replace(task, **{field: waits[:k] + change(waits[k]) + waits[k + 1 :]})

    return some_tasks(schedule, rng, edit, lambda task: getattr(task, field))


def some_counter(schedule, rng):
    return rng.choice(schedule.arena.counters).name


def redeclare(schedule, place, change):
    ops, kernel = schedule.phases()[place].ops, kernel_of(schedule)
    try:
        return with_tasks(schedule, place, lambda t: declared(ops[t.op], change(t), kernel))
    except Failure:  # a tile now loads before the start of a buffer, so it keeps its old regions
        return with_tasks(schedule, place, change)


def change_op(schedule, rng, place, op, **changes):
    """The tasks mostly declare what they now touch."""
    changed = with_op(schedule, place, op, **changes)
    return redeclare(changed, place, lambda task: task) if rng.random() < 0.8 else changed


def with_edge(schedule, place, right, edge):
    def change(task):
        if task is right:
            return replace(task, start=edge)
        return replace(task, stop=edge) if (task.op, task.stop) == (right.op, right.start) else task

    return redeclare(schedule, place, change)


def shift_first_rows(schedule, rng, place, op):
    firsts = list(op.first_rows or (0,) * len(op.matrices))
    firsts[rng.randrange(len(firsts))] += rng.choice((-8, -1, 1, 1, 8, 8, 16, 24))
    return with_op(schedule, place, op, first_rows=tuple(firsts + [0] * (rng.random() < 0.05)))
