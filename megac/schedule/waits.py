"""Derive each task's waits and signal from the regions that the tasks declare.

A phase has one counter. An op waits for the earlier phases that it conflicts with, unless its SMs
already know them to be done. The KV cache needs no wait of its own: the hand-over of the picks is
fenced, joins all SMs, and lies between an append and the next step's read or rewrite. Nor does the recurrent
state, of which each word is one task's alone. The ring's producer knows
nothing of its SM's waits, so a product with experts leads with a wait of its own for their route,
unless the rows share their experts: then the consumers read it.
A split-KV op's partials need none either: their stamps say when they are there. While idle it skips its waits unless
it signals, so its SM learns nothing from them.
"""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cache, reduce
from operator import and_, or_

from megac.ir.ops import Attention, Product, Route, SplitKV
from megac.ir.schedule import Phase, Region, Signal, Stage, Task, Wait, program_order, shortened
from megac.schedule.knobs import Knobs

_PASSES, _STEPS = 3, 2  # enough to meet every conflict: within a pass, between passes, between steps


@dataclass
class _Known:
    """Runs of phases, as bits: those known to be done, and those whose writes are visible too."""

    done: int = 0
    visible: int = 0


def counter_name(place: int) -> str:
    return f"phase{place}"


def add_waits(stages: tuple[Stage, ...], tagged: set[str], plain: set[str], knobs: Knobs) -> tuple[Stage, ...]:
    """Give the tasks their waits. With no tagged buffer at all, every wait is fenced."""
    phases = [phase for stage in stages for phase in stage.phases]
    leads = _leads(stages, phases, plain) if not knobs.share else defaultdict(dict)
    released: dict[int, bool] = {}  # the phases that signal, and whether with release
    while True:
        waits, before = _derive(stages, phases, tagged, plain, released), dict(released)
        for earlier, acquire in (item for of_op in (*waits.values(), *leads.values()) for item in of_op.items()):
            released[earlier] = released.get(earlier, False) | acquire
        if released == before:
            break

    earlies = {Product: knobs.early, Route: knobs.early, Attention: knobs.early_attention}

    def finish(place: int) -> Phase:
        tasks = []
        for task in phases[place].tasks:
            early = earlies.get(type(phases[place].ops[task.op]), 0)
            release = released.get(place)
            signal = None if release is None else Signal(counter_name(place), release, 0 if release else early or 0)
            own, lead = (
                tuple(Wait(counter_name(earlier), fenced) for earlier, fenced in sorted(found[place, task.op].items()))
                for found in (waits, leads)
            )
            tasks.append(replace(task, waits=own, signal=signal, lead=lead))
        return replace(phases[place], tasks=tuple(tasks))

    finished = map(finish, range(len(phases)))
    return tuple(replace(stage, phases=tuple(next(finished) for _ in stage.phases)) for stage in stages)


def _leads(stages: tuple[Stage, ...], phases: list[Phase], plain: set[str]) -> dict[tuple[int, int], dict[int, bool]]:
    """As `_derive`, for the producer. In a loop, a route may come from before it or from its last pass."""
    leads: dict[tuple[int, int], dict[int, bool]] = defaultdict(dict)
    writers: dict[str, int] = {}
    for place, _ in program_order(shortened(stages, 2)):
        for number, op in enumerate(phases[place].ops):
            if isinstance(op, Product) and op.experts:
                leads[place, number][writers[op.experts.route]] = op.experts.route in plain
        writers |= {op.output: place for op in phases[place].ops if isinstance(op, Route)}
    return leads


