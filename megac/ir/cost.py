"""What a schedule reads and keeps."""

from itertools import accumulate
from math import prod

from megac.ir import block
from megac.ir.expr import Load, lookups
from megac.ir.graph import ITEM_BYTES, DType, Graph, MatVec
from megac.ir.ops import (
    Attention,
    Convolution,
    Op,
    Product,
    Recurrence,
    Recurrent,
    SplitKV,
    cache_layer,
    exchange_of,
    formulas,
    operands,
)
from megac.ir.schedule import Cache, Phase, Precision, Schedule, Weight, program_order


def matrix_bytes(weight: Weight, numbers: int) -> int:
    """Of this many of a weight's numbers, with their scales."""
    format, columns = weight.format, weight.shape[-1]
    if format and format.lossless:
        return numbers // columns * -(-columns // block.RECORD_COLUMNS) * block.RECORD_BYTES // block.UNIT_ROWS
    words = numbers // columns * -(-columns // (format.word_columns or columns)) if format else 0
    return numbers * weight.column_bytes // weight.depth + 4 * words


def expert_reads(schedule: Schedule, op: Product, rows: int) -> float:
    """How many rows' worth of a product's matrices a step reads. Shared experts count as if chosen at random."""
    if not op.experts or not schedule.ring.share:
        return rows if op.experts else 1
    chosen = op.experts.count / next(weight.shape[0] for weight in schedule.weights if weight.name == op.matrices[0])
    return (1 - (1 - chosen) ** rows) / chosen


def weight_bytes(schedule: Schedule) -> int:
    """Bytes of weights that one token reads. An embedding counts as one row, and experts as those chosen."""
    weights = {weight.name: weight for weight in schedule.weights}
    sizes: dict[tuple[str, int], int] = {}
    for _, op in schedule.ops():
        for load in operands(op):
            if load.space in ("weight", "embedding"):
                sizes[load.name, 0] = prod(weights[load.name].shape[load.space == "embedding" :])
        for lookup in lookups(*formulas(op).values()):
            sizes |= {(load.name, 0): lookup.width for load in lookup.args[:1] if isinstance(load, Load)}
        if isinstance(op, Product):
            sizes |= dict.fromkeys(op.starts(), op.rows * op.columns)
    return sum(matrix_bytes(weights[name], size) * len(set(weights[name].tensors)) for (name, _), size in sizes.items())


def attended_bytes(schedule: Schedule, position: int) -> int:
    """Bytes of cached keys and values, and of recurrent state, that the token at `position` reads."""
    layer_bytes = {cache.name: position_bytes(cache) // cache.layers for cache in schedule.caches}
    total = 0
    for op, passes in schedule.op_passes():
        total += len(passes) * _state_bytes(op)
        if isinstance(op, Attention):
            total += sum(op.shape_in(layer).past(position) for layer in passes) * layer_bytes[op.cache]
    return total


def _state_bytes(op: Op) -> int:
    if isinstance(op, Convolution):
        return 4 * (op.taps - 1) * op.channels
    return 4 * op.shape.heads * op.shape.key_size * op.shape.value_size if isinstance(op, Recurrence) else 0


def phase_bytes(schedule: Schedule, phase: Phase, layer: int, position: int) -> int:
    """Bytes of matrices, keys, values and recurrent state that one pass of a phase reads."""
    weights, caches = {w.name: w for w in schedule.weights}, {c.name: c for c in schedule.caches}
    total = schedule.batch * sum(map(_state_bytes, phase.ops))
    for op in phase.ops:
        if isinstance(op, Product):
            once = sum(matrix_bytes(weights[name], op.rows * op.columns) for name in op.matrices)
            total += round(once * expert_reads(schedule, op, schedule.batch))
        elif isinstance(op, Attention | SplitKV):
            split_kv = (
                op if isinstance(op, SplitKV) else None if op.partials is None else schedule.split_kvs()[op.partials]
            )
            past = op.shape_in(layer).past(position)
            if bool(split_kv and split_kv.split.count(past)) == (split_kv is op):
                total += schedule.batch * past * position_bytes(caches[op.cache]) // caches[op.cache].layers
    return total


def cache_dtype(graph: Graph, precision: Precision) -> DType:
    head = next(node.operation for node in reversed(graph.nodes) if isinstance(node.operation, MatVec))
    return "float32" if precision == "exact" else graph.parameters[head.weight].dtype


def position_bytes(cache: Cache) -> int:
    return cache.sides * cache.layers * cache.heads * cache.head_size * ITEM_BYTES[cache.dtype]


def kv_bytes(schedule: Schedule) -> int:
    """Of one position, in all the caches."""
    return sum(map(position_bytes, schedule.caches))


def cache_bytes(schedule: Schedule, positions: int) -> int:
    """With the hidden states."""
    states = schedule.states and schedule.states * ITEM_BYTES[schedule.states_dtype()]
    return positions * (kv_bytes(schedule) + states)


def attentions(schedule: Schedule) -> list[tuple[Attention, int]]:
    """In the model's order, each with its layer of its cache."""
    phases = schedule.phases()
    runs = ((op, layer) for place, layer in program_order(schedule.stages) for op in phases[place].ops)
    return [(op, cache_layer(op, layer)) for op, layer in runs if isinstance(op, Attention)]


def recurrents(schedule: Schedule) -> dict[int, Recurrent]:
    """By their offsets in the recurrent state, which follow the model's order."""
    found = {op.offsets[k]: op for op, passes in schedule.op_passes() if isinstance(op, Recurrent) for k in passes}
    return dict(sorted(found.items()))


def recurrent_places(schedule: Schedule) -> list[tuple[int, object]]:
    """Each one's offset and form."""
    ops = recurrents(schedule).items()
    return [(offset, op.shape if isinstance(op, Recurrence) else (op.channels, op.taps)) for offset, op in ops]


def cache_places(schedule: Schedule) -> list[tuple[int, int, int, int, str]]:
    """Each attention's keys and values: their offset for one position, and their form."""
    starts = accumulate(map(position_bytes, schedule.caches), initial=0)
    caches = {c.name: (c, start) for c, start in zip(schedule.caches, starts, strict=False)}
    layers = ((*caches[op.cache], layer) for op, layer in attentions(schedule))
    return [
        (start + layer * position_bytes(c) // c.layers, c.sides, c.heads, c.head_size, c.dtype)
        for c, start, layer in layers
    ]


def phase_count(schedule: Schedule) -> int:
    return sum(len(stage.passes(phase)) for stage in schedule.stages for phase in stage.phases)


def exchange_count(schedule: Schedule) -> int:
    """Of the phases in a step that wait for other ranks."""
    return sum(len(s.passes(phase)) for s in schedule.stages for phase in s.phases if any(map(exchange_of, phase.ops)))


def turn_count(schedule: Schedule) -> int:
    """With the passes that phases skip."""
    return sum(stage.repeat * len(stage.phases) for stage in schedule.stages)


def task_count(schedule: Schedule) -> int:
    return sum(len(stage.passes(phase)) * len(phase.tasks) for stage in schedule.stages for phase in stage.phases)
