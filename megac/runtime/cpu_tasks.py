"""The reference for each kind of task: one step of a schedule, in program order, in torch."""

from collections.abc import Callable, Container
from functools import partial, reduce
from itertools import pairwise

import torch
from torch.nn.functional import pad

from megac.ir import block
from megac.ir.graph import STATE_TABLES, Heads
from megac.ir.ops import (
    Attention,
    Choose,
    Convolution,
    Map,
    Op,
    Product,
    Recurrence,
    Route,
    Sample,
    SplitKV,
    cache_layer,
    extent,
    formulas,
    unhandled,
)
from megac.ir.schedule import Schedule, Task, program_order
from megac.quantise.coded import Coded
from megac.runtime import cpu_recurrent
from megac.runtime.attend import attend, attend_split, merge_partials, true_fp32
from megac.runtime.experts import Chosen, choose
from megac.runtime.formula import Formula, Operands
from megac.runtime.ranks import ALONE, Ranks
from megac.runtime.request import Member, Row
from megac.runtime.weights import Tensors, bound_weights

_BLOCK = 1 << 18  # weights that are widened to fp32 at a time: few enough to stay in the cache


class Machine:
    """A schedule's buffers and tasks, and the tensors that it is bound to."""

    @torch.inference_mode(False)  # the buffers outlive the call that first needs them
    def __init__(self, schedule: Schedule, ranks: Ranks = ALONE) -> None:
        self.schedule, self.ranks, self.split_kvs = schedule, ranks, schedule.split_kvs()
        arena = torch.full((schedule.arena.words,), torch.nan, dtype=torch.float32, device="cpu")
        self.buffers = {
            b.name: arena.as_strided((schedule.batch, b.size), (b.stride, 1), b.offset) for b in schedule.arena.buffers
        }
        self.scratch = arena.new_empty(max(_BLOCK, *(weight.shape[-1] for weight in schedule.weights if weight.shape)))
        self.tasks = [[_prepare(p.ops[task.op], task) for task in p.tasks] for p in schedule.phases()]
        self.weights: dict[str, list[torch.Tensor]] = {}
        self.tables: dict[str, list[torch.Tensor]] = {}

    def bind(self, weights: Tensors, tables: Tensors) -> None:
        self.weights = bound_weights(self.schedule, weights, self.scratch.device)
        self.tables = {table.name: [tables[name] for name in table.sources()] for table in self.schedule.tables}

    def multiply(self, matrix: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        if matrix.dtype == torch.float32:
            return x @ matrix.T
        blocks = matrix.split(len(self.scratch) // x.shape[1])
        return torch.cat([x @ self.scratch[: rows.numel()].view(rows.shape).copy_(rows).T for rows in blocks], 1)


class Step:
    """A step's live rows on their way through the schedule."""

    def __init__(self, machine: Machine, members: list[Member], rows: list[Row], ended: Container[int] = ()) -> None:
        """The rows of the members that have `ended` leave their recurrent states as they are."""
        self.machine, self.rows = machine, rows
        self.tokens, self.positions = [row.token for row in rows], [row.position for row in rows]
        self.logits = machine.scratch.new_empty(len(rows), machine.schedule.vocabulary())
        self.caches = [c.view(machine.schedule).caches if (c := members[row.member].cache) else {} for row in rows]
        self.states = [c.states if (c := members[row.member].cache) else None for row in rows]
        held = [None if row.member in ended else members[row.member].cache for row in rows]
        self.recurrent = [cache.recurrent.words if cache and cache.recurrent else None for cache in held]
        self.shifts = [c.shift if (c := members[row.member].cache) else 0 for row in rows]
        self.layer = 0
        self.inputs: dict[int, torch.Tensor] = {}  # each product's, which all its tasks compute alike
        self.routed: dict[int, list[torch.Tensor]] = {}  # all the dot products of each product with experts

    def run(self) -> torch.Tensor:
        with true_fp32(self.logits.device):
            for place, layer in program_order(self.machine.schedule.stages):
                self.layer, self.inputs, self.routed, operands = layer, {}, {}, Operands(self.source, layer)
                for task in self.machine.tasks[place]:
                    task(self, operands)
        return self.logits

    def partials(self, op: SplitKV, lead: int) -> torch.Tensor:
        """Of the bundle that starts at this row: [splits, KV heads, group, bundle, 2 + size], without the stamps."""
        words = self.machine.buffers[op.output][0, : extent(op) * op.item_words : 2]
        sides = op.step_rows * op.split.most, op.shape.kv_heads, -1, op.bundle, 2 + op.shape.head_size
        return words.unflatten(0, sides)[lead * op.split.most :]

    def source(self, space: str, name: str) -> torch.Tensor:
        if space == "buffer":
            return self.machine.buffers[name][: len(self.rows)]
        if space == "table":
            shifts = [-(STATE_TABLES[name] == "own")] * len(self.rows) if name in STATE_TABLES else self.shifts
            lines = [position + shift for position, shift in zip(self.positions, shifts, strict=True)]
            return self.machine.tables[name][self.layer % len(self.machine.tables[name])][lines]
        weight = self.machine.weights[name][self.layer]
        return weight[self.tokens] if space == "embedding" else weight.reshape(1, -1)

    def exchange(self, op: Product | Map, values: torch.Tensor) -> list[torch.Tensor]:
        """What this task has on every rank, if the op has an exchange."""
        if not op.exchange:
            return [values]
        return list(map(torch.from_numpy, self.machine.ranks.meet(op.exchange, values.detach().numpy())))

    def reduced(self, op: Product | Map, values: torch.Tensor) -> torch.Tensor:
        return reduce(torch.add, self.exchange(op, values))

    def put(self, op: Product | Map, part: slice, values: torch.Tensor) -> None:
        output = self.source("buffer", op.output)[:, part]
        output[:] = values
        if op.exports and op.exports[self.layer] >= 0:
            for states, position, own in zip(self.states, self.positions, output, strict=True):
                assert states is not None
                states[position, op.exports[self.layer] :][part] = own


def _prepare(op: Op, task: Task) -> Callable[[Step, Operands], None]:
    start, stop = task.start, task.stop
    match op:
        case Product():
            if start == stop:  # an SM with no share of the head
                return lambda *_: None
            whole = Formula(op.input, 0, op.columns * op.blocks, op.columns)
            return partial(_product, op, whole, Formula(op.result, start, stop, op.columns))
        case Attention():
            size, group = op.shape.head_size, op.shape.heads // op.shape.kv_heads
            first, last = start // group, (stop - 1) // group + 1
            query = Formula(op.query, first * group * size, last * group * size, head=size)
            current = [Formula(expr, first * size, last * size, head=size) for expr in (op.key, op.value)]
            sinks = Formula(op.sink, first * group, last * group) if op.sink else None
            words = slice(start * size, stop * size)
            return partial(_attention, op, words, slice(first, last), [query, *current], sinks)
        case Convolution():
            return partial(_recurrent, op, cpu_recurrent.convolution(op, start, stop))
        case Recurrence():
            return partial(_recurrent, op, cpu_recurrent.recurrence(op, start, stop))
        case SplitKV():
            query = Formula(op.query, 0, op.shape.heads * op.shape.head_size, head=op.shape.head_size)
            return partial(_split_kv, op, range(start, stop), query)
        case Map():
            return partial(_map, op, slice(start, stop), Formula(op.term, start * op.width, stop * op.width))
        case Route():
            return partial(_route, op, [Formula(expr, 0, op.size) for expr in formulas(op).values()])
        case Sample() | Choose():  # the executor samples and chooses, from all the logits at once
            return lambda *_: None
        case _:
            unhandled(op)


def _product(op: Product, input: Formula, result: Formula, step: Step, operands: Operands) -> None:
    rows, weights = slice(result.start, result.stop), [step.machine.weights[m][step.layer] for m in op.matrices]
    if id(op) not in step.inputs:
        x = step.inputs[id(op)] = input(operands).expand(len(step.rows), -1).contiguous()
        if op.experts:
            route = step.source("buffer", op.experts.route)[:, : 2 * op.experts.count]
            step.routed[id(op)] = routed = [x.new_empty(len(x), op.rows) for _ in weights]
            Chosen(route, len(weights[0])).dots(
                op, [w.to(x.dtype) if isinstance(w, Coded) else w for w in weights], x, routed
            )
    if op.experts:
        operands.dots = [dots[:, rows] for dots in step.routed[id(op)]]
    else:
        size, inputs = op.rows // op.blocks, step.inputs[id(op)].chunk(op.blocks, 1)
        edges = [rows.start, *range(rows.start - rows.start % size + size, rows.stop, size), rows.stop]
        operands.dots = [
            torch.cat(
                [step.machine.multiply(_rows(w, first + a, first + b), inputs[a // size]) for a, b in pairwise(edges)],
                1,
            )
            for w, (_, first) in zip(weights, op.starts(), strict=True)
        ]
    if op.picks:
        for rank, logits in reversed(list(enumerate(step.exchange(op, result(operands))))):
            step.logits[:, min(rank * op.rows, step.logits.shape[1] - op.rows) :][:, rows] = logits
    else:
        operands.dots = [step.reduced(op, dots) for dots in operands.dots]
        step.put(op, rows, result(operands))


def _rows(weight: torch.Tensor, start: int, stop: int) -> torch.Tensor:
    return weight.rows(start, stop, torch.float32) if isinstance(weight, Coded) else weight[start:stop]


class _Past:
    """Row k's share of a split past, as `Past` in past.cuh. Its bundle has `rows`, and its run starts at `stop`."""

    def __init__(self, op: SplitKV, step: Step, k: int) -> None:
        row = step.rows[k]
        self.shape, self.stop = op.shape_in(step.layer), row.position - (k - row.first)
        lead = k - (k - row.first) % op.bundle
        self.rows = range(lead, min(lead + op.bundle, row.first + row.run_length))
        self.length = max(0, self.stop - _oldest(self.shape, step.positions[lead]))
        self.splits = op.split.count(self.length, len(self.rows))

    def split(self, k: int, position: int) -> slice:
        """What the row at this position takes of the k-th split, which may be nothing."""
        blocks = -(-self.length // block.KV_ROWS)
        first, stop = (self.stop - min(self.length, n * blocks // self.splits * block.KV_ROWS) for n in (k + 1, k))
        return slice(max(first, _oldest(self.shape, position)), stop)


def _oldest(shape: Heads, position: int) -> int:
    return position - shape.past(position)


def _attention(
    op: Attention,
    words: slice,
    kv_heads: slice,
    parts: list[Formula],
    sink: Formula | None,
    step: Step,
    operands: Operands,
) -> None:
    """Attends with the whole groups that the task's heads lie in, and keeps its own."""
    queries, keys, values = (
        f(operands).expand(len(step.rows), -1).unflatten(1, (-1, op.shape.head_size)) for f in parts
    )
    own, sinks = slice(words.start - parts[0].start, words.stop - parts[0].start), sink(operands)[0] if sink else None
    shape, split_kv = op.shape_in(step.layer), None if op.partials is None else step.machine.split_kvs[op.partials]
    caches = [own[op.cache][cache_layer(op, step.layer), :, kv_heads] for own in step.caches]
    for k, (cache, position) in enumerate(zip(caches, step.positions, strict=True)):
        cache[-1, :, position], cache[0, :, position] = values[k], keys[k]  # a latent cache has only the keys
    for k, (cache, row) in enumerate(zip(caches, step.rows, strict=True)):
        # A row that is not causal has no window, and sees what its run's last row does.
        position = step.positions[k if shape.causal else row.first + row.run_length - 1]
        if split_kv and (past := _Past(split_kv, step, k)).splits:
            run = cache[:, :, max(past.stop, _oldest(shape, position)) : position + 1]
            groups = zip(queries[k].unflatten(0, (len(keys[k]), -1)), run.unbind(1), strict=True)
            current = torch.cat([attend_split(*group, shape) for group in groups])
            partials = step.partials(split_kv, past.rows[0])[: past.splits, kv_heads, :, past.rows.index(k)]
            merged = [current[None], partials.flatten(1, 2)]
            if sinks is not None:  # as a split of one position, whose value is zero
                merged.append(pad(pad(sinks[None, :, None], (0, 1), value=1), (0, shape.head_size)))
            result = merge_partials(torch.cat(merged))
        else:
            result = attend(queries[k : k + 1], cache, position, shape, sinks)
        step.source("buffer", op.output)[k, words] = result.flatten()[own]


def _split_kv(op: SplitKV, items: range, query: Formula, step: Step, operands: Operands) -> None:
    for number, run in (divmod(item, op.split_items) for item in items):
        if number // op.split.most >= len(step.rows):
            continue
        past = _Past(op, step, number // op.split.most)
        if (split := number - past.rows[0] * op.split.most) < past.splits:
            queries = query(operands).expand(len(step.rows), -1).unflatten(1, (op.split_items, -1))[:, run]
            kv_head, first = divmod(run * op.item_heads, op.shape.heads // op.shape.kv_heads)
            for place, k in enumerate(past.rows):
                cache = step.caches[k][op.cache][cache_layer(op, step.layer), :, kv_head]
                cache = cache[:, past.split(split, step.positions[k])]
                result = attend_split(queries[k].view(-1, op.shape.head_size), cache, past.shape)
                step.partials(op, past.rows[0])[split, kv_head, first : first + op.item_heads, place] = result


def _recurrent(op: Convolution | Recurrence, task: cpu_recurrent.Task, step: Step, operands: Operands) -> None:
    states = [None if words is None else words[op.offsets[step.layer] :] for words in step.recurrent]
    task(operands, step.rows, states, step.source("buffer", op.output))


def _route(op: Route, parts: list[Formula], step: Step, operands: Operands) -> None:
    choose(op, step.source("buffer", op.output), *(part(operands) for part in parts))


def _map(op: Map, elements: slice, term: Formula, step: Step, operands: Operands) -> None:
    step.put(op, elements, step.reduced(op, term(operands).unflatten(1, (-1, op.width)).sum(2)))
