"""Render a certified schedule as one CUDA file."""

import re
from collections import Counter
from dataclasses import dataclass, field
from importlib.resources import files
from statistics import median_high
from typing import Any

import jinja2

from megac import __version__
from megac.codegen import arguments
from megac.codegen.formula import Formula, Formulas, literal
from megac.codegen.layout import Layout, box_strips, held_tiles, weight_type
from megac.codegen.tally import Tally, affine
from megac.ir import block
from megac.ir.expr import Total, totals
from megac.ir.ops import Attention, Choose, Map, Op, Product, Route, Sample, Split, SplitKV
from megac.ir.schedule import Phase, Schedule, Task, Wait
from megac.validator.certify import Certified

KERNEL_NAME = "megac_decode"
PATIENCE_SECONDS = 2  # how long a thread waits for one thing before the kernel gives up

_GEOMETRY = (
    "WARPS",
    "THREADS",
    "UNIT_ROWS",
    "STRIP_BYTES",
    "SLOT_BYTES",
    "CHUNK_STEP",
    "SAMPLE_LIST",
    "KV_ROWS",
)
_HEADERS = (
    "base/numbers",
    "base/codes",
    "base/fixed",
    "base/block",
    "base/operands",
    "base/copies",
    "base/producer",
    "tasks/choose",
    "tasks/sample",
    "tasks/staging",
    "tasks/tile",
    "tasks/product",
    "tasks/past",
    "tasks/sweep",
    "tasks/heads",
    "tasks/split_kv",
    "tasks/attention",
    "tasks/map",
    "tasks/route",
)
_FUNCTIONS: dict[type, str] = {
    Product: "product",
    Attention: "attention",
    SplitKV: "split_kv",
    Map: "map",
    Route: "route",
    Sample: "sample",
    Choose: "choose",
}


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
    types: dict[str, str]
    constants: dict[str, int | str]
    words: dict[str, str]  # where a sequence's copy of each buffer starts
    tag: str
    formulas: list[Formula]
    kinds: list[_Kind]
    functions: dict[str, str] = field(default_factory=dict)  # of the step and the pass


def template(name: str) -> str:
    return (files("megac.codegen") / "templates" / name).read_text(encoding="utf-8")


