"""The schedule: all that the kernel does for one token, down to each SM's tasks and waits.

A step runs the stages in order, a stage runs its phases `repeat` times, and in each phase an SM has
at most one task. That is *program order*. It gives every SM its queue, and it says which write each
read is meant to see. Nothing but the waits makes one SM keep to it against another. A phase may skip
some passes of its stage, so one loop serves a model with several kinds of layer, in any order.

A step takes up to `batch` *rows*: each a token, its position and its sequence. Each row has a copy of its own of every
buffer, and each sequence a cache. A task does the same for every row, so a region stands for those words in all the
copies. Which rows a step has is known only at run time, so a schedule must be safe for any.

In tensor parallel, each of several `ranks` runs the same schedule on its own GPU and its own share of the weights.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from megac.ir.graph import ITEM_BYTES, DType, Format, States
from megac.ir.ops import Op, Product, Sample, SplitKV
from megac.ir.target import Target

Precision = Literal["fast", "exact"]


@dataclass(frozen=True)
class Region:
    """Words of a buffer, or a cache's KV heads: the positions before the step's when read, the step's when written."""

    buffer: str
    start: int
    stop: int


@dataclass(frozen=True)
class Wait:
    """Waits until a counter holds every signal that precedes this phase in program order, plus `extra`."""

    counter: str
    acquire: bool
    extra: int = 0


@dataclass(frozen=True)
class Signal:
    """Adds one to a counter when the task is done.

    One that does not release says only that the task has read its buffers. So a product, attention or route may
    send it while it has fewer than `early` slots of the ring left to take, and the readers' tags cover the rest.
    """

    counter: str
    release: bool
    early: int = 0


@dataclass(frozen=True)
class Task:
    sm: int
    op: int  # its place in the phase
    start: int
    stop: int
    reads: tuple[Region, ...]
    writes: tuple[Region, ...]
    waits: tuple[Wait, ...] = ()
    signal: Signal | None = None
    lead: tuple[Wait, ...] = ()  # what the ring's producer, which runs ahead, waits for before it reads a route


@dataclass(frozen=True)
class Phase:
    ops: tuple[Op, ...]
    tasks: tuple[Task, ...]
    skips: tuple[int, ...] = ()  # the passes in which it does not run


@dataclass(frozen=True)
class Stage:
    repeat: int
    phases: tuple[Phase, ...]

    def passes(self, phase: Phase) -> list[int]:
        return [layer for layer in range(self.repeat) if layer not in phase.skips]


@dataclass(frozen=True)
class Weight:
    """The model's parameters that play one part: one for each pass of the stage that uses them."""

    name: str
    tensors: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: DType
    packed: bool = False  # the ring reads a copy, in which each unit of rows is contiguous
    format: Format | None = None

    @property
    def column_bytes(self) -> int:
        """As the tiling counts them. Lossless codes are tiled as the bf16 that they stand for."""
        return (2 if self.format.lossless else 1) if self.format else ITEM_BYTES[self.dtype]

    @property
    def depth(self) -> int:
        """The rows that share those bytes."""
        return self.format.depth if self.format else 1


@dataclass(frozen=True)
class Table:
    """One fp32 row for each position; or the hidden states that an earlier step of the launch may have written."""

    name: str
    width: int
    passes: tuple[str, ...] = ()  # if it stands for other tables, one for each pass of the stage that uses it
    states: States | None = None

    def sources(self) -> tuple[str, ...]:
        return self.passes or (self.name,)


