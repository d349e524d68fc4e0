"""Mutations of what orders the appends to a KV cache and the copies from it."""

from dataclasses import replace

from megac.ir.ops import Attention, SplitKV
from megac.ir.schedule import Signal, Wait
from tests.oracle.edit import appends, counters_of, guarded, ops_of, with_phases, with_tasks


def acquire_late(schedule, rng):
    """The next step acquires attention's appends, and the choice may no longer. That is too late for a producer."""
    places, late = [k for k, _ in ops_of(schedule, Attention)], counters_of(schedule, Attention)

    def release(task):
        return replace(task, signal=Signal(task.signal.counter, True)) if task.signal else task

    def forget(task):
        return replace(task, waits=tuple(wait for wait in task.waits if wait.counter not in late))

    for place in places:
        schedule = with_tasks(schedule, place, release)
    if rng.random() < 0.7:
        schedule = with_tasks(schedule, len(schedule.phases()) - 1, forget)
    waits = tuple(Wait(name, True) for name in late)
    return with_tasks(schedule, rng.choice((0, *places)), lambda task: replace(task, waits=task.waits + waits))


def delay_attention(schedule, rng):
    """Attention goes later. Past the head, the hand-over of the picks no longer covers its appends and copies."""
    (place, _), phases = rng.choice(ops_of(schedule, Attention)), schedule.phases()
    phases.insert(min(place + rng.choice((1, 1, 2)), len(phases) - 2), phases.pop(place))
    return with_phases(schedule, phases)


def guard_cache(schedule, rng):
    return guarded(schedule, rewrites=rng.random() < 0.5)


def hurry_append(schedule, rng):
    """Attention no longer waits for the last step's copies, or for all of them, or does not acquire."""
    (place, _), copiers = rng.choice(ops_of(schedule, Attention)), counters_of(schedule, Attention | SplitKV)
    change = rng.choice((lambda w: (), lambda w: (replace(w, acquire=False),), lambda w: (replace(w, extra=-1),)))

    def hurry(task):
        return replace(task, waits=sum((change(w) if w.counter in copiers else (w,) for w in task.waits), ()))

    return with_tasks(schedule, place, hurry)


def signal_before_copies(schedule, rng):
    """The tasks that only copy, and do not append, stop releasing, and may signal before their copies land."""
    (place, op), early = rng.choice(ops_of(schedule, Attention)), rng.choice((0, 1, 2, 9))

    def change(task):
        only_copies = task.signal and not appends(op, task)
        return replace(task, signal=Signal(task.signal.counter, False, early)) if only_copies else task

    return with_tasks(schedule, place, change)


CACHE_ORDER = (acquire_late, delay_attention, guard_cache, hurry_append, hurry_append, signal_before_copies)
