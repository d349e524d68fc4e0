"""No races: each access follows, in the order that it needs, the last conflicting one in program order."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from megac.ir import block
from megac.ir.index import Mask
from megac.ir.ops import Attention, Experts, Product, SplitKV, cache_layer
from megac.ir.schedule import Buffer, Phase, Region, Schedule, Wait
from megac.validator.clocks import Clocks, Times
from megac.validator.runs import Run, Runs
from megac.validator.verdict import Problem, region_name

MAX_CELLS = 1 << 31  # over a step's phases: SMs times the pieces of the buffers that each touches
MAX_PAIRS = 1 << 24  # over a step's phases: the regions of a KV cache that are read, times those that are appended

_Accesses = list[tuple[int, Region]]  # (SM, region)


class _History:
    """Who last wrote and read each piece of a buffer. The pieces lie between the edges of all declared regions."""

    def __init__(self, buffer: Buffer, regions: list[Region], read: list[Region], runs: Runs) -> None:
        self.name, self.tagged, self.stamped, self.runs = buffer.name, buffer.tagged, buffer.stamped, runs
        self.edges = sorted({edge for region in regions for edge in (region.start, region.stop)})
        self.places = {edge: k for k, edge in enumerate(self.edges)}
        self.ever_read = self.mask([(0, region) for region in read], 1)[0]

    def start(self, sms: int) -> None:
        pieces = len(self.ever_read)
        self.writer, self.written = np.zeros(pieces, np.int64), np.zeros(pieces, np.int32)
        self.sharers: dict[int, list[int]] = {}  # by the time of a write: the SMs of which any one may have made it
        self.read = np.zeros((sms, pieces), np.int32)
        self.seen = np.zeros(pieces, np.int32)  # the last read that takes place whatever the step's rows are

    def mask(self, accesses: _Accesses, sms: int) -> Mask:
        mask = np.zeros((sms, len(self.edges) - 1), bool)
        for sm, region in accesses:
            mask[sm, self.places[region.start] : self.places[region.stop]] = True
        return mask

    def problem(self, rule: str, text: str, piece: int, *tasks: str) -> Problem:
        region = Region(self.name, self.edges[piece], self.edges[piece + 1])
        return Problem(rule, text.format(*tasks, region=region_name(region)), tasks, region)

    def last_writer(self, piece: int) -> str:
        return self.runs.at(int(self.written[piece])).name(int(self.writer[piece]))

    def unordered_after_write(self, mask: Mask, clock: Times) -> Iterator[tuple[int, int]]:
        known = clock[:, self.writer]
        for time, sharers in self.sharers.items():
            known[:, (self.written == time) & np.isin(self.writer, sharers)] = clock[:, sharers].min(1, keepdims=True)
        return _first(mask & (known < self.written))

    def check_reads(self, run: Run, mask: Mask, clock: Times, splitting: list[int]) -> Iterator[Problem]:
        """The SMs in `splitting` run a split-KV op. It reads only for rows with a long past, so it may see no write."""
        for sm, piece in _first(mask & (self.written == 0)):
            yield self.problem("unwritten", "{} reads {region}, which nothing has written.", piece, run.name(sm))
        # A stamp never wraps within a launch, so the reader itself waits for the very write.
        for sm, piece in () if self.stamped else self.unordered_after_write(mask, clock):
            text = "{} may read {region} before it sees the write by {}."
            yield self.problem("read-after-write", text, piece, run.name(sm), self.last_writer(piece))
        self.read[mask] = run.time
        self.seen[np.delete(mask, splitting, 0).any(0)] = run.time

    def check_route(self, run: Run, sm: int, count: int, clocks: tuple[Times, Times]) -> Iterator[Problem]:
        """The producer has read the route before its task can end, so the task's own read covers the next write."""
        edges, clock = np.array(self.edges), clocks[0 if self.tagged else 1]
        numbers = (edges[1:] > count) & (edges[:-1] < 2 * count)
        for _, piece in self.unordered_after_write(numbers[None], clock[None]):
            text = "The producer of {} may read {region} before it sees the write by {}."
            yield self.problem("route-lead", text, piece, run.name(sm), self.last_writer(piece))

    def check_writes(
        self, run: Run, mask: Mask, clock: Times, progress: Times, sharers: list[int]
    ) -> Iterator[Problem]:
        """The `sharers` run one op, and the routes divide its words among them."""
        pieces, owner, rivals = np.asarray(mask.any(0)), mask.argmax(0), np.delete(mask, sharers[1:], 0).sum(0)
        for _, piece in _first(mask & (rivals > 1)):
            both = (run.name(int(sm)) for sm in np.flatnonzero(mask[:, piece])[:2])
            yield self.problem("write-after-write", "{} and {} both write {region}.", piece, *both)
        for sm, piece in self.unordered_after_write(mask, clock):
            text = "{} may write {region} before the write by {} has landed."
            yield self.problem("write-after-write", text, piece, run.name(sm), self.last_writer(piece))
        known, shared = progress[owner], np.isin(owner, sharers)
        if sharers:
            known[shared] = progress[sharers].min(0)
        unfinished = (self.read > known.T) & pieces
        unfinished[owner, np.arange(len(owner))] &= shared  # a task's own read is the in-place rule's matter
        for sm, piece in _first(unfinished):
            reader = self.runs.at(int(self.read[sm, piece])).name(sm)
            text = "{} may overwrite {region} before {} has read it."
            yield self.problem("write-after-read", text, piece, run.name(int(owner[piece])), reader)
        if self.tagged:
            yield from self.check_tags(run, int(owner[pieces][0]), pieces)

    def check_tags(self, run: Run, sm: int, pieces: Mask) -> Iterator[Problem]:
        """A two-bit tag proves a word fresh only if the word's last value was written and was seen to arrive."""
        for _, piece in _first((self.ever_read & ~pieces)[None]):
            text = "The phase of {} advances the tag and does not write {region}, whose tag goes stale."
            yield self.problem("stale-tag", text, piece, run.name(sm))
        unseen = (self.written > 0) & (self.seen <= self.written)
        for _, piece in _first((self.ever_read & unseen)[None]):
            text = "The phase of {} rewrites {region}, but no task need see the write by {} land, so its tag can wrap."
            yield self.problem("tag-wrap", text, piece, run.name(sm), self.last_writer(piece))

    def record_writes(self, run: Run, mask: Mask, sharers: list[int]) -> None:
        pieces = mask.any(0)
        self.writer[pieces], self.written[pieces] = mask.argmax(0)[pieces], run.time
        self.sharers = {time: sms for time, sms in self.sharers.items() if time in self.written}
        self.sharers |= {run.time: sharers} if sharers else {}


