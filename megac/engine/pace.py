"""Which length of draft pays at each rate of acceptance.

A step's cost is reckoned from its schedule, as the bytes that could be read in its time. No clock is asked, so a call
repeats. The constants are fitted to an H100, and scale with the number of SMs as a GPU's bandwidth roughly does.
"""

from megac.codegen.arguments import Pacing
from megac.ir import block, cost
from megac.ir.ops import Product
from megac.ir.schedule import Schedule
from megac.ir.speculation import MOST_DRAFTS, Method, Program, Speculation
from megac.runtime.speculation import Pace

_HAND_OVER = 32 << 10  # bytes for each SM. One row hides its hand-overs behind its reads, if those take longer.
_ROWS_HAND_OVER = 1.3  # hand-overs that a phase of several rows does not hide
_SWITCH = 8  # hand-overs, for a ring that starts empty
_ROWS_NUMBER = 1.5  # bytes: several rows take this long to multiply a quantised weight


def step_cost(schedule: Schedule, rows: int, position: int) -> float:
    weights, read = {weight.name: weight for weight in schedule.weights}, float(cost.weight_bytes(schedule))
    for op, passes in schedule.op_passes():
        if not isinstance(op, Product):
            continue
        numbers = len(passes) * op.rows * op.columns
        for name in op.matrices:
            own = cost.matrix_bytes(weights[name], numbers)
            once = max(own, _ROWS_NUMBER * numbers) if schedule.batch > 1 else own
            read += once * cost.expert_reads(schedule, op, rows) - own
        if (format := weights[op.matrices[0]].format) and format.ordered:  # each chunk waits for all the others
            chunks = -(-op.columns // block.chunk_columns(schedule, op))
            read += len(passes) * chunks * (chunks - 1) * _HAND_OVER * schedule.sms
    bundle = min((op.bundle for op in schedule.split_kvs().values()), default=1)
    read += -(-rows // bundle) * cost.attended_bytes(schedule, position)
    hand_over, phases = _HAND_OVER * schedule.sms, cost.phase_count(schedule)
    return max(read, phases * hand_over) + (_SWITCH + _ROWS_HAND_OVER * phases * (schedule.batch > 1)) * hand_over


def round_steps(method: Method, drafts: int) -> list[tuple[Program, int]]:
    """The programs that a round runs, with their rows, if the last one kept no draft."""
    if not drafts:
        return [(Program.PLAIN, 1)]
    drafting = {
        Method.LOOKUP: [],
        Method.CHAIN: [(Program.DRAFT, 1)] * drafts,
        Method.STATE_CHAIN: [(Program.FOLLOW, 1)] + [(Program.DRAFT, 1)] * (drafts - 1),
        Method.BLOCK: [(Program.FOLLOW, 1), (Program.DRAFT, MOST_DRAFTS + 1)],
    }
    return [*drafting[method], (Program.VERIFY, drafts + 1)]


def round_costs(speculation: Speculation, most: int, position: int) -> list[float]:
    """The cost of a round with 0 to `most` drafts, in plain steps."""
    rounds = [round_steps(speculation.method, drafts) for drafts in range(most + 1)]
    steps = {step for steps in rounds for step in steps}
    known = {(program, rows): step_cost(speculation.programs[program], rows, position) for program, rows in steps}
    return [sum(known[step] for step in steps) / known[Program.PLAIN, 1] for steps in rounds]


def tokens_a_round(drafts: int, chance: float) -> float:
    """If each draft is kept with that chance, provided that those before it were."""
    return sum(chance**n for n in range(drafts + 1))


def best_pace(costs: list[float]) -> Pace:
    def best(chance: float, least: int) -> int:
        return max(range(least, len(costs)), key=lambda k: tokens_a_round(k, chance) / costs[k])

    chances = [(level + 0.5) / Pacing.LEVELS for level in range(Pacing.LEVELS)]
    return Pace(tuple(best(chance, 0) for chance in chances), best(chances[Pacing.LEVELS // 4], 1))
