"""Keep launches short on a GPU with a display, whose driver kills a kernel after a few seconds: 2 on Windows.

The bound comes from counts and not from a clock, so that a call with the same seed takes the same launches.
"""

from megac.ir import cost
from megac.ir.ops import Product
from megac.ir.schedule import Schedule

PREFILL_TOKENS = 2048  # at a time
SPAN = 1024  # positions over which one bound holds

_SECONDS = 0.5
_BYTES_A_SECOND = 100e9  # less than the slowest GPU that megac takes, a laptop's RTX 2050
_SECONDS_A_PHASE = 10e-6  # several times a hand-over on an H100


def most_steps(schedule: Schedule, sequences: int, position: int) -> int:
    """How many steps end in time, from anywhere in the span that starts at `position`.

    `schedule` may be for any batch size.
    """
    own_experts = any(isinstance(op, Product) and op.experts for _, op in schedule.ops())
    size = cost.weight_bytes(schedule) * (sequences if own_experts else 1)
    size += sequences * cost.attended_bytes(schedule, position + 2 * SPAN)
    seconds = size / _BYTES_A_SECOND + cost.phase_count(schedule) * _SECONDS_A_PHASE
    return max(1, min(SPAN, int(_SECONDS / seconds)))
