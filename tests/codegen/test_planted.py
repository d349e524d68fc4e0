"""Faults planted in the templates. The host twin must show each, or it guards nothing."""

import pytest

from megac import DeviceError
from megac.schedule.knobs import Variant
from megac.validator.certify import Certified
from tests import rows, tiny
from tests.marks import slow_but
from tests.twin.executor import TwinExecutor, TwinFault
from tests.validator.build import edit

# name: (whether the hand-over is tagged, the template's text, what replaces it)
FAULTS = {
    "no wait for the counter": (False, "return counted >= own.value;", "return true;"),
    "no wait for the tags": (True, "return !(differences & 3);", "return true;"),
    "no release": (False, "if constexpr (RELEASE) load_flag", "if constexpr (false) load_flag"),
    "no wait for the copy": (
        True,
        "return barrier_passed(&shared.full[at.slot], at.lap);",
        "return true;",
    ),
    "no wait for a free slot": (
        True,
        "all_copiers(free & has_landed(most))",
        "all_copiers(has_landed(most))",
    ),
    "no barrier before the epilogue": (True, "finisher.settle(round);\n      c.sync();", "finisher.settle(round);"),
    "wrong swizzle": (True, "/ UNITS ^ row) * 16", "/ UNITS) * 16"),
    "wrong KV head": (True, "Op::KV_HEADS + head / Cut::GROUP", "Op::KV_HEADS + head % Op::KV_HEADS"),
    "wrong position in the cache": (
        True,
        "(past.stop + past.earlier) * SIZE",
        "(past.stop + past.earlier + 1) * SIZE",
    ),
    "no wait for the stamps": (True, "differences |= x >> 32 ^ Op::stamp(c);", ""),
    "no wait for the last step's appends": (True, "p.await_last_step();", ""),
}


def planter(old, new):
    def plant(kernel):
        if kernel.count(old) != 1:
            pytest.fail("the template has changed, and this fault with it")
        return kernel.replace(old, new)

    return plant


def lower(tagged, slots):
    model = tiny.build("llama", num_key_value_heads=2, num_hidden_layers=1, vocab_size=128)
    return tiny.lower(model, sms=3, tagged=tagged, slots=slots, split_above=12, split_step=16, splits=2)


@pytest.mark.parametrize(("tagged", "slots"), [(True, 2), (False, 2), (True, None)])
def test_with_no_fault_the_same_check_passes(tagged, slots):
    lowered = lower(tagged, slots)
    lowered.check(TwinExecutor(lowered.certified), [1, 2, 3], 24)


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.slow
def test_a_planted_fault_shows(fault):
    tagged, old, new = FAULTS[fault]
    lowered = lower(tagged, None if "appends" in fault else 2)  # this ring holds a whole step
    executor = TwinExecutor(lowered.certified, edit=planter(old, new))
    with pytest.raises((AssertionError, DeviceError, TwinFault)):
        lowered.check(executor, [1, 2, 3], 24)


# name: (the template's text, what replaces it)
ROW_FAULTS = {
    "a row reads its own run from the cache": ("stop = row.position - earlier;", "stop = row.position;"),
    "no triangle": ("if (past.earlier_in_window()) take", "if (false) take"),
    "the triangle ignores the window": ("return window ? lesser(earlier, window - 1) : earlier;", "return earlier;"),
    "a bundle's rows share the first one's window": ("window_start + (first_query + line) / Op::TOGETHER", "0"),
    "a dead row appends": (" || !c.row(first_row).count) return;", ") return;"),
    "a row takes another's partial": ("0 : first_row + row(h) - lead);", "0 : 0);"),
    "a run chooses from its first row": (
        "row.sequence == sequence ?",
        "row.sequence == sequence && row.first == c.lane ?",
    ),
    "the producer reads the last step's rows": ("if constexpr (BATCH > 1) await_last_step();", ""),
    "no barrier before the results replace the queries": ("if constexpr (ROWS > 1) c.sync();", ""),
}


def check_rows(edit=None):
    model = tiny.build("gemma3_text", num_key_value_heads=1, head_dim=16, sliding_window=6, sliding_window_pattern=2)
    lowered = tiny.lower(model, max_context=128, variant=Variant(8), sms=3, split_step=16, splits=1)
    rows.check(lowered, TwinExecutor(lowered.certified, edit=edit), rows.mixed_steps(8, 3, 9, seed=1))


def test_with_no_fault_the_check_of_rows_passes():
    check_rows()


@pytest.mark.parametrize("fault", slow_but(ROW_FAULTS, "no triangle", "the producer reads the last step's rows"))
def test_a_planted_fault_in_rows_shows(fault):
    with pytest.raises((AssertionError, DeviceError, TwinFault)):
        check_rows(planter(*ROW_FAULTS[fault]))


def test_a_deadlock_raises_and_names_its_place():
    lowered = tiny.lowered("llama", sms=3)
    stuck = edit(lowered.schedule, "stages.1.phases.2.tasks.1.waits.0.extra", 1)
    with pytest.raises(
        DeviceError, match=r"position 0, SM 1 was in \S+o_proj \(phase 3, pass 0\), waiting for the counter phase2"
    ):
        lowered.decode(TwinExecutor(Certified(stuck)), [1], 4)


@pytest.mark.slow
def test_a_copy_that_never_lands_raises():
    lowered = tiny.lowered("llama", sms=2)
    lost = planter("barrier_expect(barrier, bytes);", "barrier_expect(barrier, bytes + block_index());")
    with pytest.raises(DeviceError, match=r"position 0, SM 1 was in .*pass 0\), waiting for a copy into its ring"):
        lowered.decode(TwinExecutor(lowered.certified, edit=lost), [1], 4)
