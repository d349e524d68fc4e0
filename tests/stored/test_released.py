"""Schedules that released versions wrote. Each has a target with not a byte of shared memory to spare.

Never write these files again: they stand for what users have stored.
"""

from dataclasses import replace
from pathlib import Path

import pytest

import megac
from megac.ir import serial
from megac.ir.target import TARGETS
from megac.measure.verify import continuation, greedy
from megac.validator.certify import certify
from tests import tiny
from tests.twin.executor import TwinExecutor

FILES = {path.stem: path for path in sorted(Path(__file__).parent.glob("v*.json"))}


def model_of(name):
    case = name.split("-", 1)[1]
    return tiny.model(case) if case in tiny.CASES else tiny.build(case)


@pytest.mark.parametrize("name", FILES)
def test_it_opens_and_gives_the_references_tokens(name):
    model = model_of(name)
    compiled = megac.compile(model, schedule=FILES[name])
    assert continuation(compiled, [1, 2, 3], 12) == continuation(tiny.reference(model), [1, 2, 3], 12)


@pytest.mark.parametrize("name", ["v1-llama-fp32", "v1-window-softcap", "v2-wide", "v2-experts", "v2-neox"])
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
