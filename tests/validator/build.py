"""Small hand-made schedules, and edits of real ones."""

from dataclasses import replace
from functools import reduce

from megac.ir.expr import Apply, Const, Dot, Load
from megac.ir.index import Index
from megac.ir.ops import Choose, Map, Product
from megac.ir.schedule import Arena, Buffer, Counter, Phase, Region, Ring, Schedule, Signal, Stage, Task, Wait, Weight
from megac.ir.target import TARGETS

SIZE = 8  # words in each buffer


def work(sm, writes, reads=(), waits=(), signal=None, fenced=True):
    """An op and its one task, which fills the buffer `writes` from the whole buffers `reads`."""
    loads = [Load("buffer", name, Index(0, ((1, 1),))) for name in reads]
    op = Map(f"make {writes}", reduce(lambda a, b: Apply("add", (a, b)), loads, Const(1.0)), SIZE, 1, writes)
    regions = tuple(Region(name, 0, SIZE) for name in sorted(reads)), (Region(writes, 0, SIZE),)
    waits = tuple(Wait(wait, fenced) if isinstance(wait, str) else wait for wait in waits)
    return op, Task(sm, 0, 0, SIZE, *regions, waits, signal and Signal(signal, fenced))


def phase(*items):
    return Phase(tuple(op for op, _ in items), tuple(replace(task, op=k) for k, (_, task) in enumerate(items)))


def tiles(item, *pieces):
    """One op in a phase of its own, cut into (SM, start, stop, signal) pieces."""
    op, task = item

    def tile(sm, start, stop, signal):
        reads, writes = (tuple(Region(r.buffer, start, stop) for r in side) for side in (task.reads, task.writes))
        return Task(sm, 0, start, stop, reads, writes, task.waits, Signal(signal, True))

    return Phase((op,), tuple(tile(*piece) for piece in pieces))


def schedule(*phases, sms=2, tagged=(), repeat=1):
    """The phases, then an ending that joins all SMs. So only the order within a step is at stake."""
    head = Product("head", Const(1.0), ("head",), 1, 8, Dot(0), "picks", True)
    picked = [(Region("picks", 2 * sm, 2 * sm + 2),) for sm in range(sms)]
    pick = [
        Task(sm, 0, min(sm, 1), 1, (), picked[sm], (Wait("chosen", True),), Signal("picked", True)) for sm in range(sms)
    ]
    every_pick = (Region("picks", 0, 2 * sms),)
    choose = [Task(sm, 0, 0, 0, every_pick, (), (Wait("picked", True),), Signal("chosen", True)) for sm in range(sms)]
    ending = Stage(1, (Phase((head,), tuple(pick)), Phase((Choose("choose", "picks"),), tuple(choose))))
    stages = (Stage(repeat, tuple(p if isinstance(p, Phase) else phase(p) for p in phases)), ending)
    tasks = [task for stage in stages for p in stage.phases for task in p.tasks]
    counters = sorted({edge.counter for task in tasks for edge in (*task.waits, task.signal) if edge})
    buffers = sorted({region.buffer for task in tasks for region in task.reads + task.writes} - {"picks"})
    start = 4 * len(counters) + SIZE * len(buffers)
    arena = Arena(
        start + 2 * sms,
        start,
        tuple(Counter(name, 4 * k) for k, name in enumerate(counters)),
        (
            *(Buffer(name, 4 * len(counters) + SIZE * k, SIZE, name in tagged) for k, name in enumerate(buffers)),
            Buffer("picks", start, 2 * sms, False),
        ),
    )
    weights = (Weight("head", ("head",), (1, 8), "bfloat16"),)
    return Schedule(TARGETS["h100"], sms, "fast", 64, Ring(4, 2, 1024), arena, weights, (), (), stages)


def edit(value, path, change):
    """A copy with the part at a dotted path changed. `*` stands for every item, and `change` may be a function."""
    if not path:
        return change(value) if callable(change) else change
    step, _, rest = path.partition(".")
    if not isinstance(value, tuple):
        return replace(value, **{step: edit(getattr(value, step), rest, change)})
    chosen = range(len(value)) if step == "*" else [int(step) % len(value)]
    return tuple(edit(item, rest, change) if k in chosen else item for k, item in enumerate(value))
