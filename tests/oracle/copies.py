"""The copies that an SM's producer makes for a product or of a cache, cut up as the kernel cuts them."""

from math import gcd, prod

from tests.oracle.failure import require

WARPS, UNIT_ROWS, STRIP_BYTES, SLOT_BYTES, KV_ROWS = 8, 8, 128, 16384, 16
PIECE_BYTES = 16  # of a strip. A row of a tensor map is whole pieces, and so is a group of codes.
RECORD_COLUMNS = 128  # of lossless codes, which are copied in whole records of a unit's rows


def slots_filled(op, task, weights):
    """The fewest ring slots that a task takes: with experts, those of a step in which one row is live."""
    first = weights[op.matrices[0]]
    tile_rows, slot_columns = 2 * _unit(first) // len(op.matrices), WARPS * _strip(first)
    return len(range(task.start, task.stop, tile_rows)) * len(range(0, op.columns, slot_columns))


def scale_bytes(weight):
    """Beside each slot: the words of each row's scales, in each strip of its two units."""
    if _codes(weight) in (None, "lossless"):
        return 0
    return 4 * max(1, _strip_groups(weight) // _word_groups(weight)) * _unit(weight) * WARPS * 2


def past_slots(cache, positions):
    """The ring slots that one read of so many positions takes: each tile's keys, and then its values."""
    strips = -(-cache.head_size // _strip(cache))
    if cache.sides == 1 or cache.head_size > 256:  # a tile's boxes fill one slot after another
        tile, blocks = _wide_tile(strips), -(-positions // KV_ROWS)
        return cache.sides * sum(-(-min(tile, blocks - first) * strips // WARPS) for first in range(0, blocks, tile))
    return 2 * len(range(0, positions, max(1, SLOT_BYTES // (KV_ROWS * STRIP_BYTES * strips)) * KV_ROWS))


def _wide_tile(strips):
    return max(1, min(4, 3 * WARPS // strips))


def wide_slots(op, schedule):
    """Those that a whole tile of a wide head's keys takes."""
    strips = max((-(-op.shape.head_size // _strip(cache)) for cache in schedule.caches), default=1)
    return -(-_wide_tile(strips) * strips // WARPS)


def check_cache(op, cache):
    """Appends find a row by the op's head size, and copies by the cache's."""
    require(op.shape.head_size == cache.head_size, "bounds", f"{op.label} misreads the map of {cache.name}")
    _check_alignment(cache, cache.head_size)


def experts_held(op, weights):
    return min(weights[name].shape[0] for name in op.matrices)


def check_copies(op, task, weights, passes):
    """Every element that the task multiplies is the one that the op means. The rest of a copy may be anything."""
    first_rows = op.first_rows or (0,) * len(op.matrices)
    require(len(first_rows) == len(op.matrices), "undefined", f"a matrix of {op.label} has no first row")
    for name in op.matrices:
        require(name in weights, "undefined", f"there is no weight {name}")
        require(passes <= len(weights[name].tensors), "bounds", f"a pass lacks its {name}")
    kinds = {(weights[name].format or weights[name].dtype) for name in op.matrices}
    require(len(kinds) == 1, "miscoded", f"{op.label} reads both its matrices as the first is stored")
    rows, columns = _reach_in_an_expert(op, task, weights) if op.experts else (task.stop, op.columns)
    for name, first in zip(op.matrices, first_rows, strict=True):
        shape, strip = weights[name].shape, _strip(weights[name])
        height = shape[1] if op.experts else prod(shape[:-1])
        lowest = 0 if op.experts else task.start
        fits = first + lowest >= 0 and first + rows <= height and columns <= shape[-1]
        require(fits, "bounds", f"{op.label} multiplies outside {name}")
        if weights[name].format:
            _check_format(op, weights[name])
            _check_codes(op, task, weights[name], first, weights[op.matrices[0]].shape[-1])
        if weights[name].packed:
            whole = len(shape) == 2 and shape[0] % UNIT_ROWS == 0 and shape[1] % strip == 0
            require(whole, "bounds", f"{name} is not whole units by whole strips, so it cannot be packed")
            aligned = task.start >= task.stop or (first + task.start) % UNIT_ROWS == 0
            require(aligned and op.columns == shape[1], "bounds", f"{op.label} misses the units of packed {name}")
        if _codes(weights[name]) == "lossless":  # it has no map
            require(op.columns % 4 == 0, "bounds", f"{op.label} stages columns past its last")
        else:
            _check_map(op, task, weights[name])


def _check_map(op, task, weight):
    """The weight's width decides the sides and the box of its map. The op's decides what a copy names and expects."""
    strip, width = _strip(weight), weight.shape[-1]
    require(bool(width % strip) == bool(op.columns % strip), "bounds", f"{op.label} misreads the map of {weight.name}")
    _check_alignment(weight, width)
    if task.start < task.stop and not op.experts and not width % strip:
        same_box = min(WARPS, width // strip) == min(WARPS, op.columns // strip)
        require(same_box, "ring", f"a slot of {op.label} gets more bytes than it expects")


def _check_format(op, weight):
    """The kernel heeds every field of the format."""
    name, form = weight.name, weight.format
    require(not weight.packed, "miscoded", f"{name} has no codes to pack")
    require(not form.zeros or form.codes in ("int8", "int4"), "miscoded", f"{op.label} ignores the zeros of {name}")
    if form.codes == "lossless":
        require(not (form.group or form.ordered), "miscoded", f"{op.label} ignores the groups of {name}")
        return
    whole_pieces = form.group > 0 and form.group % PIECE_BYTES == 0 and STRIP_BYTES % form.group == 0
    require(whole_pieces or not form.group, "miscoded", f"the groups of {name} do not divide a strip")
    whole_words = _strip_groups(weight) % _word_groups(weight) == 0
    require(whole_words, "miscoded", f"the scales of a strip of {name} do not fill a word")


def _check_codes(op, task, weight, first_row, first_width):
    """A copy takes the scales or the records of the unit that holds its first row.

    It finds that unit by the width of the op's first matrix.
    """
    name, form, unit, width = weight.name, weight.format, _unit(weight), weight.shape[-1]
    if task.start >= task.stop:
        return
    rows = _share(op)[0] if op.experts else task.stop
    experts = range(weight.shape[0] if op.experts else 1)
    starts = {
        k * weight.shape[-2] + first_row + row % rows for k in experts for row in range(task.start, task.stop, unit)
    }
    require(not any(row % unit for row in starts), "miscoded", f"{op.label} takes other rows' codes from {name}")
    if form.group or form.codes == "lossless":
        step = {"lossless": RECORD_COLUMNS, "mxfp4": WARPS * STRIP_BYTES}.get(form.codes, STRIP_BYTES)
        same_stride = -(-first_width // step) == -(-width // step)
        require(same_stride, "miscoded", f"{op.label} takes other columns' codes from {name}")
    if form.ordered:  # A matrix or an expert has one order, which gives each of its columns a place among all of them.
        columns = _share(op)[1] if op.experts else op.columns
        require(columns <= width, "bounds", f"{op.label} loads past the end of the order of {name}")
        require(columns == width, "miscoded", f"{op.label} leaves places in the order of {name} unfilled")


def _check_alignment(stored, columns):
    row_bytes = columns * STRIP_BYTES // _strip(stored)
    require(row_bytes % PIECE_BYTES == 0, "bounds", f"{stored.name} has misaligned rows")


def _codes(stored):
    return stored.format.codes if getattr(stored, "format", None) else None


def _strip(stored):
    """The columns in a strip of a weight or a cache.

    A byte holds one column's code, or with 4 bits two rows'. Lossless codes are multiplied as the bf16 that they give.
    """
    if codes := _codes(stored):
        return STRIP_BYTES // (2 if codes == "lossless" else 1)
    return STRIP_BYTES // (4 if stored.dtype == "float32" else 2)


def _unit(weight):
    """The rows in one copy."""
    return UNIT_ROWS * (2 if _codes(weight) in ("int4", "mxfp4") else 1)


def _strip_groups(weight):
    return STRIP_BYTES // (weight.format.group or STRIP_BYTES)


def _word_groups(weight):
    """Those whose scales share a word."""
    return 4 if _codes(weight) == "mxfp4" else 1


def _share(op):
    """The rows and columns that each expert gives."""
    count = op.experts.count
    return (op.rows // count, op.columns) if op.experts.axis == "rows" else (op.rows, op.columns // count)


def _reach_in_an_expert(op, task, weights):
    """How many rows and columns of one expert the task needs. A copy takes the expert of its first element."""
    first, count = weights[op.matrices[0]], op.experts.count
    for shape in (weights[name].shape for name in op.matrices):
        require(len(shape) == 3 and shape[1] == first.shape[1], "bounds", f"{op.label} finds no experts in a weight")
    part_rows, part_columns = _share(op)
    require(part_rows > 0 and part_columns > 0, "undefined", f"an expert gives nothing to {op.label}")
    if task.start >= task.stop:
        return 0, 0
    last = (task.stop - 1) // part_rows + (op.columns - 1) // part_columns
    require(last < count, "bounds", f"{op.label} needs more experts than it chooses")
    rows = _reach(op, task.start, task.stop, _unit(first), part_rows)
    if _codes(first) == "lossless":  # a copy ends with its expert's last record, and the next starts a record later
        return rows, _reach(op, 0, op.columns, RECORD_COLUMNS, part_columns)
    strip = _strip(first)
    box = 1 if first.shape[-1] % strip else gcd(WARPS, first.shape[-1] // strip)
    columns = _reach(op, 0, op.columns, box * strip, part_columns)
    require(-(-op.columns // strip) % box == 0, "ring", f"a slot of {op.label} gets more bytes than it expects")
    return rows, columns


def _reach(op, start, stop, step, part):
    ends = [first % part + min(step, stop - first) for first in range(start, stop, step)]
    require(max(ends) <= part, "straddle", f"a copy of {op.label} runs from one expert into the next")
    return max(ends)
