"""`space`, `evaluate`, `tune` and `profile`, as a script would drive them."""

import json
import struct
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch

from megac.cli import search
from megac.compiler.settings import KNOBS
from megac.ir import serial
from megac.ir.expr import Apply, Const
from megac.runtime.driver import device_target
from megac.tuning import tuner
from megac.tuning.judge import Judge
from megac.tuning.processes import in_own_process
from tests import tiny
from tests.validator.build import edit


@pytest.fixture
def evaluate(megac, folder, device):
    def run(proposal):
        status, printed = megac("evaluate", folder, proposal, "--context", 8, "--device", device)
        verdict = json.loads(printed)
        assert verdict["version"] == 1 and status == (verdict["verdict"] in ("rejected", "wrong"))
        return verdict

    return run


def test_the_space_names_every_knob_and_the_incumbent(megac, folder):
    status, printed = megac("space", folder, "--device", "cpu")
    found = json.loads(printed)
    assert status == 0 and list(found["knobs"]) == list(KNOBS)
    idle = {"bundle": [None], "share": [True], "prefetch": [None]}  # these need several rows, or experts
    assert {name: found["knobs"].pop(name)["values"] for name in idle} == idle
    assert all(len(knob["values"]) > 1 and knob["default"] in knob["values"] for knob in found["knobs"].values())
    assert found["incumbent"] == {"settings": {}, "schedule": None, "ms": None}


@pytest.mark.parametrize(("batch", "searched"), [(1, {"prefetch"}), (8, {"share"})])
def test_the_space_of_a_model_with_experts_has_the_knob_that_applies(megac, folder, batch, searched):
    tiny.model("experts").save_pretrained(folder)
    status, printed = megac("space", folder, "--device", "cpu", "--batch", batch)
    knobs = json.loads(printed)["knobs"]
    assert status == 0 and {name for name in ("share", "prefetch") if len(knobs[name]["values"]) > 1} == searched


def test_sound_settings_are_timed_only_on_a_gpu(evaluate, device):
    verdict = evaluate('{"sms": 4, "split_above": 4}')
    assert (verdict["verdict"], verdict["ms"] is None) == (("correct", True) if device == "cpu" else ("timed", False))
    assert verdict["settings"] == {"sms": 4, "split_above": 4}


@pytest.mark.parametrize(
    ("proposal", "reason"),
    [
        ('{"speed": 11}', "no knob 'speed'"),
        ('{"chunk": 1000}', "multiple of 1024"),
        ('{"tagged": 0}', "true or false"),
        ('{"sms": 500}', "more than the"),
        ("{in_flight: 2}", "not valid JSON"),
        ("[2]", "must be a JSON object"),
        ("nowhere.json", "Cannot read"),
    ],
)
def test_bad_settings_are_rejected_with_the_reason(evaluate, proposal, reason):
    verdict = evaluate(proposal)
    assert verdict["verdict"] == "rejected" and reason in verdict["reason"]


def test_an_unsafe_and_a_wrong_schedule_are_each_turned_down(megac, evaluate, folder, tmp_path, device):
    path = tmp_path / "proposal.json"
    assert megac("space", folder, "--context", 8, "--device", device, "-o", path)[0] == 0
    incumbent = serial.load(path)

    def verdict_on(part, change):
        path.write_text(serial.dumps(edit(incumbent, part, change)))
        return evaluate(path)

    unsafe = verdict_on("stages.1.phases.3.tasks.0.waits", ())
    assert (unsafe["verdict"], unsafe["ms"]) == ("rejected", None) and "[read-after-write]" in unsafe["reason"]
    wrong = verdict_on("stages.1.phases.3.ops.0.result", lambda result: Apply("mul", (result, Const(1.001))))
    assert (wrong["verdict"], wrong["ms"]) == ("wrong", None)
    assert verdict_on("ring.in_flight", 1)["verdict"] == ("correct" if device == "cpu" else "timed")


