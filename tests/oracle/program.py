"""Unroll a launch into instructions for each SM's compute threads, and for each producer that reads a route.

Every store to every word has a bit of its own, so a set of stores is an int. A buffer's first row of
bits is what it holds at launch, and each phase that writes it adds a row. Thresholds and tags are
counted as the kernel counts them: from the declared signals and writes.

A ring's barriers become two counters that only its SM uses. One counts the tasks that have begun to empty
slots, which gives the producer room. The other counts the routes that the producer has read and copied for.
"""

from bisect import bisect_right
from collections import Counter, defaultdict
from typing import NamedTuple

from megac.ir.ops import Attention, Product
from tests.oracle.accesses import span, stride
from tests.oracle.copies import experts_held, slots_filled
from tests.oracle.failure import require
from tests.oracle.launch import launch

TAGGED_STEPS, PLAIN_STEPS = 5, 3  # a two-bit tag that is written once a step wraps in the fifth


class Where(NamedTuple):
    sm: int
    label: str
    step: int
    layer: int
    producer: bool = False

    def __str__(self):
        actor = f"the producer of SM {self.sm}" if self.producer else f"SM {self.sm}"
        return f"{actor} in {self.label} at step {self.step}, pass {self.layer}"


class Await(NamedTuple):
    thresholds: tuple  # (counter, count)
    acquire: bool
    where: Where
    on_ring: bool = False


class Read(NamedTuple):
    meant: int  # the stores that program order means it to see
    plain: int  # all other stores to its untagged words
    awaited: int  # the meant stores to its tagged words; with bit 0 if one of them has the wrong tag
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
        self.below = defaultdict(int)  # n: the stores of a whole number that may be anything below n

    def column(self, words):
        if words not in self._columns:
            self._columns[words] = words * self._comb
        return self._columns[words]


class _Ring:
    """The state of an SM's producer, at the task that is being unrolled."""

    def __init__(self, emptied, filled):
        self.queue, self.emptied, self.filled = [], emptied, filled  # the last two are counters
        self.firsts, self.copies = [], 0  # the first slot-load of each task that has any; how many there are in all
        self.room = self.routes = self.routes_awaited = 0


def unroll(schedule):
    return _Unroller(schedule).program()


