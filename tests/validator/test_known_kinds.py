"""The eight unsafe kinds that AutoMegaKernel's validator accepted, and the three safe kinds that it refused."""

from megac.ir import cost
from megac.ir.schedule import Region, Wait
from megac.validator.certify import validate
from tests import tiny
from tests.validator.build import edit, phase, schedule, tiles, work


def llama():
    return tiny.lowered("llama", sms=4).schedule


def refusal(unsafe, rule):
    problems = validate(unsafe)
    assert problems and problems[0].rule == rule, problems
    return problems[0]


def test_unsafe_a_race_in_a_schedule_of_over_8000_tasks():
    large = tiny.lower(
        tiny.build(
            "llama", num_hidden_layers=20, intermediate_size=1056, hidden_size=1024, head_dim=16, num_key_value_heads=4
        ),
        rows=8,
    ).schedule
    assert cost.task_count(large) > 8000 and not validate(large)
    problem = refusal(edit(large, "stages.1.phases.4.tasks.77.waits", ()), "read-after-write")
    assert "down_proj (phase 5, SM 77" in problem.tasks[0] and problem.region.buffer == "model.layers.*.mlp"


def test_unsafe_two_queues_whose_heads_wait_on_each_others_tails():
    heads = phase(work(0, "a", waits=[Wait("one", True, 1)]), work(1, "b", waits=[Wait("zero", True, 1)]))
    problem = refusal(schedule(heads, phase(work(0, "c", signal="zero"), work(1, "d", signal="one"))), "deadlock")
    assert [task.split(" (")[0] for task in problem.tasks] == ["make a", "make d", "make b", "make c"]


def test_unsafe_a_half_written_buffer_read_whole():
    halves = tiles(work(0, "a"), (0, 0, 4, "low"), (1, 4, 8, "high"))
    problem = refusal(schedule(halves, work(2, "b", ["a"], ["low"]), sms=3), "read-after-write")
    assert problem.region == Region("a", 4, 8)
    only_half = edit(edit(tiles(work(0, "a"), (0, 0, 4, "low")), "ops.0.size", 4), "tasks.0.stop", 4)
    assert refusal(schedule(only_half, work(1, "b", ["a"], ["low"])), "unwritten").region == Region("a", 4, 8)


def test_unsafe_a_tile_out_of_bounds():
    assert "out of the bounds" in refusal(edit(llama(), "stages.1.phases.2.tasks.-1.stop", 72), "placement").message


def test_unsafe_a_kv_append_out_of_bounds():
    assert "appends at 64 positions" in refusal(edit(llama(), "caches.0.positions", 63), "bounds").message


def test_unsafe_an_unordered_overwrite_of_the_fed_back_token():
    unordered = edit(schedule(work(0, "a")), "stages.1.phases.0.tasks.*.waits", ())
    unordered = edit(unordered, "stages.1.phases.1.tasks.*.signal", None)
    problem = refusal(unordered, "write-after-read")
    assert problem.region.buffer == "picks" and "choose" in problem.tasks[1]


def test_unsafe_a_counter_that_starts_stale():
    moved = edit(edit(llama(), "arena.counters.0.offset", llama().arena.words), "arena.words", lambda words: words + 4)
    assert "starts stale" in refusal(moved, "reset").message


def test_unsafe_a_buffer_larger_than_its_storage():
    assert "past the arena" in refusal(edit(llama(), "arena.buffers.-1.size", 4096), "storage").message


def test_safe_an_ordered_write_read_rewrite():
    steps = work(0, "a", signal="written"), work(1, "b", ["a"], ["written"], "read"), work(0, "a", waits=["read"])
    assert not validate(schedule(*steps))


def test_safe_order_by_one_sms_queue_alone():
    assert not validate(schedule(work(0, "a"), work(0, "b", ["a"]), work(0, "a", ["b"]), repeat=3))


def test_safe_disjoint_tiles_on_separate_counters():
    halves = tiles(work(0, "a"), (0, 0, 4, "low"), (1, 4, 8, "high"))
    assert not validate(schedule(halves, work(2, "b", ["a"], ["low", "high"]), sms=3))
