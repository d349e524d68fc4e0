"""Random task graphs: real ops over a few small buffers, with honest declarations."""

from dataclasses import replace
from itertools import accumulate, pairwise

from megac.ir.block import recurrent_words
from megac.ir.expr import Apply, Const, Dot, Load, Total, loads, rewrite
from megac.ir.graph import Delta, Heads
from megac.ir.index import IDENTITY, Index
from megac.ir.ops import (
    Attention,
    Choose,
    Convolution,
    Exchange,
    Experts,
    Map,
    Product,
    Recurrence,
    Route,
    Sample,
    Split,
    SplitKV,
)
from megac.ir.schedule import Arena, Buffer, Cache, Counter, Phase, Ring, Schedule, Signal, Stage, Task, Wait, Weight
from megac.ir.target import Target
from tests.oracle.accesses import Kernel, accesses, extent, kernel_of, splits_of
from tests.oracle.edit import (
    FORMATS,
    declared,
    guarded,
    ops_of,
    routed,
    sharing,
    silenced,
    with_arena,
    with_op,
    with_phases,
    with_weight,
    without_leads,
)
from tests.oracle.spread import spread

WORDS, CHUNK, CONTEXT, LINE = 4, 1024, 64, 32
EXPERTS, CHOSEN, MIXED, STRIP = 4, 2, 16, 32  # a route fills a buffer, and each expert gives 8 rows or one strip
BATCHES, LATE_SHARE, SKIPPING_SHARE, RECURRENT_SHARE = (1, 1, 1, 2, 4, 8), 0.08, 0.4, 0.08
RANKS_SHARE = 0.15
TARGET = Target("small", 90, 8, 232448)
_INDICES = (
    *[IDENTITY] * 4,
    Index(WORDS - 1, ((1, -1),)),
    Index(1, ((1, 1), (3, -WORDS)), WORDS - 1),
    Index(0, ((2, 1),)),
    Index(WORDS - 1),
)
_WRAPPED = Index(0, ((1, 1), (WORDS, -WORDS)))


def phase(sms, *placed, batch=1, sampled=False, split_kvs=()):
    """A phase of (op, [(sm, start, stop), ...]), with no waits or signals."""
    kernel = Kernel(sms, CHUNK, batch, 8 * sms, sampled, splits_of(split_kvs))
    tasks = (
        declared(op, Task(sm, k, start, stop, (), ()), kernel)
        for k, (op, tiles) in enumerate(placed)
        for sm, start, stop in tiles
    )
    return Phase(tuple(op for op, _ in placed), tuple(tasks))


def ending(sms, source, draws=()):
    """The picking product, which reads a buffer, a sampler if `draws` gives its tiles, and the choice."""
    head = Product("head", Load("buffer", source, IDENTITY), ("head",), 8 * sms, WORDS, Dot(0), "picks", True)
    tiles = [(sm, 8 * sm, 8 * sm + 8) for sm in range(sms)]
    everywhere = [(sm, 0, 0) for sm in range(sms)]
    if not draws:
        return [phase(sms, (head, tiles)), phase(sms, (Choose("choose", "picks"), everywhere))]
    batch = max(stop for *_, stop in draws)
    placed = (
        (replace(head, ordinals="ordinals"), tiles),
        (sampler(batch), draws),
        (Choose("choose", "draws"), everywhere),
    )
    return [phase(sms, one, batch=batch, sampled=True) for one in placed]


def sampler(batch):
    return Sample("sample", "ordinals", "picks", batch, "draws")


def router(score, output="route", size=EXPERTS):
    return Route("route", score, size, CHOSEN, False, output)


def mixture(source, route="route", axis="rows", first_rows=()):
    """Each expert has twice the rows that the product takes from it, or more."""
    columns = STRIP if axis == "rows" else CHOSEN * STRIP
    term, experts = Load("buffer", source, _WRAPPED), Experts(route, CHOSEN, axis)
    return Product("mix", term, ("experts",), MIXED, columns, Dot(0), "mixed", False, None, first_rows, experts)


