"""What attention, split-KV ops and shared experts do for the rows of one step."""

from dataclasses import replace
from random import Random
from typing import NamedTuple

from megac.ir.ops import Attention, SplitKV
from tests.oracle.accesses import (
    Accesses,
    accesses,
    dealt,
    head_groups,
    in_pass,
    item_shares,
    partial_words,
    shared_axis,
    split_reads,
)
from tests.oracle.copies import KV_ROWS, UNIT_ROWS, past_slots
from tests.oracle.rows import bundles, layer_in, window_in


class Turn(NamedTuple):
    """One run of a task."""

    found: Accesses
    cached: tuple = ()  # (KV heads, the sequence, the first position, the stop) of what the producer copies
    slots: int = 0  # of the ring, that those copies take
    partials: tuple = ()  # (the past that they stand for, their words) of those that it writes or merges


def turn(task, op, found, kernel, caches, layer, runs):
    if (sliced := in_pass(op, layer)) is not op:
        op, found = sliced, accesses(sliced, task, kernel)
    if shared_axis(op, kernel) == "rows":
        return Turn(dealt(op, task, kernel, UNIT_ROWS * Random(repr((layer, runs))).randrange(op.rows)))
    if not isinstance(op, Attention | SplitKV):
        return Turn(found)
    (split, size), window = kernel.split_of(op), window_in(op, layer)
    pasts = []
    for bundle in bundles(runs, size):
        count, shape = bundle.splits(window, split), (op.shape.heads, op.shape.kv_heads, op.shape.head_size)
        pasts.append(
            (bundle, count, (op.cache, layer_in(op, layer), bundle, bundle.length(window), count, size, shape))
        )
    return (_attention if isinstance(op, Attention) else _split_kv)(task, op, found, kernel, caches, window, pasts)


def _attention(task, op, found, kernel, caches, window, pasts):
    """Each row merges its own partials from all its bundle's splits. With no splits it reads the past itself."""
    (split, _), reads = kernel.split_of(op), len(head_groups(op, task.start, task.stop))
    cached, slots, partials, merged = [], 0, [], 0
    for bundle, count, about in pasts:
        if count:
            words = 0
            for k in range(count):
                place = k % split.most, bundle.first + k // split.most
                words |= partial_words(op, kernel, *place, task.start, task.stop, bundle.rows)
            partials.append((about, words))
            merged |= words
        for member in range(0 if count or not found.past else bundle.rows):
            length, stop = bundle.length(window, member), bundle.run.position
            cached += [(found.past, bundle.run.sequence, stop - length, stop)] * bool(length)
            slots += reads * past_slots(caches[op.cache], length)
    found = replace(found, partials={op.partials: merged} if merged else {})
    return Turn(found, tuple(cached), slots, tuple(partials))


def _split_kv(task, op, found, kernel, caches, window, pasts):
    """The items of a bundle's rows pool its splits, and each writes a partial for every row of the bundle."""
    group, shares = op.shape.heads // op.shape.kv_heads, item_shares(op)
    of_row = [past for past in pasts for _ in range(past[0].rows)]
    cached, slots, partials, written, taken = [], 0, [], 0, frozenset()
    for item in range(task.start, task.stop if op.split.most else 0):
        (row, place), share = divmod(item // len(shares), op.split.most), shares[item % len(shares)]
        if row >= len(of_row):
            continue
        bundle, count, about = of_row[row]
        k = (row - bundle.first) * op.split.most + place
        if k >= count:
            continue
        length, stop = bundle.length(window), bundle.run.position
        near, far = (min(length, edge * -(-length // KV_ROWS) // count * KV_ROWS) for edge in (k, k + 1))
        cached += [(1 << share[0] // group, bundle.run.sequence, stop - far, stop - near)] * (near < far)
        slots += len(head_groups(op, *share)) * past_slots(caches[op.cache], far - near)
        partials.append((about, partial_words(op, kernel, place, row, *share, bundle.rows)))
        written, taken = written | partials[-1][1], taken | {share}
    found = replace(split_reads(op, taken), writes={op.output: written}, waits=bool(taken or task.signal))
    return Turn(found, tuple(cached), slots, tuple(partials))
