import time
from dataclasses import replace

import pytest

from megac.ir import cost
from megac.ir.target import TARGETS
from megac.models import load
from megac.models.trace import trace
from megac.schedule.plan import plan
from megac.validator.certify import validate
from tests import real
from tests.validator.build import edit


def seconds(schedule):
    times = []
    for _ in range(3):
        start = time.process_time()
        assert not validate(schedule)
        times.append(time.process_time() - start)
    return min(times)


@pytest.mark.slow
def test_the_8b_shape_validates_quickly_and_near_linearly():
    shell = load.load_shell(load.load_config(real.SHAPES / "llama-3.1-8b"), None)
    base = plan(trace(shell).graph, TARGETS["h100"], "fast", 4096)
    deep = edit(edit(base, "stages.1.repeat", 325), "caches.*.layers", 325)
    deep = edit(deep, "weights.*.tensors", lambda names: names if len(names) == 1 else (names * 11)[:325])
    deep = replace(deep, ring=replace(deep.ring, slots=8))
    assert cost.task_count(deep) >= 10 * cost.task_count(base)
    short, long = seconds(base), seconds(deep)
    print(f"{cost.task_count(base)} tasks in {short:.2f} s, {cost.task_count(deep)} in {long:.2f} s")
    assert short < 3 and long < 15 * short
