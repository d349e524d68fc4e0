"""The oracle finds each kind of failure, and passes what is safe."""

import ast
import random
from dataclasses import replace
from pathlib import Path

import pytest

from megac.ir.expr import Const
from megac.ir.graph import Format
from megac.ir.index import Index
from megac.ir.ops import Experts, Split
from megac.ir.schedule import Ring, Signal, Wait
from tests.oracle.edit import (
    LOSSLESS,
    MXFP4,
    ORDERED,
    guarded,
    sharing,
    with_arena,
    with_buffer,
    with_tasks,
    with_weight,
)
from tests.oracle.explore import Effort, judge
from tests.oracle.failure import FORM, ORDER
from tests.oracle.graphs import (
    EXPERTS,
    MIXED,
    WORDS,
    phase,
    random_graph,
    router,
)
from tests.oracle.lowerings import lowering
from tests.oracle.mutations import mutate
from tests.oracle.scenarios import (
    attention_after_the_head,
    chain,
    changed,
    coded,
    coded_embedding,
    coded_experts,
    coded_pair,
    copy,
    early_attention,
    early_past_a_route,
    early_product,
    edited,
    fill,
    half_cleared,
    hand_over,
    held_back,
    held_back_by_codes,
    idle,
    lapped,
    last_item_unfenced,
    late_split_kv_copies,
    led_alone,
    mix,
    mixing,
    normed_head,
    one_pass_of_tables,
    overrun,
    overtaken,
    overwrites_a_part,
    overwritten,
    packed,
    reads_a_part,
    relying,
    rerouted,
    rewired,
    rewritten,
    route,
    sampling,
    splitting,
    staged_wide,
    uncleared_lead,
    uncleared_partials,
    unseen_query,
    wrapped,
)
from tests.oracle.test_ranks import BROKEN_RANKS

SIMULATOR = (
    *("failure", "accesses", "copies", "launch", "rows", "past", "recurrent", "exchanges"),
    *("program", "ranks", "machine", "explore"),
)
INT8, INT4 = Format("int8", 0, False), Format("int4", 128, True)


