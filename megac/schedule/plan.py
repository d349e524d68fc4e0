"""The driver of the passes: an op graph in, a schedule out."""

from dataclasses import dataclass

from megac.ir import block
from megac.ir.graph import Graph
from megac.ir.ops import Product
from megac.ir.schedule import Precision, Ring, Schedule, Stage, Table
from megac.ir.target import Target
from megac.schedule import memory
from megac.schedule.fuse import fuse
from megac.schedule.place import place
from megac.schedule.roll import roll
from megac.schedule.waits import add_waits


@dataclass(frozen=True)
class Knobs:
    """Choices that change the speed of a schedule and not its meaning."""

    tagged: bool = True  # else every hand-over is fenced
    sms: int | None = None  # all of the target's
    slots: int | None = None  # as many as fit
    in_flight: int = 3
    chunk: int = 4 * block.CHUNK_STEP


def plan(graph: Graph, target: Target, precision: Precision, max_context: int, knobs: Knobs | None = None) -> Schedule:
    knobs = knobs or Knobs()
    sms = knobs.sms or target.sms
    phases = fuse(graph, sms)
    (head,) = (op for op in phases[-2] if isinstance(op, Product))
    cache_dtype = "float32" if precision == "exact" else graph.parameters[head.matrices[0]].dtype
    program = roll(phases, graph)
    stages = tuple(Stage(repeat, tuple(place(ops, sms) for ops in body)) for repeat, body in program.stages)
    sizes = memory.buffer_sizes(stages)
    tagged = memory.taggable(stages, sizes) if knobs.tagged else set()
    stages = add_waits(stages, tagged, sizes.keys() - tagged)
    schedule = Schedule(
        target=target,
        sms=sms,
        precision=precision,
        max_context=max_context,
        ring=Ring(knobs.slots or target.shared_bytes // block.SLOT_BYTES, knobs.in_flight, knobs.chunk),
        arena=memory.plan_arena(stages, sizes, tagged),
        weights=program.weights,
        tables=tuple(Table(name, width) for name, width in graph.tables.items()),
        caches=memory.plan_caches(stages, max_context, cache_dtype),
        stages=stages,
    )
    return memory.fit_ring(schedule)
