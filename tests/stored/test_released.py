"""Schedules that released versions wrote. Each has a target with not a byte of shared memory to spare.

Never write these files again: they stand for what users have stored.
"""

from dataclasses import replace
from pathlib import Path

import pytest

import megac
from megac.ir import serial
from megac.measure.verify import continuation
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


@pytest.mark.parametrize("name", ["v1-llama-fp32", "v1-window-softcap"])
def test_its_kernel_fits_and_runs(name):
    fresh = tiny.lower(model_of(name))
    stored = replace(fresh, certified=certify(serial.load(FILES[name])))
    stored.check(TwinExecutor(stored.certified), [1, 2, 3], 8)
