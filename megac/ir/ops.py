"""The kinds of work that a task can do. A task runs a range of one op's `extent`."""

from dataclasses import dataclass, replace
from typing import Literal, Never, cast

from megac.ir.expr import Expr, Load, loads
from megac.ir.graph import Axis, Delta, Heads

# Kinds and fields that files, and the pickles that hold a schedule as objects, spell in another way.
STORED_AS = {"SplitKV": "Scan", "ordinals": "ranks", "partials": "parts", "step_rows": "sequences"}
TILE_COLUMNS = 64  # of a head's values, that a recurrence takes at a time

_OWN_NAMES = {stored: name for name, stored in STORED_AS.items()}


def __getattr__(name: str) -> type:
    if name in _OWN_NAMES and _OWN_NAMES[name] in globals():
        return cast(type, globals()[_OWN_NAMES[name]])
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


class _Renamed:
    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update({_OWN_NAMES.get(name, name): value for name, value in state.items()})


@dataclass(frozen=True)
class Experts:
    """A product's matrices are `count` experts, one after another along `axis`. A `Route` names them at run time."""

    route: str
    count: int
    axis: Axis


@dataclass(frozen=True)
class Exchange:
    """Each task sends words to the same task on every rank, and waits for theirs. They land in that rank's *inbox*."""

    offset: int = 0  # in the inbox, in words of 64 bits
    copies: int = 2  # of the words, which the op's runs take in turn
    scope: Literal["gpu", "sys"] = "sys"  # of the stores and the loads, in PTX's terms


@dataclass(frozen=True)
class Product(_Renamed):
    """output[i] = result(i), where `Dot(m)` is row i of `matrices[m]` times `input`.

    With `picks`, the results are the logits, and a task on SM s writes its best logit and that
    logit's id to words 2s and 2s + 1 of the output. With `ordinals` it first applies the repetition
    penalty and the ban on early stops, and keeps every logit in that buffer for the sampler.

    With an `exchange`, each dot product is the sum of all the ranks'. A product that picks gathers their results
    instead: rank r has the logits from min(r * rows, vocabulary - rows) on, and counts from r * rows on.
    """

    label: str
    input: Expr
    matrices: tuple[str, ...]
    rows: int
    columns: int
    result: Expr
    output: str
    picks: bool
    ordinals: str | None = None
    first_rows: tuple[int, ...] = ()  # where in its weight, or in each expert, each matrix starts; 0 if none is given
    experts: Experts | None = None
    exports: tuple[int, ...] = ()  # for each pass, where in the position's states the output goes too, or -1
    blocks: int = 1  # of rows, each of which multiplies `columns` elements of the input of its own
    exchange: Exchange | None = None
    vocabulary: int = 0  # if it gathers

    def starts(self) -> list[tuple[str, int]]:
        """Each matrix's weight and first row."""
        return list(zip(self.matrices, self.first_rows or (0,) * len(self.matrices), strict=True))

    def expert_shape(self) -> tuple[int, int]:
        """The rows and columns that one expert gives, or else all."""
        if self.experts and self.experts.axis == "rows":
            return self.rows // self.experts.count, self.columns
        return self.rows, self.columns // (self.experts.count if self.experts else 1)


@dataclass(frozen=True)
class Attention(_Renamed):
    """Attends with a range of query heads. The first head of each group appends to the cache."""

    label: str
    query: Expr
    key: Expr
    value: Expr
    shape: Heads
    cache: str
    output: str
    windows: tuple[int, ...] = ()  # one for each pass of the stage, if they differ; they replace the shape's
    together: int = 1  # the most query heads that share one read of their keys and values
    partials: str | None = None  # the output of the `SplitKV` that reads a long past in this op's place
    layers: tuple[int, ...] = ()  # the cache's layer for each pass, unless that is the pass itself
    sink: Expr | None = None  # for each query head

    def shape_in(self, layer: int) -> Heads:
        return replace(self.shape, window=self.windows[layer]) if self.windows else self.shape


