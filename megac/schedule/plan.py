"""The driver of the passes: an op graph in, a schedule out."""

from dataclasses import dataclass, replace

from megac.ir import block
from megac.ir.graph import DType, Graph, MatVec
from megac.ir.ops import Choose, Product, Sample
from megac.ir.schedule import Precision, Ring, Schedule, Stage
from megac.ir.target import Target
from megac.schedule import memory
from megac.schedule.fuse import fuse
from megac.schedule.place import place
from megac.schedule.roll import Phases, roll
from megac.schedule.waits import add_waits


@dataclass(frozen=True)
class Knobs:
    """Choices that change the speed of a schedule and not its meaning."""

    tagged: bool = True  # else every hand-over is fenced
    sms: int | None = None  # all of the target's
    slots: int | None = None  # as many as fit
    in_flight: int = 3
    chunk: int | None = None  # up to 4096 columns, shared among the batch


@dataclass(frozen=True)
class Variant:
    """What a kernel is asked to do beyond greedy decoding of one sequence."""

    batch: int = 1
    samples: bool = False


def plan(
    graph: Graph,
    target: Target,
    precision: Precision,
    max_context: int,
    knobs: Knobs | None = None,
    variant: Variant | None = None,
) -> Schedule:
    knobs, variant = knobs or Knobs(), variant or Variant()
    sms = knobs.sms or target.sms
    phases = fuse(graph, sms)
    (head,) = (op for op in phases[-2] if isinstance(op, Product))
    program = roll(phases, graph)
    sampler = _add_sampler(program.stages[-1][1], variant.batch) if variant.samples else None

    def stage(repeat: int, body: Phases) -> Stage:
        streamed = [0] * sms
        return Stage(repeat, tuple(place(ops, streamed, sampler, head.rows) for ops in body))

    stages = tuple(stage(repeat, body) for repeat, body in program.stages)
    sizes = memory.buffer_sizes(stages)
    tagged = memory.taggable(stages, sizes) if knobs.tagged else set()
    stages = add_waits(stages, tagged, sizes.keys() - tagged)
    chunk = knobs.chunk or memory.least_chunk(stages, block.CHUNK_STEP * max(1, 4 // variant.batch))
    schedule = Schedule(
        target=target,
        sms=sms,
        precision=precision,
        max_context=max_context,
        ring=Ring(knobs.slots or target.shared_bytes // block.SLOT_BYTES, knobs.in_flight, chunk),
        arena=memory.plan_arena(stages, sizes, tagged, variant.batch),
        weights=program.weights,
        tables=program.tables,
        caches=memory.plan_caches(stages, max_context, cache_dtype(graph, precision)),
        stages=stages,
        batch=variant.batch,
    )
    return memory.fit_ring(schedule)


def cache_dtype(graph: Graph, precision: Precision) -> DType:
    head = next(node.operation for node in reversed(graph.nodes) if isinstance(node.operation, MatVec))
    return "float32" if precision == "exact" else graph.parameters[head.weight].dtype


def _add_sampler(ending: Phases, batch: int) -> Sample:
    """Put a sampler between the head and the choice, which end the step."""
    (head,), (choose,) = ending[-2:]
    assert isinstance(head, Product) and isinstance(choose, Choose)
    sampler = Sample("sample", f"{head.output}:ranks", head.output, batch, f"{head.output}:sampled")
    ending[-2:] = [[replace(head, ranks=sampler.ranks)], [sampler], [replace(choose, picks=sampler.output)]]
    return sampler
