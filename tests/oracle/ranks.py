"""Turn one rank's program into that of all the ranks.

Each rank gets its own actors, counters and bits of memory. The inboxes' bits follow those of the last rank. A `Trade`
becomes a store to every rank's inbox, and then a read of its own that waits for the stamp of every peer. That read
acquires nothing, so the ranks share no view.
"""

from collections import defaultdict
from itertools import product

from tests.oracle.exchanges import sent
from tests.oracle.program import Await, Increment, Program, Read, Store, Trade


def on_every_rank(program, schedule):
    """The queues are those of all the ranks' SMs, rank by rank, and then those of their producers."""
    ranks, sms = range(schedule.ranks), schedule.sms
    if len(ranks) == 1:
        return program
    inboxes = _Inboxes(program, schedule)
    actors = [*product(ranks, range(sms)), *product(ranks, program.producers.values())]
    queues = [
        [own for instruction in program.queues[actor] for own in _on_rank(instruction, rank, program, inboxes)]
        for rank, actor in actors
    ]
    producers = {rank * sms + sm: actors.index((rank, own)) for rank in ranks for sm, own in program.producers.items()}
    initial, garbage = (sum(own << r * program.bits for r in ranks) for own in (program.initial, program.garbage))
    members = tuple(tuple(k for k, (own, _) in enumerate(actors) if own == rank) for rank in ranks)
    return Program(queues, producers, len(ranks) * program.counters, inboxes.end, initial, garbage, members)


def _on_rank(instruction, rank, program, inboxes):
    first_bit, first_counter = rank * program.bits, rank * program.counters
    match instruction:
        case Trade():
            return inboxes.send(instruction, rank), inboxes.receive(instruction, rank)
        case Store():
            return [Store(*(stores << first_bit for stores in instruction))]
        case Increment(counter, release):
            return [Increment(first_counter + counter, release)]
        case Await(thresholds, acquire, where, on_ring):
            own = tuple((first_counter + counter, count) for counter, count in thresholds)
            return [Await(own, acquire, where._replace(rank=rank), on_ring)]
        case Read(where=where):
            return [Read(*(stores << first_bit for stores in instruction[:-1]), where._replace(rank=rank))]


class _Inboxes:
    """Each send has a bit for each stretch that it fills. The inboxes repeat those bits, one after another.

    An inbox starts as zeros, which no stamp is, so what it holds at launch needs no bits.
    """

    def __init__(self, program, schedule):
        self.ranks = range(schedule.ranks)
        trades = [instruction for queue in program.queues for instruction in queue if type(instruction) is Trade]
        sends = [(t, sender, sent(t.op, t.task, schedule, t.stamp, sender)) for t in trades for sender in self.ranks]
        stretches = _stretches({ranges for *_, ranges in sends})
        self.stores, self.with_stamp, columns, size = defaultdict(int), defaultdict(int), defaultdict(int), 0
        for trade, sender, ranges in sends:
            for stretch in stretches[ranges]:
                self.stores[id(trade), sender] |= 1 << size
                self.with_stamp[trade.stamp] |= 1 << size
                columns[stretch] |= 1 << size
                size += 1
        # All the stores to the words of each send.
        self.words = {(id(t), sender): sum(map(columns.get, stretches[ranges])) for t, sender, ranges in sends}
        *self.firsts, self.end = (schedule.ranks * program.bits + k * size for k in range(schedule.ranks + 1))

    def send(self, trade, rank):
        """Below `.sys` scope, a store need never reach another GPU."""
        reached = self.firsts if trade.op.exchange.scope == "sys" else [self.firsts[rank]]
        return Store(*(sum(own[id(trade), rank] << first for first in reached) for own in (self.stores, self.words)))

    def receive(self, trade, rank):
        meant = words = 0
        for sender in self.ranks:
            meant, words = meant | self.stores[id(trade), sender], words | self.words[id(trade), sender]
        rivals, first = words & ~meant, self.firsts[rank]
        twins, where = rivals & self.with_stamp[trade.stamp], trade.where._replace(rank=rank, inbox=True)
        return Read(meant << first, 0, meant << first, rivals << first, twins << first, 0, where)


def _stretches(sends):
    """For each send's ranges, the numbers of its stretches. Words that just the same sends fill are one stretch."""
    edges = defaultdict(set)
    for number, ranges in enumerate(sends := list(sends)):
        for edge in (edge for one in ranges for edge in one):
            edges[edge] ^= {number}
    covering, numbers, found = frozenset(), {}, defaultdict(set)
    for edge in sorted(edges):
        covering ^= edges[edge]
        for number in covering:
            found[sends[number]].add(numbers.setdefault(covering, len(numbers)))
    return found
