"""Render a certified schedule, or the programs of a speculation, as one CUDA file."""

import re
from collections import Counter
from dataclasses import dataclass, field
from importlib.resources import files
from typing import Any

import jinja2

from megac import __version__
from megac.codegen import arguments
from megac.codegen.in_flight import most_in_flight
from megac.codegen.layout import Layout
from megac.codegen.ops import OpCode, OpCoder
from megac.codegen.siblings import merged, siblings
from megac.codegen.tally import Tally, affine, mask
from megac.ir import block, cost
from megac.ir.ops import TILE_COLUMNS
from megac.ir.schedule import Phase, Schedule, Task, Wait
from megac.ir.speculation import CONTROL_BYTES, MOST_DRAFTS, Method, Program
from megac.validator.certify import Certified
from megac.validator.speculation import CertifiedSpeculation

KERNEL_NAME = "megac_decode"
PATIENCE_SECONDS = 2  # how long a block may wait within one phase before the kernel gives up
_MASK_PATIENCE_NS = 10**7  # and for a mask from the host, before it ends the launch

_GEOMETRY = (
    "WARPS",
    "THREADS",
    "UNIT_ROWS",
    "STRIP_BYTES",
    "SLOT_BYTES",
    "CHUNK_STEP",
    "SAMPLE_LIST",
    "KV_ROWS",
    "LOGGED",
    "RECORD_COLUMNS",
    "RECORD_BYTES",
)
_HEADERS = (
    "base/numbers",
    "base/codes",
    "base/lossless",
    "base/fixed",
    "base/block",
    "base/operands",
    "base/copies",
    "base/producer",
    "tasks/exchange",
    "tasks/choose",
    "tasks/logits",
    "tasks/sample",
    "tasks/staging",
    "tasks/tile",
    "tasks/product",
    "tasks/sharing",
    "tasks/past",
    "tasks/sweep",
    "tasks/wide_sweep",
    "tasks/heads",
    "tasks/split_kv",
    "tasks/attention",
    "tasks/convolution",
    "tasks/recurrence",
    "tasks/map",
    "tasks/route",
)


@dataclass(frozen=True)
class _Waits:
    counts: list[tuple[int, str]]  # a counter's offset, and the value to wait for
    acquire: bool


@dataclass(frozen=True)
class _Kind:
    """The tasks of an op that share their waits and signal, and so their code."""

    name: str
    function: str
    waits: _Waits
    lead: _Waits
    signal: int | None
    release: bool
    early: int


@dataclass(frozen=True)
class _Struct:
    name: str
    comment: str
    code: OpCode
    kinds: list[_Kind] = field(default_factory=list)


def template(name: str) -> str:
    return (files("megac.codegen") / "templates" / name).read_text(encoding="utf-8")


