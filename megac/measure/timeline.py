"""What each SM did when, as the kernel recorded it, and the time that each phase lost against the ceiling."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from megac.codegen.arguments import Moment
from megac.engine import pace
from megac.ir import cost
from megac.ir.schedule import Phase, Schedule, program_order, turns
from megac.ir.speculation import Program
from megac.measure.rig import Rig
from megac.measure.rounds import RoundRig
from megac.runtime.launch import KernelExecutor
from megac.runtime.speculation.launch import KernelSpeculator

WARM_STEPS, STEPS = 4, 8


@dataclass(frozen=True)
class Timeline:
    schedule: Schedule
    position: int  # of the first step
    micros: NDArray[np.float64]  # [steps, phases a step, SMs, moments], from the end of the step before the first

    def turns(self) -> list[tuple[Phase, int]]:
        """A step's phases, each with its pass."""
        phases = self.schedule.phases()
        return [(phases[place], layer) for place, layer in program_order(self.schedule.stages)]


@dataclass(frozen=True)
class Loss:
    """One phase, summed over its passes, in microseconds a token."""

    phase: str
    passes: int
    time: float  # from when the last SM ended the phase before to when the last ended this one
    ceiling: float
    lost: float  # negative where the ring had read ahead
    hand_over: float  # the part of the time before that last SM had its inputs
    starved: float  # the part for which it then waited for the ring


def record(rig: Rig, executor: KernelExecutor, position: int) -> Timeline:
    """The executor must record timelines. The first steps are left out, since the ring starts empty."""
    warm = min(WARM_STEPS, position)
    with rig.launch(executor, position - warm, warm + STEPS) as flight:
        raw = flight.timeline
    words = _unwrapped(raw, executor.schedule)
    words[..., : Moment.STARVED] -= words[warm - 1, ..., Moment.DONE].max()
    return Timeline(executor.schedule, position, words[warm:] / 1000)


def record_rounds(rig: RoundRig, speculator: KernelSpeculator) -> dict[Program, Timeline]:
    """The speculator must record timelines. Each program's steps are put end to end, without the others between."""
    flight, _ = rig.run(rig.most, speculator)
    found, position = {}, len(rig.sequence.tokens)
    for program in sorted({program for program, _ in pace.round_steps(speculator.speculation.method, rig.most)}):
        raw, schedule = flight.timelines[program], speculator.speculation.programs[program]
        words = _unwrapped(raw[raw[:, -1, 0, Moment.DONE] != 0][1 : 1 + STEPS], schedule)  # the first finds cold caches
        begun, done = words[..., Moment.BEGUN].min((1, 2)), words[..., Moment.DONE].max((1, 2))
        words[..., : Moment.STARVED] -= (done - np.cumsum(done - begun))[:, None, None, None]
        found[program] = Timeline(schedule, position, words / 1000)
    return found


def _unwrapped(raw: torch.Tensor, schedule: Schedule) -> NDArray[np.int64]:
    words = raw.cpu().numpy().astype(np.int64)[:, [runs for *_, runs in turns(schedule.stages)]]
    for moment in (Moment.READY, Moment.FED):  # a task with no waits or no inputs records neither
        words[..., moment] = np.where(words[..., moment] == 0, words[..., moment - 1], words[..., moment])
    clock = words[..., : Moment.STARVED]
    clock[:] = (clock - clock[0, 0, 0, 0] + 2**31) % 2**32 - 2**31  # it has 32 bits
    return words


def phase_name(phase: Phase) -> str:
    first, *others = (op.label for op in phase.ops)
    return ", ".join([first, *(label.rpartition(".")[2] for label in others)])


def losses(timeline: Timeline, bytes_a_second: float) -> list[Loss]:
    """The greatest loss first. The times add up to a token's."""
    sums: dict[int, NDArray[np.float64]] = defaultdict(lambda: np.zeros(5))
    order, ended = timeline.turns(), 0.0
    for step, micros in enumerate(timeline.micros):
        for (phase, layer), moments in zip(order, micros, strict=True):
            busy = moments[[task.sm for task in phase.tasks]]
            last = busy[busy[:, Moment.DONE].argmax()]
            time = max(0.0, last[Moment.DONE] - ended)
            hand_over = min(max(0.0, last[Moment.FED] - ended), time)
            size = cost.phase_bytes(timeline.schedule, phase, layer, timeline.position + step)
            sums[id(phase)] += (
                1,
                time,
                1e6 * size / bytes_a_second,
                hand_over,
                min(last[Moment.STARVED], time - hand_over),
            )
            ended += time
    found = []
    for phase in timeline.schedule.phases():
        passes, time, ceiling, hand_over, starved = (sums[id(phase)] / len(timeline.micros)).tolist()
        found.append(Loss(phase_name(phase), round(passes), time, ceiling, time - ceiling, hand_over, starved))
    return sorted(found, key=lambda loss: -loss.lost)
