"""Rules on a schedule's form. The later rules rely on them."""

from collections import Counter
from collections.abc import Iterator
from math import isfinite

from megac.ir import block
from megac.ir.expr import Apply, Dot, Expr, Load, Lookup, Select, Total, loads, totals, walk
from megac.ir.graph import FUNCTIONS, Format
from megac.ir.ops import (
    Attention,
    Choose,
    Convolution,
    Map,
    Op,
    Product,
    Recurrence,
    Route,
    Sample,
    SplitKV,
    buffers_read,
    extent,
    formulas,
    operands,
    unhandled,
)
from megac.ir.schedule import Schedule, Weight
from megac.ir.target import BULK_ARCH, SUPPORTED_ARCHS, TARGETS
from megac.validator.verdict import Problem, task_name

MAX_SMS = 1024
MAX_PHASES = 20_000  # in a step
MAX_TASKS = 2_000_000  # in a step
MAX_OPS = 4096  # however often their stages repeat
MAX_NAMED = 16384  # weights, tables, caches, buffers and counters together
MAX_SIDES = 8  # of a weight
MAX_NODES = 16384  # of one expression
MAX_EXTENT = 1 << 22  # rows, columns, elements or positions
MAX_ARENA_WORDS = 1 << 24
MAX_TERMS = 1 << 28  # over all ops: the nodes of each expression times the elements that it is evaluated for


def domain(op: Op, field: str) -> int:
    """For how many elements one of an op's expressions is evaluated."""
    match op:
        case Product():
            return op.columns * op.blocks if field == "input" else op.rows
        case Attention() if field == "sink":
            return op.shape.heads
        case Convolution():
            return op.channels * (1 if field == "input" else op.taps)
        case Recurrence(shape=rule):
            sizes = dict.fromkeys(("query", "key"), rule.groups * rule.key_size)
            return (sizes | {"value": rule.heads * rule.value_size}).get(field, rule.heads)
        case Attention(shape=shape) | SplitKV(shape=shape):
            return (shape.heads if field == "query" else shape.kv_heads) * shape.head_size
        case Map():
            return op.size * op.width
        case Route():
            return op.size
        case Sample() | Choose():
            return 0
        case _:
            unhandled(op)


def limits(schedule: Schedule) -> Iterator[Problem]:
    """Every size is positive and within what the validator and the kernel's 32-bit indices can take."""
    stages, ops, arena = schedule.stages, [op for _, op in schedule.ops()], schedule.arena
    nodes = [(op, field, sum(1 for _ in walk(expr))) for op in ops for field, expr in formulas(op).items()]
    named = schedule.weights + schedule.tables + schedule.caches + arena.buffers + arena.counters
    sizes = [
        ("ops", len(ops), MAX_OPS),
        ("weights, tables, caches, buffers and counters", len(named), MAX_NAMED),
        ("SMs", schedule.sms, MAX_SMS),
        ("ranks", schedule.ranks, block.MAX_RANKS),
        ("the batch", schedule.batch, max(block.BATCHES)),
        ("max_context", schedule.max_context, MAX_EXTENT),
        ("arena words", arena.words, MAX_ARENA_WORDS),
        *(("passes of a stage", stage.repeat, MAX_PHASES) for stage in stages),
        *(("passes of a stage with skips", s.repeat, block.MAX_SKIPPING) for s in stages for p in s.phases if p.skips),
        *(("phases of a stage", len(stage.phases), MAX_PHASES) for stage in stages),
        *(("tasks of a phase", len(phase.tasks), MAX_SMS) for phase in schedule.phases()),
        ("phases a step", sum(stage.repeat * len(stage.phases) for stage in stages), MAX_PHASES),
        ("tasks a step", sum(stage.repeat * len(p.tasks) for stage in stages for p in stage.phases), MAX_TASKS),
        *((f"elements of {op.label}", domain(op, field), MAX_EXTENT) for op in ops for field in formulas(op)),
        *((f"the extent of {op.label}", extent(op), MAX_EXTENT) for op in ops if not isinstance(op, Choose)),
        *((f"blocks of {op.label}", op.blocks, MAX_EXTENT) for op in ops if isinstance(op, Product)),
        *((f"nodes of an expression of {op.label}", count, MAX_NODES) for op, _, count in nodes),
        *((f"sides of {w.name}", max(1, len(w.shape)), MAX_SIDES) for w in schedule.weights),  # A scalar has none.
        *((f"a side of {w.name}", side, MAX_EXTENT) for w in schedule.weights for side in w.shape),
        *((f"the width of {table.name}", table.width, MAX_EXTENT) for table in schedule.tables),
        *((f"the size of {buffer.name}", buffer.size, MAX_ARENA_WORDS) for buffer in arena.buffers),
        *((f"positions of {cache.name}", cache.positions, MAX_EXTENT) for cache in schedule.caches),
        ("expression terms", sum(count * domain(op, field) for op, field, count in nodes), MAX_TERMS),
    ]
    for what, size, most in sizes:
        if not 1 <= size <= most:
            yield Problem("limits", f"{what}: {size} is outside 1 to {most}.")


