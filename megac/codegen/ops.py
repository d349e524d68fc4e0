"""Each kind of op as the template takes it: the function that runs its tasks, and the members of its struct."""

from collections import Counter
from dataclasses import dataclass, field, replace

from megac.codegen.formula import Formula, Formulas, literal
from megac.codegen.layout import Layout, box_strips, held_slots, padded_columns, weight_type
from megac.codegen.tally import Tally, by_pass, stepping
from megac.ir import block
from megac.ir.expr import Total, totals
from megac.ir.ops import (
    Attention,
    Choose,
    Convolution,
    Map,
    Op,
    Product,
    Recurrence,
    Route,
    Sample,
    Split,
    SplitKV,
    buffers_read,
    exchange_of,
    formulas,
    unhandled,
)
from megac.ir.schedule import Schedule
from megac.validator.form import domain


@dataclass(frozen=True)
class OpCode:
    function: str  # in templates/tasks/, for the consumers and for the producer
    constants: dict[str, object] = field(default_factory=dict)
    formulas: list[Formula] = field(default_factory=list)
    tag: str = ""  # of its output
    types: dict[str, str] = field(default_factory=dict)
    functions: dict[str, str] = field(default_factory=dict)  # of the step and the pass
    words: dict[str, str] = field(default_factory=dict)  # where a row's copy of each buffer starts


