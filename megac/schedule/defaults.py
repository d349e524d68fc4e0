"""The knobs that the tuner keeps choosing, as rules. Those for attention are in split.py."""

from dataclasses import replace

from megac.ir import block
from megac.ir.graph import ITEM_BYTES
from megac.ir.ops import Product
from megac.schedule.knobs import Knobs, Variant
from megac.schedule.roll import Program

_HELD = 6  # slots: with more, registers spill


def with_defaults(knobs: Knobs, program: Program, sms: int, variant: Variant) -> Knobs:
    items = {weight.name: ITEM_BYTES[weight.dtype] for weight in program.weights}
    _, layer = max(program.stages, key=lambda stage: stage[0] * len(stage[1]))
    products = [op for ops in layer for op in ops if isinstance(op, Product)]
    matrices = [(op.rows, op.columns * items[name]) for op in products for name in op.matrices]
    slots_a_phase = sum(rows * row_bytes for rows, row_bytes in matrices) / (block.SLOT_BYTES * sms * len(layer))
    all_held = all(row_bytes <= _HELD * block.WARPS * block.STRIP_BYTES for _, row_bytes in matrices)
    # Here hand-overs and weights take about as long, so a shallow queue and full slots pay.
    balanced, alone = 1 <= slots_a_phase < 4 and all_held, variant.batch == 1
    rules = {
        "in_flight": 2 if balanced or not alone else 3,
        "rows": 2 * block.UNIT_ROWS if balanced else block.UNIT_ROWS,
        "early": 2 if alone else 1,
        "early_attention": 9 if alone else 0,
        "held": _HELD if alone else 0,
    }
    return replace(knobs, **{name: value for name, value in rules.items() if getattr(knobs, name) is None})  # type: ignore[arg-type]
