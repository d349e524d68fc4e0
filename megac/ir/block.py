"""The fixed geometry of a thread block, and the shared memory that a schedule needs.

The kernel takes these constants from here and asserts, when it compiles, that its layout fits.
A stored schedule may have no byte to spare, so what a given schedule needs must never grow.
"""

from collections.abc import Iterator

from megac.ir.expr import totals
from megac.ir.graph import ITEM_BYTES, Axis, DType, Format, Heads
from megac.ir.ops import (
    TILE_COLUMNS,
    Attention,
    Choose,
    Convolution,
    Op,
    Product,
    Recurrence,
    Recurrent,
    Sample,
    SplitKV,
    buffers_read,
    exchange_of,
    extent,
    operands,
)
from megac.ir.schedule import Schedule, Weight

WARPS = 8  # that compute; one more streams the weights, and another keeps the time
THREADS = 32 * (WARPS + 2)
UNIT_ROWS = 8  # rows of a matrix in one copy; a ring slot holds two such units
STRIP_BYTES = 128  # the part of a row that one warp multiplies at a time
SLOT_BYTES = 2 * UNIT_ROWS * WARPS * STRIP_BYTES
ROUND_DOTS = (128, 64, 32)  # the sizes of a round
CHUNK_STEP = 1024  # columns that the block stages with one load a thread
MAX_CHUNK = 16384  # the staged columns pass through registers
KV_ROWS = 16  # positions in one copy of keys or values, and in one warp's product with them
MAX_HELD = 8  # slots of weights in registers
MAX_PREFETCH = 16  # KB at a time
MAX_TOGETHER = 8  # query heads in that product
GROUPS = (0, 16, 32, 64, 128)  # columns that share a scale: a row, or a part of a strip
RECORD_COLUMNS = 128  # of a unit, in one record of lossless codes
RECORD_BYTES = 16 + UNIT_ROWS * RECORD_COLUMNS * 3 // 2  # megac/quantise/lossless.py draws it
WARP_HEAD_SIZE = 256  # the most that one warp sweeps. The warps share the dimensions of a *wide* head.
WIDE_SLOTS = 3  # of the ring, that hold a wide head's keys or values at a time
WIDE_BLOCKS = 4  # the most blocks of positions in those
MAX_HEAD_SIZE = 768  # in fp32, one block of such a head fills those slots
MAX_TAPS = 8  # of a convolution
MAX_KEY_SIZE = 256  # of a recurrence, whose tile lies in registers
MAX_SKIPPING = 64  # passes of a stage whose phases skip some: each is a bit of a mask
MAX_SCORES = 1024  # of a route: a warp holds them in registers
MAX_CHOSEN = 32  # experts: a lane publishes each
MAX_WAITS = 32  # of one task: a warp polls them together
ROW_ALIGNMENT = 16  # bytes; tensor maps and vector loads need it
BATCHES = (1, 2, 4, 8)  # rows that a kernel takes in one step
MAX_RANKS = 8  # GPUs in tensor parallel: a launch names each one's inbox
SAMPLE_LIST = 1536  # tokens that the sampler can hold in shared memory
LOGGED = max(BATCHES)  # positions of a run, any of which the next step may take back from a recurrent state
MAX_STEPS = 8192  # of one launch
MAX_COUNT = 2**31 - 1


def parts(schedule: Schedule) -> int:
    """Into how many 16-bit numbers an fp32 activation is split for the tensor cores."""
    return 3 if schedule.precision == "exact" else 2


def shared_axis(share: bool, op: Op) -> Axis | None:
    """That of an op's experts, if the step's rows share them.

    With "rows", the routes decide which task computes which element, so each may compute any.
    """
    return op.experts.axis if share and isinstance(op, Product) and op.experts else None


def sharing_faults(op: Product, weight: Weight, batch: int) -> Iterator[str]:
    """Why the step's rows cannot share an op's experts.

    Along "columns" the input is staged in no fixed order, and along "rows" any task may write any word.
    """
    axis = shared_axis(True, op)
    totalled = axis == "columns" and totals(op.input, op.result)
    if batch == 1 or weight.shape[0] > MAX_SCORES or totalled or (weight.format and weight.format.ordered):
        yield "cannot share its experts: there is one row, or they are too many, ordered or totalled"
    if axis == "rows" and op.output in buffers_read(op):
        yield "shares its experts' rows, and so may not read its own output"


