"""Small edits to frozen schedules, for the generators."""

import re
from dataclasses import replace

from megac.ir.graph import Format
from megac.ir.ops import Attention, Choose, SplitKV
from megac.ir.schedule import Region, Signal, Wait
from tests.oracle.accesses import accesses, kernel_of

LOSSLESS, MXFP4, ORDERED = Format("lossless", 0, False), Format("mxfp4", 32, False), Format("int4", 32, True, True)
FORMATS = (
    *(Format("int8", 0, False), Format("int8", 32, True), Format("fp8", 0, False), Format("fp8", 128, False)),
    *(Format("int4", 128, True), Format("int4", 16, False), LOSSLESS, MXFP4, ORDERED),
)


def with_phases(schedule, phases):
    rest = iter(phases)
    stages = tuple(replace(stage, phases=tuple(next(rest) for _ in stage.phases)) for stage in schedule.stages)
    return replace(schedule, stages=stages)


def with_tasks(schedule, place, change):
    """Apply `change` to each task of one phase, or of all if `place` is None. It returns None to drop the task."""
    phases = schedule.phases()
    for k in range(len(phases)) if place is None else (place,):
        phases[k] = replace(phases[k], tasks=tuple(filter(None, map(change, phases[k].tasks))))
    return with_phases(schedule, phases)


def with_op(schedule, place, op, **changes):
    """The tasks keep their declarations."""
    phases = schedule.phases()
    ops = tuple(replace(op, **changes) if other is op else other for other in phases[place].ops)
    phases[place] = replace(phases[place], ops=ops)
    return with_phases(schedule, phases)


def with_weight(schedule, name, **changes):
    return replace(schedule, weights=tuple(replace(w, **changes) if w.name == name else w for w in schedule.weights))


def routed(schedule):
    """The products with experts, as (the phase's place, the op)."""
    return [(k, op) for k, phase in enumerate(schedule.phases()) for op in phase.ops if getattr(op, "experts", None)]


def quantised(schedule):
    return [weight for weight in schedule.weights if weight.format]


def ops_of(schedule, kind):
    return [(k, op) for k, phase in enumerate(schedule.phases()) for op in phase.ops if isinstance(op, kind)]


def counters_of(schedule, kind):
    """Those that the tasks of a kind of op signal."""
    tasks = (task for phase in schedule.phases() for task in phase.tasks if isinstance(phase.ops[task.op], kind))
    return list(dict.fromkeys(task.signal.counter for task in tasks if task.signal))


def with_each_task(schedule, change):
    """Apply `change` to each task and its op."""
    phases = schedule.phases()
    return with_phases(schedule, [replace(p, tasks=tuple(change(p.ops[t.op], t) for t in p.tasks)) for p in phases])


def appends(op, task):
    return isinstance(op, Attention) and any(region.buffer == op.cache for region in task.writes)


def guarded(schedule, rewrites=True):
    """Each SM's choice acquires the others' appends. With `rewrites`, attention acquires the last step's copies."""
    appenders = [t for phase in schedule.phases() for t in phase.tasks if t.signal and appends(phase.ops[t.op], t)]
    copiers = counters_of(schedule, Attention | SplitKV)

    def change(op, task):
        added = copiers if rewrites and isinstance(op, Attention) else ()
        if isinstance(op, Choose):
            added = dict.fromkeys(other.signal.counter for other in appenders if other.sm != task.sm)
        waits = (*(w for w in task.waits if w.counter not in added), *(Wait(name, True) for name in added))
        copies = task.signal and isinstance(op, Attention | SplitKV)
        return replace(task, waits=waits, signal=Signal(task.signal.counter, True) if copies else task.signal)

    return with_each_task(schedule, change)


def silenced(schedule):
    """No split-KV op signals. Attention does not wait for one, and any other task waits for attention in its place."""
    split_kvs, attention = counters_of(schedule, SplitKV), counters_of(schedule, Attention)

    def change(op, task):
        waits = {wait.counter: wait for wait in task.waits if wait.counter not in split_kvs}
        for wait in () if isinstance(op, Attention | SplitKV) else task.waits:
            waits = {name: replace(wait, counter=name) for name in attention if wait.counter in split_kvs} | waits
        return replace(task, waits=tuple(waits.values()), signal=None if isinstance(op, SplitKV) else task.signal)

    return with_each_task(schedule, change)


def with_arena(schedule, **changes):
    return replace(schedule, arena=replace(schedule.arena, **changes))


def with_buffer(schedule, name, **changes):
    buffers = tuple(replace(buffer, **changes) if buffer.name == name else buffer for buffer in schedule.arena.buffers)
    return with_arena(schedule, buffers=buffers)


def declared(op, task, kernel):
    """The task, declaring what it really touches."""
    found = accesses(op, task, kernel)
    reads, writes = found.all_reads(), dict(found.writes)
    if found.past:
        reads[op.cache], writes[op.cache] = found.past, found.appends
    return replace(task, reads=_regions(reads), writes=_regions(writes))


def sharing(schedule, share=True):
    """The rows share their experts, or do not. The tasks declare what they then touch, and keep their waits."""
    schedule = replace(schedule, ring=replace(schedule.ring, share=share))
    kernel = kernel_of(schedule)
    return with_each_task(schedule, lambda op, t: declared(op, t, kernel) if getattr(op, "experts", None) else t)


def without_leads(schedule):
    """The consumers wait for all that their producer did."""
    return with_tasks(schedule, None, lambda t: replace(t, waits=tuple(dict.fromkeys(t.waits + t.lead)), lead=()))


def _regions(touched):
    return tuple(
        Region(name, *run.span()) for name in sorted(touched) for run in re.finditer("1+", f"{touched[name]:b}"[::-1])
    )
