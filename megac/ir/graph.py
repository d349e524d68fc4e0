"""The op graph: one decode step as operations on flat fp32 vectors.

Nodes are in topological order and name their arguments by place. The last node is the logits.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from megac.ir.index import Index, Ints

DType = Literal["bfloat16", "float16", "float32"]
Codes = Literal["int8", "int4", "fp8", "mxfp4", "lossless"]
Axis = Literal["rows", "columns"]
# A drafter reads hidden states as a table: the target's at the row's position, or its own at the position before.
States = Literal["target", "own"]
STATE_TABLES: dict[str, States] = {"target states": "target", "own states": "own"}
GIVEN_EMBEDDINGS = "given embeddings"  # the table in which a prefill finds a prompt's `inputs_embeds`
CONSTANT = ":constant"  # in the name of a weight that a trace has worked out, from buffers or for each token
ITEM_BYTES: dict[str, int] = {"bfloat16": 2, "float16": 2, "float32": 4}

# The elementwise primitives, with their arities. The tracer spells every other function in these.
# A comparison gives 1 or 0, and `where` takes any number but 0 for true.
FUNCTIONS = {
    **dict.fromkeys(("neg", "abs", "exp", "expm1", "log", "log1p", "sqrt", "rsqrt", "tanh", "erf"), 1),
    **dict.fromkeys(("add", "sub", "mul", "div", "maximum", "minimum", "gt", "eq"), 2),
    "where": 3,
}


@dataclass(frozen=True)
class Constant:
    """The same number at every place."""

    value: float


@dataclass(frozen=True)
class Source:
    """A whole parameter, the current token's row of one, or the current position's row of a table."""

    space: Literal["weight", "embedding", "table"]
    name: str


@dataclass(frozen=True)
class Rows:
    """The rows of a parameter that the argument's elements name, one after another."""

    weight: str


@dataclass(frozen=True)
class Elementwise:
    function: str


@dataclass(frozen=True)
class View:
    """Element i is the argument's element `index(i)`."""

    index: Index


@dataclass(frozen=True)
class Join:
    """Element i comes from the first argument where `index(i) < bound`, else from the second."""

    index: Index
    bound: int


@dataclass(frozen=True)
class Sum:
    """Sums each run of `width` elements. If it is `reduced`, the ranks then add up their sums."""

    width: int
    reduced: bool = False


@dataclass(frozen=True)
class MatVec:
    """Rows of a row-major [out, in] parameter, from `first_row`, times the first argument.

    With `stack`, the parameter is [experts, out, in] and the second argument is a `Top`. The matrix is
    then the experts that it names, one after another along that axis. With several `blocks`, the rows and the argument
    are each cut into that many, and a block of rows multiplies its own block of the argument.
    If it is `reduced`, the ranks then add up their results.
    """

    weight: str
    first_row: int = 0
    stack: Axis | None = None
    blocks: int = 1
    reduced: bool = False


@dataclass(frozen=True)
class Top:
    """The argument's `count` largest elements, or those of its softmax, and then their places. The first wins a tie.

    With a second argument, that one's elements at those places stand for the largest.
    """

    count: int
    softmax: bool


@dataclass(frozen=True)
class Heads:
    """Attention of (query, key, value) over a cache of its own.

    A fourth argument has each head's *sink*: a score that joins the softmax and has no value.
    """

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int  # counts the current token; 0 for none
    softcap: float  # 0 for none
    padding: int = 0  # zeros that end each head, and count in its size
    causal: bool = True  # else a row attends to the later rows of its run too
    latent: int = 0  # if not 0, the keys serve as the values too, of which the model uses this many elements
    value_padding: int = 0  # further zeros that end each value

    def past(self, position: int) -> int:
        """How many earlier positions the token at `position` attends to."""
        return min(position, self.window - 1) if self.window else position


