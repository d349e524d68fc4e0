"""The schedule that `compile` takes."""

from megac.ir.graph import Graph
from megac.ir.schedule import Precision
from megac.ir.target import Target
from megac.schedule.knobs import Variant
from megac.schedule.plan import plan
from megac.validator.certify import Certified, certify


def best_schedule(graph: Graph, target: Target, precision: Precision, max_context: int, variant: Variant) -> Certified:
    return certify(plan(graph, target, precision, max_context, variant=variant))
