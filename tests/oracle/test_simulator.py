"""The oracle finds each kind of failure, and passes what is safe."""

import ast
import random
from dataclasses import replace
from pathlib import Path

import pytest

from megac.ir.expr import Const, Load, Total
from megac.ir.graph import Heads
from megac.ir.index import IDENTITY, Index
from megac.ir.ops import Attention, Experts, Map, Split
from megac.ir.schedule import Ring, Signal, Wait, Weight
from megac.schedule.knobs import Variant
from tests.oracle.accesses import kernel_of
from tests.oracle.edit import declared, silenced, with_arena, with_buffer, with_op, with_tasks, with_weight
from tests.oracle.explore import Effort, judge
from tests.oracle.failure import FORM, ORDER
from tests.oracle.graphs import (
    EXPERTS,
    MIXED,
    WORDS,
    assemble,
    connect,
    ending,
    mixture,
    phase,
    random_graph,
    router,
    split_attention,
)
from tests.oracle.lowerings import MIXTURES, MODELS, PLAIN, TURNED, lowering
from tests.oracle.mutations import mutate
from tests.oracle.past import starts

SIMULATOR = ("failure", "accesses", "copies", "launch", "past", "program", "machine", "explore")


def fill(output, sm, size=WORDS):
    return phase(2, (Map("fill", Const(1.0), size, 1, output), [(sm, 0, size)]))


def copy(source, output, sm, index=IDENTITY):
    return phase(2, (Map("copy", Load("buffer", source, index), WORDS, 1, output), [(sm, 0, WORDS)]))


def chain(*phases, tagged="", batch=1, draws=()):
    """Each phase waits for the one before, on counter c<its place>. The head reads b."""
    schedule = assemble(2, [(1, [*phases, *ending(2, "b", draws)])], set(tagged), batch)
    return connect(schedule, None, "previous", lambda buffers: True, shared=True)


def hand_over(tagged="", batch=1):
    return chain(fill("a", 0), copy("a", "b", 1), tagged=tagged, batch=batch)


def sampling():
    """The head is phase 1, the sampler 2 and the choice 3. Each SM draws for one of two sequences."""
    return chain(fill("b", 0), batch=2, draws=[(0, 0, 1), (1, 1, 2)])


def rewired(place, **changes):
    return changed(sampling(), place, **changes)


def changed(schedule, place, **changes):
    return with_op(schedule, place, schedule.phases()[place].ops[0], **changes)


def half_cleared(batch):
    """The launch clears only the first copy of a, and the reader trusts the tags alone."""
    schedule = with_buffer(edited(hand_over("a", batch), 1, waits=()), "a", offset=512)
    return with_arena(schedule, words=1024, cleared=512 + WORDS)


def edited(schedule, place, **changes):
    return with_tasks(schedule, place, lambda task: replace(task, **changes))


def attention_after_the_head():
    """SM 0 appends after it has released its pick, and SM 1 acquires that only once the next step has begun."""
    one = Const(1.0)
    op = Attention("attend", one, one, one, Heads(2, 1, 8, 1.0, 0, 0.0), "kv", "attended")
    head, choose = ending(2, "b")
    phases = [fill("b", 1), head, phase(2, (op, [(0, 0, 1), (1, 1, 2)])), choose]
    schedule = connect(assemble(2, [(1, phases)], set()), None, "conflicts", lambda buffers: True, shared=True)
    return edited(
        edited(schedule, 2, waits=(Wait("c2", True),), signal=Signal("c2", True)), 3, signal=Signal("c3", False)
    )


def overtaken():
    """SM 1 gives the signal that it waits for, a phase early."""
    schedule = chain(fill("c", 1), fill("a", 0), copy("a", "b", 1))
    return edited(edited(schedule, 0, signal=Signal("c1", True)), 2, waits=(Wait("c1", True, -1),))


def overwritten(tagged):
    """SM 0 writes a again without waiting for SM 1 to read it."""
    schedule = chain(fill("a", 0), copy("a", "b", 1), fill("a", 0), tagged=tagged)
    return edited(edited(schedule, 2, waits=()), 3, waits=(Wait("c1", True),))


def wrapped():
    """The upper words of a are written in one round of four, so the last step's tag looks fresh."""
    short = [fill("a", 0, 2)] * 3
    return edited(chain(fill("a", 0), copy("a", "b", 1), *short, tagged="a"), 1, waits=())


