from dataclasses import fields, replace
from functools import cache

import pytest

from megac.codegen import source
from megac.compiler.job import Job
from megac.compiler.settings import KNOBS
from megac.ir.target import TARGETS
from megac.models import load
from megac.models.trace import trace
from megac.schedule.knobs import Knobs, Variant
from megac.tuning.space import space_of
from tests import real


@cache
def job_for(shape):
    config = load.load_config(real.SHAPES / shape)
    config.num_hidden_layers = 3
    return Job(trace(load.load_shell(config, None)).graph, TARGETS["h100"], "fast", 1 << 15)


def test_the_space_has_every_knob():
    assert KNOBS.keys() == {field.name for field in fields(Knobs)}


@pytest.mark.parametrize("knob", KNOBS)
@pytest.mark.slow
def test_every_knob_changes_the_schedule_and_the_kernel(knob):
    """Each value is certified, and at most one of them repeats what the rule for the default gives."""
    job = job_for(
        {"share": "olmoe-1b-7b", "prefetch": "olmoe-1b-7b", "boost": "qwen2.5-0.5b"}.get(knob, "llama-3.2-1b")
    )
    job = replace(job, variant=Variant(8)) if knob in ("bundle", "share") else job
    default = job.planned({})
    made = [job.planned({knob: value}) for value in space_of(default.schedule, may_pack=True)[knob][1:]]
    others = {certified.schedule: certified for certified in made if certified != default}
    assert len(others) >= max(1, len(made) - 1)
    assert source.render(next(iter(others.values()))) != source.render(default)
