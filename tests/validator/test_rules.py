"""For each refusal that the validator can make, a schedule that it is the first to refuse.

So switching off any one of them fails a test here.
"""

import ast
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from megac import UnsafeScheduleError
from megac.ir.expr import Apply, Const, Dot, Load, Lookup, Total
from megac.ir.graph import Format, Heads
from megac.ir.index import Index
from megac.ir.ops import Attention, Convolution, Map, Product, Recurrence
from megac.ir.schedule import Cache, Phase, Region, Signal, Task, Wait
from megac.schedule.knobs import Variant
from megac.validator import certify, races
from tests import tiny
from tests.oracle.edit import LOSSLESS, MXFP4, ORDERED, ops_of, sharing, with_op
from tests.oracle.lowerings import PLAIN, lowering
from tests.oracle.scenarios import overwrites_a_part, reads_a_part, staged_wide
from tests.validator import test_exchanges, test_speculation
from tests.validator.build import edit, phase, schedule, tiles, work

QKV, ATTENTION, OUT = (f"stages.1.phases.{k}." for k in range(3))
ROUTE, UP, DOWN = (f"stages.1.phases.{k}." for k in range(4, 7))
SHARED_UP, SHARED_DOWN = (f"stages.1.phases.{k}." for k in (-2, -1))
SPLIT_KV, MERGE = ATTENTION, OUT
MIXED = "stages.1.phases.4.ops.-1."  # gemma's attention
HEAD, CHOOSE = "stages.2.phases.0.", "stages.2.phases.1."


def with_edits(result, edits):
    for path, change in zip(edits[::2], edits[1::2], strict=True):
        result = edit(result, path, change)
    return result


def llama(*edits, variant=None, name="llama", **knobs):
    """Builds the tiny Llama's schedule, with (path, change) edits."""
    return lambda: with_edits(tiny.lowered(name, sms=4, variant=variant, **knobs).schedule, edits)


def sampling(*edits):
    return llama(*edits, variant=Variant(2, True), split_above=64)


def edited(name):
    return lambda *edits, **knobs: llama(*edits, name=name, **knobs)


experts, gemma = edited("experts"), edited("mixed-windows")


def shared(*edits):
    return experts(*edits, variant=Variant(2))


def reading_its_output(op):
    return replace(op, result=Apply("add", (op.result, Load("buffer", op.output, Index(0, ((1, 1),))))))


def changed(name, kind, part="", also=lambda op: True, **changes):
    """Builds a tiny model's schedule, in which the first op of a kind, or that part of it, has these fields."""

    def make():
        result = tiny.lowered(name, sms=9).schedule
        place, op = next((place, op) for place, op in ops_of(result, kind) if also(op))
        return with_op(result, place, op, **{part: replace(getattr(op, part), **changes)} if part else changes)

    return make


def with_skips(skips):
    return edited("delta")("stages.1.phases.0.skips", skips)


ROW = Load("weight", "weight0", Index())


def split(*edits):
    """Phase 1 of the loop is the split-KV op, and phase 2 its attention."""
    return llama(*edits, split_above=8, split_step=16, splits=2)


def bundled(*edits):
    return llama(*edits, variant=Variant(4), split_step=16, splits=2, bundle=2)


def in_format(form, *edits):
    """As the scheduler tiles int8."""
    return llama("weights.*", lambda w: replace(w, format=form) if w.format else w, *edits, quantize="int8")


def coded(form, *edits, name="llama"):
    """As the scheduler tiles that format."""
    return lambda: with_edits(lowering(name, 4, True, None, PLAIN, form), edits)


def lossless_experts(columns):
    """The down projection takes so many columns of each of three experts."""

    def narrow(weight):
        return replace(weight, shape=(40, 64, columns)) if weight.shape == (40, 64, 256) else weight

    return coded(LOSSLESS, "weights.*", narrow, DOWN + "ops.0.columns", 3 * columns, name="experts")


def with_one_order(weights):
    """The up projection loses its order, and the gate keeps its own."""
    (up,) = (weight for weight in weights if "up_proj" in weight.tensors[0])
    return tuple(replace(w, format=replace(w.format, ordered=False)) if w is up else w for w in weights)