def route(sm=0):
    return phase(2, (router(Const(1.0)), [(sm, 0, 1)]))


def mix(*tiles, axis="rows"):
    return phase(2, (mixture("b", axis=axis), tiles or [(1, 0, MIXED)]))


def mixing(*tiles, tagged=False, axis="rows", writer=None):
    """SM 0 routes in phase 1, and SM 1 multiplies in phase 2."""
    return chain(fill("b", 0), writer or route(), mix(*tiles, axis=axis), tagged=["route"] * tagged)


def rerouted(tagged):
    """SM 0 routes again without waiting for SM 1 to multiply."""
    schedule = chain(fill("b", 0), route(), mix(), route(), tagged=["route"] * tagged)
    return edited(edited(edited(schedule, 3, waits=()), 2, lead=(Wait("c1", True),)), 4, waits=(Wait("c2", True),))


def held_back(slots):
    """The producer has no lead, and only a full ring keeps it from the route. Each product of b takes one slot."""
    plain = phase(2, (replace(mixture("b"), experts=None), [(1, 0, MIXED)]))
    schedule = chain(fill("b", 0), route(), plain, plain, mix())
    return replace(edited(schedule, 4, lead=()), ring=Ring(slots, 1, 1024))


def idle(tagged, **changes):
    """SM 1 has no rows, so its signal does not show that its producer has read the route. Then SM 0 routes again."""
    schedule = chain(fill("b", 0), route(), mix((0, 0, MIXED), (1, 0, 0)), route(), tagged=["route"] * tagged)
    return with_tasks(schedule, 2, lambda task: replace(task, **changes) if task.sm else task)


def lapped():
    """The producer trusts the tags alone, and the route that it needs is the fourth of a step."""
    return edited(chain(fill("b", 0), *[route()] * 4, mix(), tagged=["route"]), 5, lead=())


def uncleared_lead():
    """Only the producer waits for the last counter, which the launch does not clear."""
    schedule = edited(edited(mixing(), 0, waits=()), 2, lead=(Wait("c1", True), Wait("c4", True)))
    return with_arena(schedule, cleared=schedule.arena.counters[-1].offset)


def one_pass_of_tables():
    schedule = lowering("llama", 2, True)
    return replace(schedule, tables=tuple(replace(table, passes=(table.name,)) for table in schedule.tables))


def normed_head(size):
    """The second head's query sums words 8 to 15 of a buffer."""
    one, total = Const(1.0), Total((Load("buffer", "mixed", IDENTITY),))
    op = Attention("attend", total, one, one, Heads(2, 1, 8, 1.0, 0, 0.0), "kv", "attended")
    return chain(fill("b", 0), fill("mixed", 0, size), phase(2, (op, [(0, 0, 1), (1, 1, 2)])))


def scanning(*scan_tiles, above=2, batch=1, windows=(), order=(0, 1)):
    """SM 0 fills a, SM 1 scans in phase 1, and SM 1 attends in phase 2. The scan is silent, and both wait for a."""
    load, shape = Load("buffer", "a", Index(0)), Heads(2, 1, 8, 1.0, 0, 0.0)
    ops = split_attention(load, load, shape, Split(above, 16, 2), windows, batch)
    tiles = scan_tiles or [(1, 0, 2 * batch)], [(1, 0, 2)]
    body = [phase(2, (ops[k], tiles[k]), batch=batch, scans=ops) for k in order]
    stages = [(1, [fill("a", 0)]), (len(windows) or 1, body), (1, [fill("b", 0), *ending(2, "b")])]
    schedule = silenced(connect(assemble(2, stages, set(), batch), None, "previous", lambda buffers: True, True))
    schedule = edited(schedule, 0, signal=Signal("c0", True))
    return edited(edited(schedule, 1, waits=(Wait("c0", True),)), 2, waits=(Wait("c0", True),))


def relying(*scan_tiles, signal=None, **options):
    """Attention leaves the wait for its input to the scan on its SM."""
    return edited(edited(scanning(*scan_tiles, **options), 2, waits=()), 1, signal=signal)


def overrun(windows):
    """SM 0 scans the second pass without waiting for SM 1 to merge the first."""
    return scanning((0, 0, 2), windows=windows)