def names(schedule: Schedule) -> Iterator[Problem]:
    """Each name is given once, and each that is used is given."""
    buffers, caches = [b.name for b in schedule.arena.buffers], [c.name for c in schedule.caches]
    given = {
        "buffer": buffers,
        "cache": caches,
        "buffer or cache": buffers + caches,
        "counter": [counter.name for counter in schedule.arena.counters],
        "weight": [weight.name for weight in schedule.weights],
        "table": [table.name for table in schedule.tables],
    }
    for kind, listed in given.items():
        for name in (name for name, count in Counter(listed).items() if count > 1):
            yield Problem("names", f"More than one {kind} is called {name!r}.")
    used = {("table", name) for table in schedule.tables for name in table.passes}
    for _, op in schedule.ops():
        used |= {("weight" if load.space == "embedding" else load.space, load.name) for load in operands(op)}
        named = (getattr(op, field, None) for field in ("output", "picks", "ordinals"))
        used |= {("buffer", name) for name in (*named, *buffers_read(op)) if isinstance(name, str)}
        used |= {("weight", name) for name in op.matrices} if isinstance(op, Product) else set()
        used |= {("cache", op.cache)} if isinstance(op, Attention | SplitKV) else set()
    for place, phase in enumerate(schedule.phases()):
        for task in phase.tasks:
            if not 0 <= task.op < len(phase.ops):
                yield Problem("names", f"A task of phase {place} runs op {task.op}, which that phase lacks.")
            used |= {("buffer or cache", region.buffer) for region in task.reads + task.writes}
            used |= {("counter", edge.counter) for edge in (*task.waits, *task.lead, task.signal) if edge}
    for kind, name in sorted(used - {(kind, name) for kind, listed in given.items() for name in listed}):
        yield Problem("names", f"There is no {kind} called {name!r}.")


def shapes(schedule: Schedule) -> Iterator[Problem]:
    """Each op is one that the kernel can run."""
    weights = {weight.name: weight for weight in schedule.weights}
    loaded = set(block.vectors(schedule))
    for w in weights.values():
        if w.format and (w.packed or w.name in loaded or not _is_known(w.format)):
            yield Problem("shapes", f"{w.name} is quantised, so it must be an unpacked matrix in a known format.")
    for _, op in schedule.ops():
        faults = [fault for field, expr in formulas(op).items() for fault in _expression_faults(op, field, expr)]
        if isinstance(op, Product):
            matrices = [weights[name] for name in op.matrices]
            if len(matrices) not in (1, 2) or len({(len(w.shape), w.dtype, w.format) for w in matrices}) > 1:
                faults.append("needs one matrix, or two of one dtype and format")
            elif len(op.first_rows) not in (0, len(matrices)):
                faults.append("needs a first row for each matrix, or none")
            elif op.blocks > 1 and not _may_have_blocks(op, matrices[0]):
                faults.append("has blocks, so it needs plain rows that they divide, and no totals, experts or picks")
            elif op.columns * matrices[0].column_bytes % block.ROW_ALIGNMENT:
                faults.append(f"has rows that are not a multiple of {block.ROW_ALIGNMENT} bytes")
        elif isinstance(op, Route):
            if not 1 <= op.count <= min(op.size, block.MAX_CHOSEN) or op.size > block.MAX_SCORES:
                faults.append(f"must choose 1 to {block.MAX_CHOSEN} among at most {block.MAX_SCORES} scores")
        elif isinstance(op, Attention | SplitKV):
            shape = op.shape
            if not 1 <= op.together <= block.MAX_TOGETHER:
                faults.append(f"must take 1 to {block.MAX_TOGETHER} query heads together")
            if shape.kv_heads < 1 or shape.heads % shape.kv_heads:
                faults.append("has query heads that do not divide among its KV heads")
            elif isinstance(op, SplitKV) and (op.kv_head_items < 1 or shape.heads % op.split_items):
                faults.append("has query heads that do not divide among its items")
            if shape.head_size % 8 or not 0 <= shape.padding < shape.head_size <= block.MAX_HEAD_SIZE:
                faults.append(f"has a head size that is not a multiple of 8 up to {block.MAX_HEAD_SIZE}")
            windows = all(0 <= window <= MAX_EXTENT for window in (shape.window, *op.windows))
            if not (windows and shape.softcap >= 0 and isfinite(shape.scale + shape.softcap)):
                faults.append("has a bad window, scale or soft-cap")
            if not shape.causal and any((shape.window, *op.windows)):
                faults.append("has a window, and is not causal")
            if any(load.space != "weight" for load in loads(*filter(None, [getattr(op, "sink", None)]))):
                faults.append("has sinks that are not weights")
        elif isinstance(op, Convolution):
            if not 2 <= op.taps <= block.MAX_TAPS or any(load.space != "weight" for load in loads(op.weights)):
                faults.append(f"must have 2 to {block.MAX_TAPS} taps that are weights")
        elif isinstance(op, Recurrence):
            rule = op.shape
            if rule.groups < 1 or rule.heads % rule.groups or rule.key_size % 4 or rule.key_size > block.MAX_KEY_SIZE:
                faults.append(f"needs whole groups of heads, and keys of a multiple of 4 up to {block.MAX_KEY_SIZE}")
        elif not isinstance(op, Map | Sample | Choose):  # whose forms the other rules cover
            unhandled(op)
        yield from (Problem("shapes", f"{op.label} {fault}.") for fault in faults)


