"""The order of the address and tensor-map arrays that the runtime passes to the kernel."""

from itertools import accumulate
from math import gcd

from megac.ir import block, cost
from megac.ir.ops import Product
from megac.ir.schedule import Schedule, Weight


class Layout:
    """Addresses are those of the vector weights, pass by pass, then of the tables."""

    def __init__(self, schedule: Schedule) -> None:
        self.weights = {weight.name: weight for weight in schedule.weights}
        multiplied = {name for _, op in schedule.ops() if isinstance(op, Product) for name in op.matrices}
        self.vectors = [self.weights[name] for name in block.vectors(schedule)]
        self.matrices = [weight for weight in schedule.weights if weight.name in multiplied]
        self.vector_slots, end = _slots(self.vectors)
        self.map_slots, self.maps = _slots(self.matrices)
        *starts, self.addresses = accumulate((len(table.sources()) for table in schedule.tables), initial=end)
        self.table_slots = {table.name: start for table, start in zip(schedule.tables, starts, strict=True)}
        # A sequence's caches lie one after another, each at this many bytes for each position of capacity.
        offsets = accumulate(map(cost.position_bytes, schedule.caches), initial=0)
        self.cache_offsets = dict(zip((cache.name for cache in schedule.caches), offsets, strict=False))


def box_strips(shape: tuple[int, ...], item_bytes: int) -> int:
    """How many strips of a matrix one copy takes. With experts, no copy may reach past a row's end."""
    strips, ragged = divmod(shape[-1] * item_bytes, block.STRIP_BYTES)
    return 1 if ragged else gcd(block.WARPS, strips) if len(shape) == 3 else min(block.WARPS, strips)


def held_tiles(schedule: Schedule, op: Product, rows: int, item_bytes: int) -> int:
    """How many tiles of a task of up to `rows` rows fit the ring, and the registers that its `held` grants."""
    if op.experts or op.picks or block.chunk_columns(schedule, op) < op.columns:
        return 0
    units, slots = (
        -(-rows // block.UNIT_ROWS) * len(op.matrices),
        -(-op.columns * item_bytes // (block.WARPS * block.STRIP_BYTES)),
    )
    halves = slots * (1 if (units, item_bytes) == (1, 2) else 2)
    return min(-(-units // 2), 2 * schedule.ring.held // halves, schedule.ring.slots // slots)


def _slots(weights: list[Weight]) -> tuple[dict[str, int], int]:
    *starts, end = accumulate((len(weight.tensors) for weight in weights), initial=0)
    return {weight.name: start for weight, start in zip(weights, starts, strict=True)}, end
