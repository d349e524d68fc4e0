"""Check that a stored schedule belongs to the model, the device and the options at hand."""

from megac.errors import InputError
from megac.ir.graph import Graph
from megac.ir.schedule import Schedule
from megac.ir.target import CPU, Target
from megac.schedule.plan import Knobs, Variant, plan


def check_fits(schedule: Schedule, target: Target) -> None:
    own = schedule.target
    if own.arch != target.arch or schedule.sms > target.sms or own.shared_bytes > target.shared_bytes:
        raise InputError(
            f"The schedule is for {schedule.sms} SMs of {own.name} (sm_{own.arch}, {own.shared_bytes} bytes of shared "
            f"memory), and {target.name} has {target.sms} (sm_{target.arch}, {target.shared_bytes} bytes). "
            "Compile again for this GPU."
        )


def check_computes(schedule: Schedule, graph: Graph) -> None:
    """The validator proves a schedule safe, not that it is this model. So its arithmetic must be the traced one."""
    variant = Variant(schedule.batch, schedule.samples())
    fresh = plan(graph, CPU, schedule.precision, schedule.max_context, Knobs(sms=schedule.sms), variant)
    for part, view in (
        ("weights", lambda s: s.weights),
        ("ops", lambda s: [(stage.repeat, [phase.ops for phase in stage.phases]) for stage in s.stages]),
        ("tables", lambda s: s.tables),
        ("KV cache types", lambda s: [(cache.name, cache.dtype) for cache in s.caches]),
    ):
        if view(schedule) != view(fresh):
            raise InputError(
                f"The schedule's {part} are not this model's: it was made for another model or dtype, or edited. "
                "Write it again with `megac compile`."
            )