def attention_after_the_head():
    """Nothing shows SM 0's append to SM 1 before the next step."""
    op = Attention("late", Const(1.0), Const(1.0), Const(1.0), Heads(2, 1, 8, 1.0, 0, 0.0), "kv", "a")
    kv, halves = Region("kv", 0, 1), (Region("a", 0, 8), Region("a", 8, 16))
    tasks = Task(0, 0, 0, 1, (kv,), (halves[0], kv)), Task(1, 0, 1, 2, (kv,), halves[1:])
    result = replace(schedule(work(0, "b")), caches=(Cache("kv", 1, 1, 64, 8, "bfloat16"),))
    result = edit(result, "arena.buffers", lambda given: (*given, replace(given[0], name="a", offset=64, size=16)))
    result = edit(result, "stages.1.phases", lambda phases: (phases[0], Phase((op,), tasks), phases[1]))
    return edit(result, "arena.words", 80)


def rewriting(fenced):
    """SM 1 acquires the append as it chooses. Only the signal of that choice tells SM 0 that SM 1's copies are done."""
    result = edit(attention_after_the_head(), "stages.1.phases.1.tasks.0.signal", Signal("appended", True))
    result = edit(result, "stages.1.phases.2.tasks.1.waits", lambda waits: (*waits, Wait("appended", True)))
    result = edit(result, "stages.1.phases.0.tasks.0.waits", (Wait("chosen", fenced), Wait("picked", True)))
    result = edit(result, "arena.counters", lambda given: (*given, replace(given[0], name="appended", offset=60)))
    return edit(result, "arena.cleared", 64)


def read_by_split_kv_alone():
    """Attention has a query of its own, so nothing reads the tagged queries while the past is short."""
    result = edit(split()(), MERGE + "ops.0.query", Const(1.0))
    queries = {region.buffer for region in result.stages[1].phases[1].tasks[0].reads} & {
        op.output for op in result.stages[1].phases[0].ops
    }
    return edit(result, MERGE + "tasks.*.reads", lambda regions: tuple(r for r in regions if r.buffer not in queries))


def made(*phases, **options):
    return lambda: schedule(*phases, **options)


def relaxed(*args, **options):
    return work(*args, **options, fenced=False)


HALF = edit(tiles(work(0, "a", waits=["read"]), (0, 0, 4, "again")), "ops.0.size", 4)
SHIFTED = edit(phase(work(0, "a", ["a"])), "ops.0.term.args.1.index", Index(7, ((1, -1),)))
HANDED = relaxed(0, "a", signal="written"), relaxed(1, "b", ["a"], ["written"], "read")