def second_part_unfenced(**options):
    """Only the task that has the last item lacks its wait, so the failure needs that item to be active."""
    last = 2 * options.get("batch", 1) - 1
    schedule = scanning((0, 0, last), (1, last, last + 1), **options)
    return with_tasks(schedule, 1, lambda task: replace(task, waits=()) if task.sm else task)


def uncleared_parts(short):
    schedule = with_buffer(scanning((0, 0, 2)), "parts", offset=1024)
    return with_arena(schedule, words=1024 + 80, cleared=1024 + 80 - short)


def late_scan_copies():
    """SM 0 scans what SM 1 appended after its pick, and acquires that only once the next step has begun."""
    one = Const(1.0)
    ops = split_attention(one, one, Heads(2, 1, 8, 1.0, 0, 0.0), Split(0, 16, 1))
    scan, attend = phase(2, (ops[0], [(0, 0, 1)])), phase(2, (ops[1], [(1, 0, 2)]), scans=ops)
    head, choose = ending(2, "b")
    schedule = assemble(2, [(1, [fill("b", 0), scan, head, attend, choose])], set())
    schedule = connect(schedule, None, "conflicts", lambda buffers: True, shared=True)
    return edited(edited(schedule, 3, signal=Signal("c3", True)), 0, waits=(Wait("c3", True),))


def early_product(release, tagged, early=1):
    """SM 1 multiplies in phase 1, and SM 0 copies the result."""
    product = phase(2, (replace(mixture("b"), experts=None, matrices=("head",), columns=WORDS), [(1, 0, MIXED)]))
    schedule = chain(fill("b", 0), product, copy("mixed", "c", 0), tagged=["mixed"] * tagged)
    return edited(schedule, 1, signal=Signal("c1", release, early))


def early_attention(*tiles):
    one = Const(1.0)
    op = Attention("attend", one, one, one, Heads(2, 1, 8, 1.0, 0, 0.0), "kv", "attended")
    schedule = chain(phase(2, (op, tiles)), copy("attended", "b", 1), tagged=["attended"])
    return edited(schedule, 0, signal=Signal("c0", False, 1))


def early_past_a_route(early):
    """SM 1 has no rows of the mixture. Only the tiles of its next product show that its producer has read the route."""
    plain = phase(2, (replace(mixture("b"), experts=None, output="other", rows=WORDS), [(1, 0, WORDS)]))
    schedule = chain(fill("b", 0), route(), mix((0, 0, MIXED), (1, 0, 0)), plain, route(), tagged=["route"])
    schedule = edited(edited(schedule, 3, signal=Signal("c3", False, early)), 5, waits=(Wait("c4", True),))
    return with_tasks(schedule, 2, lambda task: replace(task, lead=(Wait("c1", True),)))


def packed(*tiles, shape=(32, 32), **changes):
    op = replace(mixture("b"), experts=None, **changes)
    schedule = chain(fill("b", 0), phase(2, (op, tiles or [(1, 0, MIXED)])))
    return replace(schedule, weights=(*schedule.weights, Weight("experts", ("experts",), shape, "float32", True)))


