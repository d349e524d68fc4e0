"""Rules on the hidden states that a step keeps for a drafter."""

from collections.abc import Iterator

from megac.ir.ops import Map, Product, extent
from megac.ir.schedule import Schedule
from megac.validator.form import MAX_EXTENT
from megac.validator.verdict import Problem


def exports(schedule: Schedule) -> Iterator[Problem]:
    """The ops' exports fill a position's states exactly, and no step reads the states that it writes.

    So one task writes each place, and the order of its queue covers a position that a later step writes again.
    """
    spans = []
    for stage, phase, op in ((s, p, op) for s in schedule.stages for p in s.phases for op in p.ops):
        if isinstance(op, Product | Map) and op.exports:
            if len(op.exports) != stage.repeat or getattr(op, "picks", False):
                yield Problem("exports", f"{op.label} must not pick, and needs a place in the states for each pass.")
            spans += [
                (start, start + extent(op))
                for k, start in enumerate(op.exports)
                if start != -1 and k not in phase.skips
            ]
    spans.sort()
    if [0, *(stop for _, stop in spans)] != [*(start for start, _ in spans), schedule.states]:
        yield Problem("exports", f"The exports overlap, or do not fill the {schedule.states} states of a position.")
    if schedule.states and not (schedule.caches and schedule.states <= MAX_EXTENT):
        yield Problem("exports", f"The states lie beside a KV cache, and a position may have {MAX_EXTENT}.")
    for table in (table for table in schedule.tables if table.states):
        if table.passes or not schedule.caches:
            yield Problem("exports", f"{table.name} holds states, so it needs a KV cache and is one for all passes.")
        if table.states == "own" and (schedule.batch, schedule.states) != (1, table.width):
            yield Problem("exports", f"{table.name} holds the last position's states, which only a lone row may read.")
