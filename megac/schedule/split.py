"""Choose how attention shares its reads among query heads, and spread a long past over the SMs."""

from dataclasses import dataclass, replace

from megac.ir import block
from megac.ir.graph import DType, Heads
from megac.ir.ops import Attention, Op, Split, SplitKV
from megac.schedule.knobs import Knobs
from megac.schedule.roll import Phases

_UNSPLIT_SLOTS = 8  # of keys and values: one SM reads this many in less time than a further hand-over takes
_SPLIT_SLOTS = 4  # smaller splits save less than merging them costs
_MERGED_BYTES = 72 << 10  # of partials, that one SM merges without holding up the rest
_BUNDLED_NUMBERS = 4096  # of the queries that share a read: the sweep of more spills from the registers


@dataclass(frozen=True)
class Splitter:
    knobs: Knobs
    sms: int
    batch: int
    max_context: int
    dtype: DType  # of the caches
    shared_bytes: int

    def split(self, ops: list[Op]) -> Phases:
        """A phase; and before it one of split-KV ops, if its attention can have a long past."""
        split_kvs: list[Op] = []
        rest = list(ops)
        for place, op in enumerate(ops):
            if isinstance(op, Attention):
                rest[place], split_kv = self._attention(op, self.sms // sum(isinstance(o, Attention) for o in ops))
                split_kvs += [split_kv] if split_kv else []
        return [split_kvs, rest] if split_kvs else [rest]

    def _attention(self, op: Attention, sms: int) -> tuple[Attention, SplitKV | None]:
        knobs, shape, alone = self.knobs, op.shape, self.batch == 1
        a_slot = max(1, block.tile_blocks(shape, self.dtype) // (1 if shape.latent else 2)) * block.KV_ROWS
        # A batch always splits, or one SM would read for each row in turn.
        above = _UNSPLIT_SLOTS * a_slot * alone if knobs.split_above is None else knobs.split_above
        merged = _MERGED_BYTES * shape.kv_heads // (8 * shape.head_size * sms)
        room = self._room_for(op)
        together = _sharing(shape, knobs.together or (min(merged, room) if alone else 1))
        # The SMs that merge take no part if they are few: they prepare the current position meanwhile.
        mergers = shape.heads // together
        splitters = sms - mergers if alone and 4 * mergers <= sms else sms
        group, partials = shape.heads // shape.kv_heads, f"{op.cache}:partials"
        # A wide head's partials are large. So heads that cannot share a read go to other SMs, and make fewer splits.
        items = group // _sharing(shape, room) if alone and block.is_wide(shape) else 1
        most = knobs.splits or max(1, splitters // (shape.kv_heads * items * self.batch))
        split = Split(above, knobs.split_step or a_slot * (_SPLIT_SLOTS if alone else 1), most)
        longest = max(op.shape_in(layer).past(self.max_context - 1) for layer in range(len(op.windows) or 1))
        split, op = replace(split, most=split.count(longest)), replace(op, together=together)
        if split.most * self.batch <= 1:
            return op, None
        evenly = -(-group // max(items, -(-group // room)))
        # Queries beyond a warp's eight cost more than they save, up to several thousand positions.
        bundle = min(max(2, block.MAX_TOGETHER // group), _BUNDLED_NUMBERS // (group * max(32, shape.head_size)))
        bundle = 1 if block.is_wide(shape) else min(self.batch, knobs.bundle or max(1, bundle))
        label = f"{op.label}:split_kv"
        split_kv = SplitKV(
            label, op.query, shape, op.cache, partials, op.windows, evenly, self.batch, split, bundle, op.layers, items
        )
        if not knobs.bundle and block.attention_bytes(split_kv, self.batch, self.dtype) > self.shared_bytes // 3:
            split_kv = replace(split_kv, bundle=1)  # the ring needs the room more
        return replace(op, partials=partials), split_kv

    def _room_for(self, op: Attention) -> int:
        """How many query heads can attend together, and leave half of the shared memory to the ring."""
        counts = range(2, block.MAX_TOGETHER + 1)
        needs = (block.attention_bytes(replace(op, together=n), 1, self.dtype) for n in counts)
        return 1 + sum(need <= self.shared_bytes // 2 for need in needs)


def _sharing(shape: Heads, most: int) -> int:
    """It divides the query heads of a KV head, so that no task needs two."""
    return max(n for n in range(1, max(1, most) + 1) if shape.heads // shape.kv_heads % n == 0)
