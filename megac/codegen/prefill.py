"""Render one formula of the prefill as a kernel that evaluates it for many tokens."""

from dataclasses import dataclass

from megac.codegen.arguments import DenseLaunch, formula_launch
from megac.codegen.formula import Body, Operand, body, in_aligned_runs, index_text, looked_up
from megac.codegen.layout import weight_type
from megac.codegen.source import fill
from megac.ir.expr import Expr, Load, loads, totals
from megac.ir.graph import DType, Format, Parameter

DENSE_NAME = "megac_dense"
KERNEL_NAME = "megac_formula"
THREADS = 256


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
    coded = weight_type(Parameter((), dtype, format))
    return fill("prefill/dense.cu.j2", coded=coded, dtype=dtype, threads=THREADS, argument=DenseLaunch.declaration)