BROKEN = [
    ("stale-cache", late_scan_copies),
    ("stale-read", relying),
    ("stale-read", lambda: relying((0, 0, 1), (1, 1, 2), above=0)),
    ("stale-read", lambda: relying((0, 0, 1), (1, 1, 2), above=0, windows=(2,))),
    ("stale-read", second_part_unfenced),
    ("stale-read", lambda: second_part_unfenced(batch=2)),
    ("lost-tag", lambda: overrun((0, 0))),
    ("lost-tag", lambda: overrun((0, 2, 0))),
    ("unwritten", lambda: scanning(order=(1, 0))),
    ("unwritten", lambda: changed(scanning(), 1, windows=(2,))),
    ("deadlock", lambda: changed(scanning(windows=(0, 0)), 1, windows=(0, 2))),
    ("coverage", lambda: changed(scanning(), 1, windows=(4,))),
    ("unwritten", lambda: edited(changed(scanning(batch=2), 1, sequences=1), 1, stop=2)),
    ("deadlock", lambda: edited(scanning(), 1, writes=())),
    ("garbage", lambda: uncleared_parts(1)),
    ("bounds", lambda: with_arena(with_buffer(scanning(), "parts", offset=1025), words=2048, cleared=2048)),
    ("bounds", lambda: with_buffer(scanning(), "parts", size=79)),
    ("undefined", lambda: changed(scanning(), 2, parts="a")),
    ("undefined", lambda: changed(scanning(), 1, split=Split(2, 0, 2))),
    ("resources", lambda: changed(scanning(), 1, together=9)),
    ("resources", lambda: changed(scanning(), 2, together=0)),
    ("stale-read", lambda: early_product(True, False)),
    ("deadlock", lambda: early_attention((0, 0, 2), (1, 2, 2))),
    ("lost-route", lambda: early_past_a_route(2)),
    ("bounds", lambda: packed((0, 0, 4), (1, 4, MIXED))),
    ("bounds", lambda: packed(first_rows=(4,))),
    ("bounds", lambda: packed(shape=(20, 32))),
    ("bounds", lambda: packed(shape=(32, 64))),
    ("bounds", lambda: with_weight(mixing(), "experts", packed=True)),
    ("deadlock", lambda: edited(hand_over(), 1, waits=(Wait("c0", True, 1),))),
    ("deadlock", lambda: chain(fill("a", 0), fill("a", 0, 2), copy("a", "b", 1), tagged="a")),
    ("stale-read", lambda: edited(hand_over(), 1, waits=())),
    ("stale-read", lambda: edited(hand_over(), 1, waits=(Wait("c0", False),))),
    ("stale-read", lambda: edited(hand_over(), 0, signal=Signal("c0", False))),
    ("stale-cache", attention_after_the_head),
    ("stale-read", overtaken),
    ("too-new-read", lambda: overwritten("")),
    ("lost-tag", lambda: overwritten("a")),
    ("stale-tag", wrapped),
    ("unwritten", lambda: chain(copy("a", "b", 1), fill("a", 0))),
    ("torn", lambda: chain(fill("b", 0), copy("b", "b", 0, Index(WORDS - 1, ((1, -1),))))),
    ("bounds", lambda: with_buffer(hand_over(), "a", size=WORDS - 1)),
    ("bounds", lambda: with_buffer(hand_over(), "a", offset=10_000)),
    ("bounds", lambda: replace(lowering("llama", 2, True), max_context=65)),
    ("alias", lambda: with_buffer(hand_over(), "b", offset=0)),
    ("garbage", lambda: with_arena(hand_over(), cleared=0)),
    ("garbage", lambda: with_arena(with_buffer(edited(hand_over("a"), 1, waits=()), "a", offset=512), words=1024)),
    ("coverage", lambda: edited(hand_over(), 1, stop=WORDS - 1)),
    ("never-stops", lambda: with_tasks(hand_over(), 3, lambda task: None if task.sm else task)),
    ("resources", lambda: replace(hand_over(), sms=9)),
    ("resources", lambda: replace(hand_over(), ring=Ring(15, 2, 1024))),
    ("ring", lambda: replace(hand_over(), ring=Ring(4, 0, 1024))),
    ("undefined", lambda: edited(hand_over(), 1, waits=(Wait("nothing", True),))),
    ("alias", lambda: with_buffer(hand_over(batch=2), "b", offset=WORDS)),
    ("bounds", lambda: with_arena(with_buffer(hand_over(batch=2), "a", offset=512), words=512 + WORDS)),
    ("garbage", lambda: half_cleared(2)),
    ("resources", lambda: hand_over(batch=3)),
    ("resources", lambda: replace(hand_over(batch=8), ring=Ring(12, 2, 1024))),
    ("stale-read", lambda: edited(sampling(), 2, waits=(Wait("c1", False),))),
    ("stale-read", lambda: edited(sampling(), 3, waits=(Wait("c1", True),))),
    ("unwritten", lambda: rewired(1, ranks=None)),
    ("bounds", lambda: rewired(2, picks="ranks")),
    ("bounds", lambda: rewired(3, picks="picks")),
    ("bounds", lambda: replace(sampling(), batch=1)),
    ("stale-route", lambda: edited(mixing(), 2, lead=())),
    ("stale-route", lambda: edited(mixing(writer=route(1)), 2, lead=())),
    ("stale-route", lambda: edited(mixing(), 2, lead=(Wait("c1", False),))),
    ("stale-route", lambda: edited(mixing(), 2, lead=(Wait("c1", True, -1),))),
    ("stale-route", lambda: edited(mixing(), 2, lead=(Wait("c0", True),))),
    ("stale-route", lambda: held_back(2)),
    ("stale-route", lapped),
    ("lost-route", lambda: rerouted(False)),
    ("lost-route", lambda: rerouted(True)),
    ("lost-route", lambda: idle(True)),
    ("deadlock", lambda: edited(mixing(), 2, lead=(Wait("c1", True, 1),))),
    ("deadlock", lambda: idle(False, lead=(Wait("c4", True, 2),))),  # it holds up the head's copies
    ("garbage", uncleared_lead),
    ("unwritten", lambda: chain(fill("b", 0), mix(), route())),
    ("undefined", lambda: edited(mixing(), 2, lead=(Wait("nothing", True),))),
    ("torn", lambda: mixing(writer=phase(2, (router(Const(1.0)), [(0, 0, 1), (1, 1, 1)])))),
    ("no-expert", lambda: changed(mixing(), 1, size=EXPERTS + 1)),
    ("no-expert", lambda: with_weight(mixing(), "experts", shape=(EXPERTS - 1, 32, 32))),
    ("no-expert", lambda: mixing(writer=fill("route", 0))),
    ("no-expert", lambda: chain(fill("b", 0), route(), fill("route", 0, 3), mix())),
    ("no-expert", lambda: changed(mixing(), 2, experts=Experts("route", 1, "rows"))),
    ("straddle", lambda: mixing((0, 0, 4), (1, 4, MIXED))),
    ("straddle", lambda: changed(mixing(axis="columns"), 2, columns=32)),
    ("straddle", lambda: with_weight(mixing(axis="columns"), "experts", shape=(EXPERTS, 32, 64))),
    ("bounds", lambda: changed(mixing(), 2, first_rows=(25,))),
    ("bounds", lambda: changed(mixing(), 2, first_rows=(-1,))),
    ("bounds", lambda: changed(mixing(axis="columns"), 2, first_rows=(17,))),
    ("bounds", lambda: changed(mixing(), 2, rows=MIXED - 1)),
    ("bounds", lambda: changed(hand_over(), 2, first_rows=(1,))),
    ("bounds", lambda: with_buffer(mixing(), "route", size=3)),
    ("unwritten", lambda: normed_head(15)),
    ("bounds", one_pass_of_tables),
]