def _is_known(format: Format) -> bool:
    groups = {"lossless": (0,), "mxfp4": (32,)}.get(format.codes, block.GROUPS)
    integers = format.codes in ("int8", "int4")
    return format.group in groups and (integers or not (format.zeros or format.ordered))


def _may_have_blocks(op: Product, weight: Weight) -> bool:
    extras = op.experts, op.picks, weight.packed, weight.format, totals(op.input, op.result)
    return not op.rows % op.blocks and not any(extras)


def _expression_faults(op: Op, field: str, expr: Expr) -> Iterator[str]:
    arity = {Select: 2, Lookup: 2, Total: 1}
    sums = isinstance(op, Product) or field in ("query", "key") or (isinstance(op, Attention) and field == "value")
    for node in walk(expr):
        if isinstance(node, Apply) and len(node.args) != FUNCTIONS.get(node.function):
            yield f"applies {node.function!r:.40} to {len(node.args)} arguments, which is no known function"
        if isinstance(node, Select | Lookup | Total) and len(node.args) != arity[type(node)]:
            yield f"has a {type(node).__name__.lower()} of {len(node.args)} arguments"
        if isinstance(node, Total) and (not sums or any(isinstance(e, Dot) for e in walk(node))):
            yield "has a total of something other than a product's input or a head"
        if isinstance(node, Lookup) and not any(isinstance(e, Load) and e.space == "weight" for e in node.args[:1]):
            yield "looks up a row of something other than a weight"
        if isinstance(node, Dot) and not (field == "result" and 0 <= node.matrix < len(getattr(op, "matrices", ()))):
            yield "uses a dot product that it does not have"
        if isinstance(node, Load | Select):
            index, most = node.index, max(domain(op, name) for name in formulas(op))
            if any(not 1 <= divisor <= MAX_EXTENT for divisor, _ in index.terms) or len(index.terms) > 8:
                yield "has an index with a bad divisor or too many terms"
                continue
            reach = abs(index.offset) + sum(abs(stride) * (most // divisor + 1) for divisor, stride in index.terms)
            if max(reach, abs(getattr(node, "bound", 0))) > block.MAX_COUNT or not 0 <= (index.top or 0) <= 2**30:
                yield "has an index that overflows 32 bits"


def placement(schedule: Schedule) -> Iterator[Problem]:
    """An SM has at most one task a phase, and the tasks of an op cover it exactly."""
    for stage in schedule.stages:
        for phase in (phase for phase in stage.phases if phase.skips):
            if not set(phase.skips) < set(range(stage.repeat)):
                yield Problem("placement", "A phase must skip only passes of its stage, and not all of them.")
    for place, phase in enumerate(schedule.phases()):
        busy = Counter(task.sm for task in phase.tasks)
        for task in phase.tasks:
            name, op = task_name(place, phase, task), phase.ops[task.op]
            if not 0 <= task.sm < schedule.sms or busy[task.sm] > 1:
                yield Problem("placement", f"{name} has no SM of its own among the {schedule.sms}.", (name,))
            if not 0 <= task.start <= task.stop <= extent(op):
                message = f"{name} runs the tile [{task.start}:{task.stop}], out of the bounds [0:{extent(op)}]."
                yield Problem("placement", message, (name,))
            if task.start == task.stop and not (isinstance(op, Choose) or getattr(op, "picks", False)):
                yield Problem("placement", f"{name} runs an empty tile, as only a task that picks may.", (name,))
            may_be_early = task.signal and not task.signal.release and isinstance(op, Product | Attention | Route)
            if task.signal and not 0 <= task.signal.early <= (MAX_EXTENT if may_be_early else 0):
                message = f"{name} signals early, as only a product, attention or route that does not release may."
                yield Problem("placement", message, (name,))
        for number, op in enumerate(phase.ops):
            tiles = sorted((t.start, t.stop) for t in phase.tasks if t.op == number and t.start < t.stop)
            if [0, *(stop for _, stop in tiles)] != [*(start for start, _ in tiles), extent(op)]:
                yield Problem("placement", f"The tiles of {op.label} (phase {place}) leave a gap or overlap.")


def ending(schedule: Schedule) -> Iterator[Problem]:
    """Every SM ends the step by choosing the same valid token, so that all stop together."""
    last = schedule.stages[-1].phases[-1]
    chooses = [op for _, op in schedule.ops() if isinstance(op, Choose)]
    heads = [(stage, op) for stage, op in schedule.ops() if isinstance(op, Product) and op.picks]
    if len(chooses) != 1 or last.ops != (*chooses,) or schedule.stages[-1].repeat > 1 or len(last.tasks) < schedule.sms:
        yield Problem(
            "ending", "A step must end with one phase in which every SM chooses the token, or some never stop."
        )
        return
    samplers = [(stage, op) for stage, op in schedule.ops() if isinstance(op, Sample)]
    ranked = [op for _, op in schedule.ops() if isinstance(op, Product) and op.ordinals is not None]
    if len(heads) != 1 or len(samplers) > 1 or any(stage.repeat > 1 for stage, _ in heads + samplers):
        yield Problem("ending", "A step must have one product that picks, and at most one sampler.")
        return
    head, sampler = heads[0][1], samplers[0][1] if samplers else None
    linked = (ranked, chooses[0].picks) == ([], head.output)
    if sampler:
        wanted = [head], head.ordinals, head.output, schedule.batch, chooses[0].picks
        linked = (ranked, sampler.ordinals, sampler.picks, sampler.step_rows, sampler.output) == wanted
    writers = Counter(getattr(op, "output", None) for _, op in schedule.ops()) + Counter([head.ordinals])
    chain = {head.output, head.ordinals, chooses[0].picks} - {None}
    tagged = {buffer.name for buffer in schedule.arena.buffers if buffer.tagged}
    if not linked or chain & tagged or any(writers[name] > 1 for name in chain):
        yield Problem(
            "ending", "The picks must be untagged, and lead from the head, through any sampler, to the choice."
        )


def packing(schedule: Schedule) -> Iterator[Problem]:
    """Each task starts at a unit of a packed or quantised matrix. A packed one is whole units by whole strips."""
    in_units = {weight.name: weight for weight in schedule.weights if weight.packed or weight.format}
    for name in in_units.keys() - {name for _, op in schedule.ops() if isinstance(op, Product) for name in op.matrices}:
        yield Problem("packing", f"{name} is packed or quantised, and no product takes it.")
    for phase in schedule.phases():
        for task in phase.tasks:
            op = phase.ops[task.op]
            for name, first in op.starts() if isinstance(op, Product) and task.start < task.stop else ():
                if weight := in_units.get(name):
                    shape, unit = weight.shape, block.unit_rows(weight)
                    whole = (
                        len(shape) == 2
                        and not shape[0] % unit
                        and not shape[1] * weight.column_bytes % block.STRIP_BYTES
                    )
                    if (
                        (first + task.start) % unit
                        or (weight.packed and not whole)
                        or (len(shape) == 3 and shape[1] % unit)
                    ):
                        yield Problem("packing", f"{op.label} cannot take {name} in whole units.")


def storage(schedule: Schedule) -> Iterator[Problem]:
    """Counters and buffers lie apart, aligned, inside the arena."""
    arena = schedule.arena
    spans = [(c.offset, c.offset + 1, c.name) for c in arena.counters]
    spans += [(b.offset, b.end(schedule.batch), b.name) for b in arena.buffers]
    end, previous = 0, "the arena's start"
    for start, stop, name in sorted(spans):
        if start < end or start % 4:
            yield Problem("storage", f"{name} at word {start} overlaps {previous}, or is not aligned to 4 words.")
        if stop > arena.words:
            yield Problem("storage", f"{name} ends at word {stop}, past the arena's {arena.words} words.")
        end, previous = max(end, stop), name
    if not 0 <= arena.cleared <= arena.words:
        yield Problem("storage", f"A launch clears {arena.cleared} words of an arena of {arena.words}.")


def reset(schedule: Schedule) -> Iterator[Problem]:
    """Counters, tags and stamps start each launch at zero, and no counter overflows within one.

    A step may go back, or take another sequence, so the context does not bound the steps of a launch.
    """
    arena = schedule.arena
    ends = [(c.name, c.offset + 1) for c in arena.counters]
    ends += [(b.name, b.end(schedule.batch)) for b in arena.buffers if b.tagged or b.stamped]
    for name in (name for name, end in ends if end > arena.cleared):
        yield Problem("reset", f"{name} lies past the words that a launch clears, so it starts stale.")
    signals: Counter[str] = Counter()
    tasks = [(stage.repeat, task) for stage in schedule.stages for phase in stage.phases for task in phase.tasks]
    for repeat, task in tasks:
        signals.update({task.signal.counter: repeat} if task.signal else {})
    extra = max((abs(wait.extra) for _, task in tasks for wait in task.waits + task.lead), default=0)
    for name, count in (signals or {"A counter": 0}).items():
        if count * block.MAX_STEPS + extra > block.MAX_COUNT:
            yield Problem("reset", f"{name} would overflow within one launch.")


def resources(schedule: Schedule) -> Iterator[Problem]:
    """All blocks are resident at once on the target, and the ring can always advance."""
    target, ring = schedule.target, schedule.ring
    supported = target.arch in SUPPORTED_ARCHS and (target.arch >= BULK_ARCH or not target.bulk_copies)
    if TARGETS.get(target.name, target) != target or not supported:
        yield Problem("resources", f"The target {target.name} is not as the schedule describes it, or not supported.")
    if schedule.sms > target.sms:
        yield Problem("resources", f"{schedule.sms} blocks cannot all be resident on {target.name}'s {target.sms} SMs.")
    if ring.round_dots not in block.ROUND_DOTS:
        yield Problem("resources", f"A round must have one of {block.ROUND_DOTS} dot products, not {ring.round_dots}.")
    if not 0 <= ring.held <= block.MAX_HELD:
        yield Problem("resources", f"A block can hold 0 to {block.MAX_HELD} slots in registers, not {ring.held}.")
    if not 1 <= ring.in_flight <= ring.slots <= 32:
        yield Problem("resources", f"A ring of {ring.slots} slots with {ring.in_flight} in flight cannot advance.")
    if not 0 <= ring.ahead <= max(0, ring.in_flight):
        yield Problem("resources", f"A ring can have 0 to {ring.in_flight} slots in flight ahead, not {ring.ahead}.")
    if not 0 <= ring.prefetch <= block.MAX_PREFETCH * target.bulk_copies:
        yield Problem("resources", f"A prefetch needs bulk copies, and has at most {block.MAX_PREFETCH} KB.")
    wide = (op for _, op in schedule.ops() if isinstance(op, Attention) and block.is_wide(op.shape))
    if ring.slots < block.WIDE_SLOTS and any(wide):
        yield Problem("resources", f"A wide head takes {block.WIDE_SLOTS} slots at once, and the ring has fewer.")
    if ring.chunk % block.CHUNK_STEP or not 0 < ring.chunk <= block.MAX_CHUNK:
        yield Problem("resources", f"The chunk must be a multiple of {block.CHUNK_STEP} up to {block.MAX_CHUNK}.")
    if (needed := block.shared_bytes(schedule)) > target.shared_bytes:
        yield Problem(
            "resources", f"A block needs {needed} bytes of shared memory; {target.name} has {target.shared_bytes}."
        )
    if schedule.batch not in block.BATCHES:
        yield Problem("resources", f"The batch must be one of {block.BATCHES}, not {schedule.batch}.")
    for place, phase in enumerate(schedule.phases()):
        if any(len(task.waits + task.lead) > block.MAX_WAITS for task in phase.tasks):
            yield Problem("resources", f"A task of phase {place} has more than {block.MAX_WAITS} waits.")