# (rule, part of the message, the schedule)
CASES = [
    ("limits", "with skips", edited("delta")("stages.1.repeat", 65)),
    ("placement", "must skip only", with_skips((99,))),
    ("placement", "must skip only", with_skips(tuple(range(7)))),
    ("shapes", "has blocks", changed("wide-latent", Product, also=lambda op: op.blocks > 1, blocks=3)),
    ("shapes", "sinks that are not weights", changed("sinks", Attention, sink=Load("table", "table0", Index()))),
    ("shapes", "taps that are weights", changed("delta", Convolution, taps=9)),
    ("shapes", "whole groups of heads", changed("delta", Recurrence, "shape", key_size=42)),
    ("shapes", "has a total", changed("delta", Recurrence, rate=Total((Const(1.0),)))),
    ("shapes", "looks up a row", changed("sinks", Map, term=Lookup(2, 2, (Const(1.0), Const(1.0))))),
    ("bounds", "past its end", changed("sinks", Map, term=Lookup(257, 64, (ROW, Const(1.0))))),
    ("bounds", "other layers", changed("delta", Attention, layers=(0, 1, 2, 3, 4, 5, 6))),
    ("recurrent", "for each pass", changed("delta", Recurrence, offsets=(0,))),
    ("recurrent", "overlap", changed("state-space", Recurrence, offsets=(0, 0))),
    ("shifts", "must shift", changed("delta", Convolution, input=Load("buffer", "lm_head", Index(), (0, 1)))),
    ("resources", "A wide head", edited("wide-latent")("ring.slots", 2, "ring.in_flight", 2)),
    ("scans", "No split-KV op like", split(SPLIT_KV + "ops.0.shape.window", 9)),
    ("limits", "the extent of", split(SPLIT_KV + "ops.0.kv_head_items", 0)),
    ("shapes", "among its items", split(SPLIT_KV + "ops.0.kv_head_items", 3)),
    ("scans", "No split-KV op like", split("stages.1.phases", lambda p: (p[0], p[2], p[1], *p[3:]))),
    ("scans", "No attention merges", split(MERGE + "ops.0.partials", None)),
    ("scans", "must be stamped", split("arena.buffers.*.stamped", False)),
    ("scans", "in steps of 16", split(SPLIT_KV + "ops.0.split.step", 8)),
    ("scans", "must bundle 1 to 4 rows, not 0", bundled(SPLIT_KV + "ops.0.bundle", 0)),
    ("scans", "must bundle 1 to 4 rows, not 5", bundled(SPLIT_KV + "ops.0.bundle", 5)),
    ("declared", "really writes", bundled(SPLIT_KV + "ops.0.bundle", 1)),
    ("scans", "only a split-KV op's output", llama("arena.buffers.0.stamped", True)),
    (
        "reset",
        "kv:partials lies past",
        llama("arena.cleared", lambda words: words - 32, split_above=8, split_step=16, tagged=False),
    ),
    ("declared", "really reads", split(MERGE + "tasks.0.reads", lambda regions: regions[:-1])),
    ("read-after-write", "self_attn:split_kv", split(SPLIT_KV + "tasks.0.waits", ())),
    # An idle split-KV op has neither waited nor read.
    ("read-after-write", "self_attn (phase 3", split(MERGE + "tasks.0.waits", ())),
    ("tag-wrap", "q_proj", read_by_split_kv_alone),
    ("shapes", "is not causal", gemma(MIXED + "shape.causal", False)),
    ("shapes", "query heads together", llama(ATTENTION + "ops.0.together", 9)),
    ("placement", "signals early", llama(HEAD + "tasks.0.signal.early", 1)),
    ("packing", "no product takes it", llama("weights.0.packed", True)),
    ("packing", "whole units", llama(OUT + "tasks.0.stop", 8, OUT + "tasks.1.start", 8, quantize="int4")),
    ("shapes", "in a known format", llama("weights.-1.format.group", 48, quantize="int8")),
    ("shapes", "in a known format", llama("weights.0.format", Format("int8", 0, False))),
    ("shapes", "in a known format", in_format(replace(LOSSLESS, group=128))),
    ("shapes", "in a known format", in_format(replace(LOSSLESS, zeros=True))),
    ("shapes", "in a known format", in_format(replace(LOSSLESS, ordered=True))),
    ("shapes", "in a known format", in_format(replace(MXFP4, group=0))),
    ("shapes", "in a known format", in_format(replace(MXFP4, group=128))),
    ("shapes", "in a known format", in_format(replace(MXFP4, zeros=True))),
    ("shapes", "in a known format", in_format(replace(MXFP4, ordered=True))),
    ("shapes", "in a known format", in_format(Format("fp8", 128, True))),
    ("shapes", "in a known format", in_format(Format("fp8", 128, False, ordered=True))),
    ("shapes", "must be an unpacked matrix", coded(LOSSLESS, "weights.-1.packed", True)),
    ("shapes", "two of one dtype and format", coded(ORDERED, "weights", with_one_order)),
    ("packing", "whole units", coded(LOSSLESS, OUT + "tasks.0.stop", 4, OUT + "tasks.1.start", 4)),
    ("packing", "whole units", in_format(MXFP4, OUT + "tasks.0.stop", 8, OUT + "tasks.1.start", 8)),
    ("experts", "records of columns", lossless_experts(192)),  # which are three whole strips
    ("resources", "A round must have", llama("ring.round_dots", 16)),
    ("resources", "or not supported", llama("target.name", "old", "target.arch", 80)),
    ("packing", "whole units", llama(OUT + "tasks.0.stop", 4, OUT + "tasks.1.start", 4, packed=True)),
    ("resources", "slots in registers", llama("ring.held", 9)),
    ("shapes", "a first row for each", experts(UP + "ops.0.first_rows", (0,))),
    ("shapes", "must choose 1 to 32", experts(ROUTE + "ops.0.count", 33)),
    ("names", "no buffer called 'nowhere'", experts(UP + "ops.0.experts.route", "nowhere")),
    ("experts", "matrices of one shape", experts(UP + "ops.0.experts.count", 0)),
    ("experts", "whole units of rows", experts(UP + "ops.0.experts.axis", "columns")),
    ("experts", "can name others", experts(ROUTE + "ops.0.size", 41)),
    ("experts", "can name others", experts(UP + "ops.0.experts.route", "model.layers.*.mlp.gate")),
    ("experts", "within a unit", experts(UP + "tasks.0.stop", 4, UP + "tasks.1.start", 4)),
    ("experts", "cannot share its experts", experts("ring.share", True)),
    (
        "experts",
        "cannot share its experts",
        shared(SHARED_DOWN + "ops.0.input", lambda x: Apply("add", (x, Total((x,))))),
    ),
    ("experts", "may not read its own output", shared(SHARED_UP + "ops.0", reading_its_output)),
    ("experts", "reads no route", shared(SHARED_UP + "tasks.0.lead", (Wait("phase1", False),))),
    ("declared", "really writes", shared(SHARED_UP + "tasks.0.writes.0.stop", 8)),
    ("resources", "A prefetch needs", experts("ring.prefetch", 17)),
    ("read-after-write", "before it sees the write by mix", lambda: sharing(reads_a_part())),
    ("write-after-read", "before copy", lambda: sharing(overwrites_a_part())),
    ("experts", "reads no route", experts(OUT + "tasks.0.lead", (Wait("phase1", False),))),
    ("bounds", "from row 200", experts(UP + "ops.0.first_rows", (0, 200))),
    (
        "bounds",
        "more rows of experts",
        experts("weights.*", lambda w: replace(w, shape=(1 << 22, *w.shape[1:])) if len(w.shape) == 3 else w),
    ),
    ("bounds", "no table like", gemma("tables.-1.passes", lambda names: names[1:])),
    ("bounds", "no window for each", gemma(MIXED + "windows", (5,))),
    ("deadlock", "wait in a cycle", experts(DOWN + "tasks.0.lead.0.extra", 1)),
    ("route-lead", "The producer of", experts(DOWN + "tasks.2.lead", ())),
    ("route-lead", "The producer of", experts(UP + "tasks.0.lead.0.extra", -1)),
    ("route-lead", "The producer of", experts(UP + "tasks.1.lead.0.acquire", False, tagged=False)),
    ("limits", "SMs: 2000", llama("sms", 2000)),
    ("limits", "phases a step", llama("stages.1.repeat", 10_000)),
    (
        "limits",
        "pairs of regions",
        llama(ATTENTION + "tasks.*", lambda task: replace(task, reads=task.reads * 2500, writes=task.writes * 2500)),
    ),
    ("names", "More than one counter", llama("arena.counters.0.name", "phase1")),
    ("names", "runs op 9", llama(OUT + "tasks.0.op", 9)),
    ("names", "no counter called 'other'", llama(OUT + "tasks.0.waits.0.counter", "other")),
    ("shapes", "one matrix, or two", llama(OUT + "ops.0.matrices", ())),
    ("shapes", "multiple of 16 bytes", llama(OUT + "ops.0.columns", 63)),
    ("shapes", "do not divide", llama(ATTENTION + "ops.0.shape.kv_heads", 3)),
    ("shapes", "head size", llama(ATTENTION + "ops.0.shape.head_size", 12)),
    ("shapes", "bad window", llama(ATTENTION + "ops.0.shape.window", -1)),
    ("shapes", "no known function", llama(OUT + "ops.0.result", Apply("system", (Dot(0),)))),
    ("shapes", "total of 0 arguments", llama(OUT + "ops.0.result", Total(()))),
    ("shapes", "total of something other", llama(OUT + "ops.0.result", Total((Dot(0),)))),
    ("shapes", "dot product that it does not have", llama(OUT + "ops.0.result", Dot(1))),
    ("shapes", "bad divisor", llama(OUT + "ops.0.input.index", Index(0, ((0, 1),)))),
    ("shapes", "overflows 32 bits", llama(OUT + "ops.0.input.index", Index(0, ((1, 2**30),), 63))),
    ("placement", "no SM of its own", llama(OUT + "tasks.0.sm", 1)),
    ("placement", "out of the bounds", llama(OUT + "tasks.-1.stop", 65)),
    ("placement", "empty tile", llama(OUT + "tasks.0.stop", 0)),
    ("placement", "gap or overlap", llama(OUT + "tasks.0.stop", 8)),
    ("ending", "every SM chooses", llama(CHOOSE + "tasks", lambda tasks: tasks[1:])),
    ("ending", "must be untagged", llama("arena.buffers.-1.tagged", True)),
    ("ending", "at most one sampler", sampling("stages.2.phases", lambda phases: (*phases[:2], *phases[1:]))),
    ("ending", "through any sampler", sampling("stages.2.phases.2.ops.0.picks", "lm_head")),
    (
        "storage",
        "overlaps",
        sampling("batch", 4, "stages.2.phases.1.ops.0.step_rows", 4, "stages.2.phases.1.tasks.-1.stop", 4),
    ),
    ("read-after-write", "sample (phase 7", sampling("stages.2.phases.1.tasks.1.waits.*.acquire", False)),
    ("storage", "overlaps", llama("arena.buffers.0.offset", 0)),
    ("storage", "past the arena", llama("arena.buffers.-1.size", 99)),
    ("storage", "A launch clears", llama("arena.cleared", 1 << 20)),
    ("reset", "starts stale", llama("arena.cleared", lambda words: words - 32)),
    ("reset", "would overflow", llama(OUT + "tasks.0.waits.0.extra", -(2**31))),
    # The count fits for the 64 steps of one pass through the context, and a launch may take more.
    ("reset", "would overflow", llama(OUT + "tasks.0.waits.0.extra", 10_000 - 2**31)),
    ("resources", "not as the schedule describes it", llama("target.sms", 999)),
    ("resources", "cannot all be resident", llama("target.name", "small", "target.sms", 3)),
    ("resources", "cannot advance", llama("ring.in_flight", 0)),
    ("resources", "in flight ahead", llama("ring.ahead", -1)),
    ("resources", "chunk must be", llama("ring.chunk", 1000)),
    ("resources", "bytes of shared memory", llama("ring.slots", 15)),
    (
        "resources",
        "batch must be",
        llama(
            "batch",
            3,
            "arena.buffers",
            lambda buffers: tuple(replace(b, offset=b.offset * 4) for b in buffers),
            "arena.words",
            lambda n: n * 4,
            "arena.cleared",
            lambda n: n * 4,
        ),
    ),
    ("resources", "more than 32 waits", llama(OUT + "tasks.0.waits", lambda waits: waits * 33)),
    ("bounds", "which has 64 elements", llama(OUT + "ops.0.input.index.offset", 1)),
    ("bounds", "fewer rows", llama("weights.0.shape", (255, 64))),
    ("bounds", "for each pass", llama("weights.1.tensors", lambda names: names[1:])),
    ("bounds", "as 256 by 64", llama("weights.-1.shape", (256, 56))),
    ("bounds", "appends at", llama("max_context", 65)),
    ("bounds", "other layers", llama("caches.0.layers", 2)),
    ("bounds", "with another op", llama("stages.1.phases", lambda phases: (*phases, phases[1]))),
    ("bounds", "No op uses", llama("caches", lambda caches: (*caches, replace(caches[0], name="spare")))),
    ("bounds", "touches", llama(OUT + "tasks.0.writes.0.stop", 65)),
    ("declared", "really reads", llama(OUT + "tasks.0.reads", ())),
    ("declared", "really writes", llama(ATTENTION + "tasks.0.writes", lambda regions: regions[:1])),
    ("in-place", "while they read it", made(work(0, "a"), SHIFTED)),
    ("deadlock", "in a cycle", llama(OUT + "tasks.0.waits.0.extra", 1)),
    ("deadlock", "or never", made(work(0, "a", waits=[Wait("nobody", True, 1)]))),
    ("unwritten", "nothing has written", made(work(0, "b", ["a"]), work(0, "a"))),
    ("read-after-write", "before it sees", llama(OUT + "tasks.0.waits.0.extra", -1)),
    ("read-after-write", "before it sees", made(*HANDED)),
    ("read-after-write", "before it sees", made(HANDED[0], work(1, "b", ["a"], ["written"]))),
    ("write-after-write", "both write", made(phase(work(0, "a"), work(1, "a")))),
    ("write-after-write", "has landed", made(HANDED[0], relaxed(1, "a", waits=["written"]))),
    ("write-after-read", "has read it", made(*HANDED, work(0, "a"), tagged="a")),
    ("write-after-read", "pass 1", made(*HANDED, tagged="a", repeat=2)),
    ("stale-tag", "goes stale", made(*HANDED, HALF, work(1, "c", ["a"], ["again"]), tagged="a")),
    ("tag-wrap", "can wrap", made(work(0, "a"), *HANDED, tagged="a")),
    ("cache-lead", "sees the append", attention_after_the_head),
    ("cache-rewrite", "while the last step's late (phase 2, SM 1", lambda: rewriting(fenced=False)),
    (
        "overtaking",
        "can stand in",
        made(work(0, "a", signal="c"), work(1, "b", ["a"], ["c"]), work(2, "d", signal="c"), sms=3),
    ),
]