@pytest.mark.parametrize("effort", [Effort(), Effort(states=0)], ids=["search", "runs"])
@pytest.mark.parametrize(("kind", "build"), BROKEN)
def test_finds_the_failure(kind, build, effort):
    assert judge(build(), effort).kind == kind


def test_every_kind_has_a_case():
    assert {kind for kind, _ in BROKEN} == {*ORDER, *FORM}


@pytest.mark.parametrize(
    "build",
    [
        hand_over,
        lambda: edited(hand_over("a"), 1, waits=(Wait("c0", False),)),
        lambda: edited(hand_over("a"), 1, waits=()),
        lambda: edited(chain(fill("a", 1), copy("a", "b", 1)), 1, waits=()),
        lambda: chain(fill("a", 0), copy("a", "b", 1), fill("a", 0), copy("a", "b", 1)),
        lambda: edited(attention_after_the_head(), 3, waits=(Wait("c2", True),)),
        lambda: changed(attention_after_the_head(), 2, windows=(1,)),
        lambda: half_cleared(1),
        sampling,
        lambda: normed_head(16),
    ],
    ids=[
        *("fenced", "tagged", "tags-alone", "own-queue", "rewrite", "released-append", "no-past", "one-copy"),
        *("sampler", "head-norm"),
    ],
)
def test_proves_a_safe_schedule(build):
    assert judge(build()).exhaustive


SAFE_MIXTURES = {
    "fenced": mixing,
    "tagged": lambda: edited(mixing(tagged=True), 2, lead=(Wait("c1", False),)),
    "columns": lambda: mixing((0, 0, 4), (1, 4, MIXED), axis="columns"),
    "last-rows": lambda: changed(mixing(), 2, first_rows=(24,)),
    "earlier-lead": lambda: edited(chain(fill("b", 0), route(), mix(), mix()), 3, lead=()),
    "rerouted": lambda: chain(fill("b", 0), route(), mix(), route(), mix()),
    "new-values": lambda: chain(fill("b", 0), route(), fill("route", 0, 2), mix()),
    "full-ring": lambda: held_back(1),
    "unused-numbers": lambda: idle(False),
    "ignored-lead": lambda: edited(mixing(), 3, lead=(Wait("c3", True, 1),)),
}


