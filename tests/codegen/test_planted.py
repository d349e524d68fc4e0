"""Faults planted in the templates. The host twin must show each, or it guards nothing."""

import pytest

from megac import DeviceError
from megac.validator.certify import Certified
from tests import tiny
from tests.twin.executor import TwinExecutor, TwinFault
from tests.validator.build import edit

# name: (whether the hand-over is tagged, the template's text, what replaces it)
FAULTS = {
    "no wait for the counter": (False, ")) >= value;", ")) >= 0;"),
    "no wait for the tags": (True, "return !(differences & 3);", "return true;"),
    "no release": (False, "RELEASE ? increment_release", "false ? increment_release"),
    "no wait for the copy": (
        True,
        "return barrier_passed(&shared.full[at.slot], at.lap);",
        "return true;",
    ),
    "no wait for a free slot": (
        True,
        "while (!ended && !all_copiers(barrier_passed(&shared.empty",
        "while (false && !all_copiers(barrier_passed(&shared.empty",
    ),
    "no barrier before the epilogue": (True, "finisher.settle(round);\n      c.sync();", "finisher.settle(round);"),
    "wrong swizzle": (True, "/ UNITS ^ row) * 16", "/ UNITS) * 16"),
    "wrong KV head": (True, "Op::KV_HEADS + head / Cut::GROUP", "Op::KV_HEADS + head % Op::KV_HEADS"),
    "wrong position in the cache": (
        True,
        "+ past.position * SIZE",
        "+ (past.position + 1) * SIZE",
    ),
    "no wait for the stamps": (True, "differences |= x >> 32 ^ Op::stamp(c);", ""),
    "no wait for the last step's appends": (True, "p.see_appends();", ""),
}


def lower(tagged, slots):
    model = tiny.build("llama", num_key_value_heads=2, num_hidden_layers=1, vocab_size=128)
    return tiny.lower(model, sms=3, tagged=tagged, slots=slots, split_above=12, split_step=16, splits=2)


@pytest.mark.parametrize(("tagged", "slots"), [(True, 2), (False, 2), (True, None)])
def test_with_no_fault_the_same_check_passes(tagged, slots):
    lowered = lower(tagged, slots)
    lowered.check(TwinExecutor(lowered.certified), [1, 2, 3], 24)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_shows(fault):
    tagged, old, new = FAULTS[fault]
    lowered = lower(tagged, None if "appends" in fault else 2)  # this ring holds a whole step

    def plant(kernel):
        if kernel.count(old) != 1:
            pytest.fail("the template has changed, and this fault with it")
        return kernel.replace(old, new)

    executor = TwinExecutor(lowered.certified, edit=plant)
    with pytest.raises((AssertionError, DeviceError, TwinFault)):
        lowered.check(executor, [1, 2, 3], 24)


def test_a_deadlock_raises_and_names_its_place():
    lowered = tiny.lowered("llama", sms=3)
    stuck = edit(lowered.schedule, "stages.1.phases.2.tasks.1.waits.0.extra", 1)
    with pytest.raises(
        DeviceError, match=r"position 0, SM 1 was in \S+o_proj \(phase 3, pass 0\), waiting for the counter phase2"
    ):
        lowered.decode(TwinExecutor(Certified(stuck)), [1], 4)
