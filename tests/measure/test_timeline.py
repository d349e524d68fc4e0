"""The timeline, as the host twin records it."""

import json
import re

import pytest
import torch

import megac
from megac.codegen import nvrtc, source
from megac.ir import cost
from megac.measure import timeline, views
from megac.measure.rig import rig
from megac.measure.timeline import Moment
from tests import tiny
from tests.twin.executor import TwinExecutor


@pytest.fixture(scope="module")
def lowered():
    return tiny.lower(tiny.build("llama", num_key_value_heads=2), sms=3, split_above=20, split_step=16, splits=2)


def test_the_phases_add_up_and_recording_changes_no_bit(lowered):
    recording = TwinExecutor(lowered.certified, timeline=True)
    with rig(megac.compile(lowered.model, precision="exact", max_context=64), 40, 1) as ready:
        recorded = timeline.record(ready, recording, 24)
        assert torch.equal(*(ready.logits(side, 24, 2) for side in (recording, TwinExecutor(lowered.certified))))
    moments, losses = recorded.micros[..., : Moment.DONE + 1], timeline.losses(recorded, 1e6)
    assert (moments[..., 1:] >= moments[..., :-1]).all()
    assert sum(loss.time for loss in losses) == pytest.approx(moments[-1].max() / timeline.STEPS)
    assert [loss.lost for loss in losses] == sorted((loss.time - loss.ceiling for loss in losses), reverse=True)
    ceilings = {loss.phase.rpartition(".")[2]: loss.ceiling for loss in losses}
    assert ceilings["self_attn"] == 0 and ceilings["lm_head"] == 256 * 64 * 2
    assert ceilings["self_attn:split_kv"] == (cost.attended_bytes(lowered.schedule, 24 + 31)) / 2
    slices = [event for event in json.loads(views.perfetto_trace(recorded))["traceEvents"] if event["ph"] == "X"]
    assert {event["tid"] for event in slices if event["name"] == "lm_head"} == {1, 2, 3}
    assert min(event["ts"] for event in slices) >= 0
    assert views.picture(recorded, "a title").startswith(b"\x89PNG")


@pytest.mark.slow
def test_switched_off_it_leaves_no_instruction(lowered):
    off = source.render(lowered.certified)
    stripped = re.sub(r"(DEVICE void (mark|record)\(.*\{)", r"\1 return;", off)
    stripped = stripped.replace("void timed(Wait wait) {", "void timed(Wait wait) { return wait();")
    assert stripped.count("{ return;") == off.count("{ return;") + 2 and "return wait();" in stripped
    off, stripped = (nvrtc.compile_source(text, 90).cubin for text in (off, stripped))
    assert off == stripped