@pytest.mark.parametrize("name", SAFE_MIXTURES)
def test_proves_a_safe_mixture(name):
    assert judge(SAFE_MIXTURES[name]()).exhaustive


SAFE_PASTS = {
    "own-parts": scanning,
    "stamps-alone": lambda: scanning((0, 0, 1), (1, 1, 2)),
    "batch": lambda: scanning((0, 0, 3), (1, 3, 4), batch=2),
    "signalling-scan": lambda: relying(signal=Signal("c1", False)),
    "never-active": lambda: second_part_unfenced(windows=(17,)),
    "one-split-pass": lambda: overrun((2, 0)),
    "cleared": lambda: uncleared_parts(0),
    "acquired-in-time": lambda: edited(late_scan_copies(), 4, waits=(Wait("c2", True), Wait("c3", True))),
    "late-signal": lambda: early_product(True, False, 0),
    "early-product": lambda: early_product(False, True),
    "early-attention": lambda: early_attention((0, 0, 2)),
    "early-after-tiles": lambda: early_past_a_route(1),
    "early-map": lambda: edited(hand_over(), 0, signal=Signal("c0", True, 1)),
    "packed": lambda: packed((0, 0, 8), (1, 8, MIXED), first_rows=(8,)),
}


@pytest.mark.parametrize("name", SAFE_PASTS)
def test_proves_a_safe_scan_early_signal_or_packing(name):
    assert judge(SAFE_PASTS[name]()).exhaustive


def test_launches_cross_each_change_in_the_number_of_parts():
    schedule = scanning(batch=2)
    assert starts(schedule, kernel_of(schedule), 4) == [(1, 2), (15, 2), (15, 1)]


@pytest.mark.parametrize("knobs", TURNED, ids=["early", "unfused"])
@pytest.mark.parametrize("name", ["llama", "mixed-windows", "shared-expert"])
def test_passes_a_real_lowering_with_scans(name, knobs):
    schedule = lowering(name, 3, True, **knobs)
    assert schedule.scans() and judge(schedule).kind is None


@pytest.mark.parametrize("name", MIXTURES)
def test_a_real_mixture_needs_its_leads(name):
    schedule = with_tasks(lowering(name, 3, False), None, lambda task: replace(task, lead=()))
    assert judge(schedule).kind == "stale-route"


@pytest.mark.parametrize("tagged", [True, False])
@pytest.mark.parametrize("name", MODELS)
def test_passes_a_real_lowering(name, tagged):
    assert judge(lowering(name, 2, tagged), Effort(states=20_000)).exhaustive
    assert judge(lowering(name, 5, tagged)).kind is None


@pytest.mark.parametrize("variant", [Variant(1, True), Variant(2, False), Variant(8, True)], ids=str)
@pytest.mark.parametrize("name", ["llama", "wide-neox", "shared-expert"])
def test_passes_a_real_batch_or_sampler(name, variant):
    assert judge(lowering(name, 2, True, None, variant), Effort(states=20_000)).exhaustive
    assert judge(lowering(name, 5, False, None, variant)).kind is None


@pytest.mark.parametrize("variant", [PLAIN, Variant(8, True)], ids=str)
@pytest.mark.parametrize("name", MODELS)
def test_derives_the_regions_that_the_scheduler_declares(name, variant):
    schedule = lowering(name, 5, True, None, variant)
    for real in schedule.phases():
        assert tuple(declared(real.ops[t.op], t, kernel_of(schedule)) for t in real.tasks) == real.tasks


def test_no_run_breaks_what_the_search_has_proved():
    rng = random.Random(0)
    proved = [s for s in (mutate(random_graph(rng), rng, 1, 0) for _ in range(300)) if judge(s).exhaustive]
    assert len(proved) > 30
    assert not any(judge(schedule, Effort(states=0, random_runs=6)).kind for schedule in proved)


@pytest.mark.parametrize("module", SIMULATOR)
def test_shares_no_code_with_the_validator_or_the_scheduler(module):
    nodes = list(ast.walk(ast.parse(Path(__file__).with_name(f"{module}.py").read_text())))
    imported = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    imported |= {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    allowed = {"megac.ir.expr", "megac.ir.ops", *(f"tests.oracle.{name}" for name in SIMULATOR)}
    assert {name for name in imported if name.split(".")[0] in ("megac", "tests")} <= allowed