@dataclass(frozen=True)
class Buffer:
    """32-bit words in the arena. In a tagged buffer, a word's two low bits count the phases that wrote the buffer.

    In a stamped one, each value has that whole count beside it, in one 64-bit word.
    """

    name: str
    offset: int
    size: int
    tagged: bool
    stamped: bool = False

    @property
    def stride(self) -> int:
        """Words from one row's copy to the next. A split-KV op's items cover the batch, so it writes one copy."""
        return 0 if self.stamped else -(-self.size // 4) * 4

    def end(self, batch: int) -> int:
        return self.offset + self.stride * (batch - 1) + self.size


@dataclass(frozen=True)
class Counter:
    name: str
    offset: int


@dataclass(frozen=True)
class Arena:
    """Device memory for counters and buffers. Each launch zeroes its first `cleared` words."""

    words: int
    cleared: int
    counters: tuple[Counter, ...]
    buffers: tuple[Buffer, ...]


@dataclass(frozen=True)
class Cache:
    """Keys and values as [layers, sides, heads, capacity, head_size].

    The runtime gives each sequence the capacity that it needs, up to `positions`.
    """

    name: str
    layers: int
    heads: int
    positions: int
    head_size: int
    dtype: DType
    sides: int = 2  # 1 where the keys serve as the values


@dataclass(frozen=True)
class Ring:
    """How weights, keys and values stream through each SM's shared memory."""

    slots: int
    in_flight: int  # how many full slots' worth a task of the usual size has requested and not landed
    chunk: int  # the most columns of an input that are staged at a time, unless it is normalised
    boost: bool = True  # a task with more rows than usual has more in flight
    held: int = 0  # how many slots' worth a product takes into registers before it waits for its input
    round_dots: int = 128  # dot products that are summed across the warps together
    ahead: int = 0  # takes the place of `in_flight` for weights that the SM has no use for yet, unless it is 0
    share: bool = False  # an expert that several of the step's rows choose is read once
    prefetch: int = 0  # KB of later weights that a producer asks the L2 cache for, each time that it polls for a route


@dataclass(frozen=True)
class Schedule:
    target: Target
    sms: int
    precision: Precision
    max_context: int
    ring: Ring
    arena: Arena
    weights: tuple[Weight, ...]
    tables: tuple[Table, ...]
    caches: tuple[Cache, ...]
    stages: tuple[Stage, ...]
    batch: int = 1
    states: int = 0  # how many hidden states a sequence keeps for each position, behind its KV caches
    recurrent: int = 0  # words of a sequence's recurrent state
    ranks: int = 1
    inbox: int = 0  # words of 64 bits that each rank has for the others' exchanges

    def phases(self) -> list[Phase]:
        """Every phase once, however often its stage repeats."""
        return [phase for stage in self.stages for phase in stage.phases]

    def ops(self) -> Iterator[tuple[Stage, Op]]:
        return ((stage, op) for stage in self.stages for phase in stage.phases for op in phase.ops)

    def op_passes(self) -> Iterator[tuple[Op, list[int]]]:
        """Each op, with the passes in which it runs."""
        return ((op, stage.passes(phase)) for stage in self.stages for phase in stage.phases for op in phase.ops)

    def vocabulary(self) -> int:
        from_the_end = (op for stage in self.stages[::-1] for phase in stage.phases[::-1] for op in phase.ops)
        return next(op.vocabulary or op.rows for op in from_the_end if isinstance(op, Product) and op.picks)

    def states_dtype(self) -> DType:
        return self.caches[0].dtype

    def split_kvs(self) -> dict[str, SplitKV]:
        """By their outputs."""
        return {op.output: op for _, op in self.ops() if isinstance(op, SplitKV)}

    def samples(self) -> bool:
        return any(isinstance(op, Sample) for _, op in self.ops())


def turns(stages: tuple[Stage, ...]) -> Iterator[tuple[int, int, bool]]:
    """Each phase in each pass, as the kernel numbers them: its place, the pass, and whether it runs."""
    first = 0
    for stage in stages:
        for layer in range(stage.repeat):
            yield from ((first + k, layer, layer not in phase.skips) for k, phase in enumerate(stage.phases))
        first += len(stage.phases)


def program_order(stages: tuple[Stage, ...]) -> Iterator[tuple[int, int]]:
    """One step, as (the phase's place among all stages' phases, the pass of its stage)."""
    return ((place, layer) for place, layer, runs in turns(stages) if runs)


def shortened(stages: tuple[Stage, ...], passes: int) -> tuple[Stage, ...]:
    """With at most this many passes, in the stages whose passes are all alike."""
    return tuple(s if any(p.skips for p in s.phases) else replace(s, repeat=min(s.repeat, passes)) for s in stages)
