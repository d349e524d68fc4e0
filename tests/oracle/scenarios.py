"""Small schedules, each built to show one way of being safe or of failing."""

from dataclasses import replace

from megac.ir.expr import Const, Load, Total
from megac.ir.graph import Format, Heads
from megac.ir.index import IDENTITY, Index
from megac.ir.ops import Attention, Map, Split
from megac.ir.schedule import Ring, Signal, Wait, Weight
from tests.oracle.edit import routed, silenced, with_arena, with_buffer, with_op, with_tasks, with_weight, without_leads
from tests.oracle.graphs import (
    EXPERTS,
    MIXED,
    WORDS,
    assemble,
    connect,
    ending,
    mixture,
    phase,
    quantise_experts,
    router,
    split_attention,
)
from tests.oracle.lowerings import lowering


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
    """The head is phase 1, the sampler 2 and the choice 3. Each SM draws for one of two rows."""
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


def _in_halves(*phases):
    """Each SM multiplies half of the experts' rows in phase 2, and each task has a counter of its own."""
    halves = fill("b", 0), route(), mix((0, 0, 8), (1, 8, MIXED))
    schedule = assemble(2, [(1, [*halves, *phases, *ending(2, "b")])], set(), 2)
    return connect(schedule, None, "previous", lambda buffers: True, shared=False)


def reads_a_part(leads=False):
    """SM 0 reads words of its own half at once. If the rows share their experts, SM 1 may write those."""
    schedule = edited(_in_halves(copy("mixed", "c", 0)), 3, waits=())
    schedule = with_tasks(schedule, 4, lambda task: replace(task, waits=(*task.waits, Wait("c2.1", True))))
    return schedule if leads else without_leads(schedule)


def overwrites_a_part(leads=False):
    """SM 0 reads words of its own half, and SM 1 multiplies again meanwhile."""
    schedule = _in_halves(copy("mixed", "c", 0), mix((0, 0, 8), (1, 8, MIXED)))
    schedule = with_tasks(schedule, 4, lambda task: replace(task, waits=(Wait(f"c2.{1 - task.sm}", True),)))
    return schedule if leads else without_leads(schedule)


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


def splitting(*split_kv_tiles, above=2, batch=1, bundle=1, windows=(), order=(0, 1)):
    """SM 0 fills a. SM 1 takes the splits in phase 1, silently, and attends in phase 2. Both wait for a."""
    load, shape = Load("buffer", "a", Index(0)), Heads(2, 1, 8, 1.0, 0, 0.0)
    ops = split_attention(load, load, shape, Split(above, 16, 2), windows, batch, bundle)
    tiles = split_kv_tiles or [(1, 0, 2 * batch)], [(1, 0, 2)]
    body = [phase(2, (ops[k], tiles[k]), batch=batch, split_kvs=ops) for k in order]
    stages = [(1, [fill("a", 0)]), (len(windows) or 1, body), (1, [fill("b", 0), *ending(2, "b")])]
    schedule = silenced(connect(assemble(2, stages, set(), batch), None, "previous", lambda buffers: True, True))
    schedule = edited(schedule, 0, signal=Signal("c0", True))
    return edited(edited(schedule, 1, waits=(Wait("c0", True),)), 2, waits=(Wait("c0", True),))


def relying(*split_kv_tiles, signal=None, **options):
    """Attention leaves the wait for its input to the split-KV op on its SM."""
    return edited(edited(splitting(*split_kv_tiles, **options), 2, waits=()), 1, signal=signal)


def overrun(windows):
    """SM 0 takes the splits of the second pass without waiting for SM 1 to merge the first."""
    return splitting((0, 0, 2), windows=windows)


def last_item_unfenced(**options):
    """Only the task that has the last item lacks its wait, so the failure needs that item to be active."""
    last = 2 * options.get("batch", 1) - 1
    schedule = splitting((0, 0, last), (1, last, last + 1), **options)
    return with_tasks(schedule, 1, lambda task: replace(task, waits=()) if task.sm else task)


def uncleared_partials(short):
    schedule = with_buffer(splitting((0, 0, 2)), "partials", offset=1024)
    return with_arena(schedule, words=1024 + 80, cleared=1024 + 80 - short)


