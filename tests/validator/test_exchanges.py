"""Faults that are planted into a schedule for two ranks."""

from dataclasses import replace
from functools import cache

import pytest

from megac.compiler import stored
from megac.errors import InputError, UnsafeScheduleError
from megac.ir import serial
from megac.ir.ops import Exchange
from megac.ir.speculation import Method
from megac.ir.target import TARGETS
from megac.models.trace import trace
from megac.schedule.knobs import Knobs, Variant
from megac.schedule.plan import plan
from megac.schedule.shard import shard
from megac.validator.certify import certify, validate
from megac.validator.speculation import certify_together
from tests import tiny
from tests.validator.build import edit

QKV, OUTPUT, DOWN = (f"stages.1.phases.{k}.ops.0" for k in (0, 2, 4))
HEAD, CHOOSE = "stages.-1.phases.-3.ops.0", "stages.-1.phases.-1.ops.0"


CASES = [
    *(("llama", f"{op}.exchange.scope", "gpu", "scope") for op in (OUTPUT, DOWN, HEAD, CHOOSE)),
    ("llama", f"{DOWN}.exchange.copies", 1, "inbox"),
    ("llama", f"{DOWN}.exchange.offset", lambda offset: offset - 1, "inbox"),
    ("llama", f"{OUTPUT}.exchange.offset", -1, "inbox"),
    ("llama", "inbox", lambda words: words - 32, "inbox"),
    ("llama", "ranks", 3, "inbox"),
    ("llama", "ranks", 1, "ranks"),
    ("llama", "ranks", 9, "limits"),
    ("llama", "inbox", 1 << 30, "limits"),
    ("llama", f"{CHOOSE}.exchange", None, "ranks"),
    ("llama", f"{HEAD}.exchange", None, "ranks"),
    ("llama", f"{HEAD}.vocabulary", 103, "ranks"),
    ("llama", f"{HEAD}.vocabulary", 50, "ranks"),
    ("llama", f"{HEAD}.vocabulary", 100, "declared"),
    ("llama", f"{QKV}.vocabulary", 7, "ranks"),
    ("llama", "stages.0.phases.0.ops.0.exchange", Exchange(), "ranks"),  # the embedding's map
    ("mixtral", "stages.1.phases.5.ops.0.exchange", Exchange(), "ranks"),  # the experts' gate and up
]


@cache
def whole(kind="llama"):
    return trace(tiny.build(kind, num_hidden_layers=3, vocab_size=101, num_key_value_heads=4)).graph


def planned(graph, variant):
    return plan(graph, TARGETS["h100"], "fast", 16, Knobs(sms=3), variant)


def own(kind="llama"):
    return shard(whole(kind), 2)[0]


@cache
def sound(kind="llama"):
    return planned(own(kind), Variant(1, samples=True))


def test_it_is_safe_and_survives_its_file():
    assert validate(sound()) == [] and serial.loads(serial.dumps(sound())) == sound()
    stored.check_computes(sound(), own())


@pytest.mark.parametrize(("kind", "path", "change", "rule"), CASES)
def test_a_planted_fault_is_refused(kind, path, change, rule):
    assert validate(edit(sound(kind), path, change))[0].rule == rule


def test_a_missing_or_surplus_reduction_is_safe_and_is_not_the_model():
    surplus = replace(edit(sound(), f"{QKV}.exchange", Exchange(sound().inbox)), inbox=2 * sound().inbox)
    for schedule in edit(sound(), f"{DOWN}.exchange", None), surplus:
        with pytest.raises(InputError, match="ops are not this model's"):
            stored.check_computes(certify(schedule).schedule, own())


def test_the_programs_of_one_kernel_have_the_same_ranks():
    programs = (certify(planned(graph, Variant(rows, speculates=True))) for graph, rows in ((own(), 1), (whole(), 8)))
    with pytest.raises(UnsafeScheduleError, match="as many ranks"):
        certify_together(Method.LOOKUP, tuple(programs))
