"""What a task touches, worked out from its op's expressions and its range as the kernel's templates do.

A new op, or a new dimension of one, needs a change here. Sets of words are the bits of an int.
A word stands for that word in every row's copy of its buffer.
"""

from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import product
from operator import or_
from typing import NamedTuple

import numpy as np

from megac.ir.expr import Load, Lookup, Total, rewrite
from megac.ir.ops import Attention, Choose, Convolution, Map, Product, Recurrence, Route, Sample, SplitKV, formulas
from tests.oracle.failure import require

ROUND_DOTS, CHUNK_STEP, MAX_CHUNK, LANES, MAX_TOGETHER, TILE_COLUMNS = 128, 1024, 16384, 32, 8, 64


class Kernel(NamedTuple):
    """The constants of the whole kernel that decide what a task touches."""

    sms: int
    chunk: int
    batch: int
    vocabulary: int
    sampled: bool
    splits: tuple = ()  # (a split-KV op's output, (its split, its bundle))
    ordered: frozenset = frozenset()  # the weights in activation order
    shares: bool = False  # the step's rows read each expert once
    ranks: int = 1

    def split_of(self, op):
        """How a split-KV op or an attention cuts a past, if it does, and how many rows it bundles."""
        return (op.split, op.bundle) if isinstance(op, SplitKV) else dict(self.splits).get(op.partials, (None, 1))


def kernel_of(schedule):
    ops = [op for _, op in schedule.ops()]
    vocabulary = next((op.vocabulary or op.rows for op in ops if isinstance(op, Product) and op.picks), 0)
    sampled = any(isinstance(op, Sample) for op in ops)
    ordered = frozenset(weight.name for weight in schedule.weights if weight.format and weight.format.ordered)
    sizes = schedule.sms, schedule.ring.chunk, schedule.batch, vocabulary
    return Kernel(*sizes, sampled, splits_of(ops), ordered, schedule.ring.share, schedule.ranks)


def splits_of(ops):
    return tuple((op.output, (op.split, op.bundle)) for op in ops if isinstance(op, SplitKV))


@dataclass
class Accesses:
    """For attention, split-KV ops and shared experts, the most that they touch for any rows."""

    waits: bool = True  # whether the kernel reaches the task's waits
    reads: dict = field(default_factory=dict)  # buffer: words
    writes: dict = field(default_factory=dict)
    fixed: dict = field(default_factory=dict)  # (space, name): the highest element loaded
    past: int = 0  # KV heads whose earlier positions the SM's producer copies
    appends: int = 0  # KV heads to which each live row appends
    # Raw words neither carry a tag nor are checked for one. Each is a "pick", an "ordinal" or a "draw".
    gives: dict = field(default_factory=dict)  # buffer: the kind of raw word written
    takes: tuple = ()  # (buffer, words, the kind of raw word that they must be)
    alignment: dict = field(default_factory=dict)  # buffer: the words in one vector load
    torn: bool = False  # it reads a word that it may already have overwritten
    route: dict = field(default_factory=dict)  # buffer: the words that the SM's producer reads for the task
    listed: dict = field(default_factory=dict)  # the same, if the compute threads read them and tell the producer
    partials: dict = field(default_factory=dict)  # buffer: the words that are read until their stamps are fresh
    numbers: int = 0  # the written words that hold a place among the op's scores

    def all_reads(self):
        """Those of the compute threads and those of the producer."""
        reads = dict(self.reads)
        for name, words in (*self.route.items(), *self.partials.items()):
            reads[name] = reads.get(name, 0) | words
        return reads

    def load(self, op, loads, places, overwritten=None):
        """`overwritten(words)` says, for each place, whether the task's own store to the word can come first."""
        for load in loads if len(places) else ():
            words = np.add.outer(np.array(load.shifts or [0]), load.index.at(places))  # in any pass
            require(words.min() >= 0, "bounds", f"{op.label} loads before the start of {load.name}")
            if load.space != "buffer":
                key, by_row = (load.space, load.name), _find(Lookup, *formulas(op).values())
                further = max((((x.rows - 1) * x.width) for x in by_row if x.args[0] == load), default=0)
                self.fixed[key] = max(self.fixed.get(key, 0), int(words.max()) + further)
                continue
            self.reads[load.name] = self.reads.get(load.name, 0) | _bits(words)
            if overwritten and load.name == _filled(op):
                self.torn |= bool(overwritten(words).any())


