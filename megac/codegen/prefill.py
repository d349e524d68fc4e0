"""Render the prefill's kernels: one for each formula, and those that take coded matrices."""

from dataclasses import dataclass

from megac.codegen.arguments import DenseLaunch, MultiplyLaunch, formula_launch
from megac.codegen.formula import Body, Operand, body, in_aligned_runs, index_text, looked_up
from megac.codegen.layout import weight_type
from megac.codegen.source import fill
from megac.ir import block
from megac.ir.expr import Expr, Load, loads, totals
from megac.ir.graph import DType, Format, Parameter
from megac.ir.target import Target

DENSE_NAME = "megac_dense"
KERNEL_NAME = "megac_formula"
MULTIPLY_NAME, ADD_SPLITS_NAME = "megac_multiply", "megac_add_splits"
THREADS = 256
BLOCK_UNITS = 16  # of a lossless matrix, that one block multiplies
MULTIPLY_THREADS = 384

_MOST_STAGED = 192 << 10  # bytes. The L1 cache gets the rest of the SM's memory, and copies are slower with less of it.
_GEOMETRY = {"THREADS": THREADS} | {
    name: getattr(block, name) for name in ("UNIT_ROWS", "STRIP_BYTES", "RECORD_COLUMNS", "RECORD_BYTES")
}


@dataclass(frozen=True)
class Elementwise:
    """An expression whose loads are named "0", "1", ... after its operands. Its totals run over `columns`."""

    expr: Expr
    size: int
    columns: int
    operands: tuple[tuple[str, int], ...]  # each one's dtype, and its elements a token: 0 if all tokens share it
    output: str  # a dtype
    stride: int  # elements from one token's output to the next: a multiple of `size`

    @property
    def shared_bytes(self) -> int:
        return 4 * THREADS // 32 * len(totals(self.expr))


@dataclass(frozen=True)
class _Formula:
    size: int
    count: int  # elements that a thread takes at a time
    operands: list[Operand]
    body: Body


def render(work: Elementwise) -> str:
    sums = totals(work.expr)

    def formula(expr: Expr, size: int, aligned: bool) -> _Formula:
        count = 4 if aligned else 1
        names = {load: f"a{k}" for k, load in enumerate(loads(expr, into_totals=False))}
        return _Formula(
            size,
            count,
            [_operand(work, name, load, size, count) for load, name in names.items()],
            body(expr, names, sums),
        )

    formulas = [formula(total.args[0], work.columns, work.columns % 4 == 0) for total in sums]
    formulas.append(formula(work.expr, work.size, work.size % 4 == 0))
    constants, argument = {"THREADS": THREADS, "STRIDE": work.stride}, formula_launch(len(work.operands)).declaration
    return fill("prefill/formula.cu.j2", constants=constants, argument=argument, output=work.output, formulas=formulas)


def _operand(work: Elementwise, name: str, load: Load, size: int, count: int) -> Operand:
    number = int(load.name)
    dtype, width = work.operands[number]
    run = count > 1 and width % count == 0 and in_aligned_runs(load.index, size, count)
    row = f"(const {dtype}::Bits*)launch.operands[{number}] + (u64)block_index() * {width}"
    kind = f"{'AnyRow' if load in looked_up(work.expr) else 'Fixed'}<{dtype}, {count}, {str(run).lower()}>"
    return Operand(name, kind, True, row, index_text(load.index), "")


def render_dense(format: Format, dtype: DType) -> str:
    """The kernel that dequantises a matrix."""
    if format.lossless:
        return fill("prefill/unpack.cu.j2", constants=_GEOMETRY, dtype=dtype, argument=DenseLaunch.declaration)
    coded = weight_type(Parameter((), dtype, format))
    return fill("prefill/dense.cu.j2", coded=coded, dtype=dtype, threads=THREADS, argument=DenseLaunch.declaration)


@dataclass(frozen=True)
class Multiplier:
    """A kernel that multiplies by a lossless matrix, for so many tokens a block."""

    tokens: int
    stages: int
    bulk_copies: bool

    @staticmethod
    def fitting(tokens: int, target: Target) -> "Multiplier":
        """The smallest that takes all the tokens in one block, or else the largest that has room for two stages."""
        sizes = [size for size in (16, 32, 64, 128) if 2 * _stage_bytes(size) <= target.shared_bytes]
        size = next((size for size in sizes if size >= tokens), sizes[-1])
        stages = min(4, min(target.shared_bytes, _MOST_STAGED) // _stage_bytes(size))
        return Multiplier(size, stages, target.bulk_copies)

    @property
    def shared_bytes(self) -> int:
        return self.stages * _stage_bytes(self.tokens)

    def render(self) -> str:
        own = {
            "THREADS": MULTIPLY_THREADS,
            "BLOCK_UNITS": BLOCK_UNITS,
            "TOKENS": self.tokens,
            "STAGES": self.stages,
            "SHARED_BYTES": self.shared_bytes,
        }
        argument = MultiplyLaunch.declaration
        return fill(
            "prefill/multiply.cu.j2", constants=_GEOMETRY | own, bulk_copies=self.bulk_copies, argument=argument
        )


def _stage_bytes(tokens: int) -> int:
    return BLOCK_UNITS * block.RECORD_BYTES + 2 * tokens * block.RECORD_COLUMNS + 128