def _first(mask: Mask) -> Iterator[tuple[int, int]]:
    if mask.any():
        yield divmod(int(mask.argmax()), mask.shape[1])


def _sharers(schedule: Schedule, phase: Phase) -> dict[str, list[int]]:
    """By buffer: the SMs of an op among which the routes divide its words."""
    return {
        op.output: [task.sm for task in phase.tasks if task.op == number]
        for number, op in enumerate(phase.ops)
        if isinstance(op, Product) and block.shared_axis(schedule.ring.share, op) == "rows"
    }


def races(schedule: Schedule) -> Iterator[Problem]:
    runs, phases, sms = Runs(schedule), schedule.phases(), schedule.sms
    reads: list[dict[str, _Accesses]] = [defaultdict(list) for _ in phases]
    writes: list[dict[str, _Accesses]] = [defaultdict(list) for _ in phases]
    read: dict[str, list[Region]] = defaultdict(list)
    touched: dict[str, list[Region]] = defaultdict(list)
    routed: list[dict[tuple[Experts, tuple[Wait, ...]], int]] = [{} for _ in phases]  # with an SM that has them
    for place, phase in enumerate(phases):
        for task in phase.tasks:
            if not schedule.ring.share and (experts := getattr(phase.ops[task.op], "experts", None)):
                routed[place].setdefault((experts, task.lead), task.sm)
            for region in task.reads:
                reads[place][region.buffer].append((task.sm, region))
                read[region.buffer].append(region)
            for region in task.writes:
                writes[place][region.buffer].append((task.sm, region))
            for region in task.reads + task.writes:
                touched[region.buffer].append(region)
    histories = {
        buffer.name: _History(buffer, touched[buffer.name], read[buffer.name], runs)
        for buffer in schedule.arena.buffers
        if buffer.name in touched
    }
    pieces = [
        sum(len(histories[n].edges) for n in (*r, *w) if n in histories) for r, w in zip(reads, writes, strict=True)
    ]
    if (cells := sum(sms * (sms + pieces[run.place]) for run in runs.all if run.step == 0)) > MAX_CELLS:
        yield Problem("limits", f"Ordering this schedule takes {cells} cells, more than {MAX_CELLS}.")
        return
    appenders = {name: place for place, side in enumerate(writes) for name in side.keys() - histories.keys()}
    readers = {name: [place for place, side in enumerate(reads) if name in side] for name in appenders}
    meeting = [sum(len(r[n]) * len(writes[appenders[n]][n]) for n in r.keys() - histories.keys()) for r in reads]
    if (pairs := sum(meeting[run.place] for run in runs.all if run.step == 0)) > MAX_PAIRS:
        yield Problem("limits", f"Ordering the KV caches takes {pairs} pairs of regions, more than {MAX_PAIRS}.")
        return
    for history in histories.values():
        history.start(sms)
    masks = [
        [[(histories[n], histories[n].mask(a, sms)) for n, a in side.items() if n in histories] for side in sides]
        for sides in zip(reads, writes, strict=True)
    ]
    splitting = [[task.sm for task in phase.tasks if isinstance(phase.ops[task.op], SplitKV)] for phase in phases]
    sharers = [_sharers(schedule, phase) for phase in phases]
    clocks, step_length = Clocks(schedule, runs), sum(run.step == 0 for run in runs.all)
    owners = {op.cache: op for _, op in schedule.ops() if isinstance(op, Attention)}
    # Each step's last run of each phase on each layer of a cache. Several passes may share a layer.
    cached = (
        (run, name) for run in runs.all for name in (reads[run.place].keys() | writes[run.place].keys()) & owners.keys()
    )
    last = {(run.step, run.place, name, cache_layer(owners[name], run.layer)): run for run, name in cached}

    def in_last_step(run: Run, place: int, cache: str) -> Run:
        return last[run.step - 1, place, cache, cache_layer(owners[cache], run.layer)]

    for run in runs.all:
        if (run.time - 1) % step_length == 0:
            visible_at_start = clocks.visible.copy()
        for cache in reads[run.place].keys() - histories.keys() if run.step else ():
            appends = in_last_step(run, appenders[cache], cache), writes[appenders[cache]][cache]
            yield from _check_cache(run, reads[run.place][cache], *appends, visible_at_start)
        for (experts, lead), sm in routed[run.place].items():
            yield from histories[experts.route].check_route(run, sm, experts.count, clocks.lead(run, lead))
        clocks.wait(run)
        for cache in writes[run.place].keys() - histories.keys() if run.step else ():
            for place in readers[cache]:
                copies = in_last_step(run, place, cache), reads[place][cache]
                yield from _check_rewrite(run, writes[run.place][cache], *copies, clocks.visible)
        read_masks, write_masks = masks[run.place]
        for history, mask in read_masks:
            clock = clocks.progress if history.tagged else clocks.visible
            yield from history.check_reads(run, mask, clock, splitting[run.place])
        for history, mask in write_masks:
            clock = clocks.progress if history.tagged else clocks.visible
            sharing = sharers[run.place].get(history.name, [])
            yield from history.check_writes(run, mask, clock, clocks.progress, sharing)
            history.record_writes(run, mask, sharing)
        clocks.finish(run)
    yield from clocks.overtaking()