BROKEN = [
    ("lost-cache", rewritten),
    ("lost-cache", lambda: rewritten(Signal("c2", False, 2))),
    ("stale-read", lambda: last_item_unfenced(batch=4, bundle=4)),
    ("lost-tag", lambda: splitting((0, 0, 4), batch=2, bundle=2, windows=(0, 0))),
    ("lost-tag", lambda: unseen_query(8)),
    ("bounds", lambda: changed(splitting(batch=2), 1, bundle=2)),
    ("bounds", lambda: edited(splitting(batch=2, bundle=2), 1, stop=5)),
    ("undefined", lambda: changed(splitting(batch=2), 1, bundle=0)),
    ("miscoded", lambda: coded(INT8, (0, 0, 4), (1, 4, MIXED))),
    ("miscoded", lambda: coded(INT4, (0, 0, 8), (1, 8, MIXED))),
    ("miscoded", lambda: coded(INT4, first_rows=(8,))),
    ("ring", lambda: coded(INT4, shape=(32, 256))),
    ("miscoded", lambda: coded_pair(INT4, INT4, 1152, 1024)),
    ("miscoded", lambda: coded(Format("int8", 48, False))),
    ("miscoded", lambda: coded(Format("int8", 8, False))),
    ("miscoded", lambda: coded(Format("fp8", 0, True))),
    ("miscoded", lambda: with_weight(coded(INT8), "experts", packed=True)),
    ("miscoded", lambda: coded_pair(INT8, INT4)),
    ("miscoded", lambda: coded_pair(INT8, None)),
    ("miscoded", lambda: coded_experts(INT4, "columns", rows=24)),
    ("miscoded", coded_embedding),
    ("miscoded", lambda: coded(LOSSLESS, (0, 0, 4), (1, 4, MIXED))),
    ("miscoded", lambda: coded(replace(LOSSLESS, group=32))),
    ("miscoded", lambda: coded(replace(LOSSLESS, zeros=True))),
    ("miscoded", lambda: coded(replace(LOSSLESS, ordered=True))),
    ("miscoded", lambda: coded_pair(LOSSLESS, None)),
    ("miscoded", lambda: coded_pair(LOSSLESS, LOSSLESS, 144)),
    ("miscoded", lambda: coded_experts(LOSSLESS, "columns", rows=20)),
    ("straddle", lambda: coded_experts(LOSSLESS, "columns", columns=192)),
    ("miscoded", lambda: coded(MXFP4, (0, 0, 8), (1, 8, MIXED))),
    ("miscoded", lambda: coded(replace(MXFP4, group=64))),
    ("miscoded", lambda: coded(replace(MXFP4, group=0))),
    ("miscoded", lambda: coded(replace(MXFP4, zeros=True))),
    ("straddle", lambda: coded_experts(MXFP4, "rows")),
    ("stale-route", lambda: held_back_by_codes(MXFP4)),
    ("miscoded", lambda: coded(ORDERED, shape=(32, 160), columns=144)),
    ("miscoded", lambda: coded_pair(ORDERED, replace(ORDERED, ordered=False))),
    ("bounds", lambda: with_weight(coded_experts(ORDERED, "columns"), "experts", shape=(EXPERTS, 2 * MIXED, 64))),
    ("stale-read", lambda: led_alone(ORDERED)),
    ("resources", lambda: staged_wide(ORDERED, 16384, 8)),
    ("straddle", lambda: coded_experts(INT4, "rows")),
    ("straddle", lambda: with_weight(mixing(axis="columns"), "experts", format=INT8, shape=(EXPERTS, 32, 48))),
    ("bounds", lambda: coded(INT8, shape=(32, 136), columns=136)),
    ("resources", lambda: replace(coded(Format("int4", 16, False)), ring=Ring(10, 2, 1024))),
    ("stale-route", lambda: held_back_by_codes(INT4)),
    ("stale-cache", late_split_kv_copies),
    ("stale-read", relying),
    ("stale-read", lambda: relying((0, 0, 1), (1, 1, 2), above=0)),
    ("stale-read", lambda: relying((0, 0, 1), (1, 1, 2), above=0, windows=(2,))),
    ("stale-read", last_item_unfenced),
    ("stale-read", lambda: last_item_unfenced(batch=2)),
    ("lost-tag", lambda: overrun((0, 0))),
    ("lost-tag", lambda: overrun((0, 2, 0))),
    ("unwritten", lambda: splitting(order=(1, 0))),
    ("unwritten", lambda: changed(splitting(), 1, windows=(2,))),
    ("deadlock", lambda: changed(splitting(windows=(0, 0)), 1, windows=(0, 2))),
    ("coverage", lambda: changed(splitting(), 1, windows=(4,))),
    ("unwritten", lambda: edited(changed(splitting(batch=2), 1, step_rows=1), 1, stop=2)),
    ("deadlock", lambda: edited(splitting(), 1, writes=())),
    ("garbage", lambda: uncleared_partials(1)),
    ("bounds", lambda: with_arena(with_buffer(splitting(), "partials", offset=1025), words=2048, cleared=2048)),
    ("bounds", lambda: with_buffer(splitting(), "partials", size=79)),
    ("undefined", lambda: changed(splitting(), 2, partials="a")),
    ("undefined", lambda: changed(splitting(), 1, split=Split(2, 0, 2))),
    ("resources", lambda: changed(splitting(), 1, together=9)),
    ("resources", lambda: changed(splitting(), 2, together=0)),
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
    ("unwritten", lambda: rewired(1, ordinals=None)),
    ("bounds", lambda: rewired(2, picks="ordinals")),
    ("bounds", lambda: rewired(3, picks="picks")),
    ("bounds", lambda: replace(sampling(), batch=1)),
    ("stale-route", lambda: edited(mixing(), 2, lead=())),
    ("stale-route", lambda: edited(mixing(writer=route(1)), 2, lead=())),
    ("stale-route", lambda: edited(mixing(), 2, lead=(Wait("c1", False),))),
    ("stale-route", lambda: edited(mixing(), 2, lead=(Wait("c1", True, -1),))),
    ("stale-route", lambda: edited(mixing(), 2, lead=(Wait("c0", True),))),
    ("stale-route", lambda: held_back(2)),
    ("stale-route", lapped),
    ("stale-read", lambda: sharing(reads_a_part())),
    ("too-new-read", lambda: sharing(overwrites_a_part())),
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
    assert {kind for kind, _ in (*BROKEN, *BROKEN_RANKS.values())} == {*ORDER, *FORM}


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
    "own-half": lambda: reads_a_part(leads=True),
    "own-half-again": lambda: overwrites_a_part(leads=True),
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
    "own-partials": splitting,
    "stamps-alone": lambda: splitting((0, 0, 1), (1, 1, 2)),
    "batch": lambda: splitting((0, 0, 3), (1, 3, 4), batch=2),
    "signalling-split": lambda: relying(signal=Signal("c1", False)),
    "never-active": lambda: last_item_unfenced(windows=(17,)),
    "one-split-pass": lambda: overrun((2, 0)),
    "cleared": lambda: uncleared_partials(0),
    "acquired-in-time": lambda: edited(late_split_kv_copies(), 4, waits=(Wait("c2", True), Wait("c3", True))),
    "late-signal": lambda: early_product(True, False, 0),
    "early-product": lambda: early_product(False, True),
    "early-attention": lambda: early_attention((0, 0, 2)),
    "early-after-tiles": lambda: early_past_a_route(1),
    "early-map": lambda: edited(hand_over(), 0, signal=Signal("c0", True, 1)),
    "packed": lambda: packed((0, 0, 8), (1, 8, MIXED), first_rows=(8,)),
}


