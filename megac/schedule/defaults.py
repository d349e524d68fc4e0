"""The knobs that the tuner keeps choosing, as rules. Those for attention are in split.py."""

from dataclasses import replace

from megac.ir import block
from megac.ir.ops import Product
from megac.ir.target import Target
from megac.schedule.knobs import Knobs, Variant
from megac.schedule.roll import Program

_HELD = 6  # slots
_LARGE_PHASE = 16  # slots for each SM


def _most_held(program: Program, target: Target) -> int:
    """With more slots, registers spill for some of the benchmark's shapes."""
    if any(weight.format for weight in program.weights):
        return _HELD if target.arch == 90 and target.bulk_copies else 0
    return _HELD if target.bulk_copies else 4


def with_defaults(knobs: Knobs, program: Program, target: Target, variant: Variant) -> Knobs:
    sms = knobs.sms or target.sms
    weights = {weight.name: weight for weight in program.weights}
    layer = max(program.stages, key=lambda stage: stage.repeat * len(stage.phases)).phases
    products = [op for ops in layer for op in ops if isinstance(op, Product)]
    matrices = [
        (op.rows / weights[m].depth, op.columns * weights[m].column_bytes) for op in products for m in op.matrices
    ]
    slots_a_phase = sum(rows * row_bytes for rows, row_bytes in matrices) / (block.SLOT_BYTES * sms * len(layer))
    all_held = all(row_bytes <= _HELD * block.WARPS * block.STRIP_BYTES for _, row_bytes in matrices)
    int4 = any(weight.depth == 2 for weight in program.weights)
    # Here hand-overs and weights take about as long, so a shallow queue and full slots pay.
    balanced, alone = 1 <= slots_a_phase < 4 and (all_held or int4), variant.batch == 1
    held = _HELD // 2 if int4 and not balanced else _HELD  # a slot of int4 takes twice the code to multiply
    # The SMs that read ahead yield to those that lag. That is measured with bulk copies of unquantised weights.
    large = slots_a_phase >= _LARGE_PHASE
    plain = target.bulk_copies and not any(weight.format for weight in program.weights)
    yields = plain and (large or (alone and slots_a_phase >= 1))
    rules = {
        "in_flight": (6 if large and alone else 4) if yields else 2 if balanced or not alone else 3,
        "ahead": 2 if yields else 0,
        "rows": 2 * block.UNIT_ROWS if balanced else block.UNIT_ROWS,
        "early": 2 if alone else 1,
        "early_attention": 9 if alone else 0,
        "held": min(held, _most_held(program, target)) if alone else 0,
    }
    return replace(knobs, **{name: value for name, value in rules.items() if getattr(knobs, name) is None})  # type: ignore[arg-type]
