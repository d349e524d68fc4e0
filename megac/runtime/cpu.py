"""The CPU executor: the schedule's own tasks, in program order, in torch."""

import threading
from collections.abc import Callable

import numpy as np
import torch

from megac.ir.expr import Apply, Const, Dot, Expr, Load, Select, Total, walk
from megac.ir.graph import FUNCTIONS
from megac.ir.index import Index
from megac.ir.ops import Attention, Choose, Map, Product
from megac.ir.schedule import Task, program_order
from megac.runtime.executor import Decoded, Request, Tensors, allocate_caches, bound_weights, check_request
from megac.validator.certify import Certified

_BLOCK = 1 << 18  # weights that are widened to fp32 at a time: few enough to stay in the cache
_FUNCTIONS = {name: getattr(torch, name) for name in FUNCTIONS}
_CPU = torch.device("cpu")

_Formula = Callable[[], torch.Tensor]


class CpuExecutor:
    def __init__(self, certified: Certified, tables: Tensors) -> None:
        self.schedule = schedule = certified.schedule
        self.tables, self.caches = tables, allocate_caches(schedule, _CPU)
        arena = torch.full((schedule.arena.words,), torch.nan, dtype=torch.float32, device=_CPU)
        self.buffers = {b.name: arena[b.offset : b.offset + b.size] for b in schedule.arena.buffers}
        self.scratch = arena.new_empty(max(_BLOCK, *(weight.shape[-1] for weight in schedule.weights if weight.shape)))
        self.logits = arena.new_empty(schedule.vocabulary())
        self.weights: dict[str, list[torch.Tensor]] = {}
        self.token = self.position = self.layer = 0
        self.dots: list[torch.Tensor] = []
        self.shared: dict[int, torch.Tensor] = {}  # what all of an op's tasks compute alike, for the current phase
        self.runs = [[self.prepare(p.ops[task.op], task) for task in p.tasks] for p in schedule.phases()]
        self.lock = threading.Lock()

    def decode(self, weights: Tensors, request: Request) -> Decoded:
        check_request(self.schedule, request)
        with self.lock, torch.inference_mode(), torch.autocast("cpu", enabled=False):
            self.weights = bound_weights(self.schedule, weights, _CPU)
            tokens, logits = list(request.prompt), []
            for self.position in range(request.length - 1):
                self.token = tokens[self.position]
                for place, layer in program_order(self.schedule.stages):
                    self.layer = layer
                    self.shared.clear()
                    for run in self.runs[place]:
                        run()
                logits += [self.logits.clone()] if request.keep_logits else []
                if self.position + 1 == len(tokens):
                    tokens.append(int(self.logits.argmax()))
                    if tokens[-1] in request.stops:
                        break
            return Decoded(tokens, torch.stack(logits) if logits else None)

    def prepare(self, op: Product | Attention | Map | Choose, task: Task) -> Callable[[], object]:
        if task.start == task.stop or isinstance(op, Choose):
            return lambda: None  # `decode` takes the argmax of all the logits
        if isinstance(op, Product):
            return self.product(op, task.start, task.stop)
        if isinstance(op, Attention):
            return self.attention(op, task.start, task.stop)
        term, output = self.formula(op.term, task.start * op.width, task.stop * op.width), self.buffers[op.output]
        return lambda: output[task.start : task.stop].copy_(term().reshape(-1, op.width).sum(1))

    def product(self, op: Product, start: int, stop: int) -> Callable[[], None]:
        x = self.once(op, self.formula(op.input, 0, op.columns, op.columns))
        result = self.formula(op.result, start, stop, op.columns)
        output = (self.logits if op.picks else self.buffers[op.output])[start:stop]

        def run() -> None:
            self.dots = [self.multiply(self.weights[name][self.layer][start:stop], x()) for name in op.matrices]
            output.copy_(result())

        return run

    def multiply(self, matrix: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        if matrix.dtype == torch.float32:
            return matrix @ x
        blocks = matrix.split(len(self.scratch) // len(x))
        return torch.cat([self.scratch[: rows.numel()].view(rows.shape).copy_(rows) @ x for rows in blocks])

    def attention(self, op: Attention, start: int, stop: int) -> Callable[[], None]:
        shape, size, group = op.shape, op.shape.head_size, op.shape.heads // op.shape.kv_heads
        first, last = start // group, (stop - 1) // group + 1
        query = self.formula(op.query, start * size, stop * size)
        key, value = (self.formula(expr, first * size, last * size) for expr in (op.key, op.value))
        output = self.buffers[op.output][start * size : stop * size]
        kv_heads = slice(None) if last - first == 1 or group == 1 else torch.arange(start, stop) // group - first

        def run() -> None:
            cache = self.caches[op.cache][self.layer, :, first:last]
            cache[0, :, self.position], cache[1, :, self.position] = key().view(-1, size), value().view(-1, size)
            seen = slice(max(0, self.position - shape.window + 1) if shape.window else 0, self.position + 1)
            keys, values = cache[:, :, seen][:, kv_heads].float()
            scores = query().view(-1, 1, size) @ keys.mT * shape.scale
            if shape.softcap:
                scores = (scores / shape.softcap).tanh() * shape.softcap
            output.copy_((scores.softmax(-1) @ values).flatten())

        return run

    def once(self, key: object, compute: _Formula) -> _Formula:
        def cached() -> torch.Tensor:
            if id(key) not in self.shared:
                self.shared[id(key)] = compute()
            return self.shared[id(key)]

        return cached

    def formula(self, expr: Expr, start: int, stop: int, columns: int = 0) -> _Formula:
        """A function that evaluates the expression over [start, stop), each distinct part once."""
        places = {part: k for k, part in enumerate(dict.fromkeys(walk(expr, into_totals=False)))}
        steps = [
            (
                self.step(part, start, stop, columns),
                [places[a] for a in part.args] if isinstance(part, Apply | Select) else [],
            )
            for part in places
        ]

        def evaluate() -> torch.Tensor:
            values: list[torch.Tensor] = []
            for function, args in steps:
                values.append(function(*[values[k] for k in args]))
            return values[-1].expand(stop - start).contiguous()

        return evaluate

    def step(self, part: Expr, start: int, stop: int, columns: int) -> Callable[..., torch.Tensor]:
        match part:
            case Const(value):
                constant = torch.tensor(value, dtype=torch.float32, device=_CPU)
                return lambda: constant
            case Load(space, name, index):
                source, places = self.source(space, name), _places(index, start, stop)
                return lambda: source().reshape(-1)[places].float()
            case Apply(function):
                return _FUNCTIONS[function]
            case Select(index, bound):
                below = torch.from_numpy(index.over(start, stop) < bound)
                return lambda a, b: torch.where(below, a, b)
            case Total(args):
                term = self.formula(args[0], 0, columns, columns)
                return self.once(part, lambda: term().sum())
            case Dot(matrix):
                return lambda: self.dots[matrix]

    def source(self, space: str, name: str) -> _Formula:
        return {
            "buffer": lambda: self.buffers[name],
            "table": lambda: self.tables[name][self.position],
            "weight": lambda: self.weights[name][self.layer],
            "embedding": lambda: self.weights[name][self.layer][self.token],
        }[space]


def _places(index: Index, start: int, stop: int) -> slice | torch.Tensor:
    places = index.over(start, stop)
    return slice(int(places[0]), int(places[-1]) + 1) if (np.diff(places) == 1).all() else torch.from_numpy(places)
