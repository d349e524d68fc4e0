"""Choose how attention shares its reads among query heads, and spread a long past over the SMs."""

from dataclasses import replace

from megac.ir import block
from megac.ir.graph import ITEM_BYTES, DType, Heads
from megac.ir.ops import Attention, Op, Scan, Split
from megac.schedule.knobs import Knobs
from megac.schedule.roll import Phases

_UNSPLIT_SLOTS = 8  # of keys and values: one SM reads this many in less time than a further hand-over takes
_MERGED_BYTES = 72 << 10  # of parts, that one SM merges without holding up the rest


def split_attention(body: Phases, knobs: Knobs, sms: int, batch: int, max_context: int, dtype: DType) -> Phases:
    """Put a phase of scans before each phase whose attention can have a long past."""
    phases: Phases = []
    for ops in body:
        scans: list[Op] = []
        rest = list(ops)
        share = sms // max(1, sum(isinstance(op, Attention) for op in ops))
        for place, op in enumerate(ops):
            if isinstance(op, Attention):
                split = _split(op.shape, knobs, share, batch, dtype)
                longest = max(op.shape_in(layer).past(max_context - 1) for layer in range(len(op.windows) or 1))
                split = replace(split, most=split.count(longest))
                if split.most * batch > 1:
                    names, together = (op.cache, f"{op.cache}:parts"), _sharing(op.shape, block.MAX_TOGETHER)
                    scans.append(
                        Scan(f"{op.label}:scan", op.query, op.shape, *names, op.windows, together, batch, split)
                    )
                    op = replace(op, parts=names[1])
                rest[place] = replace(op, together=_together(op.shape, knobs, batch, split.most))
        phases += [scans, rest] if scans else [rest]
    return phases


def _split(shape: Heads, knobs: Knobs, sms: int, batch: int, dtype: DType) -> Split:
    """A batch always splits, or one SM would read for each sequence in turn."""
    strips = -(-shape.head_size * ITEM_BYTES[dtype] // block.STRIP_BYTES)
    a_slot = max(1, block.SLOT_BYTES // (2 * strips * block.STRIP_BYTES * block.KV_ROWS)) * block.KV_ROWS
    above = _UNSPLIT_SLOTS * a_slot * (batch == 1) if knobs.split_above is None else knobs.split_above
    return Split(above, knobs.split_step or a_slot, knobs.splits or max(1, sms // (shape.kv_heads * batch)))


def _sharing(shape: Heads, most: int) -> int:
    """The fewest query heads at a time that take a KV head's in as few reads as `most` at a time do."""
    group = shape.heads // shape.kv_heads
    return -(-group // -(-group // most))


def _together(shape: Heads, knobs: Knobs, batch: int, parts: int) -> int:
    merged = _MERGED_BYTES // (8 * shape.head_size * max(1, parts))
    return _sharing(shape, knobs.together or (max(1, min(merged, block.MAX_TOGETHER)) if batch == 1 else 1))
