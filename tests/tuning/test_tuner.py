"""The loop on the CPU executor, with times from a formula in place of a GPU's."""

import json
import os
import time
from concurrent.futures import Future
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import count

import pytest
import torch

import megac
from megac.cli.search import Search
from megac.cli.shared import Recipe
from megac.codegen import source
from megac.compiler import records
from megac.compiler.job import Job
from megac.compiler.winners import Winners
from megac.generation.adapter import engine_of
from megac.ir import serial
from megac.ir.target import TARGETS, Target
from megac.measure.rig import rig
from megac.runtime.driver import device_target
from megac.schedule.knobs import Variant
from megac.tuning import tuner
from megac.tuning.builders import Builders
from megac.tuning.judge import Judge
from megac.tuning.plot import plot
from megac.tuning.study import Study
from tests import tiny
from tests.twin.executor import TwinExecutor
from tests.validator.build import edit

GPU = Target("Some GPU", 90, 4, 232448)
BEST = {"in_flight": 4, "held": 4}


class FormulaJudge(Judge):
    """A step's time depends on three knobs, and drifts and jitters."""

    ticks = count()

    def seconds(self, executor):
        schedule, tick = executor.schedule, next(self.ticks)
        fenced = not any(buffer.tagged for buffer in schedule.arena.buffers)
        slowness = 0.03 * abs(schedule.ring.in_flight - 4) + 0.01 * abs(schedule.ring.held - 4) + 0.2 * fenced
        return 1e-3 * (1 + slowness) * (1 + 1e-5 * tick + 1e-4 * (tick * 7 % 5))


class BuildersInProcess(Builders):
    breaks = staticmethod(lambda settings: None)

    def _new_pool(self):
        return None

    def submit(self, settings):
        self.pending[future := Future()] = settings
        try:
            future.set_result(self.breaks(settings) or self.job.planned(settings))
        except Exception as error:
            future.set_exception(error)

    def close(self):
        pass


@pytest.fixture(autouse=True)
def no_gpu_needed(tmp_path, monkeypatch):
    monkeypatch.setenv("MEGAC_TUNING_DIR", str(tmp_path))
    monkeypatch.setattr(tuner, "Builders", BuildersInProcess)
    monkeypatch.setattr(tuner, "_alive", lambda device: True)


@pytest.fixture(scope="module")
def model():
    return megac.compile(tiny.build("llama", num_hidden_layers=1, num_key_value_heads=2), max_context=64)


@pytest.fixture
def job(model):
    return Job(engine_of(model).traced.graph, GPU, "fast", 64)


@pytest.fixture
def loop(model, job):
    @contextmanager
    def make(report=lambda trial: None, context=8):
        study = Study(records.untuned(job.graph, GPU, "fast", 1, context))
        with study.held(), rig(model, 20, 1) as ready:
            judge = FormulaJudge(ready, engine_of(model).executor(Variant(), 1), 1e-3, 8)
            made = tuner.Tuner(job, study, judge, report)
            made.on_gpu = True
            yield made

    return make


def search(made, start=None):
    made.search(time.monotonic() + 100, 3, start)
    return made.study.trials()


def test_it_finds_the_best_and_keeps_nothing_that_only_noise_favours(loop, job):
    with loop() as made:
        trials = search(made)
    assert made.study.winner().settings == BEST and len(trials) > 20
    assert all(trial.settings.keys() <= BEST.keys() for trial in trials if trial.kept)
    assert plot(trials, "a title").startswith(b"\x89PNG")
    assert Winners(job)(Variant(), 5) == job.planned(BEST)
    assert Winners(job)(Variant(1, True), 5).schedule.ring.held == 4
    assert Winners(job)(Variant(2), 5) == replace(job, variant=Variant(2)).planned({})
    assert Winners(replace(job, target=replace(GPU, name="Another")))(Variant(), 5).schedule.ring.held != 4


