"""Unroll a launch into instructions for each SM's compute threads, and for each producer that reads a route.

Adjacent words that no access of the launch tells apart are one *stretch*. Every store to every stretch has a bit of
its own, so a set of stores is an int. A buffer's first line of bits is what it holds at launch, and each phase that
writes it adds a line. Thresholds and tags are counted as the kernel counts them: from the declared signals and writes.

A ring's barriers become counters that only its SM uses. One counts the tasks that have begun to empty slots,
which gives the producer room. One counts the routes that the producer has read and copied for, and one the steps
that the compute threads have ended.

A producer may copy from a cache as soon as its SM has ended the last step, and as late as the task takes its slots.
The first moment has seen the fewest appends, and the last has let the most later ones in. So each copy is read at
both, in the SM's own queue: at the head of the step, and within its task.
"""

import re
from bisect import bisect_right
from collections import Counter, defaultdict
from typing import NamedTuple

from megac.ir.ops import Attention, Choose, Product, Route, SplitKV
from tests.oracle.accesses import kernel_of, span, stride
from tests.oracle.copies import experts_held, slots_filled
from tests.oracle.exchanges import exchanges
from tests.oracle.failure import require
from tests.oracle.launch import launch
from tests.oracle.past import turn
from tests.oracle.rows import launches, layer_in

TAGGED_STEPS, PLAIN_STEPS = 5, 3  # a two-bit tag that is written once a step wraps in the fifth
CACHE_STEPS = 4  # to append, copy, rewrite and copy again
CACHE_COPIES = "its copies of keys and values"


class Where(NamedTuple):
    sm: int
    label: str
    step: int
    layer: int
    runs: tuple
    producer: bool = False
    rank: int | None = None  # if there are several
    inbox: bool = False  # it receives its peers' words

    def __str__(self):
        actor = f"the producer of SM {self.sm}" if self.producer else f"SM {self.sm}"
        actor += "" if self.rank is None else f" of rank {self.rank}"
        return f"{actor} in {self.label} at step {self.step} ({', '.join(map(str, self.runs))}), pass {self.layer}"


class Await(NamedTuple):
    thresholds: tuple  # (counter, count)
    acquire: bool
    where: Where
    on_ring: bool = False


class Read(NamedTuple):
    meant: int  # the stores that program order means it to see
    plain: int  # all other stores to its untagged words
    awaited: int  # the meant stores to its tagged or stamped words; with bit 0 if one of them has the wrong tag
    rivals: int  # all other stores to those words
    twins: int  # the rivals that carry the tag that it looks for
    earlier: int  # the stores that precede it in program order
    where: Where


class Store(NamedTuple):
    stores: int
    words: int  # all stores to the same words


class Increment(NamedTuple):
    counter: int
    release: bool


class Trade(NamedTuple):
    """A task's exchange with its peers. It becomes a store and a read once the program is put on every rank."""

    op: object
    task: object
    stamp: int
    where: Where


class Program(NamedTuple):
    queues: list  # each SM's, and then the producers'
    producers: dict  # SM: the place of its producer's queue
    counters: int
    bits: int
    initial: int  # what memory holds at launch
    garbage: int  # the part of that which the launch does not clear
    ranks: tuple = ()  # the actors of each, if there are several


class _Storage:
    """The bits of one buffer or cache."""

    def __init__(self, base, starts, rounds):
        """`starts` has the first word of each stretch."""
        self.starts, size = starts, len(starts)
        self.line, self.size, self.end = base, size, base + size * (rounds + 1)
        self.initial = self.latest = span(base, base + size)
        self._comb, self._columns = sum(1 << start for start in range(base, self.end, size)), {}
        self.with_tag, self.raw, self.of_kind = [0] * 4, 0, defaultdict(int)
        self.with_stamp, self.stamped, self.dirty = defaultdict(int), 0, 0
        self.stored = 0  # all the stores that are made
        self.below = defaultdict(int)  # n: the stores of a whole number that may be anything below n

    def column(self, words):
        """All the stores to these words."""
        if words not in self._columns:
            digits = f"{words:0{self.starts[-1] + 1}b}"
            self._columns[words] = int("".join(digits[~start] for start in reversed(self.starts)), 2) * self._comb
        return self._columns[words]

    def newest(self, words):
        """The stores to these words in the current line."""
        return self.column(words) & span(self.line, self.line + self.size)

    def marked(self, mark):
        """The stores that carry a ("tag" or "stamp", count), and those that may look as if they did."""
        kind, count = mark
        if kind == "tag":
            return self.with_tag[count % 4], self.raw | self.stamped
        return self.with_stamp[count], ~(self.stamped | self.initial) | self.dirty