def _filled(op):
    """The buffer that a task stores to while it still reads. A pick is stored only at the end."""
    return op.ordinals if isinstance(op, Product) and op.picks else op.output


def stride(buffer):
    """Each row's copy starts a whole number of vector loads after the last."""
    return 0 if buffer.stamped else (buffer.size + 3) // 4 * 4


def span(start, stop):
    return (1 << stop) - (1 << start) if stop > start else 0


def extent(op):
    """How many rows, heads, items, elements or rows of the step the op's tasks must compute between them."""
    if isinstance(op, Attention):
        return op.shape.heads
    if isinstance(op, SplitKV):
        return op.split.most * op.step_rows * op.shape.kv_heads * op.kv_head_items
    if isinstance(op, Sample):
        return op.step_rows
    if isinstance(op, Route):
        return 1
    if isinstance(op, Recurrence):
        return op.shape.heads * len(range(0, op.shape.value_size, TILE_COLUMNS))
    if isinstance(op, Convolution):
        return op.channels
    return op.rows if isinstance(op, Product) else op.size if isinstance(op, Map) else 0


def shared_axis(op, kernel):
    return op.experts.axis if kernel.shares and getattr(op, "experts", None) else None


def logits(op, task, kernel):
    """The tokens whose logits a task of the head takes: its own rows', or with an exchange those of all its peers.

    The last ranks' rows start early enough to end with the vocabulary, and those that a lower rank has do not count.
    """
    if not op.exchange:
        return span(task.start, task.stop)
    tokens = 0
    for rank in range(kernel.ranks):
        first = min(rank * op.rows, kernel.vocabulary - op.rows)
        tokens |= span(max(first + task.start, rank * op.rows), first + task.stop)
    return tokens