def test_it_resumes_after_a_kill_and_outlives_a_failing_candidate(loop, monkeypatch):
    seen = count(1)

    def kill(trial):
        if next(seen) == 6:
            raise KeyboardInterrupt

    monkeypatch.setattr(BuildersInProcess, "breaks", staticmethod(lambda settings: "rows" in settings and 1 / 0))
    with pytest.raises(KeyboardInterrupt), loop(kill) as made:
        search(made)
    before = made.study.trials()
    with (made.study.folder / records.LOG).open("a") as file:
        file.write('{"version": 1, "verdict": "tim')
    with loop() as made:
        trials = search(made)
    assert len(before) == 6 and trials[:6] == before and made.study.winner().settings == BEST
    timed = [json.dumps(trial.settings) for trial in trials if trial.verdict == "timed"]
    assert len(set(timed)) == len(timed)
    assert {trial.reason for trial in trials if trial.verdict == "failed"} == {"ZeroDivisionError: division by zero"}


def test_a_candidate_that_faulted_the_gpu_is_never_tried_again(loop, monkeypatch):
    monkeypatch.setattr(BuildersInProcess, "breaks", staticmethod(lambda settings: settings == {"sms": 2} and 1 / 0))
    monkeypatch.setattr(tuner, "_alive", lambda device: False)
    with pytest.raises(tuner.CandidateFault), loop() as made:
        made.space = {"sms": [None, 2, 3]}
        search(made)
    with loop() as made:
        made.space = {"sms": [None, 2, 3]}
        trials = search(made)
    assert [(trial.settings, trial.verdict) for trial in trials] == [({"sms": 2}, "failed"), ({"sms": 3}, "timed")]


def test_a_start_that_faults_the_gpu_ends_the_search_and_no_candidate_is_blamed(loop, monkeypatch):
    def fault(judge, candidate):
        raise megac.DeviceError("an illegal address")

    monkeypatch.setattr(FormulaJudge, "fault", fault)
    monkeypatch.setattr(tuner, "_alive", lambda device: False)
    with pytest.raises(megac.DeviceError, match="an illegal address"), loop() as made:
        search(made, {"sms": 2})
    assert made.study.trials() == []
    with pytest.raises(megac.DeviceError, match="faulted the GPU") as raised, loop() as made:
        made.evaluate({"sms": 2})
    assert raised.type is megac.DeviceError


def test_the_command_searches_and_after_a_fault_has_the_rest_of_its_time(loop, model, monkeypatch, capsys):
    monkeypatch.setattr("megac.compiler.options.parse_device", lambda _: torch.device("cuda"))
    monkeypatch.setattr(Recipe, "compiled", lambda _: model)
    monkeypatch.setattr(tuner, "tuner", lambda _, job, context, report: loop(report))
    monkeypatch.setattr(tuner, "space_of", lambda *_: {"sms": [2], "held": [4]})
    monkeypatch.setattr(BuildersInProcess, "breaks", staticmethod(lambda settings: "sms" in settings and 1 / 0))
    monkeypatch.setattr(tuner, "_alive", lambda device: False)
    command = Search(Recipe("tiny", None, None, None, None, None), 8, 1, None, 1)
    left = command.attempt(100)
    assert 0 < left < 100 and "failed: It faulted the GPU." in capsys.readouterr().err
    monkeypatch.setattr(BuildersInProcess, "breaks", staticmethod(lambda settings: None))
    assert command.attempt(left)[""]["settings"] == {"held": 4}


def test_a_full_disk_and_a_deleted_winner_lose_nothing(loop, monkeypatch):
    with monkeypatch.context() as patch, loop() as made:
        patch.setattr(BuildersInProcess, "breaks", staticmethod(lambda settings: os.write(-1, b"")))
        assert {trial.verdict for trial in search(made)} == {"failed"}
    for _ in range(2):
        (made.study.folder / records.WINNER).unlink(missing_ok=True)
        with loop() as made:
            search(made)
        assert made.study.winner().settings == BEST


def test_a_named_target_finds_the_study_of_a_live_gpu(job):
    named = replace(job, target=TARGETS["h100"])
    live = Study.of(replace(job, target=replace(named.target, name="NVIDIA H100 80GB HBM3")), 128)
    with live.held():
        live.crown(replace(live.blank, settings=BEST))
    assert Study.of(named, 128).folder == live.folder != Study.of(named, 256).folder


