"""Check that a stored schedule belongs to the model, the device and the options at hand."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from megac.compiler import fingerprint
from megac.errors import InputError
from megac.ir.cost import cache_dtype
from megac.ir.graph import Constant, Graph, Parameter, Source
from megac.ir.schedule import Schedule
from megac.ir.target import Target
from megac.schedule.knobs import Knobs, Variant
from megac.schedule.plan import plan
from megac.validator.certify import Certified, certify


def check_fits(schedule: Schedule, target: Target) -> None:
    own = schedule.target
    if own.arch != target.arch or schedule.sms > target.sms or own.shared_bytes > target.shared_bytes:
        raise InputError(
            f"The schedule is for {schedule.sms} SMs of {own.name} (sm_{own.arch}, {own.shared_bytes} bytes of shared "
            f"memory), and {target.name} has {target.sms} (sm_{target.arch}, {target.shared_bytes} bytes). "
            "Compile again for this GPU."
        )


def planner(given: Certified, graph: Graph) -> Callable[[Variant, int], Certified]:
    """Another batch size, or sampling, gets a fresh schedule on the same SMs and with the same kind of hand-over."""
    base = given.schedule
    tagged = any(buffer.tagged for buffer in base.arena.buffers)
    knobs = Knobs(tagged=tagged, sms=base.sms, in_flight=base.ring.in_flight, ahead=base.ring.ahead)

    @cache
    def schedule_for(variant: Variant) -> Certified:
        if variant == Variant(base.batch, base.samples()):
            return given
        return certify(plan(graph, base.target, base.precision, base.max_context, knobs, variant))

    return lambda variant, _: schedule_for(variant)


def as_released(graph: Graph, constants: Mapping[str, Any], schedule: Schedule) -> Graph:
    """Up to format version 3, a checkpoint's buffer of one number was a constant in a schedule, and no weight."""
    named = {name for weight in schedule.weights for name in weight.tensors}
    lone: dict[object, Constant]
    lone = {Source("weight", n): Constant(float(x)) for n, x in constants.items() if x.numel() == 1 and n not in named}
    return replace(graph, nodes=tuple(replace(n, operation=lone.get(n.operation, n.operation)) for n in graph.nodes))


def check_computes(schedule: Schedule, graph: Graph) -> None:
    """The validator proves a schedule safe, not that it is this model. So its arithmetic must be the traced one."""
    if schedule.ranks != graph.ranks:
        raise InputError(
            f"The schedule is for --tensor-parallel {schedule.ranks}, and the model runs on {graph.ranks}. "
            "Write it again with `megac compile`."
        )
    tensors = [(name, Parameter(w.shape, w.dtype, w.format)) for w in schedule.weights for name in w.tensors]
    for part, alike in (
        ("weights", lambda: all(graph.parameters.get(name) == known for name, known in tensors)),
        ("tables", lambda: {t.name: t.width for t in schedule.tables if not t.passes} == graph.tables),
        ("KV cache types", lambda: {c.dtype for c in schedule.caches} <= {cache_dtype(graph, schedule.precision)}),
        ("hidden states", lambda: not (schedule.states or graph.exports or any(t.states for t in schedule.tables))),
        ("ops", lambda: fingerprint.of_schedule(schedule) == fingerprint.of_graph(graph)),
    ):
        if not alike():
            raise InputError(
                f"The schedule's {part} are not this model's: it was made for another model, dtype or `quantize`, "
                "or edited. Write it again with `megac compile`."
            )
