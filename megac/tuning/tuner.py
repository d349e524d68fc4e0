"""The loop: each candidate is validated, checked, timed against the incumbent, logged, and kept if it wins."""

import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain

import torch
from transformers import PreTrainedModel

from megac.codegen import cache, source
from megac.compiler import stored
from megac.compiler.job import Job
from megac.compiler.records import Trial, digest
from megac.compiler.settings import DEFAULTS, Settings, changed
from megac.compiler.winners import schedule_of
from megac.errors import DeviceError, InputError, MegacError, UnsafeScheduleError, UnsupportedModelError
from megac.generation.adapter import engine_of
from megac.ir import cost
from megac.ir.schedule import Schedule
from megac.measure.rig import rig
from megac.measure.rounds import round_rig
from megac.measure.verify import random_prompts, verify
from megac.tuning import search
from megac.tuning.builders import Builders
from megac.tuning.judge import SPAN, Judge, Referee, Scheduled
from megac.tuning.round_judge import RoundJudge, program_jobs
from megac.tuning.space import space_of
from megac.tuning.study import Study
from megac.validator.certify import Certified

_FAULTED = "It faulted the GPU."
_SEEDS = 3  # nearest shapes
_VERIFIED_PROMPT, _VERIFIED_TOKENS = 1024, 32
_LONGEST_CHECK = 1200  # positions that a GPU checks even when tuning for fewer, so that splits are met
_PACKABLE = 8  # weights of up to this fraction of the GPU's memory may be packed


class CandidateFault(DeviceError):
    """This process cannot use the GPU again. The log has the candidate, so a later search skips it."""


class Tuner:
    def __init__(self, job: Job, study: Study, judge: Referee, report: Callable[[Trial], None]) -> None:
        self.job, self.study, self.judge, self.report = job, study, judge, report
        self.backend = judge.backend
        self.on_gpu = self.backend.device.type == "cuda"
        default = job.planned({})
        self.build = digest(source.render(default))
        memory = torch.cuda.get_device_properties(self.backend.device).total_memory if self.on_gpu else 0
        self.space = space_of(default.schedule, _PACKABLE * cost.weight_bytes(default.schedule) <= memory)
        if job.beside:  # the programs of a kernel share their SMs, and their weights
            self.space |= {name: [DEFAULTS[name]] for name in ("sms", "packed")}
        self.start: Settings | None = None
        self._follow_winner()

    def _follow_winner(self) -> None:
        winner = self.study.winner()
        self.start, self.settings = None, winner.settings
        self.incumbent = self.judge.executor(schedule_of(self.job, winner, self.study.folder))

    def evaluate(self, proposal: Settings | Schedule) -> Trial:
        """Settings are changes to the incumbent's."""
        try:
            if isinstance(proposal, dict):
                settings = changed(self.settings, proposal)
                return self._settle(Trial("failed", settings), partial(self.job.planned, settings))
            name = self.study.keep_schedule(proposal) if self.on_gpu else None
            return self._settle(Trial("failed", self.settings, name), partial(self.job.adopted, proposal), whole=True)
        except CandidateFault as fault:  # There is no search to go on with.
            raise DeviceError(str(fault)) from None

    def _settle(self, trial: Trial, make: Callable[[], Certified], whole: bool = False) -> Trial:
        trial = replace(trial, build=self.build, start=self.start)
        try:
            trial, executor = self._try(trial, make, whole)
        except (InputError, UnsafeScheduleError, UnsupportedModelError) as error:
            trial, executor = replace(trial, verdict="rejected", reason=str(error)), None
        except Exception as error:  # whatever one candidate does, the search goes on
            trial, executor = replace(trial, reason=f"{type(error).__name__}: {error}"), None
        if trial.kept and executor:
            self.settings, self.incumbent = trial.settings, executor
            if self.start is None:
                self.study.crown(
                    replace(self.study.blank, settings=trial.settings, schedule=trial.schedule, ms=trial.ms)
                )
        faulted = trial.verdict == "failed" and self.on_gpu and not _alive(self.backend.device)
        trial = replace(trial, reason=f"{_FAULTED} {trial.reason}") if faulted else trial
        if self.on_gpu:
            self.study.add(trial)
        self.report(trial)
        if faulted:
            raise CandidateFault("That candidate faulted the GPU. Please report this with the model's name.")
        return trial

    def _try(self, trial: Trial, make: Callable[[], Certified], whole: bool) -> tuple[Trial, Scheduled | None]:
        certified = make()
        if whole:
            try:
                stored.check_computes(certified.schedule, self.job.graph)
            except InputError as error:
                return replace(trial, verdict="wrong", reason=str(error)), None
        if not self.on_gpu:
            cache.build(source.render(self.job.kernel(certified)), self.job.target.arch)
        executor = self.judge.executor(certified)
        if fault := self.judge.fault(executor):
            return replace(trial, verdict="wrong", reason=fault), None
        if not self.on_gpu:
            return replace(trial, verdict="correct"), None
        duel = self.judge.duel(executor, self.incumbent)
        kept = duel.won and executor.schedule != self.incumbent.schedule
        return replace(trial, verdict="timed", **vars(duel), kept=kept), executor

    def search(self, deadline: float, processes: int, start: Settings | None = None) -> None:
        """Until `time.monotonic()` reaches the deadline, or nothing is left to try.

        A search from `start` learns nothing from the records, and its best then meets the stored winner.
        """
        trials = [trial for trial in self.study.trials() if (trial.build, trial.start) == (self.build, start)]
        best = next((trial.settings for trial in reversed(trials) if trial.kept), start)
        if start is None:
            first = {} if any(trial.kept for trial in trials) else self.settings
            seeds = [best or {}, {}, *(self._fitted(winner.settings) for winner in self.study.nearest(_SEEDS))]
        else:
            first, seeds = start, []
            self.start, self.settings = start, start if best is None else best
            self.incumbent = self.judge.executor(self.job.planned(self.settings))
            if fault := self.judge.fault(self.incumbent):  # Unchecked, its faults would be blamed on each candidate.
                raise MegacError(f"The settings to start from are wrong. {fault} Please report this.")
        # A failure may have been the machine's, and the log's best may have lost its winner's file.
        settled = (t.settings for t in trials if t.verdict != "failed" or str(t.reason).startswith(_FAULTED))
        tried = {*map(search.key, (first, *settled))} - {search.key(best or first)} | {search.key(self.settings)}
        schedules = {self.incumbent.schedule}
        with closing(Builders(self.job, processes)) as builders:
            while time.monotonic() < deadline:
                while len(builders.pending) < processes + 1:
                    timed, pending = search.scores(trials, first), list(builders.pending.values())
                    proposals = chain(seeds, search.proposals(self.space, self.settings, timed, pending))
                    if (settings := next((s for s in proposals if search.key(s) not in tried), None)) is None:
                        break
                    tried.add(search.key(settings))
                    builders.submit(settings)
                if not (taken := builders.pending and builders.take(deadline - time.monotonic())):
                    break
                settings, built = taken
                if not built.exception():
                    if built.result().schedule in schedules:  # a value that the default has already
                        continue
                    schedules.add(built.result().schedule)
                trials.append(self._settle(Trial("failed", settings), built.result))
        if start is not None:
            found = self.settings
            self._follow_winner()
            self._settle(Trial("failed", found), partial(self.job.planned, found))

    def _fitted(self, settings: Settings) -> Settings:
        return {name: value for name, value in settings.items() if value in self.space[name]}