def test_a_poor_start_is_stored_only_once_it_beats_the_winner(loop):
    poor = {"tagged": False, "in_flight": 1, "held": 0}
    with loop() as made:
        made.search(time.monotonic(), 3, poor)
        assert made.study.winner().settings == {}
        search(made, poor)
    assert made.study.winner().settings == BEST


def test_a_new_search_starts_from_the_nearest_record_and_a_call_takes_the_nearest_winner(loop, job):
    for context, settings in ((4, BEST), (2000, {"sms": 2})):
        with loop(context=context) as made:
            made.study.crown(replace(made.study.blank, settings=settings))
    winners = Winners(job)
    assert (winners(Variant(), 10), winners(Variant(), 500)) == (job.planned(BEST), job.planned({"sms": 2}))
    with loop() as made:
        assert search(made)[0].settings == BEST


def test_a_whole_schedule_that_wins_is_what_compile_takes(loop, job):
    proposal = edit(job.planned({"held": 4}).schedule, "ring.in_flight", 4)
    with loop() as made:
        assert "must have a max_context of 64" in made.evaluate(replace(proposal, max_context=40)).reason
        assert made.evaluate({"held": 4}).kept and made.evaluate(proposal).kept
    assert Winners(job)(Variant(), 1).schedule == proposal
    assert Winners(replace(job, max_context=32))(Variant(), 1).schedule == replace(proposal, max_context=32)
    (made.study.folder / made.study.winner().schedule).unlink()
    with loop() as made:
        assert Winners(job)(Variant(), 1).schedule == made.incumbent.schedule == job.planned({"held": 4}).schedule


def test_a_kernel_that_is_wrong_only_past_a_split_boundary_is_turned_down(loop, monkeypatch):
    def drop_a_part(kernel):
        return kernel.replace("c.lane < count ? softmax_weight", "c.lane < 1 ? softmax_weight")

    with loop() as made:
        monkeypatch.setattr(made.backend, "executor", lambda certified: TwinExecutor(certified, edit=drop_a_part))
        trial = made.evaluate(BEST | {"sms": 2, "split_above": 4, "split_step": 16, "splits": 2})
    assert (trial.verdict, trial.ms, trial.kept) == ("wrong", None, False) and "position 17" in trial.reason


def test_a_damaged_or_newer_record_costs_a_warning_and_is_left_alone(loop, job, caplog):
    with loop() as made:
        made.evaluate(BEST)
    path = made.study.folder / records.WINNER
    for text in (path.read_text().replace('"version": 1', '"version": 2'), "{", path.read_text().replace("held", "x")):
        path.write_text(text)
        assert Winners(job)(Variant(), 1) == job.planned({}) and str(path) in caplog.text
        with pytest.raises(megac.InputError, match="Cannot use the tuning record"), loop():
            pass
        assert path.read_text() == text


def test_one_search_at_a_time(loop):
    with loop() as made, pytest.raises(megac.InputError, match="Another megac"), Study(made.study.blank).held():
        pass


def test_candidates_compile_in_other_processes_and_one_may_die(job):
    with closing(Builders(job, 2)) as builders:
        assert builders.pool.submit(os.abort).exception()
        builders.submit({"sms": 2}), builders.submit({"sms": 99})
        results = {settings["sms"]: built for settings, built in (builders.take(100), builders.take(100))}
    assert source.render(results[2].result()) and isinstance(results[99].exception(), megac.InputError)


def test_packed_copies_follow_the_weights(tmp_path, device):
    model = tiny.model("llama").to(device)
    lowered = tiny.lower(model, sms=3, packed=True, target=device_target(model.device) if device == "cuda" else GPU)
    (tmp_path / "schedule.json").write_text(serial.dumps(lowered.schedule))
    compiled = megac.compile(model, schedule=tmp_path)
    for _ in range(2):
        ids = torch.tensor([[1, 2, 3]], device=device)
        assert torch.equal(*(m.generate(ids, max_new_tokens=8) for m in (compiled, tiny.reference(model))))
        packed = engine_of(compiled).weights.packed["lm_head.weight:packed"]
        assert torch.equal(packed.transpose(1, 2).reshape(256, 64), model.lm_head.weight)
        model.lm_head.weight.data.neg_()