class _Unroller:
    def __init__(self, schedule):
        self.phases, self.running = schedule.phases(), launch(schedule)
        self.batch = schedule.batch
        self.tagged = {buffer.name for buffer in schedule.arena.buffers if buffer.tagged}
        self.steps = min(schedule.max_context, TAGGED_STEPS if self.tagged else PLAIN_STEPS)
        self.order, first = [], 0
        for stage in schedule.stages:
            self.order += [(first + k, layer) for layer in range(stage.repeat) for k in range(len(stage.phases))]
            first += len(stage.phases)
        self.layers = max(stage.repeat for stage in schedule.stages)
        waited = dict.fromkeys(w.counter for phase in self.phases for t in phase.tasks for w in t.waits + t.lead)
        self.counters = {name: number for number, name in enumerate(waited)}
        # A producer that reads no route waits only for room, so it holds nothing up.
        routed = sorted({task.sm for phase in self.running for task, _, found in phase if found.route})
        self.rings = {sm: _Ring(len(waited) + 2 * k, len(waited) + 2 * k + 1) for k, sm in enumerate(routed)}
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
            caches = {("cache", op.cache): op.shape.kv_heads for _, op, _ in phase if isinstance(op, Attention)}
            sizes |= {key: max(sizes.get(key, 0), self.steps * self.layers * heads) for key, heads in caches.items()}
            self.written.append({*caches, *(name for _, _, found in phase for name in found.writes)})
        rounds = Counter(name for place, _ in self.order for name in self.written[place])
        self.storage, self.bits, self.garbage = {}, 1, 0
        for name, size in sizes.items():
            self.storage[name] = _Storage(self.bits, size, rounds[name] * self.steps)
            self.bits = self.storage[name].end
        self.initial = sum(storage.initial for storage in self.storage.values())
        for buffer in (buffer for buffer in schedule.arena.buffers if buffer.tagged):
            storage = self.storage[buffer.name]
            last_copy = buffer.offset + (self.batch - 1) * stride(buffer)  # the first to lie past the cleared words
            dirty = span(max(0, schedule.arena.cleared - last_copy), buffer.size) << storage.row
            storage.with_tag = [storage.initial, dirty, dirty, dirty]
            self.garbage |= dirty

    def program(self):
        declared = [{region.buffer for task in phase.tasks for region in task.writes} for phase in self.phases]
        signalled = [[task.signal.counter for task in phase.tasks if task.signal] for phase in self.phases]
        for step in range(self.steps):
            for place, layer in self.order:
                for task, op, found in self.running[place]:
                    self._begin(task, op, found, step, layer)
                for name in self.written[place]:
                    self.storage[name].row += self.storage[name].size
                for task, op, found in self.running[place]:
                    self._finish(task, op, found, step, layer)
                for name in signalled[place]:
                    self.signals[name] += 1
                for name in declared[place]:
                    self.rounds[name] += 1
        for queue, place, *rest in self.reads:
            queue[place] = _read(*rest)
        queues = self.queues + [ring.queue for ring in self.rings.values()]
        producers = {sm: len(self.queues) + k for k, sm in enumerate(self.rings)}
        counters = len(self.counters) + 2 * len(self.rings)
        return Program(queues, producers, counters, self.bits, self.initial, self.garbage)

    def _cached(self, op, heads, position, layer):
        return heads << (position * self.layers + layer) * op.shape.kv_heads

    def _begin(self, task, op, found, step, layer):
        queue, where = self.queues[task.sm], Where(task.sm, op.label, step, layer)
        if found.past:
            window = op.windows[layer] if op.windows else op.shape.window
            first = max(0, step - window + 1) if window else 0
            past = sum(self._cached(op, found.past, position, layer) for position in range(first, step))
            self._add_read(queue, {("cache", op.cache): past} if past else {}, (), where)
        if found.waits:
            self._add_wait(queue, task.waits, where)
        ring = self.rings.get(task.sm)
        copies = slots_filled(op, task, self.weights) if ring and isinstance(op, Product) else 0
        if found.route:
            self._produce(ring, task, op, found, where._replace(producer=True))
        if copies:
            ring.firsts.append(ring.copies)
            ring.copies += copies
            queue.append(Increment(ring.emptied, True))
        self._add_read(queue, found.reads, found.takes, where)
        if copies and ring.routes_awaited < ring.routes:  # the route may be that of an earlier task with no rows
            ring.routes_awaited = ring.routes
            queue.append(Await(((ring.filled, ring.routes),), True, where, on_ring=True))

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

    def _add_read(self, queue, reads, takes, where, used=True):
        parts = []
        for name, words in reads.items():
            storage = self.storage[name]
            column = storage.column(words)
            meant = column & storage.latest
            require(not meant & storage.initial, "unwritten", "a task reads a word that nothing has written")
            # A draw is stored only in its own sequence's copy.
            require(takes or self.batch == 1 or not meant & storage.of_kind["draw"], "unwritten", "a copy lacks a draw")
            parts.append((storage, column, meant, self.rounds[name] % 4 if name in self.tagged and not takes else None))
        for name, words, kind in takes:
            storage = self.storage[name]
            strays = storage.column(words) & storage.latest & ~storage.of_kind[kind]
            require(not strays, "bounds", f"the token comes from a word that is no {kind}")
        if parts:
            self.reads.append((queue, len(queue), parts, self.earlier, where, used))
            queue.append(None)

    def _finish(self, task, op, found, step, layer):
        writes, stores, columns = list(found.writes.items()), 0, 0
        if found.appends:
            writes.append((("cache", op.cache), self._cached(op, found.appends, step, layer)))
        for name, words in writes:
            storage = self.storage[name]
            new, column = words << storage.row, storage.column(words)
            storage.latest = storage.latest & ~column | new
            if name in found.gives:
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
        if task.signal and task.signal.counter in self.counters:
            self.queues[task.sm].append(Increment(self.counters[task.signal.counter], task.signal.release))


def _read(parts, earlier, where, used):
    """A read whose values are not used can go wrong only by waiting for ever."""
    all_meant = plain = awaited = rivals = twins = 0
    for storage, column, meant, tag in parts:
        all_meant, others = all_meant | meant, column ^ meant
        if tag is None:
            plain |= others
        else:
            awaited |= meant | bool(meant & ~storage.with_tag[tag])
            rivals |= others
            twins |= others & (storage.with_tag[tag] | storage.raw)
    return Read(all_meant, plain if used else 0, awaited, rivals, twins if used else 0, earlier, where)
