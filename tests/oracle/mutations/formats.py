"""Mutations of how a matrix is quantised, and of the units in which its products take it."""

from dataclasses import replace

from megac.ir.ops import Product
from tests.oracle.edit import FORMATS, LOSSLESS, MXFP4, ops_of, with_op, with_weight
from tests.oracle.mutations.pick import change_op, with_edge


def _quantised(schedule, rng):
    """A product of quantised matrices, as (the phase's place, the op, one of its weights)."""
    weights = {weight.name: weight for weight in schedule.weights if weight.format}
    found = [(k, op, weights[name]) for k, op in ops_of(schedule, Product) for name in op.matrices if name in weights]
    return rng.choice(found) if found else None


def quantise_weight(schedule, rng):
    """Both matrices of a product, or only one, or any weight at all, get a format or lose it."""
    (_, op), form = rng.choice(ops_of(schedule, Product)), rng.choice((*FORMATS, None))
    for name in rng.choice((op.matrices, op.matrices, op.matrices[-1:], [rng.choice(schedule.weights).name])):
        schedule = with_weight(schedule, name, format=form)
    return schedule


def change_format(schedule, rng):
    """A product's matrices get other codes, groups, zero points or order, or are packed."""
    if not (found := _quantised(schedule, rng)):
        return schedule
    _, op, weight = found
    changes = (
        {"format": replace(weight.format, codes=rng.choice(("int8", "int4", "int4", "fp8", "mxfp4", "lossless")))},
        {"format": rng.choice((LOSSLESS, MXFP4))},
        {"format": replace(weight.format, group=rng.choice((0, 8, 16, 32, 48, 64, 256)))},
        {"format": replace(weight.format, zeros=not weight.format.zeros)},
        {"format": replace(weight.format, ordered=not weight.format.ordered)},
        {"packed": True},
    )
    change = rng.choice(changes)
    for name in op.matrices:
        schedule = with_weight(schedule, name, **change)
    return schedule


def shift_unit(schedule, rng):
    """Two tasks meet at another row. Half a unit of 4-bit codes is a whole one of the other formats."""
    if not (found := _quantised(schedule, rng)):
        return schedule
    place, op, _ = found
    phase = schedule.phases()[place]
    if not (tasks := [task for task in phase.tasks if phase.ops[task.op] is op and task.start]):
        return schedule
    right = rng.choice(tasks)
    return with_edge(schedule, place, right, max(0, right.start + rng.choice((-16, -8, -8, -4, 1, 8, 8, 16))))


def grow_codes(schedule, rng):
    """The matrices gain rows, which the product may skip, or gain columns, which it may take."""
    if not (found := _quantised(schedule, rng)):
        return schedule
    place, op, weight = found
    *experts, rows, columns = weight.shape
    more_rows, more_columns = rng.choice(((4, 0), (8, 0), (8, 0), (16, 0), (0, 8), (0, 16), (0, 128)))
    for name in op.matrices:
        schedule = with_weight(schedule, name, shape=(*experts, rows + more_rows, columns + more_columns))
    if rng.random() < 0.4:
        return schedule
    if more_rows:
        firsts = op.first_rows or (0,) * len(op.matrices)
        return with_op(schedule, place, op, first_rows=tuple(first + more_rows for first in firsts))
    return change_op(schedule, rng, place, op, columns=op.columns + more_columns)


def resize_codes(schedule, rng):
    """The matrices, or the last alone, get another width, and the product follows. Two lossless strips are a record."""
    if not (found := _quantised(schedule, rng)):
        return schedule
    place, op, weight = found
    *sides, columns = weight.shape
    width = max(16, columns + rng.choice((-64, -64, -16, 64, 64, 128, 1024)))
    if len(op.matrices) == 2 and rng.random() < 0.3:
        return with_weight(schedule, op.matrices[-1], shape=(*sides, width))
    for name in op.matrices:
        schedule = with_weight(schedule, name, shape=(*sides, width))
    return change_op(schedule, rng, place, op, columns=max(1, op.columns // columns) * width)


def crowd_scales(schedule, rng):
    """The scales beside each slot grow, in a ring that may have been full."""
    for weight in (w for w in schedule.weights if w.format and w.format.codes not in ("lossless", "mxfp4")):
        schedule = with_weight(schedule, weight.name, format=replace(weight.format, group=16))
    return replace(schedule, ring=replace(schedule.ring, slots=schedule.ring.slots - rng.randrange(4)))


FORMAT_FORM = (quantise_weight, *(change_format, shift_unit, resize_codes) * 2, grow_codes, crowd_scales)