@dataclass(frozen=True)
class Conv:
    """A causal convolution along the sequence, of (channels, their taps). A channel's last tap is the token's."""

    taps: int


@dataclass(frozen=True)
class Delta:
    """The gated delta rule, of (query, key, value, logarithm of the decay, rate). Each head keeps a matrix S:

        S = decay S;  u = rate (value - S key);  S = S + u keyᵀ;  the result is S query

    Without `corrects`, u = rate value, which is Mamba-2. Neighbouring heads share one of `groups` queries and keys.
    """

    heads: int
    groups: int
    key_size: int
    value_size: int
    corrects: bool


Operation = Constant | Source | Rows | Elementwise | View | Join | Sum | MatVec | Top | Heads | Conv | Delta


@dataclass(frozen=True)
class Node:
    operation: Operation
    args: tuple[int, ...]
    size: int
    module: str  # where in the model it came from


def weights_read(nodes: Iterable[Node]) -> list[str]:
    """The parameters that these nodes name, in their order."""
    found = []
    for node in nodes:
        match node.operation:
            case MatVec(name) | Rows(name) | Source("weight" | "embedding", name):
                found.append(name)
    return found


@dataclass(frozen=True)
class Format:
    """How a matrix is coded: a weight is its code, less the zero point, times its group's scale.

    Lossless codes have neither, and give a bf16's own bits.
    """

    codes: Codes
    group: int  # columns; 0 for the whole row
    zeros: bool  # whether each group has a zero point of its own
    ordered: bool = False  # whether the groups' columns lie scattered over the input: GPTQ's activation order

    @property
    def lossless(self) -> bool:
        return self.codes == "lossless"

    @property
    def depth(self) -> int:
        """The rows that share a byte."""
        return 2 if self.codes in ("int4", "mxfp4") else 1

    @property
    def zero_code(self) -> int:
        """The code for 0, where the groups have no zero points of their own."""
        return {"int8": 128, "int4": 8}.get(self.codes, 0)

    @property
    def word_columns(self) -> int:
        """The columns whose scales fill 32 bits, or 0 for a row's. An MXFP4 scale is one byte."""
        return self.group * (4 if self.codes == "mxfp4" else 1)

    @property
    def addresses(self) -> int:
        """How many of a matrix's tensors the kernel finds by address, and not through a tensor map."""
        return 2 if self.lossless or self.ordered else 1


@dataclass(frozen=True)
class Parameter:
    shape: tuple[int, ...]
    dtype: DType  # of a quantised one: the model's, in which a prefill multiplies
    format: Format | None = None


@dataclass(frozen=True)
class Copy:
    """A matrix that the kernel cannot read as it is stored: it is transposed if need be, and padded with zeros.

    With `part`, which is (blocks, first, stop), its rows are cut into blocks, of which each keeps that range.
    Each block is then transposed and padded by itself.
    """

    tensor: str
    transposed: bool
    part: tuple[int, int, int] | None = None


@dataclass(frozen=True, eq=False)
class Share:
    """Each rank's part of a parameter: these `places`, which are [ranks, count].

    Where the ranks add up their results, a column must count once. So a rank's first `repeated` ones, which the rank
    before it has too, are zeros.
    """

    parameter: str
    side: Axis | Literal["elements"]
    places: Ints
    repeated: tuple[int, ...] = ()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Share) and all(map(np.array_equal, vars(self).values(), vars(other).values()))


@dataclass(frozen=True)
class Graph:
    nodes: tuple[Node, ...]
    parameters: dict[str, Parameter]
    tables: dict[str, int]  # the width of each
    copies: dict[str, Copy] = field(default_factory=dict)  # the parameters that are not the model's own tensors
    exports: tuple[int, ...] = ()  # the nodes whose values, one after another, are kept as each position's states
    ranks: int = 1  # that each run this graph, on their own shares of the weights
    vocabulary: int = 0  # if the last node has only a rank's share of the logits: how many all of them have
