"""Explain a kernel that gave up a wait."""

from collections.abc import Callable

from megac.codegen.arguments import ANOTHER_RANK, Awaited
from megac.codegen.source import PATIENCE_SECONDS
from megac.errors import DeviceError
from megac.ir.schedule import Schedule, turns


def stall_error(halt: int, step_at: Callable[[int], tuple[Schedule, str]]) -> DeviceError:
    """`halt` holds the earliest place in program order at which a block gave up, packed by timekeeper.cuh."""
    if halt == ANOTHER_RANK:
        return DeviceError(f"Another rank's kernel gave up after {PATIENCE_SECONDS} s. The call returned nothing.")
    halt = ~halt % 2**64
    (schedule, where), turn, sm = step_at((halt >> 40) - 1), halt >> 24 & 0xFFFF, halt >> 14 & 0x3FF
    awaited, detail = halt >> 12 & 3, halt & 0xFFF
    place, layer, _ = list(turns(schedule.stages))[turn]
    phase = schedule.phases()[place]
    task = next((task for task in phase.tasks if task.sm == sm), None)
    if awaited == Awaited.TAGS and detail:
        return DeviceError(
            f"The kernel gave up after {PATIENCE_SECONDS} s {where}, waiting for another rank, which has ended or "
            "lags. The call returned nothing."
        )
    if awaited == Awaited.ROUTE:
        what = "the route to its experts"
    elif task is None or awaited == Awaited.COPY:
        what = "a copy into its ring"
    elif awaited == Awaited.COUNTER:
        what = f"the counter {task.waits[detail].counter}"
    else:
        tagged = {buffer.name for buffer in schedule.arena.buffers if buffer.tagged or buffer.stamped}
        what = f"fresh words in {' or '.join(sorted({region.buffer for region in task.reads} & tagged))}"
    label = phase.ops[task.op].label if task else "no task"
    return DeviceError(
        f"The kernel gave up after {PATIENCE_SECONDS} s: {where}, SM {sm} was in {label} "
        f"(phase {place}, pass {layer}), waiting for {what}. The call returned nothing, and the model can generate "
        "again. Please report this with the model's name."
    )
