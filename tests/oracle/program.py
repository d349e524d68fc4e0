"""Unroll a launch into instructions for each SM's compute threads, and for each producer that reads a route.

Every store to every word has a bit of its own, so a set of stores is an int. A buffer's first row of
bits is what it holds at launch, and each phase that writes it adds a row. Thresholds and tags are
counted as the kernel counts them: from the declared signals and writes.

A ring's barriers become counters that only its SM uses. One counts the tasks that have begun to empty slots,
which gives the producer room. One counts the routes that the producer has read and copied for, and one the steps
that the compute threads have ended.

A producer may copy from a cache as soon as its SM has ended the last step, and a later copy only sees more. So
all of a step's copies are one read, at the head of that step in the SM's own queue.
"""

from bisect import bisect_right
from collections import Counter, defaultdict
from typing import NamedTuple

from megac.ir.ops import Attention, Product, SplitKV
from tests.oracle.accesses import kernel_of, span, stride
from tests.oracle.copies import experts_held, slots_filled
from tests.oracle.failure import require
from tests.oracle.launch import launch
from tests.oracle.past import starts, turn

TAGGED_STEPS, PLAIN_STEPS = 5, 3  # a two-bit tag that is written once a step wraps in the fifth
SPLIT_KV_STEPS = 4  # two on each side of a change in the number of parts
CACHE_COPIES = "its copies of keys and values"


class Where(NamedTuple):
    sm: int
    label: str
    step: int
    layer: int
    position: int
    producer: bool = False

    def __str__(self):
        actor = f"the producer of SM {self.sm}" if self.producer else f"SM {self.sm}"
        return f"{actor} in {self.label} at step {self.step} (position {self.position}), pass {self.layer}"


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


class Program(NamedTuple):
    queues: list  # each SM's, and then the producers'
    producers: dict  # SM: the place of its producer's queue
    counters: int
    bits: int
    initial: int  # what memory holds at launch
    garbage: int  # the part of that which the launch does not clear


class _Storage:
    """The bits of one buffer or cache."""

    def __init__(self, base, size, rounds):
        self.row, self.size, self.end = base, size, base + size * (rounds + 1)
        self.initial = self.latest = span(base, base + size)
        self._comb, self._columns = sum(1 << start for start in range(base, self.end, size)), {}
        self.with_tag, self.raw, self.of_kind = [0] * 4, 0, defaultdict(int)
        self.with_stamp, self.stamped, self.dirty = defaultdict(int), 0, 0
        self.below = defaultdict(int)  # n: the stores of a whole number that may be anything below n

    def column(self, words):
        if words not in self._columns:
            self._columns[words] = words * self._comb
        return self._columns[words]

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


def unroll(schedule):
    """A program for each position at which the launch must be tried."""
    running, kernel = launch(schedule), kernel_of(schedule)
    tagged = any(buffer.tagged for buffer in schedule.arena.buffers)
    steps = min(schedule.max_context, TAGGED_STEPS if tagged else SPLIT_KV_STEPS if kernel.splits else PLAIN_STEPS)
    for start in starts(schedule, kernel, steps):
        yield _Unroller(schedule, running, kernel, steps, start).program()