@pytest.mark.parametrize(("rule", "message", "make"), CASES, ids=[f"{rule}: {message}" for rule, message, _ in CASES])
def test_refusal(rule, message, make):
    problems = certify.validate(make())
    assert any(problem.rule == rule and message in problem.message for problem in problems), problems


@pytest.mark.parametrize("make", [reads_a_part, overwrites_a_part])
def test_what_is_unsafe_only_with_shared_experts_is_accepted_without(make):
    assert not certify.validate(make(leads=True))


def test_a_rewrite_that_has_acquired_the_last_copies_is_accepted():
    assert not certify.validate(rewriting(fenced=True))


@pytest.mark.parametrize("form", [LOSSLESS, MXFP4, ORDERED], ids=str)
@pytest.mark.parametrize("name", ["llama", "experts"])
def test_the_formats_that_those_cases_spoil_are_accepted(name, form):
    sound = coded(form, name=name)()
    assert form in {weight.format for weight in sound.weights} and not certify.validate(sound)


@pytest.mark.parametrize(
    ("form", "columns", "slots"),
    [
        (LOSSLESS, 128, 13),  # no scales
        (MXFP4, 128, 12),  # a byte for each group
        (replace(ORDERED, ordered=False), 16384, 10),
        (ORDERED, 16384, 6),  # one row's input is staged whole
        (ORDERED, 17408, 8),  # or in two equal chunks
    ],
    ids=str,
)
def test_a_format_leaves_room_for_so_many_slots(form, columns, slots):
    assert not certify.validate(staged_wide(form, columns, slots))
    assert [problem.rule for problem in certify.validate(staged_wide(form, columns, slots + 1))] == ["resources"]


