"""The CPU executor: the schedule's own tasks, in program order, in torch."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

import torch

from megac.codegen.arguments import NO_DRAW, Mark
from megac.codegen.prefill import Elementwise
from megac.ir import block
from megac.ir.ops import Attention, Map, Op, Product, Route, SplitKV, extent
from megac.ir.schedule import Task, program_order
from megac.quantise.coded import Coded
from megac.runtime.attend import attend, attend_split, merge_partials, true_fp32
from megac.runtime.backend import Evaluate
from megac.runtime.experts import Chosen, choose
from megac.runtime.formula import Formula, Operands
from megac.runtime.request import Member, Request, Sampling, check_request
from megac.runtime.weights import Tensors, bound_weights
from megac.validator.certify import Certified

_BLOCK = 1 << 18  # weights that are widened to fp32 at a time: few enough to stay in the cache
_CPU = torch.device("cpu")


class CpuBackend:
    device, most_given, watchdog = _CPU, 1, False

    def executor(self, certified: Certified) -> "CpuExecutor":
        return CpuExecutor(certified)

    def current(self) -> AbstractContextManager[None]:
        return nullcontext()

    def formula(self, work: Elementwise) -> Evaluate:
        formula = Formula(work.expr, 0, work.size, work.columns)

        def evaluate(inputs: list[torch.Tensor], output: torch.Tensor) -> None:
            rows = [x if width else x.reshape(1, -1) for x, (_, width) in zip(inputs, work.operands, strict=True)]
            output.copy_(formula(Operands(lambda _, name: rows[int(name)])).unflatten(1, output.shape[1:]))

        return evaluate

    def dense(self, matrix: Coded, dtype: torch.dtype) -> torch.Tensor:
        return matrix.dense(dtype)

    def checksum(self, tensors: list[torch.Tensor]) -> int:
        result = 0
        for tensor in tensors:
            result = zlib.crc32(tensor.detach().reshape(-1).view(torch.uint8).numpy().data, result)
        return result


class CpuExecutor:
    @torch.inference_mode(False)  # the buffers outlive the call that first needs them
    def __init__(self, certified: Certified) -> None:
        self.schedule = schedule = certified.schedule
        arena = torch.full((schedule.arena.words,), torch.nan, dtype=torch.float32, device=_CPU)
        self.buffers = {
            b.name: arena.as_strided((schedule.batch, b.size), (b.stride, 1), b.offset) for b in schedule.arena.buffers
        }
        self.scratch = arena.new_empty(max(_BLOCK, *(weight.shape[-1] for weight in schedule.weights if weight.shape)))
        self.runs = [[_prepare(p.ops[task.op], task) for task in p.tasks] for p in schedule.phases()]
        self.split_kvs = schedule.split_kvs()
        self.weights: dict[str, list[torch.Tensor]] = {}
        self.tables: dict[str, list[torch.Tensor]] = {}

    def bind(self, weights: Tensors, tables: Tensors) -> None:
        self.weights = bound_weights(self.schedule, weights, _CPU)
        self.tables = {table.name: [tables[name] for name in table.sources()] for table in self.schedule.tables}

    @contextmanager
    def launch(self, request: Request) -> Iterator["_Flight"]:
        check_request(self.schedule, request)
        yield _Flight(self, request)

    def multiply(self, matrix: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        if matrix.dtype == torch.float32:
            return x @ matrix.T
        blocks = matrix.split(len(self.scratch) // x.shape[1])
        return torch.cat([x @ self.scratch[: rows.numel()].view(rows.shape).copy_(rows).T for rows in blocks], 1)


class _Step:
    """One token of each member on its way through the schedule."""

    def __init__(self, executor: CpuExecutor, members: list[Member], tokens: list[int], positions: list[int]) -> None:
        self.executor, self.members, self.tokens, self.positions = executor, members, tokens, positions
        self.logits = executor.scratch.new_empty(len(members), executor.schedule.vocabulary())
        self.caches = [member.sequence.view(executor.schedule).caches for member in members]
        self.layer = 0
        self.inputs: dict[int, torch.Tensor] = {}  # each product's, which all its tasks compute alike
        self.routed: dict[int, list[torch.Tensor]] = {}  # all the dot products of each product with experts

    def run(self) -> torch.Tensor:
        with true_fp32(_CPU):
            for place, layer in program_order(self.executor.schedule.stages):
                self.layer, self.inputs, self.routed, operands = layer, {}, {}, Operands(self.source)
                for run in self.executor.runs[place]:
                    run(self, operands)
        return self.logits

    def partials(self, split_kv: SplitKV, sequence: int) -> torch.Tensor:
        """[splits, KV heads, group, 2 + size], without the stamps."""
        words = self.executor.buffers[split_kv.output][sequence, : extent(split_kv) * split_kv.item_words : 2]
        sides = split_kv.split.most, split_kv.step_rows, split_kv.shape.kv_heads, -1, 2 + split_kv.shape.head_size
        return words.unflatten(0, sides)[:, sequence]

    def source(self, space: str, name: str) -> torch.Tensor:
        if space == "buffer":
            return self.executor.buffers[name][: len(self.members)]
        if space == "table":
            return self.executor.tables[name][self.layer % len(self.executor.tables[name])][self.positions]
        weight = self.executor.weights[name][self.layer]
        return weight[self.tokens] if space == "embedding" else weight.reshape(1, -1)


def _prepare(op: Op, task: Task) -> Callable[[_Step, Operands], None]:
    start, stop = task.start, task.stop
    if start < stop and isinstance(op, Product):
        formulas = Formula(op.input, 0, op.columns, op.columns), Formula(op.result, start, stop, op.columns)
        return partial(_product, op, *formulas)
    if isinstance(op, Attention):
        size, group = op.shape.head_size, op.shape.heads // op.shape.kv_heads
        first, last = start // group, (stop - 1) // group + 1
        query = Formula(op.query, first * group * size, last * group * size, head=size)
        current = [Formula(expr, first * size, last * size, head=size) for expr in (op.key, op.value)]
        return partial(_attention, op, slice(start * size, stop * size), slice(first, last), [query, *current])
    if isinstance(op, SplitKV):
        query = Formula(op.query, 0, op.shape.heads * op.shape.head_size, head=op.shape.head_size)
        return partial(_split_kv, op, range(start, stop), query)
    if isinstance(op, Map):
        return partial(_map, op, slice(start, stop), Formula(op.term, start * op.width, stop * op.width))
    if isinstance(op, Route):
        return partial(_route, op, Formula(op.score, 0, op.size))
    return lambda *_: None  # the flight samples and chooses, from all the logits at once


def _product(op: Product, input: Formula, result: Formula, step: _Step, operands: Operands) -> None:
    rows, weights = slice(result.start, result.stop), [step.executor.weights[m][step.layer] for m in op.matrices]
    if id(op) not in step.inputs:
        x = step.inputs[id(op)] = input(operands).expand(len(step.members), -1).contiguous()
        if op.experts:
            route = step.source("buffer", op.experts.route)[:, : 2 * op.experts.count]
            step.routed[id(op)] = Chosen(route, len(weights[0])).dots(
                op, [w.to(x.dtype) if isinstance(w, Coded) else w for w in weights], x
            )
    if op.experts:
        operands.dots = [dots[:, rows] for dots in step.routed[id(op)]]
    else:
        matrices = (
            _rows(weight, first + rows.start, first + rows.stop)
            for weight, (_, first) in zip(weights, op.starts(), strict=True)
        )
        operands.dots = [step.executor.multiply(matrix, step.inputs[id(op)]) for matrix in matrices]
    (step.logits if op.picks else step.source("buffer", op.output))[:, rows] = result(operands)


def _rows(weight: torch.Tensor, start: int, stop: int) -> torch.Tensor:
    return weight.rows(start, stop, torch.float32) if isinstance(weight, Coded) else weight[start:stop]


def _attention(
    op: Attention, words: slice, kv_heads: slice, formulas: list[Formula], step: _Step, operands: Operands
) -> None:
    """Attends with the whole groups that the task's heads lie in, and keeps its own."""
    queries, keys, values = (
        f(operands).expand(len(step.members), -1).unflatten(1, (-1, op.shape.head_size)) for f in formulas
    )
    own = slice(words.start - formulas[0].start, words.stop - formulas[0].start)
    for k, position in enumerate(step.positions):
        cache = step.caches[k][op.cache][step.layer, :, kv_heads]
        cache[0, :, position], cache[1, :, position] = keys[k], values[k]
        shape, split_kv = op.shape_in(step.layer), None if op.partials is None else step.executor.split_kvs[op.partials]
        if split_kv and (count := split_kv.split.count(shape.past(position))):
            groups = zip(
                queries[k].unflatten(0, (len(keys[k]), -1)), cache[:, :, position, None].unbind(1), strict=True
            )
            current = torch.cat([attend_split(*group, shape) for group in groups])
            result = merge_partials(
                torch.cat([current[None], step.partials(split_kv, k)[:count, kv_heads].flatten(1, 2)])
            )
        else:
            result = attend(queries[k : k + 1], cache, position, shape)
        step.source("buffer", op.output)[k, words] = result.flatten()[own]