class _Unroller:
    def __init__(self, schedule, running, kernel, steps, start):
        self.phases, self.running, self.kernel, self.steps, self.start = (
            schedule.phases(),
            running,
            kernel,
            steps,
            start,
        )
        self.batch, self.caches = schedule.batch, {cache.name: cache for cache in schedule.caches}
        self.tagged = {buffer.name for buffer in schedule.arena.buffers if buffer.tagged}
        self.order, first = [], 0
        for stage in schedule.stages:
            self.order += [(first + k, layer) for layer in range(stage.repeat) for k in range(len(stage.phases))]
            first += len(stage.phases)
        self.layers = max(stage.repeat for stage in schedule.stages)
        waited = dict.fromkeys(w.counter for phase in self.phases for t in phase.tasks for w in t.waits + t.lead)
        self.counters = {name: number for number, name in enumerate(waited)}
        # A producer that reads no route waits only for its own SM, so it holds nothing up.
        routed = sorted({task.sm for phase in self.running for task, _, found in phase if found.route})
        self.rings = {sm: _Ring(len(waited) + 3 * k) for k, sm in enumerate(routed)}
        self.slots, self.weights = schedule.ring.slots, {weight.name: weight for weight in schedule.weights}
        self.signals, self.rounds = Counter(), Counter()
        self.queues = [[] for _ in range(schedule.sms)]
        self.reads = []  # finished last, once the tags of later stores are known
        self._allocate(schedule)
        self.earlier = self.initial

    def _allocate(self, schedule):
        sizes = {buffer.name: max(buffer.size, 1) for buffer in schedule.arena.buffers}
        self.written = []
        for phase in self.running:
            caches = {
                ("cache", op.cache): op.shape.kv_heads for _, op, _ in phase if isinstance(op, Attention | SplitKV)
            }
            sizes |= {key: max(sizes.get(key, 0), self.steps * self.layers * heads) for key, heads in caches.items()}
            self.written.append({*caches, *(name for _, _, found in phase for name in found.writes)})
        rounds = Counter(name for place, _ in self.order for name in self.written[place])
        self.storage, self.bits, self.garbage = {}, 1, 0
        for name, size in sizes.items():
            self.storage[name] = _Storage(self.bits, size, rounds[name] * self.steps)
            self.bits = self.storage[name].end
        self.initial = sum(storage.initial for storage in self.storage.values())
        marked = self.tagged | {name for name, _ in self.kernel.splits}
        for buffer in (buffer for buffer in schedule.arena.buffers if buffer.name in marked):
            storage = self.storage[buffer.name]
            last_copy = buffer.offset + (self.batch - 1) * stride(buffer)  # the first to lie past the cleared words
            storage.dirty = span(max(0, schedule.arena.cleared - last_copy), buffer.size) << storage.row
            storage.with_tag = [storage.initial, *[storage.dirty] * 3]
            self.garbage |= storage.dirty

    def program(self):
        declared = [{region.buffer for task in phase.tasks for region in task.writes} for phase in self.phases]
        signalled = [[task.signal.counter for task in phase.tasks if task.signal] for phase in self.phases]
        for step in range(self.steps):
            position = self.start.position + step
            turns = [self._turns(place, layer, position) for place, layer in self.order]
            self._copy_caches(turns, step, position)
            for (place, layer), own in zip(self.order, turns, strict=True):
                for task, op, now in own:
                    self._begin(task, op, now, Where(task.sm, op.label, step, layer, position))
                for name in self.written[place]:
                    self.storage[name].row += self.storage[name].size
                for task, op, now in own:
                    self._finish(task, op, now, step, layer)
                for name in signalled[place]:
                    self.signals[name] += 1
                for name in declared[place]:
                    self.rounds[name] += 1
            for sm, ring in self.rings.items():
                self.queues[sm].append(Increment(ring.ended, True))
        for queue, place, *rest in self.reads:
            queue[place] = _read(*rest)
        queues = self.queues + [ring.queue for ring in self.rings.values()]
        producers = {sm: len(self.queues) + k for k, sm in enumerate(self.rings)}
        counters = len(self.counters) + 3 * len(self.rings)
        return Program(queues, producers, counters, self.bits, self.initial, self.garbage)

    def _turns(self, place, layer, position):
        rest = self.kernel, self.caches, layer, position, self.start.live
        return [(task, op, turn(task, op, found, *rest)) for task, op, found in self.running[place]]

    def _cached(self, op, heads, step, layer):
        return heads << (step * self.layers + layer) * op.shape.kv_heads

    def _copy_caches(self, turns, step, position):
        """Positions from before the launch have landed, and have no bits."""
        copied = defaultdict(lambda: defaultdict(int))
        for (_, layer), own in zip(self.order, turns, strict=True):
            for task, op, now in own:
                for heads, first, stop in now.cached:
                    for earlier in range(max(0, first - self.start.position), stop - self.start.position):
                        copied[task.sm]["cache", op.cache] |= self._cached(op, heads, earlier, layer)
        for sm, reads in copied.items():
            self._add_read(self.queues[sm], reads, (), Where(sm, CACHE_COPIES, step, 0, position, True))

    def _begin(self, task, op, now, where):
        queue, ring, found = self.queues[task.sm], self.rings.get(task.sm), now.found
        if found.waits:
            self._add_wait(queue, task.waits, where)
        copies = 0 if not ring else slots_filled(op, task, self.weights) if isinstance(op, Product) else now.slots
        if found.route:
            self._produce(ring, task, op, found, where._replace(producer=True))
        if copies and now.cached and ring.steps_seen < where.step:
            ring.steps_seen = where.step
            ring.queue.append(Await(((ring.ended, where.step),), True, where._replace(producer=True), on_ring=True))
        if copies:
            ring.firsts.append(ring.copies)
            ring.copies += copies
            queue.append(Increment(ring.emptied, True))
        self._add_read(queue, found.reads, found.takes, where, stamped=self._stamped(op, now))
        if _signals(task, op) == "before its copies":
            self._add_signal(task)
        if copies and ring.routes_awaited < ring.routes:  # the route may be that of an earlier task with no rows
            ring.routes_awaited = ring.routes
            queue.append(Await(((ring.filled, ring.routes),), True, where, on_ring=True))

    def _stamped(self, op, now):
        """The parts that attention merges. One with the right stamp must stand for the past that it attends to."""
        parts = []
        for name, words in now.found.parts.items():
            storage = self.storage[name]
            column = storage.column(words)
            meant = column & storage.latest
            require(
                not meant & storage.initial, "unwritten", f"{op.label} merges a part that no split-KV op has written"
            )
            strays = meant & storage.with_stamp[self.rounds[name]] & ~storage.of_kind[now.about]
            require(not strays, "coverage", f"{op.label} merges parts of another past than its own")
            parts.append((storage, column, meant, ("stamp", self.rounds[name])))
        return parts

    def _produce(self, ring, task, op, found, where):
        """The producer reaches a route once it has issued every earlier copy, the last of which needed a slot."""
        room = bisect_right(ring.firsts, ring.copies - 1 - self.slots)
        if room > ring.room:
            ring.room = room
            ring.queue.append(Await(((ring.emptied, room),), True, where, on_ring=True))
        self._add_wait(ring.queue, task.lead, where)
        used = task.start < task.stop
        self._add_read(ring.queue, found.route, (), where, used)
        for name, words in found.route.items() if used else ():
            storage, held = self.storage[name], experts_held(op, self.weights)
            experts = sum(stores for size, stores in storage.below.items() if size <= held)
            strays = storage.column(words) & storage.latest & ~experts
            require(not strays, "no-expert", f"{op.label} can take a number that is not one of its {held} experts")
        ring.routes += 1
        ring.queue.append(Increment(ring.filled, True))

    def _add_wait(self, queue, waits, where):
        if waits:
            thresholds = tuple((self.counters[w.counter], self.signals[w.counter] + w.extra) for w in waits)
            queue.append(Await(thresholds, any(wait.acquire for wait in waits), where))

    def _add_signal(self, task):
        if task.signal.counter in self.counters:
            self.queues[task.sm].append(Increment(self.counters[task.signal.counter], task.signal.release))

    def _add_read(self, queue, reads, takes, where, used=True, stamped=()):
        parts = list(stamped)
        for name, words in reads.items():
            storage = self.storage[name]
            column = storage.column(words)
            meant = column & storage.latest
            require(not meant & storage.initial, "unwritten", "a task reads a word that nothing has written")
            # A draw is stored only in its own sequence's copy.
            require(takes or self.batch == 1 or not meant & storage.of_kind["draw"], "unwritten", "a copy lacks a draw")
            mark = ("tag", self.rounds[name]) if name in self.tagged and not takes else None
            parts.append((storage, column, meant, mark))
        for name, words, kind in takes:
            storage = self.storage[name]
            strays = storage.column(words) & storage.latest & ~storage.of_kind[kind]
            require(not strays, "bounds", f"the token comes from a word that is no {kind}")
        if parts:
            self.reads.append((queue, len(queue), parts, self.earlier, where, used))
            queue.append(None)

    def _finish(self, task, op, now, step, layer):
        """Attention appends before an early signal. All other stores of a task count as following it."""
        signals = _signals(task, op)
        if now.found.appends:
            self._store(task, op, now, {("cache", op.cache): self._cached(op, now.found.appends, step, layer)})
        if signals == "before its stores":
            self._add_signal(task)
        self._store(task, op, now, now.found.writes)
        if signals == "last":
            self._add_signal(task)

    def _store(self, task, op, now, writes):
        found, stores, columns = now.found, 0, 0
        for name, words in writes.items():
            storage = self.storage[name]
            new, column = words << storage.row, storage.column(words)
            storage.latest = storage.latest & ~column | new
            if isinstance(op, SplitKV):  # the kernel stamps these whatever the buffer says
                storage.stamped |= new
                storage.with_stamp[self.rounds[name] + 1] |= new
                storage.of_kind[now.about] |= new
            elif name in found.gives:
                storage.raw |= new
                storage.of_kind[found.gives[name]] |= new
            elif name in self.tagged:
                storage.with_tag[(self.rounds[name] + 1) % 4] |= new
            if found.numbers:
                storage.below[op.size] |= found.numbers << storage.row
            stores, columns = stores | new, columns | column
        self.earlier |= stores
        if stores:
            self.queues[task.sm].append(Store(stores, columns))


def _signals(task, op):
    """When a task signals, or None if it never does. Only products and attention heed `early`."""
    if not task.signal:
        return None
    if not (task.signal.early and isinstance(op, Product | Attention)):
        return "last"
    if task.start >= task.stop:  # an early signal lies inside the loop over the range
        return "last" if isinstance(op, Product) and task.start == task.stop else None
    if isinstance(op, Product):
        return "before its copies" if task.signal.early > 1 and not op.experts else "before its stores"
    return "before its copies" if task.signal.early > 2 and not task.signal.release else "before its stores"


def _read(parts, earlier, where, used):
    """A read whose values are not used can go wrong only by waiting for ever."""
    all_meant = plain = awaited = rivals = twins = 0
    for storage, column, meant, mark in parts:
        all_meant, others = all_meant | meant, column ^ meant
        if mark is None:
            plain |= others
        else:
            carriers, lookalikes = storage.marked(mark)
            awaited |= meant | bool(meant & ~carriers)
            rivals |= others
            twins |= others & (carriers | lookalikes)
    return Read(all_meant, plain if used else 0, awaited, rivals, twins if used else 0, earlier, where)