def fill(name: str, **values: Any) -> str:
    environment = jinja2.Environment(undefined=jinja2.StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
    return environment.from_string(template(name)).render(version=__version__, source=template, **values)


def render(certified: Certified, timeline: bool = False) -> str:
    """With `timeline`, the kernel records when each SM reaches each part of each task."""
    schedule = certified.schedule
    return fill(
        "kernel.cu.j2",
        headers=_HEADERS,
        arguments=arguments.declarations(),
        arch=schedule.target.arch,
        bulk_copies=schedule.target.bulk_copies,
        **_Kernel(schedule).view(timeline),
    )


def _by_pass(numbers: tuple[int, ...]) -> str:
    usual = Counter(numbers).most_common(1)[0][0]
    return "".join(f"c.layer == {k} ? {n} : " for k, n in enumerate(numbers) if n != usual) + str(usual)


class _Kernel:
    """What the template needs. Only numbers and fixed words become code; a label goes, cleaned, into a comment."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule, self.layout = schedule, Layout(schedule)
        self.signals = Tally(schedule, lambda phase: Counter(t.signal.counter for t in phase.tasks if t.signal))
        self.writes = Tally(schedule, lambda phase: Counter({r.buffer for t in phase.tasks for r in t.writes}))
        self.formulas = Formulas(schedule, self.layout, self.writes)
        self.counters = {counter.name: counter.offset for counter in schedule.arena.counters}
        self.structs: list[_Struct] = []
        self.queues = [[(0, 0, 0)] * len(schedule.phases()) for _ in range(schedule.sms)]

    def view(self, timeline: bool) -> dict[str, Any]:
        schedule, stages, place, turn = self.schedule, [], 0, 0
        for stage in schedule.stages:
            phases = []
            for k, phase in enumerate(stage.phases):
                own_turn = affine(turn + k, (len(stage.phases) * (stage.repeat > 1), "role.layer"))
                phases.append({"place": place + k, "turn": own_turn, "kinds": self.add_phase(place + k, phase)})
            stages.append({"repeat": stage.repeat, "phases": phases})
            place, turn = place + len(phases), turn + stage.repeat * len(phases)
        constants = {name: getattr(block, name) for name in _GEOMETRY} | {
            "SMS": schedule.sms,
            "BATCH": schedule.batch,
            "PHASES": place,
            "TURNS": turn,
            "TIMELINE": int(timeline),
            "CACHES": len(schedule.caches),
            "ROUND_DOTS": schedule.ring.round_dots,
            "BOOST": int(schedule.ring.boost),
            "VOCABULARY": schedule.vocabulary(),
            "SLOTS": schedule.ring.slots,
            "IN_FLIGHT": schedule.ring.in_flight,
            "PARTS": block.parts(schedule),
            "TOTALS": block.most_totals(schedule),
            "CHOSEN": block.most_chosen(schedule),
            "ADDRESSES": max(self.layout.addresses, 1),
            "MAPS": self.layout.maps,
            "STAGING_BYTES": block.staging_bytes(schedule),
            "SCALE_BYTES": block.scale_bytes(schedule),
            "SHARED_BYTES": block.shared_bytes(schedule),
            "PATIENCE_NS": PATIENCE_SECONDS * 10**9,
        }
        return {"constants": constants, "ops": self.structs, "queues": self.queues, "stages": stages}

    def add_phase(self, place: int, phase: Phase) -> list[_Kind]:
        structs = [self.struct(f"Op{place}_{k}", place, op) for k, op in enumerate(phase.ops)]
        self.structs += structs
        numbers: dict[object, int] = {}
        kinds: list[_Kind] = []
        for task in phase.tasks:
            number = numbers.setdefault((task.op, task.waits, task.lead, task.signal), len(numbers))
            if number == len(kinds):
                kinds.append(self.kind(f"Task{place}_{number}", place, phase.ops[task.op], task))
                structs[task.op].kinds.append(kinds[-1])
            self.queues[task.sm][place] = (number + 1, task.start, task.stop)
        return kinds

    def kind(self, name: str, place: int, op: Op, task: Task) -> _Kind:
        return _Kind(
            name,
            function=_FUNCTIONS[type(op)],
            waits=self.waits(place, task.waits),
            lead=self.waits(place, task.lead),
            signal=self.counters[task.signal.counter] if task.signal else None,
            release=bool(task.signal and task.signal.release),
            early=task.signal.early if task.signal else 0,
        )

    def waits(self, place: int, waits: tuple[Wait, ...]) -> _Waits:
        counts = [(self.counters[w.counter], self.signals.before(place, w.counter, w.extra)) for w in waits]
        return _Waits(counts, any(wait.acquire for wait in waits))

    def struct(self, name: str, place: int, op: Op) -> _Struct:
        comment, buffers = re.sub(r"[^A-Za-z0-9_.*]", "_", op.label)[:100], self.formulas.buffers
        named = {key: getattr(op, key, None) for key in ("output", "picks", "ordinals", "partials")}
        words = {key: self.formulas.first_word(buffer) for key, buffer in named.items() if isinstance(buffer, str)}
        if isinstance(op, Sample):
            return _Struct(name, comment, {}, {}, words, "", [], [])
        if isinstance(op, Choose):
            sampled = self.schedule.samples()
            picks: dict[str, int | str] = {
                "SAMPLED": str(sampled).lower(),
                "COUNT": 1 if sampled else self.schedule.sms,
            }
            return _Struct(name, comment, {}, picks, words, "", [], [])
        functions = {}
        if isinstance(op, Product):
            types, constants, formulas = self.product(place, op)
            if op.experts:
                words["route"] = self.formulas.first_word(op.experts.route)
                functions["route_tag"] = self.writes.before(place, op.experts.route)
        elif isinstance(op, Route):
            types, constants, formulas = self.route(place, op)
        elif isinstance(op, Attention | SplitKV):
            types, constants, formulas = self.attention(place, op)
            if isinstance(op, SplitKV):
                functions["stamp"] = self.writes.before(place, op.output, 1)
            elif op.partials is not None:
                functions["stamp"] = self.writes.before(place, op.partials)
            functions["window"] = _by_pass(op.windows or (op.shape.window,))
        else:
            types, constants, formulas = self.map(place, op)
        output = buffers[op.output]
        tag = self.writes.before(place, output.name, 1) if output.tagged else "0"
        return _Struct(name, comment, types, constants, words, tag, formulas, [], functions)

    def product(self, place: int, op: Product) -> tuple[dict, dict, list[Formula]]:
        early: list[Total] = totals(op.input, *(total.args[0] for total in totals(op.result)))
        ordered = list(dict.fromkeys(early + totals(op.result)))
        weight, phase = self.layout.weights[op.matrices[0]], self.schedule.phases()[place]
        rows = [t.stop - t.start for t in phase.tasks if phase.ops[t.op] is op and t.stop > t.start]
        constants = {
            "COLUMNS": op.columns,
            "BOX": box_strips(weight.shape, weight.column_bytes),
            "USUAL_ROWS": median_high(rows),
            "MOST_ROWS": max(rows),
            "HELD_TILES": held_tiles(self.schedule, op, max(rows), weight),
            "FIRST_ROW": op.starts()[0][1],
            "LAST_ROW": op.starts()[-1][1],
            "CHOSEN": op.experts.count if op.experts else 0,
            "CHUNK": block.chunk_columns(self.schedule, op),
            "MATRICES": len(op.matrices),
            "FIRST_MAP": self.layout.map_slots[op.matrices[0]],
            "LAST_MAP": self.layout.map_slots[op.matrices[-1]],
            "FIRST_PACKED": str(weight.packed).lower(),
            "LAST_PACKED": str(self.layout.weights[op.matrices[-1]].packed).lower(),
            "TOTALS": len(ordered),
            "EARLY_TOTALS": len(early),
            "PICKS": str(op.picks).lower(),
            "ORDINALS": str(op.ordinals is not None).lower(),
        }
        if weight.format:
            slots = (self.layout.vector_slots[op.matrices[k]] for k in (0, -1))
            constants |= dict(zip(("FIRST_SCALES", "LAST_SCALES"), slots, strict=True))
        if op.experts:
            constants |= dict(zip(("CHOSEN_ROWS", "CHOSEN_COLUMNS"), op.expert_shape(), strict=True)) | {
                "EXPERTS": weight.shape[0],
                "EXPERT_ROWS": weight.shape[1],
                "ROUTE_TAGGED": str(self.formulas.buffers[op.experts.route].tagged).lower(),
            }
        formulas = [
            self.formulas.build("Input", op.input, place, op.columns, ordered),
            self.formulas.build("Result", op.result, place, op.rows, ordered),
        ]
        return {"Weight": weight_type(weight)}, constants, formulas

    def attention(self, place: int, op: Attention | SplitKV) -> tuple[dict, dict, list[Formula]]:
        shape, cache = op.shape, next(cache for cache in self.schedule.caches if cache.name == op.cache)
        split_kv = (
            op if isinstance(op, SplitKV) else None if op.partials is None else self.schedule.split_kvs()[op.partials]
        )
        split = split_kv.split if split_kv else Split(0, block.KV_ROWS, 0)
        constants = {
            "TOGETHER": op.together,
            "SPLIT_ABOVE": split.above,
            "SPLIT_STEP": split.step,
            "SPLITS": split.most,
            "CACHE": self.schedule.caches.index(cache),
            "HEADS": shape.heads,
            "KV_HEADS": shape.kv_heads,
            "HEAD_SIZE": shape.head_size,
            "SCALE": literal(shape.scale),
            "SOFTCAP": literal(shape.softcap),
            "CACHE_OFFSET": self.layout.cache_offsets[cache.name],
        }
        parts = [("Query", op.query, shape.heads)]
        if isinstance(op, Attention):
            parts += ("Key", op.key, shape.kv_heads), ("Value", op.value, shape.kv_heads)
        formulas = [
            self.formulas.build(name, expr, place, n * shape.head_size, totals(expr)) for name, expr, n in parts
        ]
        return {"Cached": cache.dtype}, constants, formulas

    def route(self, place: int, op: Route) -> tuple[dict, dict, list[Formula]]:
        constants = {"SIZE": op.size, "COUNT": op.count, "SOFTMAX": str(op.softmax).lower()}
        return {}, constants, [self.formulas.build("Score", op.score, place, op.size, [])]

    def map(self, place: int, op: Map) -> tuple[dict, dict, list[Formula]]:
        return {}, {"WIDTH": op.width}, [self.formulas.build("Term", op.term, place, op.size * op.width, [])]