@pytest.mark.parametrize("command", ["tune", "profile"])
def test_timing_needs_a_gpu(megac, folder, command):
    assert "needs a GPU" in megac(command, folder, "--device", "cpu")[0]


def test_after_a_fault_the_search_goes_on_for_the_time_that_is_left(megac, folder, monkeypatch):
    found = {"gpu": "Some GPU", "settings": {"held": 4}, "schedule": None, "ms": 1, "default_ms": 2, "folder": "there"}
    attempts = mock.Mock(side_effect=[40.0, 0.0, {"": found}])
    monkeypatch.setattr(search, "in_own_process", attempts)
    status, printed = megac("tune", folder, "--minutes", 1)
    assert status == 0 and "1.0000 ms on Some GPU, and 2.0000 with the defaults" in printed
    assert [call.args[0].args for call in attempts.call_args_list] == [(60,), (40,), (0,)]
    monkeypatch.setattr(search, "in_own_process", lambda work: 60.0)
    assert "10 candidates faulted the GPU" in megac("tune", folder)[0]
    assert megac.notices.count("goes on in a new one") == 9


def with_a_faulting_candidate(work):
    """The search has two candidates, and the first reads out of bounds."""
    sound = Judge.fault

    def fault(judge, candidate):
        if candidate.schedule.sms == 2:
            torch.zeros(1, device="cuda")[torch.tensor([10**6], device="cuda")].item()
        return sound(judge, candidate)

    with mock.patch.object(Judge, "fault", fault), mock.patch.object(tuner, "space_of", lambda *_: {"sms": [2, 3]}):
        return work()


@pytest.mark.gpu
def test_tune_outlives_a_candidate_that_faults_the_gpu(megac, folder, monkeypatch):
    monkeypatch.setattr(search, "in_own_process", lambda work: in_own_process(partial(with_a_faulting_candidate, work)))
    status, printed = megac("tune", folder, "--jobs", 1, "--json")
    assert status == 0
    first, second = map(json.loads, Path(json.loads(printed)["folder"], "log.jsonl").read_text().splitlines())
    assert first["settings"] == {"sms": 2} and first["reason"].startswith("It faulted the GPU.")
    assert (second["settings"], second["verdict"]) == ({"sms": 3}, "timed")


@pytest.mark.gpu
def test_profile_writes_a_trace_and_a_picture(megac, folder, tmp_path):
    status, printed = megac("profile", folder, "--context", 700, "-o", tmp_path / "out", "--json")
    found = json.loads(printed)
    trace, picture = (Path(name).read_bytes() for name in found["files"])
    assert status == 0 and json.loads(trace)["traceEvents"] and struct.unpack("4x4s", picture[:8]) == (b"\r\n\x1a\n",)
    assert next(phase for phase in found["phases"] if phase["phase"].endswith(":split_kv"))["ceiling"] > 0


@pytest.mark.gpu
@pytest.mark.alone
def test_tune_recovers_from_a_poor_start_and_compile_takes_the_winner(megac, folder):
    """The compilers alone can take a quarter of the minute to start."""
    poor = {"tagged": False, "slots": 1, "held": 0}
    status, printed = megac("tune", folder, "--minutes", 1, "--start", json.dumps(poor), "--json")
    found = json.loads(printed)
    trials = [json.loads(line) for line in Path(found["folder"], "log.jsonl").read_text().splitlines()]
    assert status == 0 and [trial for trial in trials if trial["verdict"] != "timed"] == []
    kept = [trial["settings"] for trial in trials if trial["kept"]]
    assert kept and kept[-1].get("tagged", True), f"{len(trials)} trials kept {kept}"
    assert Path(found["folder"], "progress.png").stat().st_size > 10_000
    if device_target(torch.device("cuda")).name == "NVIDIA H100 80GB HBM3":  # the default target, and no --limits
        assert found["folder"] in megac("compile", folder, "-o", folder.parent / "out")[1]