def _alive(device: torch.device) -> bool:
    try:
        torch.cuda.synchronize(device)
    except RuntimeError:
        return False
    return True


@contextmanager
def tuner(model: PreTrainedModel, job: Job, context: int, report: Callable[[Trial], None]) -> Iterator[Tuner]:
    """Verifies the model as it is compiled, which then anchors the checks. Without a GPU nothing is stored."""
    engine, batch, on_gpu = engine_of(model), job.variant.batch, model.device.type == "cuda"
    study = Study.of(job, context)
    length = max(context + SPAN, min(_LONGEST_CHECK, job.max_context - 1)) if on_gpu else context + 2
    with study.held() if on_gpu else nullcontext():
        prompt, tolerance = _verified(model, context, batch)
        with rig(model, length, batch) as ready:
            yield Tuner(job, study, Judge(ready, engine.executor(job.variant, prompt), tolerance, context), report)


def round_tuners(
    model: PreTrainedModel, context: int, report: Callable[[Trial], None]
) -> Generator[tuple[str, Tuner, int]]:
    """For a model with a drafter: for each program of a round its name, its tuner, and the number of programs."""
    _, tolerance = _verified(model, context, 1)
    with round_rig(model, context) as ready:
        for job in (jobs := program_jobs(ready)):
            with (study := Study.of(job, context)).held():
                judge = RoundJudge(ready, job, tolerance)
                yield judge.program.name.lower(), Tuner(job, study, judge, report), len(jobs)


def _verified(model: PreTrainedModel, context: int, batch: int) -> tuple[int, float]:
    """The length of the prompts that were verified, and the RMS error that a candidate may add."""
    longest = engine_of(model).schedule.max_context
    prompt = min(context, _VERIFIED_PROMPT, max(1, longest - _VERIFIED_TOKENS))
    parity = verify(model, [random_prompts(model, [prompt] * batch)], min(_VERIFIED_TOKENS, longest - prompt))
    if not parity.holds:
        raise MegacError(f"{parity} A wrong result is not tuned.")
    return prompt, parity.allowed_rms_error / 2
