"""Launch a schedule: find the tasks that really run, and the failures that need no particular timing."""

from collections import defaultdict
from math import prod

from megac.ir.ops import Attention, Choose, Product, Route, Sample, SplitKV
from tests.oracle.accesses import (
    CHUNK_STEP,
    accesses,
    dealt,
    extent,
    kernel_of,
    shared_axis,
    span,
    staged_columns,
    stride,
)
from tests.oracle.copies import SLOT_BYTES, WARPS, check_cache, check_copies, scale_bytes, wide_slots
from tests.oracle.exchanges import NAMED_RANKS, check_exchanges
from tests.oracle.failure import require
from tests.oracle.recurrent import check_state

DOTS_BYTES, SAMPLER_BYTES = 4096, 13312


def launch(schedule):
    """For each phase, its running tasks as (task, op, accesses)."""
    kernel = kernel_of(schedule)
    _check_block(schedule, kernel)
    buffers = {buffer.name: buffer for buffer in schedule.arena.buffers}
    weights = {weight.name: weight for weight in schedule.weights}
    phases = []
    for stage in schedule.stages:
        for phase in stage.phases:
            phases.append(_running(kernel, phase))
            for task, op, found in phases[-1]:
                _check_words(op, found, buffers)
                _check_fixed(schedule, kernel, stage.repeat, task, op, found, weights)
            _check_cover(kernel, phase, phases[-1])
    _check_arena(schedule, phases, buffers)
    _check_stop(schedule, phases)
    check_state(schedule, phases)
    check_exchanges(schedule, kernel, phases)
    return phases


def _check_block(schedule, kernel):
    ring, target, batch = schedule.ring, schedule.target, schedule.batch
    require(batch > 0 and WARPS % batch == 0, "resources", f"{batch} rows cannot share the warps equally")
    require(1 <= schedule.sms <= target.sms, "resources", f"{schedule.sms} blocks cannot all be resident")
    require(1 <= schedule.ranks <= NAMED_RANKS, "resources", f"a launch cannot name {schedule.ranks} ranks")
    # With more copies in flight than slots, the producer waits on a barrier that may have flipped twice.
    require(1 <= ring.in_flight <= ring.slots, "ring", f"{ring.in_flight} copies in flight in {ring.slots} slots")
    require(ring.ahead >= 0, "ring", "the producer waits for fewer than no copies in flight")
    require(ring.chunk >= CHUNK_STEP, "ring", "a chunk stages no column")
    require(ring.prefetch <= 0 or target.bulk_copies, "resources", "this GPU has no bulk prefetch")
    wide = {weight.name for weight in schedule.weights if weight.dtype == "float32" and not weight.format}
    staging = SAMPLER_BYTES if kernel.sampled else 0
    for _, op in schedule.ops():
        if isinstance(op, Product):
            columns = staged_columns(op, kernel)
            require(batch > 1 or not shared_axis(op, kernel), "resources", "one row has no room for a list of experts")
            require(columns % CHUNK_STEP == 0, "ring", "a chunk leaves columns unstaged")
            split = schedule.precision == "exact" and op.matrices[0] not in wide
            staging = max(staging, batch * columns * (6 if split else 4))
        elif isinstance(op, Attention | SplitKV):
            shared = op.shape.latent or op.shape.head_size > 256  # by the warps, which take several slots at once
            require(ring.slots >= wide_slots(op, schedule) * bool(shared), "ring", f"{op.label} awaits too many slots")
            staging = max(staging, 4 * (1 if shared else WARPS) * op.together * op.shape.head_size)
    slot = SLOT_BYTES + 16 + max(map(scale_bytes, schedule.weights), default=0)
    needed = ring.slots * slot + staging + batch * DOTS_BYTES + 16 * len(schedule.phases())
    require(needed <= target.shared_bytes, "resources", f"a block needs over {needed} bytes of shared memory")


def _running(kernel, phase):
    """The kernel's table holds one task for each SM and phase, so a later one replaces an earlier."""
    running = []
    for task in {task.sm: task for task in phase.tasks}.values():
        require(0 <= task.sm < kernel.sms, "undefined", f"there is no SM {task.sm}")
        require(0 <= task.op < len(phase.ops), "undefined", f"there is no op {task.op}")
        op = phase.ops[task.op]
        if isinstance(op, Sample) and task.start < task.stop:
            require(task.stop <= kernel.batch, "bounds", f"{op.label} draws for a row outside the batch")
        running.append((task, op, accesses(op, task, kernel)))
    return running


