"""The knobs that the tuner keeps choosing, as rules. Those for attention are in split.py."""

from dataclasses import replace

from megac.ir import block
from megac.ir.graph import ITEM_BYTES
from megac.ir.ops import Product
from megac.schedule.knobs import Knobs, Variant
from megac.schedule.roll import Program

_SMALL_SLOTS = 4  # an SM's share of a phase, on average, below which hand-overs take longer than the weights


def with_defaults(knobs: Knobs, program: Program, sms: int, variant: Variant) -> Knobs:
    items = {weight.name: ITEM_BYTES[weight.dtype] for weight in program.weights}
    _, layer = max(program.stages, key=lambda stage: stage[0] * len(stage[1]))
    products = [op for ops in layer for op in ops if isinstance(op, Product)]
    size = sum(op.rows * op.columns * items[name] for op in products for name in op.matrices)
    small, alone = size < _SMALL_SLOTS * block.SLOT_BYTES * sms * len(layer), variant.batch == 1
    rules = {
        "in_flight": 2 if small or not alone else 3,
        "rows": 16 if small else block.UNIT_ROWS,
        "early": 2 if alone else 1,
        "early_attention": 9 if small else 0,
        "held": 6 if alone else 0,
    }
    return replace(knobs, **{name: value for name, value in rules.items() if getattr(knobs, name) is None})  # type: ignore[arg-type]
