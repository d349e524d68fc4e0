"""The CPU backend: a schedule's own tasks in torch, with the kernel's loop and sampler around them."""

import ctypes
import zlib
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from itertools import islice

import torch

from megac.codegen.arguments import Mark
from megac.codegen.prefill import Elementwise
from megac.quantise.coded import Coded
from megac.runtime.backend import Evaluate, Recorder, Spans
from megac.runtime.choice import Noise, chosen
from megac.runtime.cpu_tasks import Machine, Step
from megac.runtime.formula import Formula, Operands
from megac.runtime.ranks import ALONE, Ranks
from megac.runtime.request import Member, Request, Run, Sampling, check_request, rows_of
from megac.runtime.speculation.cpu import CpuSpeculator
from megac.runtime.weights import Tensors
from megac.validator.certify import Certified
from megac.validator.speculation import CertifiedSpeculation

_CPU = torch.device("cpu")


class CpuBackend:
    device, watchdog = _CPU, False
    recorder: Recorder | None = None

    def __init__(self, ranks: Ranks = ALONE) -> None:
        self.ranks = ranks

    def executor(self, certified: Certified) -> "CpuExecutor":
        return CpuExecutor(certified, self.ranks)

    def speculator(self, certified: CertifiedSpeculation) -> CpuSpeculator:
        return CpuSpeculator(certified, self.ranks)

    def current(self) -> AbstractContextManager[None]:
        return nullcontext()

    def formula(self, work: Elementwise) -> Evaluate:
        formula = Formula(work.expr, 0, work.size, work.columns)

        def evaluate(inputs: list[torch.Tensor], output: torch.Tensor) -> None:
            rows = [x if width else x.reshape(1, -1) for x, (_, width) in zip(inputs, work.operands, strict=True)]
            output.copy_(formula(Operands(lambda _, name: rows[int(name)])))

        return evaluate

    def dense(self, matrix: Coded, room: torch.Tensor) -> torch.Tensor:
        values = matrix.dense(room.dtype)
        if matrix.order is not None:
            values = values.gather(-1, matrix.order[..., 1:, :].long().expand_as(values))
        return room[: matrix.numel()].view(matrix.shape).copy_(values)

    def multiply(self, matrix: Coded, first: int, x: torch.Tensor, y: torch.Tensor, room: torch.Tensor) -> None:
        torch.mm(x, matrix.rows(first, first + y.shape[1], x.dtype).T, out=y)

    def checksum(self, spans: Spans) -> int:
        result = 0
        for address, size in spans.items():
            result = zlib.crc32((ctypes.c_char * size).from_address(address), result)
        return result


class CpuExecutor:
    def __init__(self, certified: Certified, ranks: Ranks = ALONE) -> None:
        self.schedule, self.machine = certified.schedule, Machine(certified.schedule, ranks)

    def bind(self, weights: Tensors, tables: Tensors) -> None:
        self.machine.bind(weights, tables)

    @contextmanager
    def launch(self, request: Request) -> Iterator["_Flight"]:
        check_request(self.schedule, request)
        self.machine.ranks.meet(request.topic())
        flight = _Flight(self.machine, request)
        with closing(flight.steps):  # Its frame holds the flight, and so would keep the caches until a collection.
            yield flight


class _Flight:
    """Runs each step when it is first asked for."""

    def __init__(self, machine: Machine, request: Request) -> None:
        self.machine, self.request = machine, request
        self.kept: list[torch.Tensor] = []
        self.ended: set[int] = set()
        self.made: list[list[int]] = []
        self.steps, self.wanted = self._run(), True
        self.fed: list[list[int]] = []

    def __iter__(self) -> Iterator[list[int]]:
        for number in range(self.request.new_tokens):
            self._make(number + 1)
            if number == len(self.made):
                return
            yield self.made[number]
            if not self.wanted:
                return

    def wind_down(self) -> None:
        self.wanted = False

    def feed(self, tokens: torch.Tensor) -> None:
        self._make(1 + len(self.fed))
        self.fed.append(tokens.where((tokens >= 0) & (tokens < self.machine.schedule.vocabulary()), 0).tolist())
        self.kept = []

    def logits(self) -> torch.Tensor:
        self._make(1 + len(self.fed) if self.request.stepwise else self.request.new_tokens)
        return torch.stack(self.kept)

    def _make(self, count: int) -> None:
        self.made += islice(self.steps, max(count - len(self.made), 0))

    def _step(self, runs: list[Run]) -> torch.Tensor:
        logits = Step(self.machine, self.request.members, list(rows_of(runs)), self.ended).run()
        if self.request.keep_logits:
            self.kept.append(torch.nn.functional.pad(logits, (0, 0, 0, self.machine.schedule.batch - len(logits))))
        return logits

    def _run(self) -> Generator[list[int], None, None]:
        request, members, noise = self.request, self.request.members, Noise(self.machine.schedule.vocabulary())
        for runs in request.given:
            logits = self._step(runs)
        runs, logits = request.last_runs(), logits[request.last_rows()]
        for made in range(request.new_tokens):
            logits = self._step(runs) if made else logits
            told = [_choose(*own, made, noise) for own in zip(logits, members, runs, strict=True)]
            told = self.machine.ranks.first("tokens", told)
            yield told
            told = self.fed[made] if request.stepwise and made < len(self.fed) else told
            runs = [Run(run.member, run.end, [max(token, 0)]) for run, token in zip(runs, told, strict=True)]
            self.ended.update(run.member for run in runs if run.tokens[0] in members[run.member].stops)
            if len(self.ended) == len(members):
                return


def _choose(logits: torch.Tensor, member: Member, run: Run, made: int, noise: Noise) -> int:
    sampling, marks = member.sampling or Sampling(), member.marks
    if marks is not None and made:
        marks[run.tokens[-1], 0] = (marks[run.tokens[-1], 0] | Mark.SEEN) + Mark.COUNTED
    if member.mask:
        logits = logits.masked_fill(~member.mask.allowed(), -torch.inf)
    return chosen(logits, marks, sampling, made, lambda: noise.gumbel(sampling, made))
