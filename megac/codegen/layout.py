"""The order of the address and tensor-map arrays that the runtime passes to the kernel."""

from itertools import accumulate
from math import gcd

from megac.ir import block, cost
from megac.ir.expr import loads, totals
from megac.ir.graph import Format, Parameter
from megac.ir.ops import Product
from megac.ir.schedule import Schedule, Weight

_REGISTERS = 120  # of a thread, that held slots and the input can have between them
_LEAST_BOX = 4  # strips. With fewer in a copy, the producer cannot issue them as fast as memory serves them.


class Layout:
    """Addresses are those of the vector weights, pass by pass, then of the coded matrices, then of the tables.

    A coded matrix has those of its scales, and then those of its order or of its lossless records, which need no map.
    One spare word and the table of megac/runtime/prefetch.py follow them.
    """

    def __init__(self, schedule: Schedule) -> None:
        self.weights = {weight.name: weight for weight in schedule.weights}
        multiplied = {name for _, op in schedule.ops() if isinstance(op, Product) for name in op.matrices}
        self.vectors = [self.weights[name] for name in block.vectors(schedule)]
        self.matrices = [w for w in schedule.weights if w.name in multiplied and not (w.format and w.format.lossless)]
        self.quantised = [weight for weight in schedule.weights if weight.format]
        self.vector_slots, end = _slots(self.vectors + self.quantised)
        self.with_second = [weight for weight in self.quantised if weight.format and weight.format.addresses == 2]
        self.second_slots, end = _slots(self.with_second, end)
        self.map_slots, self.maps = _slots(self.matrices)
        *starts, self.addresses = accumulate((len(table.sources()) for table in schedule.tables), initial=end)
        self.table_slots = {table.name: start for table, start in zip(schedule.tables, starts, strict=True)}
        # A sequence's caches lie one after another, each at this many bytes for each position of capacity.
        offsets = accumulate(map(cost.position_bytes, schedule.caches), initial=0)
        self.cache_offsets = dict(zip((cache.name for cache in schedule.caches), offsets, strict=False))


def box_strips(shape: tuple[int, ...], item_bytes: int, format: Format | None) -> int:
    """How many strips of a matrix one copy takes. With experts, it divides a slot's, so that none straddles two."""
    strips, ragged = divmod(shape[-1] * item_bytes, block.STRIP_BYTES)
    if ragged or (format and format.lossless):
        return 1
    if len(shape) < 3:
        return min(block.WARPS, strips)
    unpadded_scales = format and block.scaled_strips(format, shape[-1]) == strips
    if (whole := gcd(block.WARPS, strips)) >= _LEAST_BOX or unpadded_scales:
        return whole
    return next((box for box in (block.WARPS, _LEAST_BOX) if -strips % box <= strips / block.WARPS), whole)


def padded_columns(weight: Weight) -> int:
    """Of an expert, as the kernel takes it. Where a box reaches past a row's end it gets zeros, and reads nothing."""
    box = box_strips(weight.shape, weight.column_bytes, weight.format)
    return weight.shape[-1] + -weight.shape[-1] % (box * block.STRIP_BYTES // weight.column_bytes) * (box > 1)


def held_slots(schedule: Schedule, op: Product, rows: int, weight: Weight) -> int:
    """How many slots of a task of up to `rows` rows fit the ring, and the registers that its `held` grants.

    They are whole tiles, or else the start of the first.
    """
    if op.experts or op.picks or block.chunk_columns(schedule, op) < op.columns:
        return 0
    unit, item = block.unit_rows(weight), weight.column_bytes
    units, slots = -(-rows // unit) * len(op.matrices), -(-op.columns * item // (block.WARPS * block.STRIP_BYTES))
    registers = (1 if units == 1 and item < 4 else 2) * (8 + block.strip_words(weight) * weight.depth)  # a slot
    ring = schedule.ring
    most = min(16 * ring.held // registers, ring.slots)
    if most >= slots:
        return slots * min(-(-units // 2), most // slots, ring.round_dots // (2 * unit))
    # A long tile has a long input, whose operands need registers too. With 4 bits, a loop decodes faster.
    operands = sum(4 if load.space == "buffer" else 2 for load in loads(op.input, *totals(op.result)))
    spare = _REGISTERS - operands * block.chunk_columns(schedule, op) // block.CHUNK_STEP
    return max(0, min(most, spare // registers)) * (weight.depth == 1)


def weight_type(known: Weight | Parameter) -> str:
    if not known.format:
        return known.dtype
    if (format := known.format).lossless:
        return "Lossless"
    kind = {"int4": "int4_pairs"}.get(format.codes, format.codes)
    return f"Coded<{kind}, {format.group}, {str(format.zeros).lower()}, {str(format.ordered).lower()}>"


def _slots(weights: list[Weight], start: int = 0) -> tuple[dict[str, int], int]:
    *starts, end = accumulate((len(weight.tensors) for weight in weights), initial=start)
    return {weight.name: start for weight, start in zip(weights, starts, strict=True)}, end
