"""Schedules, tuning records and pickles that released versions wrote.

Never write these files again: they stand for what users have stored. Each schedule has a target with not a byte of
shared memory to spare. A pickle holds a random model of 8,000 numbers.
"""

import pickle
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

import pytest

import megac
from megac.compiler.job import Job
from megac.compiler.records import untuned
from megac.compiler.winners import Winners
from megac.generation.adapter import engine_of
from megac.ir import serial
from megac.ir.graph import Format
from megac.ir.target import TARGETS, Target
from megac.measure.verify import continuation, greedy
from megac.schedule.knobs import Variant
from megac.tuning.study import Study
from megac.validator.certify import certify
from tests import tiny
from tests.twin.executor import TwinExecutor

HERE = Path(__file__).parent
FILES = {path.stem: path for path in sorted(HERE.glob("v*.json"))}  # named vVERSION-CASE, or vVERSION-CASE+FEATURE


def model_of(name):
    case, _, feature = name.split("-", 1)[1].partition("+")
    return tiny.model(case, feature if "int" in feature else None) if case in tiny.CASES else tiny.build(case)


@pytest.mark.parametrize("name", FILES)
def test_it_opens_and_gives_the_references_tokens(name):
    model = model_of(name)
    compiled = megac.compile(model, schedule=FILES[name])
    assert continuation(compiled, [1, 2, 3], 12) == continuation(tiny.reference(model), [1, 2, 3], 12)


@pytest.mark.parametrize(
    "name", ["v1-llama-fp32", "v1-window-softcap", "v2-wide", "v2-experts", "v2-neox", "v3-experts+int4"]
)
@pytest.mark.slow
def test_its_kernel_fits_and_runs(name):
    fresh = tiny.lower(model_of(name))
    stored = replace(fresh, certified=certify(serial.load(FILES[name])))
    tolerance = 2e-5 if stored.schedule.precision == "exact" else 1e-2
    stored.check(TwinExecutor(stored.certified), [1, 2, 3], 4 if name == "v2-wide" else 8, tolerance)


@pytest.mark.parametrize("name", ["v1-window-softcap", "v1-olmo2", "v2-mixed-windows", "v2-neox"])
def test_it_serves_a_batch_of_another_size(name, tmp_path):
    """Today's schedule for that batch may group the layers into other caches."""
    model, prompts = model_of(name), [[1, 2, 3], [4, 5, 6], [7, 8, 9]]
    (tmp_path / "schedule.json").write_text(serial.dumps(replace(serial.load(FILES[name]), target=TARGETS["h100"])))
    compiled = megac.compile(model, schedule=tmp_path)
    assert greedy(compiled, prompts, 4).tolist() == greedy(tiny.reference(model), prompts, 4).tolist()


@pytest.mark.parametrize(
    ("name", "variant", "settings"),
    [
        ("v3-llama-fp32+sampling", Variant(1, True), dict(repetition_penalty=1.5)),
        ("v3-window-softcap+batch", Variant(4), {}),
    ],
)
def test_a_schedule_that_samples_or_takes_a_batch_is_the_one_that_runs(name, variant, settings):
    model, prompts = model_of(name), [[k, 2, 3] for k in range(variant.batch)]
    compiled = megac.compile(model, schedule=FILES[name])
    (stored,) = engine_of(compiled).executors.values()
    with mock.patch.object(stored, "launch", side_effect=stored.launch) as launch:
        assert greedy(compiled, prompts, 8, **settings).equal(greedy(tiny.reference(model), prompts, 8, **settings))
    assert stored.schedule == serial.load(FILES[name])
    assert sum(call.args[0].new_tokens for call in launch.call_args_list) == 7  # the first comes with the prompt


def tuned_job(quantize):
    model = megac.compile(tiny.build("llama", num_hidden_layers=1, num_key_value_heads=2), quantize=quantize)
    return Job(engine_of(model).traced.graph, Target("Some GPU", 90, 4, 232448), "fast", 64)


@pytest.mark.parametrize(("quantize", "in_flight", "trials"), [(None, 4, 4), ("int4", None, 3)])
def test_tuning_records_are_found_and_read_whole(quantize, in_flight, trials, monkeypatch, caplog):
    """The unquantised study's winner is a whole schedule, and the other's is settings."""
    job = tuned_job(quantize)
    monkeypatch.setenv("MEGAC_TUNING_DIR", str(HERE / "tuning-v1"))
    caplog.clear()
    ring = Winners(job)(Variant(), 8).schedule.ring
    assert (ring.held, ring.in_flight) == (4, in_flight or job.planned({}).schedule.ring.in_flight)
    assert len(Study.of(job, 8).trials()) == trials and not caplog.text


def test_a_whole_schedule_that_won_serves_a_longer_context(monkeypatch):
    job = replace(tuned_job(None), max_context=4096)
    monkeypatch.setenv("MEGAC_TUNING_DIR", str(HERE / "tuning-v1"))
    schedule = Winners(job)(Variant(), 8).schedule
    assert (schedule.max_context, schedule.ring.in_flight) == (4096, 4)


def test_a_new_field_of_a_weight_format_orphans_no_winner():
    @dataclass(frozen=True)
    class Later(Format):
        more: int = 0

    job = tuned_job("int4")
    later = {name: replace(p, format=p.format and Later(**vars(p.format))) for name, p in job.graph.parameters.items()}
    assert untuned(replace(job.graph, parameters=later), job.target, "fast", 1, 8).model == "c7e2220cb1495b66"


@pytest.mark.filterwarnings("error:megac")
@pytest.mark.parametrize("name", ["plain", "int8", "scheduled", "split"])
def test_a_pickled_model_generates_with_its_options(name):
    model = pickle.loads((HERE / f"model-v1-{name}.pickle").read_bytes())
    assert continuation(model, [1, 2, 3], 12) == continuation(tiny.reference(model), [1, 2, 3], 12)
    schedule = engine_of(model).schedule
    assert (schedule.precision, schedule.max_context, schedule.sms == 2) == ("exact", 24, name == "scheduled")
    assert any(weight.format for weight in schedule.weights) == (name == "int8")
    assert (bool(schedule.split_kvs()), schedule.samples()) == (name == "split",) * 2
    assert engine_of(pickle.loads(pickle.dumps(model))).schedule == schedule
