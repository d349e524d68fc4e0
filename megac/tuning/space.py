"""The settings that a search tries."""

from typing import Any

from megac.compiler.settings import DEFAULTS, KNOBS
from megac.ir import block
from megac.ir.ops import Attention, Product
from megac.ir.schedule import Schedule

Space = dict[str, list[Any]]


def space_of(default: Schedule, may_pack: bool) -> Space:
    """The values that a search tries, likeliest first. Each list also holds the default, which may be None."""
    ops, ring, sms = [op for _, op in default.ops()], default.ring, default.sms
    widest = max(op.columns for op in ops if isinstance(op, Product))
    groups = {op.shape.heads // op.shape.kv_heads for op in ops if isinstance(op, Attention)}
    chunks = {-(-widest // (n * block.CHUNK_STEP)) * block.CHUNK_STEP for n in (1, 2, 3, 4)}
    values: Space = {
        "in_flight": [2, 3, 4, 6],
        "ahead": [2, 0, 3, 1],
        "rows": [16, 8, 32],
        "early": [2, 1, 0, 4],
        "early_attention": [9, 1, 0],
        "together": [n for n in range(1, block.MAX_TOGETHER + 1) if any(group % n == 0 for group in groups)],
        "held": [8, 6, 4, 0],
        "slots": [ring.slots - 2, ring.slots * 2 // 3],
        "sms": [sms // 16 * 16, sms * 3 // 4, sms // 2],
        "chunk": sorted(chunk for chunk in chunks if chunk * default.batch <= 8192),
    }
    if split_kvs := list(default.split_kvs().values()):
        split = max((split_kv.split for split_kv in split_kvs), key=lambda split: split.most)
        values["split_above"] = [0, split.above // 2, 2 * split.above or 256]
        values["split_step"] = [split.step // 2, split.step // 4, 2 * split.step]
        values["splits"] = [sms // (split_kvs[0].shape.kv_heads * default.batch), -(-split.most // 2)]
        values["bundle"] = [1] * (default.batch > 1)
    routed = any(isinstance(op, Product) and op.experts for op in ops)
    values["prefetch"] = [4, 3, 6, 0] * (routed and default.target.bulk_copies and not ring.share)
    idle = {"packed": not may_pack, "share": not ring.share}
    space = {}
    for name, (_, allowed) in KNOBS.items():
        found = [value for value in values.get(name, []) if value in allowed] if allowed else [not DEFAULTS[name]]
        space[name] = list(dict.fromkeys([DEFAULTS[name], *found * (not idle.get(name))]))
    return space