def late_split_kv_copies():
    """SM 0 takes a split of what SM 1 appended after its pick, and acquires that only once the next step has begun."""
    one = Const(1.0)
    ops = split_attention(one, one, Heads(2, 1, 8, 1.0, 0, 0.0), Split(0, 16, 1))
    split_kv, attend = phase(2, (ops[0], [(0, 0, 1)])), phase(2, (ops[1], [(1, 0, 2)]), split_kvs=ops)
    head, choose = ending(2, "b")
    schedule = assemble(2, [(1, [fill("b", 0), split_kv, head, attend, choose])], set())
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


def coded(form, *tiles, shape=(32, 128), **changes):
    """A product of a quantised matrix, in phase 1."""
    schedule = packed(*tiles, shape=shape, **{"columns": 128} | changes)
    return with_weight(schedule, "experts", packed=False, format=form)


def coded_pair(first, second, second_width=128, width=128):
    schedule = coded(first, shape=(32, width), columns=width, matrices=("experts", "second"))
    added = replace(schedule.weights[-1], name="second", shape=(32, second_width), format=second)
    return replace(schedule, weights=(*schedule.weights, added))


def coded_embedding():
    return with_weight(lowering("llama", 2, True), "weight0", format=Format("int8", 0, False))


def coded_experts(form, axis, rows=2 * MIXED, columns=128):
    """Each expert has so many rows and columns."""
    schedule = quantise_experts(mixing(axis=axis), form)
    ((place, op),) = routed(schedule)
    schedule = with_op(schedule, place, op, columns=op.columns // 128 * columns)
    return with_weight(schedule, "experts", shape=(EXPERTS, rows, columns))


def led_alone(form):
    """SM 1's producer waits for the route. Its compute threads wrote their own input, and wait for nothing."""
    return edited(quantise_experts(chain(fill("b", 1), route(), mix(axis="columns")), form), 2, waits=())


def staged_wide(form, columns, slots):
    """The ring's chunk is 1,024 columns."""
    return replace(coded(form, shape=(32, columns), columns=columns), ring=Ring(slots, 2, 1024))


def held_back_by_codes(form):
    """As `held_back`, with one product of 32 rows before the mixture. In 4 bits that takes one slot, and else two."""
    plain = replace(mixture("b"), experts=None, matrices=("codes",), rows=32, output="other")
    schedule = chain(fill("b", 0), route(), phase(2, (plain, [(1, 0, 32)])), mix())
    schedule = with_arena(with_buffer(schedule, "other", offset=1024, size=32), words=2048)
    weights = *schedule.weights, Weight("codes", ("codes",), (32, 32), "float32", format=form)
    return replace(edited(schedule, 3, lead=()), ring=Ring(1, 1, 1024), weights=weights)


def rewritten(copier=None):
    """SM 0 appends and samples, and SM 1 copies after it has released its pick. So SM 0 can run a step ahead.

    Given the `copier`'s signal, SM 0 waits for that before it appends.
    """
    one = Const(1.0)
    op = Attention("attend", one, one, one, Heads(2, 1, 8, 1.0, 0, 0.0), "kv", "attended")
    head, *rest = ending(2, "b", [(0, 0, 1)])
    schedule = assemble(2, [(1, [fill("b", 0), head, phase(2, (op, [(0, 0, 1), (1, 1, 2)])), *rest])], set())
    schedule = connect(schedule, None, "conflicts", lambda buffers: True, shared=True)

    def guard(task):
        return replace(task, signal=copier) if task.sm else replace(task, waits=(Wait("c2", True),), signal=None)

    return with_tasks(schedule, 2, guard) if copier else schedule


def unseen_query(above):
    """Both SMs write the tagged a, with no fence between. Only the split-KV op can see the first write land."""
    load, one = Load("buffer", "a", Index(0, ((1, 1), (WORDS, -WORDS)))), Const(1.0)
    split_kv, attend = split_attention(load, one, Heads(2, 1, 8, 1.0, 0, 0.0), Split(above, 16, 1))
    ops = split_kv, replace(attend, query=one)
    middle = [phase(2, (op, [(1, 0, stop)]), split_kvs=ops) for op, stop in zip(ops, (1, 2), strict=True)]
    schedule = chain(fill("a", 0), *middle, fill("a", 1), copy("a", "b", 1), tagged="a")
    return edited(schedule, 1, waits=(Wait("c0", False),))