class _Ring:
    """The state of an SM's producer, at the task that is being unrolled."""

    def __init__(self, first_counter):
        self.queue = []
        self.emptied, self.filled, self.ended = range(first_counter, first_counter + 3)
        self.firsts, self.copies = [], 0  # the first slot-load of each task that has any; how many there are in all
        self.room = self.routes = self.routes_awaited = self.steps_seen = 0


def unroll(schedule, seed=0, given=None):
    """A program for each launch."""
    running, kernel = launch(schedule), kernel_of(schedule)
    tagged = any(buffer.tagged for buffer in schedule.arena.buffers)
    least = TAGGED_STEPS if tagged else CACHE_STEPS if schedule.caches else PLAIN_STEPS
    # An op that runs once a step comes back to the first copy of its words after it has used them all.
    copies = (op.exchange.copies for _, op in schedule.ops() if exchanges(op, schedule.ranks))
    least = max(least, min(TAGGED_STEPS, max(copies, default=0) + 1))
    for steps in given or launches(schedule, kernel, least, seed):
        yield _Unroller(schedule, running, kernel, steps).program()


class _Unroller:
    def __init__(self, schedule, running, kernel, steps):
        self.phases, self.running, self.kernel, self.steps = schedule.phases(), running, kernel, steps
        self.batch, self.caches = schedule.batch, {cache.name: cache for cache in schedule.caches}
        self.tagged = {buffer.name for buffer in schedule.arena.buffers if buffer.tagged}
        self.order, first = [], 0
        for stage in schedule.stages:
            self.order += [
                (first + k, layer)
                for layer in range(stage.repeat)
                for k, p in enumerate(stage.phases)
                if layer not in p.skips
            ]
            first += len(stage.phases)
        self.layers = max(*(stage.repeat for stage in schedule.stages), 1, *(cache.layers for cache in schedule.caches))
        # Only the positions that the launch appends at can go wrong, so only those have bits.
        places = sorted({(run.sequence, run.position + k) for runs in steps for run in runs for k in range(run.rows)})
        self.places = {place: number for number, place in enumerate(places)}
        self.starts = {run.sequence: run.position for runs in reversed(steps) for run in runs}
        waited = dict.fromkeys(w.counter for phase in self.phases for t in phase.tasks for w in t.waits + t.lead)
        self.counters = {name: number for number, name in enumerate(waited)}
        # A producer that reads no route waits only for its own SM, so it holds nothing up.
        routed = sorted({task.sm for phase in self.running for task, _, found in phase if found.route})
        self.rings = {sm: _Ring(len(waited) + 3 * k) for k, sm in enumerate(routed)}
        self.slots, self.weights = schedule.ring.slots, {weight.name: weight for weight in schedule.weights}
        self.signals, self.rounds, self.exchanged = Counter(), Counter(), Counter()
        self.queues = [[] for _ in range(schedule.sms)]
        self.reads = []  # finished last, once the later stores and their tags are known
        self.late_copies = []
        self.turns = {runs: [self._turns(place, layer, runs) for place, layer in self.order] for runs in steps}
        self._allocate(schedule)
        self.earlier = self.initial

    def _allocate(self, schedule):
        marked = self.tagged | {name for name, _ in self.kernel.splits}
        dirty, sizes = {}, {}
        for buffer in schedule.arena.buffers:
            last_copy = buffer.offset + (self.batch - 1) * stride(buffer)  # the first to lie past the cleared words
            dirty[buffer.name] = span(max(0, schedule.arena.cleared - last_copy), buffer.size) * (buffer.name in marked)
        starts = self._stretches(dirty)
        self.written = []
        for phase in self.running:
            for op in (op for _, op, _ in phase if isinstance(op, Attention | SplitKV)):
                sizes[op.cache] = max(sizes.get(op.cache, 0), len(self.places) * self.layers * op.shape.kv_heads)
            appended = {("cache", op.cache) for _, op, found in phase if found.appends}
            self.written.append({*appended, *(name for _, _, found in phase for name in found.writes)})
        starts |= {("cache", name): range(size) for name, size in sizes.items()}
        rounds = Counter(name for place, _ in self.order for name in self.written[place])
        self.storage, self.bits, self.garbage = {}, 1, 0
        for name, own in starts.items():
            self.storage[name] = _Storage(self.bits, own, rounds[name] * len(self.steps))
            self.bits = self.storage[name].end
        self.initial = sum(storage.initial for storage in self.storage.values())
        for name in marked & dirty.keys():
            storage = self.storage[name]
            storage.dirty = storage.newest(dirty[name])
            storage.with_tag = [storage.initial, *[storage.dirty] * 3]
            self.garbage |= storage.dirty

    def _stretches(self, dirty):
        """For each buffer, the words at which some access, or what the launch leaves uncleared, starts or stops."""
        used = set(dirty.items())
        for _, op, (found, _, _, partials) in (one for turns in self.turns.values() for own in turns for one in own):
            used.update(found.reads.items(), found.writes.items(), found.route.items(), (t[:2] for t in found.takes))
            used.update((name, words) for name in found.partials or found.writes for _, words in partials)
            used.update([(op.output, found.numbers)] if found.numbers else ())
        edges = dict.fromkeys(dirty, 1)
        for name, words in used:
            edges[name] |= words ^ words << 1
        return {name: [one.start() for one in re.finditer("1", f"{own:b}"[::-1])] for name, own in edges.items()}

    def program(self):
        declared = [{region.buffer for task in phase.tasks for region in task.writes} for phase in self.phases]
        signalled = [[task.signal.counter for task in phase.tasks if task.signal] for phase in self.phases]
        for step, runs in enumerate(self.steps):
            turns = self.turns[runs]
            self._copy_early(turns, step, runs)
            for (place, layer), own in zip(self.order, turns, strict=True):
                for task, op, now in own:
                    self._begin(task, op, now, Where(task.sm, op.label, step, layer, runs))
                for name in self.written[place]:
                    self.storage[name].line += self.storage[name].size
                for task, op, now in own:
                    self._finish(task, op, now, Where(task.sm, op.label, step, layer, runs))
                for name in signalled[place]:
                    self.signals[name] += 1
                for name in declared[place]:
                    self.rounds[name] += 1
                # Ops with equal exchanges share one count, as in the kernel.
                self.exchanged.update(getattr(op, "exchange", None) for op in self.phases[place].ops)
            for sm, ring in self.rings.items():
                self.queues[sm].append(Increment(ring.ended, True))
        for queue, place, *rest in self.reads:
            queue[place] = _read(*rest)
        for queue, place, *rest in self.late_copies:
            queue[place] = self._copy_late(*rest)
        queues = [list(filter(None, queue)) for queue in self.queues] + [ring.queue for ring in self.rings.values()]
        producers = {sm: len(self.queues) + k for k, sm in enumerate(self.rings)}
        counters = len(self.counters) + 3 * len(self.rings)
        return Program(queues, producers, counters, self.bits, self.initial, self.garbage)

    def _turns(self, place, layer, runs):
        rest = self.kernel, self.caches, layer, runs
        return [(task, op, turn(task, op, found, *rest)) for task, op, found in self.running[place]]

    def _cached(self, op, layer, spans):
        """The words of a cache that stand for some (KV heads, sequence, first position, stop)."""
        words = 0
        for heads, sequence, first, stop in spans:
            for (owner, position), number in self.places.items():
                if owner == sequence and first <= position < stop:
                    words |= heads << (number * self.layers + layer_in(op, layer)) * op.shape.kv_heads
        return words

    def _copy_early(self, turns, step, runs):
        copied = defaultdict(list)
        for (_, layer), own in zip(self.order, turns, strict=True):
            for task, op, now in own:
                if words := self._cached(op, layer, now.cached):
                    storage = self.storage["cache", op.cache]
                    # What a sequence held before the launch has landed.
                    fresh = ((h, sequence, max(a, self.starts[sequence]), b) for h, sequence, a, b in now.cached)
                    missing = storage.column(self._cached(op, layer, fresh)) & storage.latest & storage.initial
                    require(not missing, "unwritten", f"{op.label} copies a position that nothing has appended")
                    column = storage.column(words)
                    copied[task.sm].append((storage, column, column & storage.latest, None))
        for sm, sources in copied.items():
            self._defer(self.queues[sm], sources, Where(sm, CACHE_COPIES, step, 0, runs, True))

    @staticmethod
    def _copy_late(storage, words, earlier, where):
        """The early read has met the earlier appends. So there is nothing to read unless a later step goes back."""
        later = storage.column(words) & storage.stored & ~earlier
        return later and Read(0, later, 0, 0, 0, earlier, where)

    def _begin(self, task, op, now, where):
        queue, ring, found = self.queues[task.sm], self.rings.get(task.sm), now.found
        if found.waits:
            self._add_wait(queue, task.waits, where)
        if found.route:
            self._produce(ring, task, op, found, where._replace(producer=True))
        self._check_numbers(op, found.listed)
        if ring and (copies := self._slots(task, op, now)):
            ring.firsts.append(ring.copies)
            ring.copies += copies
            queue.append(Increment(ring.emptied, True))
        self._add_read(queue, found.reads, found.takes, where, stamped=self._stamped(op, now))

    def _slots(self, task, op, now):
        return slots_filled(op, task, self.weights) if isinstance(op, Product) else now.slots

    def _stamped(self, op, now):
        """The partials that attention merges. One with the right stamp must stand for the past that it attends to."""
        sources = []
        for name, words in now.found.partials.items():
            storage = self.storage[name]
            column = storage.column(words)
            meant = column & storage.latest
            require(not meant & storage.initial, "unwritten", f"{op.label} merges a partial that nothing has written")
            fresh = meant & storage.with_stamp[self.rounds[name]]
            for about, own in now.partials:
                strays = storage.column(own) & fresh & ~storage.of_kind[about]
                require(not strays, "coverage", f"{op.label} merges partials of another past than its own")
            sources.append((storage, column, meant, ("stamp", self.rounds[name])))
        return sources

    def _produce(self, ring, task, op, found, where):
        """The producer reaches a route once its SM has ended the last step, and it has issued every earlier copy.

        The last of those copies needed a slot.
        """
        if ring.steps_seen < where.step:
            ring.steps_seen = where.step
            ring.queue.append(Await(((ring.ended, where.step),), True, where, on_ring=True))
        room = bisect_right(ring.firsts, ring.copies - 1 - self.slots)
        if room > ring.room:
            ring.room = room
            ring.queue.append(Await(((ring.emptied, room),), True, where, on_ring=True))
        self._add_wait(ring.queue, task.lead, where)
        used = task.start < task.stop
        self._add_read(ring.queue, found.route, (), where, used)
        self._check_numbers(op, found.route if used else {})
        ring.routes += 1
        ring.queue.append(Increment(ring.filled, True))

    def _check_numbers(self, op, route):
        for name, words in route.items():
            storage, held = self.storage[name], experts_held(op, self.weights)
            experts = sum(stores for size, stores in storage.below.items() if size <= held)
            strays = storage.column(words) & storage.latest & ~experts
            require(not strays, "no-expert", f"{op.label} can take a number that is not one of its {held} experts")

    def _add_wait(self, queue, waits, where):
        if waits:
            thresholds = tuple((self.counters[w.counter], self.signals[w.counter] + w.extra) for w in waits)
            queue.append(Await(thresholds, any(wait.acquire for wait in waits), where))

    def _add_signal(self, task):
        if task.signal.counter in self.counters:
            self.queues[task.sm].append(Increment(self.counters[task.signal.counter], task.signal.release))

    def _add_read(self, queue, reads, takes, where, used=True, stamped=()):
        sources = list(stamped)
        for name, words in reads.items():
            storage = self.storage[name]
            column = storage.column(words)
            meant = column & storage.latest
            require(not meant & storage.initial, "unwritten", "a task reads a word that nothing has written")
            # A draw is stored only in its own row's copy.
            require(takes or self.batch == 1 or not meant & storage.of_kind["draw"], "unwritten", "a copy lacks a draw")
            mark = ("tag", self.rounds[name]) if name in self.tagged and not takes else None
            sources.append((storage, column, meant, mark))
        for name, words, kind in takes:
            storage = self.storage[name]
            strays = storage.column(words) & storage.latest & ~storage.of_kind[kind]
            require(not strays, "bounds", f"the token comes from a word that is no {kind}")
        if sources:
            self._defer(queue, sources, where, used)

    def _defer(self, queue, sources, where, used=True):
        self.reads.append((queue, len(queue), sources, self.earlier, where, used))
        queue.append(None)

    def _finish(self, task, op, now, where):
        """Attention appends before an early signal. An exchange and all other stores count as following it."""
        queue, ring, signals = self.queues[task.sm], self.rings.get(task.sm), _signals(task, op)
        if now.found.appends:
            spans = ((now.found.appends, run.sequence, run.position, run.position + run.rows) for run in where.runs)
            self._store(task, op, now, {("cache", op.cache): self._cached(op, where.layer, spans)})
        if signals == "before its copies":
            self._add_signal(task)
        # The route may be that of an earlier task with no rows.
        if ring and ring.routes_awaited < ring.routes and self._slots(task, op, now):
            ring.routes_awaited = ring.routes
            queue.append(Await(((ring.filled, ring.routes),), True, where, on_ring=True))
        if words := self._cached(op, where.layer, now.cached):
            copier = where._replace(label=CACHE_COPIES, producer=True)
            self.late_copies.append((queue, len(queue), self.storage["cache", op.cache], words, self.earlier, copier))
            queue.append(None)
        if signals == "before its stores":
            self._add_signal(task)
        if exchanges(op, self.kernel.ranks) and (task.start < task.stop or isinstance(op, Choose)):
            queue.append(Trade(op, task, self.exchanged[op.exchange] + 1, where))
        self._store(task, op, now, now.found.writes)
        if signals == "last":
            self._add_signal(task)

    def _store(self, task, op, now, writes):
        found, stores, columns = now.found, 0, 0
        for name, words in writes.items():
            storage = self.storage[name]
            new, column = storage.newest(words), storage.column(words)
            storage.latest, storage.stored = storage.latest & ~column | new, storage.stored | new
            if isinstance(op, SplitKV):  # the kernel stamps these whatever the buffer says
                storage.stamped |= new
                storage.with_stamp[self.rounds[name] + 1] |= new
                for about, own in now.partials:
                    storage.of_kind[about] |= storage.newest(own)
            elif name in found.gives:
                storage.raw |= new
                storage.of_kind[found.gives[name]] |= new
            elif name in self.tagged:
                storage.with_tag[(self.rounds[name] + 1) % 4] |= new
            if found.numbers:
                storage.below[op.size] |= storage.newest(found.numbers)
            stores, columns = stores | new, columns | column
        self.earlier |= stores
        if stores:
            self.queues[task.sm].append(Store(stores, columns))


def _signals(task, op):
    """When a task signals, or None if it never does. Only products, attention and routes heed `early`."""
    if not task.signal:
        return None
    if task.signal.early and isinstance(op, Route):
        return "before its stores"
    if not (task.signal.early and isinstance(op, Product | Attention)) or getattr(op, "blocks", 1) > 1:
        return "last"
    if task.start >= task.stop:  # an early signal lies inside the loop over the range
        return "last" if isinstance(op, Product) and task.start == task.stop else None
    return "before its copies" if task.signal.early > 1 and not getattr(op, "experts", None) else "before its stores"


def _read(sources, earlier, where, used):
    """A read whose values are not used can go wrong only by waiting for ever."""
    all_meant = plain = awaited = rivals = twins = 0
    for storage, column, meant, mark in sources:
        all_meant, others = all_meant | meant, column ^ meant
        if mark is None:
            plain |= others
        else:
            carriers, lookalikes = storage.marked(mark)
            awaited |= meant | bool(meant & ~carriers)
            rivals |= others
            twins |= others & (carriers | lookalikes)
    return Read(all_meant, plain if used else 0, awaited, rivals, twins if used else 0, earlier, where)