def _check_words(op, found, buffers):
    for name, words in (*found.all_reads().items(), *found.writes.items()):
        require(name in buffers, "undefined", f"there is no buffer {name}")
        require(words.bit_length() <= buffers[name].size, "bounds", f"{op.label} runs past the end of {name}")
    for name, words in found.alignment.items():
        require(buffers[name].offset % words == 0, "bounds", f"{op.label} makes a misaligned load of {name}")
    require(not found.torn, "torn", f"a task of {op.label} reads words that it is overwriting")


def _check_fixed(schedule, kernel, passes, task, op, found, weights):
    for (space, name), highest in found.fixed.items():
        if space == "table":
            table = next((table for table in schedule.tables if table.name == name), None)
            size = table.width if table else 0
            require(not (table and 0 < len(table.passes) < passes), "bounds", f"a pass lacks its {name}")
        else:
            require(name in weights, "undefined", f"there is no weight {name}")
            weight = weights[name]
            require(not weight.format, "miscoded", f"{op.label} loads the codes of {name} as numbers")
            size = prod(weight.shape[space == "embedding" :])
            require(len(weight.tensors) == 1 or len(weight.tensors) >= passes, "bounds", f"a pass lacks its {name}")
            if space == "embedding":
                require(kernel.vocabulary <= weight.shape[0], "bounds", f"a token has no row in {name}")
        require(highest < size, "bounds", f"{op.label} loads past the end of {name}")
    if isinstance(op, Product):
        check_copies(op, task, weights, passes)
    if isinstance(op, Attention | SplitKV):
        cache = next((cache for cache in schedule.caches if cache.name == op.cache), None)
        require(cache, "undefined", f"there is no cache {op.cache}")
        require(not 0 < len(op.windows) < passes, "undefined", f"a pass of {op.label} has no window")
        require(schedule.max_context <= cache.positions, "bounds", f"{op.label} appends past the last position")
        require(not 0 < len(op.layers) < passes, "undefined", f"a pass of {op.label} has no layer")
        layers, sides = op.layers or range(passes), 1 if op.shape.latent else 2
        used = (max(layers, default=0) + 1) * sides * op.shape.kv_heads * op.shape.head_size
        fits = min(layers, default=0) >= 0 and used <= cache.layers * cache.sides * cache.heads * cache.head_size
        fits &= found.past >> op.shape.kv_heads == 0
        require(fits, "bounds", f"{op.label} reaches outside {cache.name}")
        check_cache(op, cache)


def _check_cover(kernel, phase, running):
    computed, written = [0] * len(phase.ops), defaultdict(int)
    for task, op, found in running:
        computed[task.op] |= 1 if isinstance(op, Route) else span(task.start, task.stop)
        for name, words in (dealt(op, task, kernel, 0) if shared_axis(op, kernel) == "rows" else found).writes.items():
            require(not written[name] & words, "torn", f"{op.label} writes words of {name} that its phase also writes")
            written[name] |= words
    for op, rows in zip(phase.ops, computed, strict=True):
        require(not span(0, extent(op)) & ~rows, "coverage", f"no task computes some rows of {op.label}")


def _check_arena(schedule, phases, buffers):
    arena, used = schedule.arena, defaultdict(int)
    counters = {counter.name: counter.offset for counter in arena.counters}
    require(0 <= arena.cleared <= arena.words, "bounds", "the launch clears words outside the arena")
    for task, _, found in (entry for phase in phases for entry in phase):
        for name, words in (*found.all_reads().items(), *found.writes.items()):
            for row in range(schedule.batch):
                used[name, buffers[name].offset] |= words << row * stride(buffers[name])
        for use in filter(None, (*task.waits, *task.lead, task.signal)):
            require(use.counter in counters, "undefined", f"there is no counter {use.counter}")
            used[f"counter {use.counter}", counters[use.counter]] = 1
        for wait in task.waits + (task.lead if found.route else ()):
            require(counters[wait.counter] < arena.cleared, "garbage", f"{wait.counter} keeps the last launch's count")
    taken = 0
    for (name, offset), words in used.items():
        require(0 <= offset <= arena.words - words.bit_length(), "bounds", f"{name} lies outside the arena")
        require(not taken & words << offset, "alias", f"{name} shares words with something else")
        taken |= words << offset


def _check_stop(schedule, phases):
    last = {t.sm: (k, op.picks) for k, phase in enumerate(phases) for t, op, _ in phase if isinstance(op, Choose)}
    require(not any(schedule.phases()[k].skips for k, _ in last.values()), "never-stops", "the choice is skipped")
    require(len(last) == schedule.sms, "never-stops", "an SM never chooses, so it runs on after the others stop")
    require(len(set(last.values())) == 1, "never-stops", "the SMs make different choices, and may not stop together")
