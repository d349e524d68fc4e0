"""How many slots each task keeps in flight. An SM's share of the bandwidth follows the bytes in those."""

from statistics import median_high

from megac.ir import block
from megac.ir.ops import Product
from megac.ir.schedule import Phase, Schedule

_UP = 0.3  # One slot too many slows every hand-over, so a limit is rounded up only if it is this near.


def most_in_flight(schedule: Schedule, phase: Phase) -> dict[int, tuple[int, int]]:
    """By SM: while its consumers wait for these very slots, and while it reads ahead.

    The ring's limits count full slots, so a task whose slots are not gets more. So does one with more rows than usual.
    """
    ring, weights = schedule.ring, {weight.name: weight for weight in schedule.weights}
    found = {task.sm: (ring.in_flight, ring.in_flight) for task in phase.tasks}
    for number, op in enumerate(phase.ops):
        if not isinstance(op, Product):
            continue
        rows = {task.sm: task.stop - task.start for task in phase.tasks if task.op == number and task.start < task.stop}
        weight, usual = weights[op.matrices[0]], median_high(rows.values())
        strips = -(-op.columns * weight.column_bytes // block.STRIP_BYTES)
        for sm, own in rows.items():
            units = -(-own // block.unit_rows(weight)) * len(op.matrices)
            filled = _filled(units, 2) * _filled(strips, block.WARPS)
            boost = min(max(own / usual, 1), 1 + ring.boost)
            urgent, ahead = (min(ring.slots, int(n * boost / filled + _UP)) for n in (ring.in_flight, ring.ahead))
            found[sm] = urgent, ahead or urgent
    return found


def _filled(count: int, a_slot: int) -> float:
    return count / (count + -count % a_slot)
