"""The driver of the passes: an op graph in, a schedule out."""

from dataclasses import replace

from megac.ir import block
from megac.ir.cost import cache_dtype
from megac.ir.graph import Graph
from megac.ir.ops import Attention, Choose, Product, Recurrent, Sample, SplitKV
from megac.ir.schedule import Precision, Ring, Schedule, Stage
from megac.ir.speculation import CONTROL_BYTES
from megac.ir.target import Target
from megac.schedule import memory
from megac.schedule.defaults import with_defaults
from megac.schedule.fuse import fuse
from megac.schedule.head import head_alone
from megac.schedule.knobs import Knobs, Variant
from megac.schedule.place import Placer
from megac.schedule.roll import Loop, Phases, roll
from megac.schedule.split import Splitter
from megac.schedule.waits import add_waits


def plan(
    graph: Graph,
    target: Target,
    precision: Precision,
    max_context: int,
    knobs: Knobs | None = None,
    variant: Variant | None = None,
) -> Schedule:
    knobs, variant = knobs or Knobs(), variant or Variant()
    sms, cached = knobs.sms or target.sms, cache_dtype(graph, precision)
    phases, graph = head_alone(graph) if variant.head_alone else (fuse(graph, sms, knobs.fuse), graph)
    if variant.head_alone:  # a row's position is then its line of the tables
        max_context = max(max_context, variant.batch)
    (head,) = (op for op in phases[-2] if isinstance(op, Product))
    program = roll(phases, graph, _may_skip(phases))
    sampler = _add_sampler(program.stages[-1].phases, variant.batch) if variant.samples else None

    knobs = with_defaults(knobs, program, target, precision, variant)
    units = {weight.name: block.unit_rows(weight) for weight in program.weights}
    splitter = Splitter(knobs, sms, variant.batch, max_context, cached, target.shared_bytes)

    def stage(loop: Loop) -> Stage:
        place = Placer(sms, knobs, sampler, head.vocabulary or head.rows, units).place
        split = ((own, loop.skips.get(k, ())) for k, ops in enumerate(loop.phases) for own in splitter.split(ops))
        return Stage(loop.repeat, tuple(replace(place(ops), skips=skipped) for ops, skipped in split))

    stages = tuple(map(stage, program.stages))
    sizes = memory.buffer_sizes(stages)
    stamped = {op.output for stage in stages for phase in stage.phases for op in phase.ops if isinstance(op, SplitKV)}
    tagged = memory.taggable(stages, sizes) - stamped if knobs.tagged else set()
    stages = add_waits(stages, tagged, sizes.keys() - tagged - stamped, knobs)
    chunk = knobs.chunk or memory.least_chunk(stages, block.CHUNK_STEP * max(1, 4 // variant.batch))
    slots = knobs.slots or target.shared_bytes // block.SLOT_BYTES
    ring = Ring(slots, knobs.in_flight or 1, chunk, knobs.boost, knobs.held or 0)
    schedule = Schedule(
        target=target,
        sms=sms,
        precision=precision,
        max_context=max_context,
        ring=replace(ring, ahead=knobs.ahead or 0, share=knobs.share, prefetch=knobs.prefetch or 0),
        arena=memory.plan_arena(stages, sizes, tagged, stamped, variant.batch),
        weights=memory.packed(program.weights, stages) if knobs.packed else program.weights,
        tables=program.tables,
        caches=memory.plan_caches(stages, max_context, cached),
        stages=stages,
        batch=variant.batch,
        states=sum(graph.nodes[place].size for place in graph.exports),
        recurrent=sum(block.recurrent_words(op) for ops in phases for op in ops if isinstance(op, Recurrent)),
    )
    schedule = memory.with_inbox(replace(schedule, ranks=graph.ranks))
    return memory.fit_ring(schedule, (CONTROL_BYTES + 15) * variant.speculates)


def _may_skip(phases: Phases) -> bool:
    """Skips reorder the KV caches, which a fresh schedule shares with a stored one. So they are only for the models
    that no schedule of format versions 1 to 3 can be for."""
    ops = (op for phase in phases for op in phase)
    return any(isinstance(op, Recurrent) or (isinstance(op, Attention) and block.is_wide(op.shape)) for op in ops)


def _add_sampler(ending: Phases, batch: int) -> Sample:
    """Put a sampler between the head and the choice, which end the step."""
    (head,), (choose,) = ending[-2:]
    assert isinstance(head, Product) and isinstance(choose, Choose)
    sampler = Sample("sample", f"{head.output}:ordinals", head.output, batch, f"{head.output}:sampled")
    ending[-2:] = [[replace(head, ordinals=sampler.ordinals)], [sampler], [replace(choose, picks=sampler.output)]]
    return sampler
