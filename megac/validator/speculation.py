"""Certify the programs of a speculating kernel together.

Each program has counters and buffers of its own, so to its own proof the other programs' steps are only delays. They
share KV caches, hidden states and tokens. All of those are handed over at the end of a step, which must join every SM.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from megac.errors import UnsafeScheduleError
from megac.ir import cost
from megac.ir.ops import Attention, operands
from megac.ir.speculation import Method, Program, Speculation
from megac.validator.certify import MAX_PROBLEMS, Certified
from megac.validator.clocks import Clocks
from megac.validator.runs import Runs
from megac.validator.verdict import Problem


@dataclass(frozen=True)
class CertifiedSpeculation:
    speculation: Speculation
    programs: tuple[Certified, ...]


def certify_together(method: Method, programs: tuple[Certified, ...]) -> CertifiedSpeculation:
    speculation = Speculation(method, tuple(program.schedule for program in programs))
    for check in (_forms, _memory, _tokens, _joins):
        if problems := list(islice(check(speculation), MAX_PROBLEMS)):
            raise UnsafeScheduleError(f"The validator refused the programs together: {problems[0]}")
    return CertifiedSpeculation(speculation, programs)


def _name(place: int) -> str:
    return f"The {Program(place).name.lower()} program"


def _forms(speculation: Speculation) -> Iterator[Problem]:
    """They are the programs that the method runs, and fit one kernel."""
    programs, rows = speculation.programs, speculation.method.rows
    if tuple(program.batch for program in programs) != rows:
        yield Problem("programs", f"This method needs programs of {rows} rows.")
        return
    target = programs[0].target
    if len({(program.target, program.sms, program.ranks) for program in programs}) > 1:
        yield Problem("programs", "The programs must run on the same SMs of one target, and on as many ranks.")
    if speculation.shared_bytes > target.shared_bytes:
        yield Problem(
            "programs",
            f"A block needs {speculation.shared_bytes} bytes of shared memory, more than {target.name} has.",
        )
    for place, program in enumerate(programs):
        if program.recurrent and place >= Program.FOLLOW:  # a rejection takes back several of its steps
            yield Problem("programs", f"{_name(place)} has a recurrent state, which can go back only within one step.")
        blockwise = (speculation.method, place) == (Method.BLOCK, Program.DRAFT)
        if not blockwise and any(isinstance(op, Attention) and not op.shape.causal for _, op in program.ops()):
            yield Problem("programs", f"{_name(place)} lets a row attend to later rows, as only a block of masks may.")


def _memory(speculation: Speculation) -> Iterator[Problem]:
    """A model's two programs lay out one cache, and states are read as they were written."""
    programs, method = speculation.programs, speculation.method
    for place in range(0, len(programs), 2):
        first, second = programs[place : place + 2]
        layouts = [(cost.cache_places(own), cost.recurrent_places(own), own.states) for own in (first, second)]
        if layouts[0] != layouts[1]:
            yield Problem("shared-cache", f"{_name(place)} lays out its cache unlike the program that shares it.")
    readable: dict[tuple[Program, object], Program]
    readable = {(Program.FOLLOW, "target"): Program.VERIFY} if method in (Method.STATE_CHAIN, Method.BLOCK) else {}
    readable |= {(Program.DRAFT, "own"): Program.FOLLOW} if method is Method.STATE_CHAIN else {}
    for place, program in zip(Program, programs, strict=False):
        for table in (table for table in program.tables if table.states):
            writer = programs[readable[place, table.states]] if (place, table.states) in readable else None
            if not writer or (writer.states, writer.states_dtype()) != (table.width, program.states_dtype()):
                yield Problem(
                    "states", f"{_name(place)} reads {table.name}, which no earlier step writes in that form."
                )


def _tokens(speculation: Speculation) -> Iterator[Problem]:
    """Every row's token is one of the target's."""
    vocabulary = speculation.programs[Program.PLAIN].vocabulary()
    if speculation.programs[Program.VERIFY].vocabulary() != vocabulary:
        yield Problem("tokens", "The target's two programs choose from different vocabularies.")
    for place, program in enumerate(speculation.programs):
        embedded = {load.name for _, op in program.ops() for load in operands(op) if load.space == "embedding"}
        for weight in (w for w in program.weights if w.name in embedded and w.shape[0] < vocabulary):
            message = f"{_name(place)} looks up any of {vocabulary} tokens in {weight.name}, which has fewer rows."
            yield Problem("tokens", message)


def _joins(speculation: Speculation) -> Iterator[Problem]:
    """An SM that has ended a step has acquired the end of every task before the choice.

    So whichever program comes next sees the step's appends and exports, and may overwrite what the step copied.
    """
    for place, program in enumerate(speculation.programs):
        runs = Runs(program)
        clocks, last = Clocks(program, runs), np.zeros(program.sms, np.int32)
        for run in runs.all:
            clocks.wait(run)
            if run.place < len(program.phases()) - 1:
                last[[task.sm for task in run.phase.tasks]] = run.time
            elif len(behind := np.argwhere(clocks.visible < last)):
                sm, other = map(int, behind[0])
                tasks = run.name(sm), runs.at(int(last[other])).name(other)
                yield Problem("join", f"{_name(place)}'s {tasks[0]} may end before it sees {tasks[1]}.", tasks)
                break
            clocks.finish(run)