@pytest.mark.parametrize("name", SAFE_PASTS)
def test_proves_a_safe_split_kv_early_signal_or_packing(name):
    assert judge(SAFE_PASTS[name]()).exhaustive


SAFE_REWRITES_AND_CODES = {
    "acquired-copies": lambda: guarded(rewritten()),
    "bundle": lambda: splitting((0, 0, 3), (1, 3, 8), batch=4, bundle=4),
    "short-bundle": lambda: splitting((0, 0, 3), (1, 3, 8), batch=4, bundle=3, windows=(20,)),
    "int8": lambda: coded(INT8, (0, 0, 8), (1, 8, MIXED), first_rows=(8,)),
    "int4": lambda: coded(INT4, first_rows=(16,)),
    "ragged-rows": lambda: coded(INT4, shape=(20, 144), columns=144),
    "one-scale-a-row": lambda: coded_pair(INT8, INT8, 1152, 1024),
    "wider-weight": lambda: coded(INT4, shape=(32, 1152), columns=1024),
    "pair": lambda: coded_pair(INT4, INT4),
    "experts-by-rows": lambda: coded_experts(INT8, "rows"),
    "experts-by-columns": lambda: coded_experts(INT4, "columns"),
    "full-ring": lambda: held_back_by_codes(INT8),
    "lossless": lambda: coded(LOSSLESS, (0, 0, 8), (1, 8, MIXED), first_rows=(8,)),
    "lossless-has-no-map": lambda: coded(LOSSLESS, shape=(20, 272), columns=128),
    "lossless-experts-by-rows": lambda: coded_experts(LOSSLESS, "rows", columns=192),
    "lossless-experts-by-columns": lambda: coded_experts(LOSSLESS, "columns", columns=384),
    "lossless-fills-the-ring": lambda: held_back_by_codes(LOSSLESS),
    "lossless-has-no-scales": lambda: staged_wide(LOSSLESS, 128, 13),
    "mxfp4-scales-are-bytes": lambda: staged_wide(MXFP4, 128, 12),
    "mxfp4-scales-fill-slots": lambda: coded_pair(MXFP4, MXFP4, 1280, 1152),
    "mxfp4-experts": lambda: coded_experts(MXFP4, "columns", columns=384),
    "ordered": lambda: coded_pair(ORDERED, ORDERED),
    "ordered-experts-by-rows": lambda: coded_experts(replace(ORDERED, codes="int8"), "rows"),
    "ordered-experts-by-columns": lambda: coded_experts(ORDERED, "columns"),
    "unordered-experts-need-only-a-lead": lambda: led_alone(INT8),
    "ordered-in-two-chunks": lambda: staged_wide(ORDERED, 17408, 8),
    "unordered-in-small-chunks": lambda: staged_wide(replace(ORDERED, ordered=False), 16384, 8),
}


@pytest.mark.parametrize("name", SAFE_REWRITES_AND_CODES)
def test_proves_a_safe_rewrite_bundle_or_quantised_product(name):
    assert judge(SAFE_REWRITES_AND_CODES[name]()).exhaustive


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