def _check_cache(run: Run, reads: _Accesses, earlier: Run, appends: _Accesses, visible: Times) -> Iterator[Problem]:
    """The producer may read the cache as soon as its SM has ended the last step, so that must show the appends."""
    for writer, appended in appends:
        for sm, region in reads:
            if region.start < appended.stop and appended.start < region.stop and visible[sm, writer] < earlier.time:
                tasks = run.name(sm), earlier.name(writer)
                message = f"{tasks[0]} may read {region_name(appended)} before it sees the append by {tasks[1]}."
                yield Problem("cache-lead", message, tasks, appended)
                return


def _check_rewrite(run: Run, appends: _Accesses, earlier: Run, reads: _Accesses, visible: Times) -> Iterator[Problem]:
    """A step may go back to a position that the last step copied, so those copies must have landed by then.

    A relaxed signal may be sent before its task's copies land, so only the order of visibility shows that they have.
    The append that it replaces needs no check: one task makes all of a KV head's appends, so its queue orders them.
    """
    for writer, appended in appends:
        for sm, region in reads:
            if region.start < appended.stop and appended.start < region.stop and visible[writer, sm] < earlier.time:
                tasks = run.name(writer), earlier.name(sm)
                message = f"{tasks[0]} may rewrite {region_name(appended)} while the last step's {tasks[1]} copies it."
                yield Problem("cache-rewrite", message, tasks, appended)
                return
