"""The oracle on steps of given rows, and the launches that it chooses itself."""

from dataclasses import replace
from itertools import pairwise

import pytest

from megac.ir.schedule import Signal
from tests.oracle.accesses import accesses, kernel_of, span
from tests.oracle.explore import judge
from tests.oracle.past import turn
from tests.oracle.rows import Run, launches
from tests.oracle.scenarios import attention_after_the_head, changed, last_item_unfenced, rewritten, splitting

PARTIAL = 2 * (8 + 2)  # words


def steps(*runs):
    """A launch of one run a step."""
    return [[(Run(*run),) for run in runs]]


def turn_of(schedule, place, runs):
    (op,), (task,), kernel = schedule.phases()[place].ops, schedule.phases()[place].tasks, kernel_of(schedule)
    return turn(task, op, accesses(op, task, kernel), kernel, {"kv": schedule.caches[0]}, 0, runs)


@pytest.mark.parametrize(
    ("runs", "kind"),
    [
        ([(0, 5), (0, 6), (0, 7), (0, 8)], None),
        ([(0, 5), (0, 5), (0, 5)], None),  # the position that a step appends at is not among its copies
        ([(0, 5), (1, 4), (0, 6)], None),
        ([(0, 5), (0, 6), (0, 5)], "lost-cache"),
        ([(0, 5), (0, 0)], "lost-cache"),
    ],
)
def test_an_unordered_append_fails_only_if_it_goes_back_into_the_last_copies(runs, kind):
    verdict = judge(rewritten(), launches=steps(*runs))
    assert (verdict.kind, verdict.exhaustive) == (kind, not kind)


def test_a_step_may_go_back_past_the_window():
    assert judge(changed(rewritten(), 2, windows=(3,)), launches=steps((0, 9), (0, 6))).exhaustive
    assert judge(changed(rewritten(), 2, windows=(3,)), launches=steps((0, 9), (0, 7))).kind == "lost-cache"


@pytest.mark.parametrize(("early", "kind"), [(0, None), (1, None), (2, "lost-cache")])
def test_a_relaxed_signal_protects_the_copies_unless_it_goes_before_them(early, kind):
    assert judge(rewritten(Signal("c2", False, early))).kind == kind


@pytest.mark.parametrize(
    ("runs", "kind"),
    [
        ([(0, 5), (1, 6), (0, 6)], None),  # a whole step lies between the append and its copy
        ([(0, 5), (0, 3), (0, 4)], "stale-cache"),  # the copy may bring what position 3 held before the launch
    ],
)
def test_a_copy_needs_the_last_append_to_its_own_sequence(runs, kind):
    assert judge(attention_after_the_head(), launches=steps(*runs)).kind == kind


@pytest.mark.parametrize(
    ("bundle", "runs", "active"),
    [
        (2, [Run(0, 49, 2)], True),  # the fourth split of the pool
        (2, [Run(0, 48, 2)], False),
        (1, [Run(0, 17, 2)], True),
        (1, [Run(0, 16, 2)], False),  # the second row takes position 16 from its run, and not from the cache
        (2, [Run(0, 3), Run(1, 17)], True),
        (2, [Run(0, 17), Run(1, 3)], False),
        (2, [Run(0, 60)], False),  # the second row is dead
    ],
)
def test_an_item_is_active_only_if_its_bundle_has_its_split(bundle, runs, active):
    schedule = last_item_unfenced(batch=2, bundle=bundle)
    assert judge(schedule, launches=[[tuple(runs)] * 3]).kind == ("stale-read" if active else None)


def test_a_bundle_pools_its_items_and_each_writes_a_partial_for_every_member():
    """Row 0 has no past. Rows 1 and 2 are a bundle, whose third split falls to row 2. Row 3 is a short bundle."""
    schedule, runs = splitting(batch=4, bundle=2), (Run(0, 0), Run(1, 40, 3))
    written = 0
    for place, row, members in ((0, 1, 2), (1, 1, 2), (0, 2, 2), (0, 3, 1), (1, 3, 1)):
        for head in range(2):
            first = ((row * 2 + place) * 2 + head) * 2 * PARTIAL
            written |= span(first, first + members * PARTIAL)
    split, merge = turn_of(schedule, 1, runs), turn_of(schedule, 2, runs)
    assert split.found.writes == merge.found.partials == {"partials": written} and not merge.cached
    assert sorted(copy[1:] for copy in split.cached) == [(1, 0, 8), (1, 0, 24), (1, 8, 24), (1, 24, 40), (1, 24, 40)]


def test_with_no_splits_each_row_reads_its_own_window_below_the_run():
    schedule = splitting(batch=4, bundle=4, windows=(4,), above=3)
    assert [copy[1:] for copy in turn_of(schedule, 2, (Run(2, 9, 4),)).cached] == [(2, 6, 9), (2, 7, 9), (2, 8, 9)]


def test_launches_cross_each_change_in_the_number_of_splits_and_go_back_into_each_end():
    schedule = splitting()
    positions = [[run.position for (run,) in launch] for launch in launches(schedule, kernel_of(schedule), 4, 0)]
    assert positions[:3] == [[1, 2, 3, 4], [15, 16, 17, 18], [16, 17, 18, 17, 0]]


@pytest.mark.parametrize("context", [5, 64])
def test_launches_are_legal_and_mix_their_rows(context):
    schedule, seen = replace(splitting(batch=4, bundle=2), max_context=context), set()
    for launch in (launch for seed in range(20) for launch in launches(schedule, kernel_of(schedule), 5, seed)):
        ends = {}
        for runs in launch:
            rows = sum(run.rows for run in runs)
            assert 1 <= rows <= 4 and len({run.sequence for run in runs}) == len(runs)
            for run in runs:
                assert 0 <= run.position <= min(ends.get(run.sequence, context), context - run.rows)
                seen |= {"back"} if run.position < ends.get(run.sequence, 0) else set()
                ends[run.sequence] = run.position + run.rows
            seen |= {"dead"} if rows < 4 else set()
            seen |= {"both"} if 1 < len(runs) < rows else set()
        seen |= {"moved"} if any(a[0].sequence != b[0].sequence for a, b in pairwise(launch)) else set()
    assert seen == {"back", "dead", "both", "moved"}
