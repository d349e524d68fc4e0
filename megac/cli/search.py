"""What `megac tune` does on the GPU, in one process after another for as long as candidates fault it."""

import os
import sys
import time
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

from megac.cli import shared, terminal
from megac.codegen.cache import write_whole
from megac.compiler import records
from megac.compiler.job import Job
from megac.compiler.settings import Settings, describe
from megac.errors import DeviceError
from megac.ir.target import Target, target_named
from megac.schedule.knobs import Variant
from megac.tuning.processes import in_own_process

MOST_FAULTS = 10  # More than that, and the GPU or the incumbent is more likely to blame than the candidates.

Results = dict[str, dict[str, Any]]  # for each program of a round; a step's has no name


@dataclass(frozen=True)
class Search:
    recipe: shared.Recipe
    context: int
    batch: int
    start: Settings | None
    jobs: int | None

    @property
    def unit(self) -> str:
        return "a step" if self.recipe.drafter is None else "a round"

    def run(self, seconds: float) -> Results:
        """The log holds each fault, so the next process goes on without that candidate."""
        for faults in range(MOST_FAULTS):
            if faults:
                terminal.progress("that process cannot use the GPU again, so the search goes on in a new one")
            if isinstance(outcome := in_own_process(partial(self.attempt, seconds)), dict):
                return outcome
            seconds = outcome
        raise DeviceError(
            f"{MOST_FAULTS} candidates faulted the GPU. Run the same command to go on without them. "
            "Please report this with the model's name."
        )

    def attempt(self, seconds: float) -> Results | float:
        """The results; or, after a fault, the seconds that are left."""
        from megac.compiler.options import parse_device
        from megac.tuning.tuner import CandidateFault, round_tuners, tuner

        if parse_device(self.recipe.device).type != "cuda":
            raise DeviceError(
                "`megac tune` needs a GPU. Without one, `megac evaluate` validates and checks a proposal."
            )
        with terminal.visible_warnings():
            compiled = self.recipe.compiled()
            terminal.progress("checking the model against the reference")
            starts: list[float] = []  # of the studies so far

            def report(trial: records.Trial) -> None:
                terminal.progress(f"{time.monotonic() - starts[-1]:4.0f} s  {_in_words(trial)}")

            def study(loop: Any, studies: int, title: str) -> dict[str, Any]:
                starts.append(time.monotonic())
                return self._study(loop, seconds / studies, title)

            try:
                if self.recipe.drafter is None:
                    with tuner(compiled, job_of(compiled, self.batch, "h100"), self.context, report) as loop:
                        return {"": study(loop, 1, f"batch {self.batch}")}
                with closing(round_tuners(compiled, self.context, report)) as loops:
                    return {name: study(loop, count, f"the {name} program") for name, loop, count in loops}
            except CandidateFault:
                return max(0.0, starts[0] + seconds - time.monotonic())

    def _study(self, loop: Any, seconds: float, title: str) -> dict[str, Any]:
        from megac.tuning.plot import plot

        study, model = loop.study, terminal.visible(self.recipe.model)
        terminal.progress(f"the log is {study.folder / records.LOG}, with {len(study.trials())} trials so far")
        try:
            loop.search(time.monotonic() + seconds, self.jobs or max(1, min(_cores() - 2, 16)), self.start)
        finally:
            picture = plot(study.trials(), f"{model} at {self.context}, {title}", f"ms {self.unit}")
            write_whole(study.folder / records.PLOT, picture)
        default_ms, ms = loop.judge.times(loop.judge.executor(loop.job.planned({})), loop.incumbent)
        study.crown(winner := study.winner())  # the defaults too are this context's winner
        found = {"gpu": winner.gpu, "settings": winner.settings, "schedule": winner.schedule}
        return found | {"ms": ms, "default_ms": default_ms, "folder": str(study.folder)}


def job_of(built: Any, batch: int, target: str) -> Job:
    from megac.generation.adapter import engine_of

    engine = engine_of(built)
    base, variant = engine.schedule, Variant(shared.kernel_batch(batch))
    return Job(engine.traced.graph, target_of(engine.backend.device, target), base.precision, base.max_context, variant)


def target_of(device: Any, name: str) -> Target:
    from megac.runtime.driver import device_target

    return device_target(device) if device.type == "cuda" else target_named(name)


def _in_words(trial: records.Trial) -> str:
    outcome = f"{trial.verdict}: {trial.reason}"
    if trial.ms and trial.incumbent_ms:
        outcome = f"{trial.ms:.4f} ms, {trial.ms / trial.incumbent_ms - 1:+.1%}{', kept' * trial.kept}"
    return f"{outcome}  ({describe(trial.settings)})"


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