def split_attention(query, current, shape, split, windows=(), batch=1, bundle=1):
    """A split-KV op, and the attention that merges its partials."""
    split_kv = SplitKV("split", query, shape, "kv", "partials", windows, 1, batch, split, bundle)
    return split_kv, Attention("attend", query, current, current, shape, "kv", "attended", windows, 1, "partials")


def assemble(sms, stages, tagged, batch=1):
    """A schedule with the storage that its tasks name."""
    stages = tuple(Stage(repeat, tuple(phases)) for repeat, phases in stages if phases)
    ops = [(stage.repeat, op) for stage in stages for p in stage.phases for op in p.ops if not isinstance(op, Choose)]
    special = {"picks": 2 * sms, "attended": 16, "draws": 2 * batch, "mixed": MIXED}
    sizes = {op.output: special.get(op.output, WORDS) for _, op in ops}
    sizes |= {op.ordinals: 8 * sms for _, op in ops if isinstance(op, Sample)}
    stamped = {op.output: extent(op) * op.item_words for _, op in ops if isinstance(op, SplitKV)}
    sizes |= stamped
    *offsets, words = accumulate((-(-size // LINE) * LINE * batch for size in sizes.values()), initial=0)
    placed = zip(sizes.items(), offsets, strict=True)
    buffers = tuple(Buffer(name, offset, size, name in tagged, name in stamped) for (name, size), offset in placed)
    weights = (Weight("head", ("head",), (8 * sms, WORDS), "float32"),)
    if passes := max((repeat for repeat, op in ops if getattr(op, "experts", None)), default=0):
        tensors = tuple(f"experts.{k}" for k in range(passes))
        weights += (Weight("experts", tensors, (EXPERTS, 2 * MIXED, STRIP), "float32"),)
    attending = [(repeat, op.shape.kv_heads) for repeat, op in ops if isinstance(op, Attention)]
    caches = tuple(Cache("kv", repeat, heads, CONTEXT, 8, "float32") for repeat, heads in attending)
    arena = Arena(words, words, (), buffers)
    return _with_state(
        Schedule(TARGET, sms, "exact", CONTEXT, Ring(4, 2, CHUNK), arena, weights, (), caches, stages, batch)
    )


def _with_state(schedule):
    """Each pass of each recurrent op that runs gets the next words."""
    stages, end = [stage for stage in schedule.stages for _ in stage.phases], 0
    for place, op in ops_of(schedule, Convolution | Recurrence):
        runs = [layer not in schedule.phases()[place].skips for layer in range(stages[place].repeat)]
        *offsets, end = accumulate((recurrent_words(op) * own for own in runs), initial=end)
        schedule = with_op(schedule, place, op, offsets=tuple(offsets))
    return replace(schedule, recurrent=end)


def quantise_experts(schedule, form):
    """A strip or a record of codes has the columns of four strips of fp32. The products repeat their input."""
    for place, op in routed(schedule):
        schedule = with_op(schedule, place, op, columns=4 * op.columns)
    return with_weight(schedule, "experts", shape=(EXPERTS, 2 * MIXED, 4 * STRIP), format=form)


def connect(schedule, rng, style, fenced, shared):
    """Add signals, and waits for each task's "conflicts", for the "previous" phase, or at "random".

    With `shared` a phase has one counter, else each task has one. `fenced(buffers)` says whether to acquire.
    A task with experts leads with the writers of its route, those on its own SM too.
    """
    phases, kernel, links, leads = schedule.phases(), kernel_of(schedule), {}, {}
    everything = [
        (k, task, accesses(p.ops[task.op], task, kernel), f"c{k}" if shared else f"c{k}.{task.sm}")
        for k, p in enumerate(phases)
        for task in p.tasks
    ]
    for k, task, own, _ in everything:
        waits = links[k, task.sm] = {}
        lead = leads[k, task.sm] = {}
        for j, other_task, other, counter in everything:
            if route := _common(other.writes, own.route):
                lead[counter] = fenced(route)
            if other_task.sm == task.sm:
                continue
            written = _common(other.writes, own.all_reads()) + _common(other.writes, own.writes)
            if style == "conflicts":
                needed = written or _common(other.all_reads(), own.writes)
            else:
                needed = j == (k - 1) % len(phases) if style == "previous" else rng.random() < 0.3
            if needed:
                waits[counter] = waits.get(counter, False) or fenced(written)
    released = {counter for waits in (*links.values(), *leads.values()) for counter, fence in waits.items() if fence}
    tasks = [[] for _ in phases]
    for k, task, _, counter in everything:
        waits, lead = (tuple(Wait(*link) for link in found[k, task.sm].items()) for found in (links, leads))
        tasks[k].append(replace(task, waits=waits, lead=lead, signal=Signal(counter, counter in released)))
    schedule = with_phases(schedule, [replace(p, tasks=tuple(own)) for p, own in zip(phases, tasks, strict=True)])
    names, first = dict.fromkeys(counter for *_, counter in everything), schedule.arena.words
    counters, words = tuple(Counter(name, first + LINE * k) for k, name in enumerate(names)), first + LINE * len(names)
    return with_arena(schedule, counters=counters, words=words, cleared=words)


def _common(these, those):
    return [name for name, words in these.items() if words & those.get(name, 0)]


def random_graph(rng):
    if rng.random() < LATE_SHARE:
        return _late_attention(rng)
    sms, names, written = rng.choice((2, 2, 2, 2, 2, 3, 3, 4)), "abc"[: rng.randint(1, 3)], []
    mixes, split_kvs = rng.random() < 0.25, rng.random() < 0.15
    batch, passes = rng.choice(BATCHES), rng.choice((1, 1, 1, 2, 2, 3, 4))
    body = [_random_phase(rng, sms, names, written) for _ in range(rng.randint(1, 2 if mixes or split_kvs else 4))]
    before_loop = rng.randint(1, len(body) + 1) if mixes else 1
    if mixes:
        body += _random_mixture(rng, sms, names, written)
        names = [*names, "route", "mixed"]
    if split_kvs:
        batch, passes = rng.choice((1, 1, 2, 2, 2, 4, 4, 8)), min(passes, 2)
        place = rng.randint(min(before_loop, len(body)), len(body))
        body[place:place] = _random_split_kv(rng, sms, written[0], batch, passes)
        before_loop = min(before_loop, place)
        written += ["attended"] * (rng.random() < 0.6)
    draws = _tiles(rng, sampler(batch), rng.sample(range(sms), rng.randint(1, sms))) if rng.random() < 0.2 else ()
    tail = ending(sms, written[-1], draws)
    if not split_kvs and rng.random() < 0.1:
        tail.insert(rng.randrange(2), _random_attention(rng, sms, rng.choice(written), rng.sample(range(sms), 2)))
    if passes > 1 and not split_kvs and rng.random() < SKIPPING_SHARE:
        skips = (tuple(sorted(rng.sample(range(passes), rng.randrange(passes)))) for _ in body)
        body[before_loop:] = [replace(own, skips=next(skips)) for own in body[before_loop:]]
    stages = [(1, body[:before_loop]), (passes, body[before_loop:]), (1, tail)]
    tagged = {name for name in names if rng.random() < 0.7} if rng.random() < 0.6 else set()
    style, always = rng.choice(("conflicts", "conflicts", "previous", "previous", "random")), rng.random() < 0.4

    def fenced(buffers):
        return always or any(name not in tagged for name in buffers)

    schedule = assemble(sms, stages, tagged, batch)
    if rng.random() < RANKS_SHARE:
        schedule = _random_ranks(rng, schedule)
    if mixes:  # the producer's room runs from one task to a whole step
        schedule = replace(schedule, ring=Ring(rng.choice((2, 2, 4, 8)), 2, CHUNK))
    if mixes and rng.random() < 0.25:
        schedule = quantise_experts(schedule, rng.choice(FORMATS))
    ordered = kernel_of(schedule).ordered
    if mixes and batch > 1 and not ordered and rng.random() < 0.6:
        # Some wait only for the tasks that would have written their words without sharing.
        careless, schedule = rng.random() < 0.3 and schedule, sharing(schedule)
        if careless:
            return without_leads(sharing(connect(careless, rng, style, fenced, False)))
    schedule = connect(schedule, rng, style, fenced, shared=rng.random() < 0.6)
    return silenced(schedule) if split_kvs and rng.random() < 0.7 else schedule


def _random_ranks(rng, schedule):
    """Most maps become sums over the ranks, unless they work in place. So do most experts that lie side by side."""
    ranks, rows = rng.choice((2, 2, 2, 3)) if schedule.sms == 2 else 2, 8 * schedule.sms

    def leaf(expr):
        return replace(expr, index=_WRAPPED) if isinstance(expr, Load) else expr

    for place, op in ops_of(schedule, Map):
        if op.output not in {load.name for load in loads(op.term)} and rng.random() < 0.6:
            schedule = with_op(schedule, place, op, term=rewrite(op.term, leaf), width=2, exchange=Exchange())
    for place, op in routed(schedule):
        if rng.random() < (0.7 if op.experts.axis == "columns" else 0.1):
            schedule = with_op(schedule, place, op, exchange=Exchange())
    return spread(schedule, ranks, rng.choice((0, ranks * rows, rng.randint(rows, ranks * rows))))


def _late_attention(rng):
    """Attention follows the head, so the hand-over of the picks orders neither its appends nor its copies.

    Mostly one SM fills the input, samples and appends. It then need not meet the others before its next append.
    """
    sms, batch = rng.choice((2, 2, 3)), rng.choice(BATCHES)
    order = rng.sample(range(sms), sms)

    def homes():
        return order[:1] if rng.random() < 0.75 else rng.sample(order, rng.randint(1, sms))

    fill = Map("to_a", Const(1.0), WORDS, 1, "a")
    body = [phase(sms, (fill, _tiles(rng, fill, homes())))]
    tail = ending(sms, "a", _tiles(rng, sampler(batch), homes()) if rng.random() < 0.8 else ())
    splits = rng.random() < 0.25
    late = _random_split_kv(rng, sms, "a", batch, 1) if splits else [_random_attention(rng, sms, "a", order[:2])]
    place = rng.randrange(1, len(tail))
    schedule = assemble(sms, [(1, body), (1, tail[:place] + late + tail[place:])], set(), batch)
    schedule = connect(schedule, rng, "conflicts", lambda buffers: True, shared=rng.random() < 0.6)
    return guarded(schedule, rewrites=rng.random() < 0.5) if rng.random() < 0.8 else schedule


def _random_attention(rng, sms, source, homes):
    """The first of its two SMs appends."""
    load = rng.choice((Load("buffer", source, _WRAPPED), Const(1.0)))
    query = rng.choice((load, Apply("add", (load, Total((load,))))))
    op = Attention("attend", query, load, load, Heads(2, 1, 8, 1.0, rng.choice((0, 2)), 0.0), "kv", "attended")
    return phase(sms, (op, _tiles(rng, op, homes)))


def _random_split_kv(rng, sms, source, batch, passes):
    """A split-KV op and its attention. A window may keep one pass idle while another is split."""
    load, shape = (
        Load("buffer", source, _WRAPPED),
        Heads(2, rng.choice((1, 2)), 8, 1.0, rng.choice((0, 0, 0, 4, 20)), 0.0),
    )
    windows = tuple(rng.choice((0, 0, 2, 4)) for _ in range(passes)) if rng.random() < 0.4 else ()
    split = Split(rng.choice((0, 2, 2)), 16, rng.choice((1, 2, 2)))
    bundle = rng.choice((batch, rng.randint(1, batch)))
    ops = split_attention(rng.choice((load, load, Const(1.0))), load, shape, split, windows, batch, bundle)
    ops = [replace(op, together=rng.randint(1, 2 // shape.kv_heads)) for op in ops]
    ops[0] = replace(ops[0], kv_head_items=rng.randint(1, 2 // shape.kv_heads))
    placed = [(op, _tiles(rng, op, rng.sample(range(sms), rng.choice((1, 2, 2, sms))))) for op in ops]
    return [phase(sms, one, batch=batch, split_kvs=ops) for one in placed]


def _random_mixture(rng, sms, names, written):
    """A route and a product that uses it, then perhaps more of either, or a map. A route may share a map's buffer."""
    route, phases = rng.choice(names) if rng.random() < 0.2 else "route", []
    for kind in ("route", "mix", *rng.choices(("route", "mix", "map"), k=rng.choice((0, 0, 1, 1, 2)))):
        source = rng.choice(written)
        if kind == "map":
            phases.append(_random_phase(rng, sms, names, written))
        elif kind == "route":
            score = rng.choice((Const(1.0), *[Load("buffer", source, IDENTITY)] * 3))
            phases.append(phase(sms, (router(score, route, rng.choice((3, EXPERTS))), [(rng.randrange(sms), 0, 1)])))
            written += [route] * (rng.random() < 0.3)
        else:
            op = mixture(source, route, rng.choice(("rows", "columns")), rng.choice(((), (), (8,), (MIXED,))))
            edges = rng.choice(((0, MIXED), (0, 8, MIXED), (0, 8, MIXED)))
            tiles = [(sm, *tile) for sm, tile in zip(rng.sample(range(sms), 2), pairwise(edges), strict=False)]
            phases.append(phase(sms, (op, tiles)))
            if rng.random() < 0.4:  # a reader of some of its words
                part = Map(
                    "from_mixed",
                    Load("buffer", "mixed", Index(rng.choice((0, 8)), ((1, 1),))),
                    WORDS,
                    1,
                    rng.choice(names),
                )
                phases.append(phase(sms, (part, _tiles(rng, part, rng.sample(range(sms), rng.randint(1, 2))))))
    return phases


def _random_phase(rng, sms, names, written):
    free, placed = rng.sample(range(sms), sms), []
    outputs = rng.sample(names, 2 if len(names) > 1 and rng.random() < 0.2 else 1)
    for k, output in enumerate(outputs):
        count = rng.randint(1, len(free) - (len(outputs) - 1 - k))
        op = _random_map(rng, output, written)
        placed.append((op, _tiles(rng, op, free[:count])))
        free = free[count:]
    written += outputs
    return phase(sms, *placed)


def _random_map(rng, output, written):
    sources = [rng.choice(written) for _ in range(rng.choice((0, 1, 1, 1, 2)) if written else 0)]
    sources += written[-1:] * (rng.random() < 0.4)
    width = 2 if output not in sources and rng.random() < 0.1 else 1
    term = Const(1.0)
    for name in sources:
        index = _WRAPPED if width > 1 else IDENTITY if name == output and rng.random() < 0.95 else rng.choice(_INDICES)
        term = Apply("add", (term, Load("buffer", name, index)))
    if width == 1 and output not in sources and rng.random() < RECURRENT_SHARE:
        rule = Recurrence(f"to_{output}", *[term] * 5, Delta(2, 1, WORDS, WORDS // 2, True), output, ())
        return rng.choice((rule, Convolution(f"to_{output}", term, Const(1.0), WORDS, 2, output, ())))
    size = WORDS // 2 if output in written and rng.random() < 0.1 else WORDS
    return Map(f"to_{output}", term, size, width, output)


def _tiles(rng, op, sms):
    size = extent(op)
    edges = [0, *sorted(rng.sample(range(1, size), min(len(sms), size) - 1)), size]
    return [(sm, *tile) for sm, tile in zip(sms, pairwise(edges), strict=False)]