def chunk_columns(schedule: Schedule, op: Product) -> int:
    """How many columns of a product's input are staged at a time.

    One row's norm is quickest whole. So is an input in activation order, since each chunk must read all of that.
    """
    steps = -(-(op.expert_shape()[1] if schedule.ring.share else op.columns) // CHUNK_STEP)
    if schedule.batch == 1 and any(w.format and w.format.ordered and w.name in op.matrices for w in schedule.weights):
        return -(-steps // -(-op.columns // MAX_CHUNK)) * CHUNK_STEP
    at_once = totals(op.input, op.result) and schedule.batch == 1 and steps * CHUNK_STEP <= MAX_CHUNK
    return steps * CHUNK_STEP if at_once else min(steps * CHUNK_STEP, schedule.ring.chunk)


def is_wide(shape: Heads) -> bool:
    return shape.head_size > WARP_HEAD_SIZE or bool(shape.latent)


def tile_blocks(shape: Heads, dtype: DType) -> int:
    """How many blocks of KV_ROWS positions a sweep takes from the ring at a time."""
    strips, boxes = -(-shape.head_size * ITEM_BYTES[dtype] // STRIP_BYTES), SLOT_BYTES // (KV_ROWS * STRIP_BYTES)
    return min(WIDE_BLOCKS, WIDE_SLOTS * boxes // strips) if is_wide(shape) else boxes // strips


def attention_bytes(op: Attention | SplitKV, batch: int, dtype: DType) -> int:
    """As `Scratch` in sweep.cuh: the queries in parts, each warp's results, and two sets of sums over heads."""
    size, item = op.shape.head_size, ITEM_BYTES[dtype]
    query, result = (2 + (item == 4)) * 2 * (-(-size // 16) * 16 + 8), 4 * WARPS * (size + 4)
    sums, results = 2 * 4 * WARPS * (op.together + 2), op.together * result
    if is_wide(op.shape):  # the warps have one result together, and until then exchange their shares of the scores
        results = max(results // WARPS, tile_blocks(op.shape, dtype) * (WARPS + 1) * 32 * 16)
    if isinstance(op, Attention):
        return op.together * batch * query + max(results, batch * 2 * size * item) + sums
    if op.bundle == 1:
        return op.together * query + results + sums
    return max(op.bundle * op.together * query, min(op.bundle * op.together, MAX_TOGETHER) * result)


def entry_words(op: Recurrence) -> int:
    """Of one position in a tile's log: the key, the update, the decay, the position, and two that pad."""
    return op.shape.key_size + TILE_COLUMNS + 4


def recurrent_words(op: Recurrent) -> int:
    """That one pass keeps for a sequence. megac/runtime/recurrent.py describes them."""
    if isinstance(op, Convolution):
        return -(-(op.taps + LOGGED) * op.channels // 4) * 4
    return op.shape.heads * op.shape.value_size * op.shape.key_size + extent(op) * LOGGED * entry_words(op)


def exchanged_words(op: Op, sms: int) -> int:
    """That a rank sends to each rank, for each row of the step."""
    if isinstance(op, Product) and not op.picks:
        return op.rows * len(op.matrices)
    return 2 * sms if isinstance(op, Choose) else extent(op)


def inbox_words(op: Op, schedule: Schedule) -> int:
    exchange = exchange_of(op)
    return exchange.copies * schedule.ranks * schedule.batch * exchanged_words(op, schedule.sms) if exchange else 0


def staging_bytes(schedule: Schedule) -> int:
    """Room for a product's staged input, for attention or a recurrence, or for the sampler's list."""
    dtypes = {cache.name: cache.dtype for cache in schedule.caches}
    weights = {weight.name: weight for weight in schedule.weights}
    needs = [16]
    for _, op in schedule.ops():
        if isinstance(op, Product):
            columns = chunk_columns(schedule, op)
            wide = weights[op.matrices[0]].column_bytes == 4
            rows, row = (schedule.batch, 4 * columns) if wide else (schedule.batch * parts(schedule), 2 * columns)
            needs.append(rows * (row + 16 * (rows > 1)))
        elif isinstance(op, Attention | SplitKV):
            needs.append(attention_bytes(op, schedule.batch, dtypes[op.cache]))
        elif isinstance(op, Recurrence):  # the last step's log, and this step's entries and queries
            needs.append(4 * ((LOGGED + schedule.batch) * entry_words(op) + schedule.batch * op.shape.key_size))
        elif isinstance(op, Sample):
            needs.append(4 * (2 * SAMPLE_LIST + 256 + 4 * WARPS))
    return max(needs)


def unit_rows(weight: Weight) -> int:
    return UNIT_ROWS * weight.depth


def strip_words(weight: Weight) -> int:
    """Of the scales that each row has in one strip."""
    format = weight.format
    return STRIP_BYTES // (format.word_columns or STRIP_BYTES) if format and not format.lossless else 0


def scaled_strips(format: Format, columns: int) -> int:
    """The strips of a row that have scales. MXFP4's fill whole slots, so that a copy may reach past a row's end."""
    strips = -(-columns // STRIP_BYTES)
    return strips + -strips % WARPS * (format.codes == "mxfp4")


def scale_bytes(schedule: Schedule) -> int:
    """Beside each slot of the ring."""
    return max((2 * WARPS * strip_words(weight) * unit_rows(weight) * 4 for weight in schedule.weights), default=0)


def most_totals(schedule: Schedule) -> int:
    return max([1, *(len(totals(op.input, op.result)) for _, op in schedule.ops() if isinstance(op, Product))])


def most_chosen(schedule: Schedule) -> int:
    """A block keeps this many experts' numbers for each row."""
    return max([0, *(op.experts.count for _, op in schedule.ops() if isinstance(op, Product) and op.experts)])


def vectors(schedule: Schedule) -> list[str]:
    """The weights that expressions load. Each SM keeps their addresses in shared memory."""
    loaded = {load.name for _, op in schedule.ops() for load in operands(op) if load.space in ("weight", "embedding")}
    return [weight.name for weight in schedule.weights if weight.name in loaded]


def shared_bytes(schedule: Schedule) -> int:
    named = set(vectors(schedule))
    addresses = sum(len(w.tensors) * (w.format.addresses if w.format else w.name in named) for w in schedule.weights)
    pointers = 8 * (addresses + sum(len(table.sources()) for table in schedule.tables))
    padding = 5 * (schedule.batch > 1)
    sums = 4 * WARPS * (schedule.batch * (schedule.ring.round_dots + padding + most_totals(schedule)) + 2)
    ring = schedule.ring.slots * (SLOT_BYTES + scale_bytes(schedule) + 16)
    routes = 4 * schedule.batch * most_chosen(schedule)
    # The sums and the routes have room to spare for the timekeeper's words and the list of shared experts.
    return ring + staging_bytes(schedule) + sums + pointers + routes + 16 * len(schedule.phases()) + 64
