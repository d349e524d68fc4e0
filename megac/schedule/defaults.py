"""The knobs that the tuner keeps choosing, as rules. Those for attention are in split.py."""

from dataclasses import dataclass, replace

from megac.ir import block
from megac.ir.ops import Product
from megac.ir.schedule import Precision
from megac.ir.target import Target
from megac.schedule.knobs import Knobs, Variant
from megac.schedule.roll import Program

_HELD = 6  # slots
_SMALL_PHASE, _LARGE_PHASE = 8, 16  # slots for each SM
_WHOLE_COLUMNS = 8192  # the most that are staged at once
_PREFETCH = 4  # KB
_ROOMY_BYTES = 200 << 10  # of shared memory


@dataclass(frozen=True)
class _Layer:
    """What the rules know of a model."""

    slots_a_phase: float  # of weights, for each SM
    widest: int  # input
    routed: bool
    int4: bool
    bytewide: bool  # its codes have 8 bits
    lossless: bool
    balanced: bool  # hand-overs and weights take about as long, so a shallow queue and full slots pay


def _layer(program: Program, sms: int) -> _Layer:
    weights = {weight.name: weight for weight in program.weights}
    phases = max(program.stages, key=lambda stage: stage.repeat * len(stage.phases)).phases
    products = [op for ops in phases for op in ops if isinstance(op, Product)]
    matrices = [
        (op.rows / weights[m].depth, op.columns * weights[m].column_bytes) for op in products for m in op.matrices
    ]
    slots_a_phase = sum(rows * row_bytes for rows, row_bytes in matrices) / (block.SLOT_BYTES * sms * len(phases))
    all_held = all(row_bytes <= _HELD * block.WARPS * block.STRIP_BYTES for _, row_bytes in matrices)
    int4 = any(weight.depth == 2 for weight in program.weights)
    return _Layer(
        slots_a_phase,
        widest=max((op.columns for op in products), default=0),
        routed=any(op.experts for op in products),
        int4=int4,
        bytewide=any(weight.column_bytes == 1 for weight in program.weights) and not int4,
        lossless=any(weight.format and weight.format.lossless for weight in program.weights),
        balanced=1 <= slots_a_phase < 4 and (all_held or int4),
    )


def _held(program: Program, layer: _Layer, target: Target) -> int:
    """With more slots, registers spill for some of the benchmark's shapes."""
    if not any(weight.format for weight in program.weights):
        return _HELD if target.bulk_copies else 4
    if target.arch != 90 or not target.bulk_copies:
        return 0
    return _HELD // 2 if layer.int4 and not layer.balanced else _HELD  # int4 takes twice the code to multiply


def _queue(layer: _Layer, target: Target, rows: int) -> tuple[int, int]:
    """`in_flight` and `ahead`. With bulk copies and enough to read, SMs that read ahead yield to those that lag.

    Where decoding or staging bounds a step, they yield more: all that is in flight slows the hand-overs.
    """
    if not target.bulk_copies or layer.slots_a_phase < 1:
        return 3 if rows == 1 and not layer.balanced else 2, 0
    if layer.slots_a_phase >= _LARGE_PHASE and (rows == 1 or layer.routed or not layer.bytewide):
        return 6 if rows == 1 else 4, 2
    if rows > 1:
        return 2, int(not layer.routed)
    if layer.int4 and not layer.routed:
        return (4, 1) if layer.balanced else (3, 2)
    return 4, 2


def _chunk(layer: _Layer, rows: int) -> int | None:
    """Each chunk is a trip for its input. For these, fewer trips are worth a shorter ring."""
    if rows == 1 and layer.slots_a_phase < _SMALL_PHASE and layer.widest <= _WHOLE_COLUMNS and not layer.routed:
        return -(-layer.widest // block.CHUNK_STEP) * block.CHUNK_STEP
    return 2 * block.CHUNK_STEP if rows > 1 and layer.bytewide and layer.slots_a_phase >= _SMALL_PHASE else None


def with_defaults(knobs: Knobs, program: Program, target: Target, precision: Precision, variant: Variant) -> Knobs:
    layer, alone = _layer(program, knobs.sms or target.sms), variant.batch == 1
    in_flight, ahead = _queue(layer, target, variant.batch)
    # Lossless weights fill 3/4 of a slot. Several rows of a large phase are bound by staging, and lose by more slots.
    if layer.lossless and (alone or layer.slots_a_phase < _LARGE_PHASE):
        in_flight, ahead = round(in_flight * 4 / 3), round(ahead * 4 / 3)
    has_room = precision == "fast" and target.shared_bytes >= _ROOMY_BYTES
    rules = {
        "in_flight": in_flight,
        "ahead": ahead,
        "chunk": _chunk(layer, variant.batch) if has_room else None,
        "prefetch": _PREFETCH * alone,
        "rows": 2 * block.UNIT_ROWS if layer.balanced else block.UNIT_ROWS,
        "early": 2 if alone else 1,
        "early_attention": 9 if alone else 0,
        "held": _held(program, layer, target) if alone else 0,
    }
    knobs = replace(knobs, **{name: value for name, value in rules.items() if getattr(knobs, name) is None})  # type: ignore[arg-type]
    weights, ops = {w.name: w for w in program.weights}, (op for s in program.stages for ops in s.phases for op in ops)
    routed = [op for op in ops if isinstance(op, Product) and op.experts]
    faults = [fault for op in routed for fault in block.sharing_faults(op, weights[op.matrices[0]], variant.batch)]
    share = knobs.share and bool(routed) and not faults
    prefetches = routed and target.bulk_copies and not share  # only a producer that reads routes polls for them
    return replace(knobs, share=share, prefetch=knobs.prefetch if prefetches else 0)