def fill(name: str, **values: Any) -> str:
    environment = jinja2.Environment(undefined=jinja2.StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
    return environment.from_string(template(name)).render(version=__version__, source=template, **values)


def render(certified: Certified | CertifiedSpeculation, timeline: bool = False) -> str:
    """With `timeline`, the kernel records when each SM reaches each part of each task."""
    speculation = certified.speculation if isinstance(certified, CertifiedSpeculation) else None
    schedules = certified.speculation.programs if isinstance(certified, CertifiedSpeculation) else (certified.schedule,)
    programs = {
        program.name.lower(): fill(
            "program.cu.j2", headers=_HEADERS, **_Kernel(s, bool(speculation)).view(program, timeline)
        )
        for program, s in zip(Program, schedules, strict=False)
    }
    method = speculation.method if speculation else Method.LOOKUP
    constants = {
        "SPECULATES": int(bool(speculation)),
        "METHOD": method.name,
        "SHIFT": method.shift,
        "MOST_DRAFTS": MOST_DRAFTS,
        "CONTROL_OFFSET": speculation.control_offset if speculation else 0,
        "CONTROL_BYTES": CONTROL_BYTES,
        "PATIENCE_NS": PATIENCE_SECONDS * 10**9,
    }
    return fill(
        "kernel.cu.j2",
        arguments=arguments.declarations(),
        constants=constants,
        programs=programs,
        sms=schedules[0].sms,
        arch=schedules[0].target.arch,
        bulk_copies=schedules[0].target.bulk_copies,
    )


class _Kernel:
    """What the template needs. Only numbers and fixed words become code; a label goes, cleaned, into a comment."""

    def __init__(self, schedule: Schedule, speculates: bool) -> None:
        self.schedule, self.layout = schedule, Layout(schedule)
        self.signals = Tally(schedule, lambda phase: Counter(t.signal.counter for t in phase.tasks if t.signal))
        self.coder = OpCoder(schedule, self.layout, speculates)
        self.counters = {counter.name: counter.offset for counter in schedule.arena.counters}
        self.structs: list[_Struct] = []
        self.queues = [[(0,) * 6] * len(schedule.phases()) for _ in range(schedule.sms)]

    def view(self, program: Program, timeline: bool) -> dict[str, Any]:
        schedule, stages, place, turn = self.schedule, [], 0, 0
        for stage in schedule.stages:
            phases = []
            for k, phase in enumerate(stage.phases):
                own_turn = affine(turn + k, (len(stage.phases) * (stage.repeat > 1), "role.layer"))
                runs, kinds = mask(stage.passes(phase)) if phase.skips else "", self.add_phase(place + k, phase)
                phases.append({"place": place + k, "turn": own_turn, "runs": runs, "kinds": kinds})
            stages.append({"repeat": stage.repeat, "phases": phases})
            place, turn = place + len(phases), turn + stage.repeat * len(phases)
        constants = {name: getattr(block, name) for name in _GEOMETRY} | {
            "TILE_COLUMNS": TILE_COLUMNS,
            "PROGRAM": program.name,
            "SMS": schedule.sms,
            "RANKS": schedule.ranks,
            "BATCH": schedule.batch,
            "PHASES": place,
            "TURNS": turn,
            "TIMELINE": int(timeline),
            "CACHES": len(schedule.caches),
            "KV_BYTES": cost.kv_bytes(schedule),
            "STATES": schedule.states,
            "ROUND_DOTS": schedule.ring.round_dots,
            "VOCABULARY": schedule.vocabulary(),
            "SLOTS": schedule.ring.slots,
            "AHEAD": schedule.ring.ahead,
            "SHARING": int(schedule.ring.share),
            "PREFETCH_BYTES": schedule.ring.prefetch << 10,
            "PREFETCHES": self.layout.addresses + 1,
            "PARTS": block.parts(schedule),
            "TOTALS": block.most_totals(schedule),
            "CHOSEN": block.most_chosen(schedule),
            "ADDRESSES": max(self.layout.addresses, 1),
            "MAPS": self.layout.maps,
            "STAGING_BYTES": block.staging_bytes(schedule),
            "SCALE_BYTES": block.scale_bytes(schedule),
            "SHARED_BYTES": block.shared_bytes(schedule),
            "MASK_PATIENCE_NS": _MASK_PATIENCE_NS,
        }
        return {"constants": constants, "ops": self.structs, "queues": self.queues, "stages": stages}

    def add_phase(self, place: int, phase: Phase) -> list[_Kind]:
        codes = [self.coder.code(place, op) for op in phase.ops]
        own = most_in_flight(self.schedule, phase)
        kinds: list[_Kind] = []
        for group in siblings(codes):
            comment = ", ".join(re.sub(r"[^A-Za-z0-9_.*]", "_", phase.ops[k].label)[:100] for k in group)
            struct = _Struct(f"Op{place}_{group[0]}", comment, merged([codes[k] for k in group]))
            self.structs.append(struct)
            numbers: dict[object, int] = {}
            for task in (task for task in phase.tasks if task.op in group):
                number = numbers.setdefault((task.waits, task.lead, task.signal), len(kinds))
                if number == len(kinds):
                    kinds.append(self.kind(f"Task{place}_{number}", place, struct.code.function, task))
                    struct.kinds.append(kinds[-1])
                self.queues[task.sm][place] = (number + 1, group.index(task.op), *own[task.sm], task.start, task.stop)
        return kinds

    def kind(self, name: str, place: int, function: str, task: Task) -> _Kind:
        return _Kind(
            name,
            function=function,
            waits=self.waits(place, task.waits),
            lead=self.waits(place, task.lead),
            signal=self.counters[task.signal.counter] if task.signal else None,
            release=bool(task.signal and task.signal.release),
            early=task.signal.early if task.signal else 0,
        )

    def waits(self, place: int, waits: tuple[Wait, ...]) -> _Waits:
        counts = [(self.counters[w.counter], self.signals.before(place, w.counter, w.extra)) for w in waits]
        return _Waits(counts, any(wait.acquire for wait in waits))
