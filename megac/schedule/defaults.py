"""The knobs that the tuner keeps choosing, as rules. Those for attention are in split.py."""

from dataclasses import replace

from megac.ir import block
from megac.ir.expr import totals
from megac.ir.ops import Product
from megac.ir.schedule import Precision
from megac.ir.target import Target
from megac.schedule.knobs import Knobs, Variant
from megac.schedule.roll import Program

_HELD = 6  # slots
_SMALL_PHASE, _LARGE_PHASE = 8, 16  # slots for each SM
_WHOLE_COLUMNS = 8192
_PREFETCH = 4  # KB
_ROOMY_BYTES = 200 << 10  # of shared memory


def _most_held(program: Program, target: Target) -> int:
    """With more slots, registers spill for some of the benchmark's shapes."""
    if any(weight.format for weight in program.weights):
        return _HELD if target.arch == 90 and target.bulk_copies else 0
    return _HELD if target.bulk_copies else 4


def _queue(target: Target, slots_a_phase: float, balanced: bool, alone: bool) -> tuple[int, int]:
    """`in_flight` and `ahead`. With bulk copies and enough to read, SMs that read ahead yield to those that lag."""
    if target.bulk_copies and slots_a_phase >= _LARGE_PHASE:
        return 6 if alone else 4, 2
    if target.bulk_copies and slots_a_phase >= 1 and alone:
        return 4, 2
    return 3 if alone and not balanced else 2, 0


def _can_share(program: Program) -> bool:
    """An input is staged for several experts at a time, so none may order it, and it has no totals over them."""
    weights = {weight.name: weight for weight in program.weights}
    ops = [op for stage in program.stages for ops in stage.phases for op in ops if isinstance(op, Product)]
    routed = [(op, weights[op.matrices[0]].format, op.experts.axis) for op in ops if op.experts]
    return bool(routed) and not any(
        (format and format.ordered) or (axis == "columns" and totals(op.input, op.result))
        for op, format, axis in routed
    )


def with_defaults(knobs: Knobs, program: Program, target: Target, precision: Precision, variant: Variant) -> Knobs:
    sms = knobs.sms or target.sms
    weights = {weight.name: weight for weight in program.weights}
    layer = max(program.stages, key=lambda stage: stage.repeat * len(stage.phases)).phases
    products = [op for ops in layer for op in ops if isinstance(op, Product)]
    matrices = [
        (op.rows / weights[m].depth, op.columns * weights[m].column_bytes) for op in products for m in op.matrices
    ]
    slots_a_phase = sum(rows * row_bytes for rows, row_bytes in matrices) / (block.SLOT_BYTES * sms * len(layer))
    all_held = all(row_bytes <= _HELD * block.WARPS * block.STRIP_BYTES for _, row_bytes in matrices)
    routed = any(op.experts for op in products)
    int4 = any(weight.depth == 2 for weight in program.weights)
    # Here hand-overs and weights take about as long, so a shallow queue and full slots pay.
    balanced, alone = 1 <= slots_a_phase < 4 and (all_held or int4), variant.batch == 1
    held = _HELD // 2 if int4 and not balanced else _HELD  # a slot of int4 takes twice the code to multiply
    in_flight, ahead = _queue(target, slots_a_phase, balanced, alone)
    ahead = min(ahead, 1) if balanced and int4 else ahead  # which is bound by decoding, and gains from quiet hand-overs
    if any(weight.format and weight.format.lossless for weight in program.weights):  # which fill 3/4 of a slot
        in_flight, ahead = round(in_flight * 4 / 3), round(ahead * 4 / 3)
    # Several rows of 8-bit codes are bound by staging their input, so there fewer chunks are worth a shorter ring.
    has_room = precision == "fast" and target.shared_bytes >= _ROOMY_BYTES
    bytewide = any(weight.column_bytes == 1 for weight in program.weights) and not int4
    bound_by_staging = bytewide and not alone and 2 * slots_a_phase >= _LARGE_PHASE
    # On a small model a second chunk's trip for its input costs more than a slot of the ring.
    widest = max(op.columns for op in products) + block.CHUNK_STEP - 1
    whole = alone and slots_a_phase < _SMALL_PHASE and widest < _WHOLE_COLUMNS + block.CHUNK_STEP and not routed
    chunks = widest // block.CHUNK_STEP if whole else 2 * bound_by_staging
    rules = {
        "in_flight": in_flight,
        "ahead": ahead,
        "chunk": chunks * block.CHUNK_STEP if chunks and has_room else None,
        "prefetch": _PREFETCH * alone,
        "rows": 2 * block.UNIT_ROWS if balanced else block.UNIT_ROWS,
        "early": 2 if alone else 1,
        "early_attention": 9 if alone else 0,
        "held": min(held, _most_held(program, target)) if alone else 0,
    }
    knobs = replace(knobs, share=knobs.share and not alone and _can_share(program))
    knobs = knobs if routed and target.bulk_copies and not knobs.share else replace(knobs, prefetch=0)
    return replace(knobs, **{name: value for name, value in rules.items() if getattr(knobs, name) is None})  # type: ignore[arg-type]