def _split_kv(op: SplitKV, items: range, query: Formula, step: _Step, operands: Operands) -> None:
    shape = op.shape_in(step.layer)
    for item in items:
        (split, k), kv_head = divmod(item // shape.kv_heads, op.step_rows), item % shape.kv_heads
        past = shape.past(step.positions[k]) if k < len(step.members) else 0
        if split < (count := op.split.count(past)):
            blocks = -(-past // block.KV_ROWS)
            first, stop = (
                step.positions[k] - min(past, n * blocks // count * block.KV_ROWS) for n in (split + 1, split)
            )
            queries = query(operands).expand(len(step.members), -1)[k].view(shape.kv_heads, -1, shape.head_size)
            cache = step.caches[k][op.cache][step.layer, :, kv_head, first:stop]
            step.partials(op, k)[split, kv_head] = attend_split(queries[kv_head], cache, shape)


def _route(op: Route, score: Formula, step: _Step, operands: Operands) -> None:
    step.source("buffer", op.output)[:, : 2 * op.count] = choose(op, score(operands))


def _map(op: Map, elements: slice, term: Formula, step: _Step, operands: Operands) -> None:
    step.source("buffer", op.output)[:, elements] = term(operands).unflatten(1, (-1, op.width)).sum(2)


class _Flight:
    """Runs each step when it is first asked for."""

    def __init__(self, executor: CpuExecutor, request: Request) -> None:
        self.kept: list[torch.Tensor] = []
        self.steps = self._run(executor, request, [len(m.sequence.tokens) for m in request.members], self.kept)

    def __iter__(self) -> Iterator[list[int]]:
        return self.steps

    def logits(self) -> torch.Tensor:
        self.steps = iter(list(self.steps))
        return torch.stack(self.kept)

    @staticmethod
    def _run(
        executor: CpuExecutor, request: Request, starts: list[int], kept: list[torch.Tensor]
    ) -> Iterator[list[int]]:
        members, sampling = request.members, request.sampling
        tokens, finished = [member.given[0] for member in members], [member.finished for member in members]
        generator = torch.Generator().manual_seed(sampling.seed if sampling else 0)
        for step in range(request.steps):
            logits = _Step(executor, members, tokens, [start + step for start in starts]).run()
            kept += [logits] * request.keep_logits
            if sampling:
                rows = zip(logits, members, tokens, strict=True)
                logits = torch.stack([_draw(_adjusted(*row, sampling, step), sampling, generator) for row in rows])
            if step + 1 < len(members[0].given):
                told = tokens = [member.given[step + 1] for member in members]
            else:
                failed = ~logits.amax(1).isfinite() & bool(sampling and sampling.temperature)
                told, tokens = (logits.argmax(1).masked_fill(failed, token).tolist() for token in (NO_DRAW, 0))
                finished = [done or token in request.stops for done, token in zip(finished, tokens, strict=True)]
            yield told
            if all(finished):
                return


def _adjusted(logits: torch.Tensor, member: Member, token: int, sampling: Sampling, step: int) -> torch.Tensor:
    if member.marks is None:
        return logits
    member.marks[token] |= Mark.SEEN
    penalised = torch.where(logits < 0, logits * sampling.penalty, logits / sampling.penalty)
    logits = torch.where((member.marks & Mark.SEEN).bool(), penalised, logits)
    return (
        logits.masked_fill((member.marks & Mark.BANNED).bool(), -torch.inf) if step < sampling.banned_steps else logits
    )


def _draw(logits: torch.Tensor, sampling: Sampling, generator: torch.Generator) -> torch.Tensor:
    """Scores whose argmax is a sample."""
    if not sampling.temperature or not logits.max().isfinite():
        return logits
    scores = (logits - logits.max()) / sampling.temperature
    ordered = scores.sort(descending=True).values
    if sampling.top_k:
        ordered = ordered[ordered >= ordered[: sampling.top_k][-1]]
    if sampling.top_p < 1:
        shares = ordered.softmax(0)
        ordered = ordered[: max(1, int((shares.cumsum(0) - shares < sampling.top_p).sum()))]
    kept = (scores >= ordered[-1]) & (scores.exp() >= sampling.min_p)
    return (scores - torch.empty_like(scores).exponential_(generator=generator).log()).masked_fill(~kept, -torch.inf)