def staged_columns(op, kernel):
    """One row in activation order takes the fewest chunks that the registers allow, whatever the ring's chunk."""
    columns = op.columns // max(1, op.experts.count) if shared_axis(op, kernel) == "columns" else op.columns
    whole = -(-columns // CHUNK_STEP) * CHUNK_STEP
    if kernel.batch == 1 and whole and not kernel.ordered.isdisjoint(op.matrices):
        chunks = len(range(0, whole, MAX_CHUNK))
        return len(range(0, whole, chunks * CHUNK_STEP)) * CHUNK_STEP
    at_once = kernel.batch == 1 and whole <= MAX_CHUNK and _find(Total, op.input, op.result)
    return whole if at_once else min(whole, kernel.chunk)


_known = {}  # by the op's identity, since hashing an expression costs more than a run


def _remembered(op, key, derive):
    key = id(op), key
    if key not in _known:
        if len(_known) > 50_000:
            _known.clear()
        _known[key] = op, derive()
    return _known[key][1]


def accesses(op, task, kernel):
    require(task.start >= 0, "bounds", f"a task of {op.label} starts at {task.start}")
    return _remembered(op, (task.sm, task.start, task.stop, kernel), lambda: _DERIVE[type(op)](op, task, kernel))


def in_pass(op, layer):
    """The op with the slices that one pass takes."""

    def leaf(expr):
        if not getattr(expr, "shifts", None):
            return expr
        require(layer < len(expr.shifts), "undefined", f"a pass of {op.label} has no slice")
        return replace(expr, shifts=(expr.shifts[layer],))

    def derive():
        changes = {name: rewrite(expr, leaf) for name, expr in formulas(op).items()}
        return replace(op, **changes) if any(load.shifts for load in _find(Load, *changes.values())) else op

    return _remembered(op, ("pass", layer), derive)


def _convolution(op, task, kernel):
    require(op.taps > 1, "undefined", f"{op.label} has no past")
    found = Accesses(waits=task.start < task.stop, writes={op.output: span(task.start, task.stop)})
    places = np.arange(task.start, task.stop)
    found.load(op, _find(Load, op.input), places, lambda w: (task.start <= w) & (w < task.stop) & (w != places))
    found.load(op, _find(Load, op.weights), np.arange(task.start * op.taps, task.stop * op.taps))
    return found


def tiles(op, task):
    """Each one's head, and its range among all the values."""
    size, starts = op.shape.value_size, range(0, op.shape.value_size, TILE_COLUMNS)
    for head, k in (divmod(tile, len(starts)) for tile in range(task.start, task.stop)):
        yield head, head * size + starts[k], head * size + min(size, starts[k] + TILE_COLUMNS)


def _recurrence(op, task, kernel):
    """A tile reads all its operands before it stores, and the tiles go one after another."""
    shape, found = op.shape, Accesses(waits=task.start < task.stop, writes={op.output: 0})
    require(shape.key_size % 4 == 0, "bounds", f"{op.label} makes misaligned loads of its state")
    require(shape.heads >= shape.groups, "undefined", f"{op.label} has groups of no heads")
    for head, first, stop in tiles(op, task):
        stored = found.writes[op.output]

        def overwritten(words, stored=stored):
            return np.array([stored >> int(word) & 1 for word in words.flat], bool)

        key = head // (shape.heads // shape.groups) * shape.key_size
        found.load(op, _find(Load, op.query, op.key), np.arange(key, key + shape.key_size), overwritten)
        found.load(op, _find(Load, op.value), np.arange(first, stop), overwritten)
        found.load(op, _find(Load, op.decay, op.rate), np.array([head]), overwritten)
        found.writes[op.output] |= span(first, stop)
    return found


def _map(op, task, kernel):
    start, stop = task.start, task.stop
    found = Accesses(waits=start < stop, writes={op.output: span(start, stop)})
    places = np.arange(start * op.width, stop * op.width)

    def overwritten(words):  # elements are computed side by side, and sums one after another
        rival = words != places if op.width == 1 else words < places // op.width
        return (start <= words) & (words < stop) & rival

    found.load(op, _find(Load, op.term), places, overwritten)
    return found


def dealt(op, task, kernel, shift):
    """What a task touches if the routes hand it the results that lie `shift` further on. They can hand it any."""
    key = task.sm, task.start, task.stop, kernel, shift % op.rows
    return _remembered(
        op, key, lambda: _product(op, task, kernel, (np.arange(task.start, task.stop) + shift) % op.rows)
    )


def _product(op, task, kernel, results=None):
    start, stop, shared = task.start, task.stop, shared_axis(op, kernel)
    if results is None:
        results = np.arange(op.rows) if shared == "rows" and start < stop else np.arange(start, stop)
    chunked, round_rows = staged_columns(op, kernel) < op.columns, ROUND_DOTS // len(op.matrices)
    # Totals that the input or another total needs are summed before the first round, even if there is none.
    early = _find(Total, op.input, *(arg for total in _find(Total, op.result) for arg in total.args))
    stages = start < stop or (not op.picks and (not chunked or bool(early)))
    written = span(2 * task.sm, 2 * task.sm + 2) if op.picks else _bits(results) if start < stop else 0
    found = Accesses(waits=stages or op.picks, writes={op.output: written})
    if op.experts:  # even if the task has no rows
        require(op.experts.count > 0, "undefined", f"{op.label} chooses no expert")
        (found.listed if shared else found.route)[op.experts.route] = span(op.experts.count, 2 * op.experts.count)
    if shared:  # The list is made in any case. An input in columns is staged for several experts at a time, and again.
        summed = shared == "columns" and _find(Total, op.input, op.result)
        require(not summed and kernel.ordered.isdisjoint(op.matrices), "miscoded", f"{op.label} misreads its input")
        found.waits, found.reads, chunked = True, dict(found.listed), True
    if op.experts and stages and not kernel.ordered.isdisjoint(op.matrices):
        found.reads |= found.route  # the compute threads need the numbers too, to find each expert's order
        if op.experts.axis == "rows":  # the input is staged again for each expert
            chunked, round_rows = True, max(1, min(round_rows, op.rows // op.experts.count))
    if op.picks:
        found.gives[op.output] = "pick"
    if op.picks and op.ordinals:
        tokens = logits(op, task, kernel)
        found.torn = bool(found.writes.get(op.ordinals, 0) & tokens)
        found.writes[op.ordinals] = found.writes.get(op.ordinals, 0) | tokens
        found.gives.setdefault(op.ordinals, "ordinal")
    rows, columns = np.arange(start, stop), np.arange(op.columns if stages else 0)
    if op.blocks > 1:  # it stages the input of each of its blocks in turn
        columns = np.add.outer(np.unique(rows // (op.rows // op.blocks)) * op.columns, columns).flatten()
        found.waits, chunked, round_rows = start < stop, True, min(round_rows, op.rows // op.blocks)

    def before_round_of(row):
        if shared == "rows":  # another task, or an earlier round, may have written any word
            return lambda words: words < op.rows
        return lambda words: (start <= words) & (words < row - (row - start) % round_rows)

    inputs = _find(Load, op.input, *_find(Total, op.result))
    found.load(op, inputs, columns, before_round_of(stop - 1) if chunked else None)
    found.load(op, _find(Load, op.result, into_totals=False), results, before_round_of(rows))
    for load in inputs if stages and op.columns % 4 == 0 else ():
        fours = load.index.at(columns).reshape(-1, 4)
        if load.space == "buffer" and (fours == fours[:, :1] // 4 * 4 + np.arange(4)).all():
            found.alignment[load.name] = 4
    return found


def _attention(op, task, kernel):
    """A total runs over the head that holds the element, so it loads what the head's elements would."""
    size, group = op.shape.head_size, op.shape.heads // op.shape.kv_heads
    found = Accesses(waits=task.start < task.stop, writes={op.output: span(task.start * size, task.stop * size)})
    for first, stop in head_groups(op, task.start, task.stop):

        def overwritten(words, first=first):
            return (task.start * size <= words) & (words < first * size)

        found.load(op, _find(Load, op.query), np.arange(first * size, stop * size), overwritten)
        found.load(op, _find(Load, op.key, op.value), np.arange(size) + first // group * size, overwritten)
        found.load(op, _find(Load, *filter(None, [op.sink])), np.arange(first, stop), overwritten)
        found.past |= 1 << first // group
        found.appends |= (first % group == 0) << first // group
    if op.partials is not None:
        split, bundle = kernel.split_of(op)
        require(split, "undefined", f"no split-KV op writes the partials of {op.label}")
        require(bundle > 0, "undefined", f"{op.label} merges bundles of no rows")
        places = product(range(split.most), range(kernel.batch))
        merged = (partial_words(op, kernel, *place, task.start, task.stop, bundle) for place in places)
        found.partials[op.partials] = reduce(or_, merged, 0)
        found.alignment[op.partials] = 2
    return found


def head_groups(op, start, stop):
    """The ranges of query heads that share a read of keys and values."""
    require(1 <= op.together <= MAX_TOGETHER, "resources", f"{op.together} heads of {op.label} cannot share a read")
    group, ranges = op.shape.heads // op.shape.kv_heads, []
    while start < stop:
        ranges.append((start, min(start + op.together, stop, (start // group + 1) * group)))
        start = ranges[-1][1]
    return ranges


def partial_words(op, kernel, place, row, first, stop, members):
    """What the items of one place and row write for a range of query heads, and the first `members` of a bundle.

    A partial is a top, a sum and a head's values, each with a stamp.
    """
    words, (split, bundle) = 2 * (op.shape.head_size + 2), kernel.split_of(op)
    heads = reduce(or_, (span(0, members * words) << head * bundle * words for head in range(first, stop)), 0)
    return heads << (row * split.most + place) * op.shape.heads * bundle * words


def _split_kv(op, task, kernel):
    """The kernel numbers the items by its own batch, whatever the op says.

    An item past the last is idle for a lone row, but in a bundle it counts as one of the next row's splits.
    """
    require(op.split.step > 0 and op.split.most >= 0, "undefined", f"{op.label} cannot count its splits")
    require(op.bundle > 0, "undefined", f"{op.label} bundles no rows")
    shares = item_shares(op)
    stop = task.stop if op.bundle > 1 else min(task.stop, op.split.most * kernel.batch * len(shares))
    written, taken = 0, set()
    for item in range(task.start, stop if op.split.most > 0 else 0):
        (row, place), share = divmod(item // len(shares), op.split.most), shares[item % len(shares)]
        written |= partial_words(op, kernel, place, row, *share, op.bundle)
        taken.add(share)
    found = split_reads(op, frozenset(taken))
    return replace(found, writes={op.output: written}, torn=bool(found.reads.get(op.output, 0) & written))


def item_shares(op):
    """The range of query heads of each item of one split."""
    group, items = op.shape.heads // op.shape.kv_heads, op.kv_head_items
    require(items > 0 and group % items == 0, "undefined", f"the items of {op.label} do not share out a group evenly")
    return [(first, first + group // items) for first in range(0, group * op.shape.kv_heads, group // items or 1)]


def split_reads(op, shares):
    """What a split-KV op reads when it has active items for these ranges of query heads."""

    def derive():
        group, size = op.shape.heads // op.shape.kv_heads, op.shape.head_size
        found = Accesses(alignment={op.output: 2}, past=sum({1 << first // group for first, _ in shares}))
        for share in sorted(shares):
            for first, stop in head_groups(op, *share):
                found.load(op, _find(Load, op.query), np.arange(first * size, stop * size))
        return found

    return _remembered(op, shares, derive)


def _route(op, task, kernel):
    """The kernel ignores the task's range. One warp reads every score, and then each lane stores one choice."""
    require(op.size > 0, "undefined", f"{op.label} has no scores")
    values = span(0, min(op.count, LANES))
    numbers = values << max(op.count, 0)
    found = Accesses(writes={op.output: values | numbers}, numbers=numbers)
    found.load(op, _find(Load, op.score, *filter(None, [op.value])), np.arange(op.size))
    return found


def _sample(op, task, kernel):
    found = Accesses(writes={op.output: span(2 * task.start, 2 * task.stop)}, gives={op.output: "draw"})
    if task.start < task.stop:
        found.takes = (op.ordinals, span(0, kernel.vocabulary), "ordinal"), (op.picks, span(0, 2 * kernel.sms), "pick")
        found.alignment = {op.picks: 2, op.ordinals: 4}
    for name, words, _ in found.takes:
        found.reads[name] = found.reads.get(name, 0) | words
    return found


def _choose(op, task, kernel):
    words, kind = (span(0, 2 * kernel.batch), "draw") if kernel.sampled else (span(0, 2 * kernel.sms), "pick")
    return Accesses(reads={op.picks: words}, takes=((op.picks, words, kind),), alignment={op.picks: 2})


_DERIVE = {
    Map: _map,
    Product: _product,
    Attention: _attention,
    SplitKV: _split_kv,
    Convolution: _convolution,
    Recurrence: _recurrence,
    Route: _route,
    Sample: _sample,
    Choose: _choose,
}


def _find(kind, *exprs, into_totals=True):
    found, seen, rest = [], set(), list(exprs)
    while rest:
        expr = rest.pop()
        if id(expr) not in seen:
            seen.add(id(expr))
            found += [expr] * isinstance(expr, kind)
            if into_totals or not isinstance(expr, Total):
                rest += getattr(expr, "args", ())
    return found


def _bits(words):
    flags = np.zeros(words.max() + 1, bool)
    flags[words] = True
    return int.from_bytes(np.packbits(flags, bitorder="little").tobytes(), "little")