def test_a_schedule_too_large_to_order_is_refused_and_not_skipped(monkeypatch):
    schedule = llama()()
    monkeypatch.setattr(races, "MAX_CELLS", 10)
    assert [problem.rule for problem in certify.validate(schedule)] == ["limits"]


def test_the_cases_reach_every_refusal_in_the_source(monkeypatch):
    """A new rule cannot come without its case."""
    folder, reached = Path(certify.__file__).parent, set()

    def refuses(node):
        made = isinstance(node, ast.Call) and ast.unparse(node.func) in ("Problem", "self.problem", "faults.append")
        return made or (isinstance(node, ast.Yield) and isinstance(node.value, ast.Constant | ast.JoinedStr))

    def trace(frame, event, _):
        reached.add((frame.f_code.co_filename, frame.f_lineno))
        return trace if frame.f_code.co_filename.startswith(str(folder)) else None

    schedules, before = [make() for *_, make in CASES], sys.gettrace()
    schedules += [edit(test_exchanges.sound(kind), path, change) for kind, path, change, _ in test_exchanges.CASES]
    test_speculation.sound("eagle3"), test_speculation.sound("dflash")
    sys.settrace(trace)
    try:
        for unsafe in schedules:
            certify.validate(unsafe)
        for check in test_speculation.CASES.values():
            with pytest.raises(UnsafeScheduleError):
                check()
        monkeypatch.setattr(races, "MAX_CELLS", 10)
        certify.validate(llama()())
    finally:
        sys.settrace(before)
    sites = {(str(p), n.lineno) for p in folder.glob("*.py") for n in ast.walk(ast.parse(p.read_text())) if refuses(n)}
    assert len(sites) > 40
    assert sites - reached == set()


def test_a_refusal_names_the_tasks_the_buffer_and_the_region():
    (problem, *_) = certify.validate(llama(OUT + "tasks.3.waits", ())())
    assert problem.region == Region("model.layers.*.self_attn", 0, 32)
    assert problem.tasks == (
        "model.layers.*.self_attn.o_proj (phase 3, SM 3, pass 0, step 0)",
        "model.layers.*.self_attn (phase 2, SM 2, pass 0, step 0)",
    )
    assert all(part in problem.message for part in (*problem.tasks, "model.layers.*.self_attn[0:32]"))