@dataclass(frozen=True)
class Split:
    """How a past of more than `above` positions is cut: into up to `most` splits, one for each `step` positions."""

    above: int
    step: int
    most: int

    def count(self, past: int, rows: int = 1) -> int:
        """For a bundle of this many rows."""
        return min(self.most * rows, -(-past // self.step)) if past > self.above else 0


@dataclass(frozen=True)
class SplitKV(_Renamed):
    """Attends over splits of a long past, for the `Attention` that merges them. It is idle while the past is short.

    Item (row * split.most + k) * split_items + n takes one split, for the n-th set of `item_heads` query heads. Up to
    `bundle` rows of one sequence share one read of its past. They pool their items, so their past has `split.most`
    splits for each of them, and each item serves them all. For each head, and then each of those rows, an item writes a
    partial: the top score, the sum of the weights and the weighted values, each with a stamp.
    """

    label: str
    query: Expr
    shape: Heads
    cache: str
    output: str
    windows: tuple[int, ...]
    together: int
    step_rows: int
    split: Split
    bundle: int = 1
    layers: tuple[int, ...] = ()
    kv_head_items: int = 1  # among which a KV head's query heads are divided, for each split

    def shape_in(self, layer: int) -> Heads:
        return replace(self.shape, window=self.windows[layer]) if self.windows else self.shape

    @property
    def split_items(self) -> int:
        return self.shape.kv_heads * self.kv_head_items

    @property
    def item_heads(self) -> int:
        return self.shape.heads // self.split_items

    @property
    def item_words(self) -> int:
        return self.item_heads * self.bundle * 2 * (self.shape.head_size + 2)


@dataclass(frozen=True)
class Convolution:
    """output[i] is the sum over k of `weights(i * taps + k)` times the `input(i)` of `taps - 1 - k` positions ago."""

    label: str
    input: Expr
    weights: Expr
    channels: int
    taps: int
    output: str
    offsets: tuple[int, ...]  # for each pass, where its inputs lie in the sequence's recurrent state, in words


@dataclass(frozen=True)
class Recurrence:
    """The delta rule, for a range of *tiles*: up to TILE_COLUMNS of a head's values, which depend on no others."""

    label: str
    query: Expr
    key: Expr
    value: Expr
    decay: Expr  # its logarithm
    rate: Expr
    shape: Delta
    output: str
    offsets: tuple[int, ...]  # as a convolution's

    @property
    def head_tiles(self) -> int:
        return -(-self.shape.value_size // TILE_COLUMNS)

    def first_column(self, tile: int) -> int:
        """Among those of all the heads."""
        return tile // self.head_tiles * self.shape.value_size + tile % self.head_tiles * TILE_COLUMNS


@dataclass(frozen=True)
class Map:
    """output[i] is the sum of `term` over [i * width, (i + 1) * width), and with an `exchange` over the ranks too."""

    label: str
    term: Expr
    size: int
    width: int
    output: str
    exports: tuple[int, ...] = ()  # as a product's
    exchange: Exchange | None = None


@dataclass(frozen=True)
class Route:
    """The output is the `count` largest of `size` scores, or of their softmax, and then their places as floats."""

    label: str
    score: Expr
    size: int
    count: int
    softmax: bool
    output: str
    value: Expr | None = None  # if given, its elements at those places stand for the scores


@dataclass(frozen=True)
class Sample(_Renamed):
    """Draws a token for each of a range of the step's rows. Row r's pick goes to words 2r and 2r + 1 of the output."""

    label: str
    ordinals: str
    picks: str
    step_rows: int
    output: str


@dataclass(frozen=True)
class Choose:
    """Takes the sampler's pick or the head's best, tests for the end, and lays out the next step's rows.

    With an `exchange`, all ranks take the first one's token, and end if any of them does.
    """

    label: str
    picks: str
    exchange: Exchange | None = None


Recurrent = Convolution | Recurrence
Op = Product | Attention | SplitKV | Convolution | Recurrence | Map | Route | Sample | Choose
Work = Product | Attention | Convolution | Recurrence | Map | Route  # the ops that compute the model


def unhandled(op: Never) -> Never:
    """Ends every `match` over the kinds of op, so that a forgotten kind is a type error there."""
    raise AssertionError(f"{type(op).__name__} is not handled")


def formulas(op: Op) -> dict[str, Expr]:
    """An op's expressions, by field name."""
    match op:
        case Product():
            return {"input": op.input, "result": op.result}
        case Attention():
            return {"query": op.query, "key": op.key, "value": op.value} | ({"sink": op.sink} if op.sink else {})
        case Convolution():
            return {"input": op.input, "weights": op.weights}
        case Recurrence():
            return {"query": op.query, "key": op.key, "value": op.value, "decay": op.decay, "rate": op.rate}
        case SplitKV():
            return {"query": op.query}
        case Map():
            return {"term": op.term}
        case Route():
            return {"score": op.score} | ({"value": op.value} if op.value else {})
        case Sample() | Choose():
            return {}
        case _:
            unhandled(op)


def exchange_of(op: Op) -> Exchange | None:
    return op.exchange if isinstance(op, Product | Map | Choose) else None


def cache_layer(op: Attention | SplitKV, layer: int) -> int:
    return op.layers[layer] if op.layers else layer


def operands(op: Op) -> list[Load]:
    return loads(*formulas(op).values())


def buffers_read(op: Op) -> list[str]:
    route = [op.experts.route] if isinstance(op, Product) and op.experts else []
    partials = [op.partials] if isinstance(op, Attention) and op.partials is not None else []
    return list(dict.fromkeys([load.name for load in operands(op) if load.space == "buffer"] + route + partials))


def extent(op: Op) -> int:
    """How many matrix rows, heads, items, tiles, elements or rows of the step the op's tasks share."""
    match op:
        case Product():
            return op.rows
        case Attention():
            return op.shape.heads
        case SplitKV():
            return op.split.most * op.step_rows * op.split_items
        case Convolution():
            return op.channels
        case Recurrence():
            return op.shape.heads * op.head_tiles
        case Map():
            return op.size
        case Route():
            return 1
        case Sample():
            return op.step_rows
        case Choose():
            return 0
        case _:
            unhandled(op)