class OpCoder:
    def __init__(self, schedule: Schedule, layout: Layout, speculates: bool) -> None:
        self.schedule, self.layout, self.speculates = schedule, layout, speculates
        self.writes = Tally(schedule, lambda phase: Counter({r.buffer for t in phase.tasks for r in t.writes}))
        self.exchanges = Tally(schedule, lambda phase: Counter(str(exchange_of(op)) for op in phase.ops))
        self.attended = {op.output for _, op in schedule.ops() if isinstance(op, Attention)}
        self.formulas = Formulas(schedule, layout, self.writes)

    def code(self, place: int, op: Op) -> OpCode:
        named = {key: getattr(op, key, None) for key in ("output", "picks", "ordinals", "partials")}
        named["route"] = op.experts.route if isinstance(op, Product) and op.experts else None
        words = {key: self.formulas.first_word(buffer) for key, buffer in named.items() if isinstance(buffer, str)}
        code = replace(self._code(place, op), words=words)
        if isinstance(op, Product | Map):
            code.constants["EXCHANGED"] = 0
        if exchange := exchange_of(op):
            count = block.exchanged_words(op, self.schedule.sms)
            code.constants.update(EXCHANGED=count, INBOX=exchange.offset, COPIES=exchange.copies)
            code.functions["exchange"] = self.exchanges.before(place, str(exchange), 1)
        return code

    def _code(self, place: int, op: Op) -> OpCode:
        match op:
            case Product():
                return self._with_exports(op, self._product(place, op))
            case Attention() | SplitKV():
                return self._attention(place, op)
            case Convolution():
                term, weights = (
                    self.formulas.build(name, expr, place, op.channels * count, [])
                    for name, expr, count in (("Term", op.input, 1), ("Tap", op.weights, op.taps))
                )
                sizes: dict[str, object] = {"CHANNELS": op.channels, "TAPS": op.taps}
                functions = {"state": stepping(op.offsets)}
                return OpCode("convolution", sizes, [term, weights], self._tag(place, op.output), {}, functions)
            case Recurrence():
                sizes = {name.upper(): str(value).lower() for name, value in vars(op.shape).items()}
                functions = {"state": stepping(op.offsets)}
                return OpCode("recurrence", sizes, self._all(place, op), self._tag(place, op.output), {}, functions)
            case Map():
                term = self.formulas.build("Term", op.term, place, op.size * op.width, [])
                return self._with_exports(op, OpCode("map", {"WIDTH": op.width}, [term], self._tag(place, op.output)))
            case Route():
                constants = {"SIZE": op.size, "COUNT": op.count, "SOFTMAX": str(op.softmax).lower()}
                types = {} if op.value else {"Value": "NoFormula"}
                return OpCode("route", constants, self._all(place, op), self._tag(place, op.output), types)
            case Sample():
                return OpCode("sample")
            case Choose():
                sampled = self.schedule.samples()
                constants = {"SAMPLED": str(sampled).lower(), "COUNT": 1 if sampled else self.schedule.sms}
                return OpCode("note_picks" if self.speculates else "choose", constants)
            case _:
                unhandled(op)

    def _all(self, place: int, op: Op) -> list[Formula]:
        """Each of the op's formulas, under the name of its field."""
        fields = formulas(op).items()
        return [self.formulas.build(name.title(), expr, place, domain(op, name), totals(expr)) for name, expr in fields]

    def _with_exports(self, op: Product | Map, code: OpCode) -> OpCode:
        code.constants["EXPORTS"] = str(bool(op.exports)).lower()
        if op.exports:
            code.types["State"], code.functions["exported_at"] = self.schedule.states_dtype(), by_pass(op.exports)
        return code

    def _tag(self, place: int, output: str) -> str:
        return self.writes.before(place, output, 1) if self.formulas.buffers[output].tagged else "0"

    def _product(self, place: int, op: Product) -> OpCode:
        early: list[Total] = totals(op.input, *(total.args[0] for total in totals(op.result)))
        ordered = list(dict.fromkeys(early + totals(op.result)))
        weight, phase = self.layout.weights[op.matrices[0]], self.schedule.phases()[place]
        rows = [t.stop - t.start for t in phase.tasks if phase.ops[t.op] is op and t.stop > t.start]
        block_rows = op.rows // op.blocks if op.blocks > 1 else 0
        if op.experts and op.experts.axis == "rows" and weight.format and weight.format.ordered:
            block_rows = op.expert_shape()[0]  # each expert takes the input in its own activation order
        shared = block.shared_axis(self.schedule.ring.share, op)
        constants = {
            "COLUMNS": op.columns,
            "PADDING": 0,
            "BLOCK_ROWS": block_rows,
            "BOX": box_strips(weight.shape, weight.column_bytes, weight.format),
            "MOST_ROWS": max(rows) * (self.schedule.batch if shared == "rows" else 1),
            "SHARED_ROWS": str(shared == "rows").lower(),
            "SHARED_COLUMNS": str(shared == "columns").lower(),
            "HELD": held_slots(self.schedule, op, max(rows), weight),
            "AFTER_ATTENTION": str(not self.attended.isdisjoint(buffers_read(op))).lower(),
            "CHOSEN": op.experts.count if op.experts else 0,
            "CHUNK": block.chunk_columns(self.schedule, op),
            "MATRICES": len(op.matrices),
            "FIRST_PACKED": str(weight.packed).lower(),
            "LAST_PACKED": str(self.layout.weights[op.matrices[-1]].packed).lower(),
            "TOTALS": len(ordered),
            "EARLY_TOTALS": len(early),
            "PICKS": str(op.picks).lower(),
            "ORDINALS": str(op.ordinals is not None).lower(),
        }
        if weight.format:
            constants["ROW_RECORDS"] = -(-weight.shape[-1] // block.RECORD_COLUMNS)
            constants["SCALED_STRIPS"] = block.scaled_strips(weight.format, weight.shape[-1])
        if op.experts:
            (own_rows, own_columns), padded = op.expert_shape(), padded_columns(weight)
            constants |= {
                "COLUMNS": padded if shared else op.columns // own_columns * padded,
                "PADDING": padded - own_columns,
                "CHOSEN_ROWS": own_rows,
                "CHOSEN_COLUMNS": padded,
                "EXPERTS": weight.shape[0],
                "EXPERT_ROWS": weight.shape[1],
                "ROUTE_TAGGED": str(self.formulas.buffers[op.experts.route].tagged).lower(),
            }
        built = [
            self.formulas.build("Input", op.input, place, op.columns * op.blocks, ordered),
            self.formulas.build("Result", op.result, place, op.rows, ordered),
        ]
        functions = self._places(op)
        functions |= {"route_tag": self.writes.before(place, op.experts.route)} if op.experts else {}
        types = {"Weight": weight_type(weight)}
        function = f"shared_{shared}" if shared else "blocks" if block_rows else "product"
        return OpCode(function, constants, built, self._tag(place, op.output), types, functions)

    def _places(self, op: Product) -> dict[str, str]:
        """Of each matrix: its first row, its map, and where its scales and its extra lie: its records or its order."""
        layout, found = self.layout, {}
        slots = {"map": layout.map_slots, "scales": layout.vector_slots, "extra": layout.second_slots}
        for side, (name, row) in ("first", op.starts()[0]), ("last", op.starts()[-1]):
            found[f"{side}_row"] = str(row)
            found |= {f"{side}_{key}": f"c.layer + {own.get(name, 0)}" for key, own in slots.items()}
        return found

    def _attention(self, place: int, op: Attention | SplitKV) -> OpCode:
        shape, cache = op.shape, next(cache for cache in self.schedule.caches if cache.name == op.cache)
        split_kv = (
            op if isinstance(op, SplitKV) else None if op.partials is None else self.schedule.split_kvs()[op.partials]
        )
        split = split_kv.split if split_kv else Split(0, block.KV_ROWS, 0)
        constants = {
            "STREAMS": str(split_kv is op).lower(),
            "TOGETHER": op.together,
            "SPLIT_ABOVE": split.above,
            "SPLIT_STEP": split.step,
            "SPLITS": split.most,
            "BUNDLE": split_kv.bundle if split_kv else 1,
            "CACHE": self.schedule.caches.index(cache),
            "HEADS": shape.heads,
            "KV_HEADS": shape.kv_heads,
            "HEAD_SIZE": shape.head_size,
            "LATENT": str(bool(shape.latent)).lower(),
            "WIDE": str(block.is_wide(shape)).lower(),
            "TILE": block.tile_blocks(shape, cache.dtype),
            "SCALE": literal(shape.scale),
            "SOFTCAP": literal(shape.softcap),
            "CAUSAL": str(shape.causal).lower(),
            "CACHE_OFFSET": self.layout.cache_offsets[cache.name],
        }
        constants |= {"ITEM_HEADS": op.item_heads} if isinstance(op, SplitKV) else {}
        types = {"Cached": cache.dtype} | ({} if "sink" in formulas(op) else {"Sink": "NoFormula"})
        functions = {"stamp": self.writes.before(place, split_kv.output, int(split_kv is op))} if split_kv else {}
        functions["window"] = by_pass(op.windows or (shape.window,))
        functions["layer"] = stepping(op.layers) if op.layers else "c.layer"
        name = "split_kv" if split_kv is op else "attention"
        return OpCode(name, constants, self._all(place, op), self._tag(place, op.output), types, functions)