def _derive(
    stages: tuple[Stage, ...], phases: list[Phase], tagged: set[str], plain: set[str], released: dict[int, bool]
) -> dict[tuple[int, int], dict[int, bool]]:
    """For each (phase, op): the phases that it waits for, and whether with acquire.

    It walks a few runs of the program, and tracks for each SM which runs it knows to be done. A wait passes on all that
    the signalling SMs knew, so an op needs no wait for a conflict that an earlier or a nearer wait already covers.
    """
    buffers = tagged | plain | {op.output for phase in phases for op in phase.ops if isinstance(op, SplitKV)}
    written = [{r.buffer for task in phase.tasks for r in task.writes} & buffers for phase in phases]
    touched = [{r.buffer for task in phase.tasks for r in task.reads + task.writes} & buffers for phase in phases]

    @cache
    def conflict(earlier: int, place: int, op: int) -> bool | None:
        """None for no conflict; else whether it needs a fence."""
        # A counter only sums signals. If a quick SM could signal a phase's next run before a slow one had signalled
        # this run, the sum would be reached too soon. So a phase that signals waits for its own last run.
        if earlier == place and released.get(place):
            return True
        before, tasks = phases[earlier].tasks, [task for task in phases[place].tasks if task.op == op]
        on_written, on_read = written[earlier] & touched[place], touched[earlier] & written[place]
        if _overlap(before, "writes", tasks, ("reads", "writes"), on_written & plain):
            return True
        if _overlap(before, "writes", tasks, ("reads", "writes"), on_written & tagged):
            return False
        if _overlap(before, "reads", tasks, ("writes",), on_read):
            return not tagged
        return False if earlier == place and place in released else None

    @cache
    def follows(earlier: int, place: int) -> bool:
        before, now = ({task.sm for task in phases[k].tasks} for k in (earlier, place))
        return isinstance(phases[earlier].ops[0], SplitKV) and before <= now

    waits: dict[tuple[int, int], dict[int, bool]] = defaultdict(dict)
    on_sm: dict[int, _Known] = defaultdict(_Known)
    latest: dict[int, _Known] = {}  # what a wait for each phase's last run tells; the newest is last
    for run, (place, _) in enumerate(list(program_order(shortened(stages, _PASSES))) * _STEPS):
        for op in range(len(phases[place].ops)):
            sms = [on_sm[task.sm] for task in phases[place].tasks if task.op == op]
            done, visible = reduce(and_, (sm.done for sm in sms)), reduce(and_, (sm.visible for sm in sms))
            for earlier, told in reversed(latest.items()):
                fenced, bit = conflict(earlier, place, op), 1 << told.done.bit_length() - 1
                if fenced is not None and not bit & (visible if fenced else done):
                    waits[place, op][earlier] = fenced
                if earlier in waits[place, op]:
                    done |= told.done
                    visible |= told.visible if waits[place, op][earlier] else 0
            for sm in sms if place in released or not isinstance(phases[place].ops[op], SplitKV) else ():
                sm.done, sm.visible = sm.done | done, sm.visible | visible
        sms = [on_sm[task.sm] for task in phases[place].tasks]
        latest.pop(place, None)
        # A phase on all the SMs of an earlier split-KV op comes after it in every queue.
        ended = reduce(or_, (1 << t.done.bit_length() - 1 for k, t in latest.items() if follows(k, place)), 1 << run)
        latest[place] = _Known(reduce(or_, (s.done for s in sms), ended), reduce(or_, (s.visible for s in sms), ended))
    return waits


def _overlap(
    before: tuple[Task, ...], access: str, tasks: list[Task], accesses: tuple[str, ...], buffers: set[str]
) -> bool:
    """Whether two tasks on different SMs touch the same word of one of these buffers."""

    def regions(among: tuple[Task, ...] | list[Task], kinds: tuple[str, ...]) -> list[tuple[int, Region]]:
        return [(t.sm, r) for t in among for kind in kinds for r in getattr(t, kind) if r.buffer in buffers]

    later = regions(tasks, accesses)
    return any(
        sm != other_sm and a.buffer == b.buffer and a.start < b.stop and b.start < a.stop
        for sm, a in regions(before, (access,))
        for other_sm, b in later
    )
