"""From a checkpoint's quantised matrices to `Coded` ones, or to plain ones where the kernel takes no codes."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from megac.errors import InputError, UnsupportedModelError
from megac.models.load.matrix import Files, Matrix
from megac.models.load.methods.base import Fields, Method, Module, Scheme
from megac.quantise.coded import MXFP4, Coded, Use, check_one_order


def fill(coded: Coded, method: Method, scheme: Scheme, experts: list[list[Matrix]]) -> Coded:
    """Each expert, or the one matrix, is made of the rows of one or more of the checkpoint's."""
    for expert, matrices in enumerate(experts):
        if (groups := _groups(method, scheme, matrices)) is not None:
            coded.sort_by(groups, expert)
        codes, scales, zeros = zip(*(_fields(method, matrix, scheme) for matrix in matrices), strict=True)
        coded.write(expert, 0, torch.cat(codes), torch.cat(scales), torch.cat(zeros) if scheme.format.zeros else None)
    return coded


def is_ordered(method: Method, scheme: Scheme, experts: list[list[Matrix]]) -> bool:
    return any(_groups(method, scheme, matrices) is not None for matrices in experts)


def _groups(method: Method, scheme: Scheme, matrices: list[Matrix]) -> torch.Tensor | None:
    """As `Method.order`, for matrices that share an input."""
    first, *others = (method.order(matrix, scheme) for matrix in matrices)
    for other in others:
        check_one_order(first, other, " and ".join(matrix.key for matrix in matrices))
    return first


def _fields(method: Method, matrix: Matrix, scheme: Scheme) -> Fields:
    """With a scale and a zero point for each row and each of the kernel's groups."""
    (codes, scales, zeros), format = method.read(matrix, scheme), scheme.format
    scales = scales if format == MXFP4 else scales.float()
    if not scales.isfinite().all() or (format.codes == "fp8" and (codes & 127 == 127).any()):
        raise InputError(f"The checkpoint's {matrix.key} holds NaN or infinity. Fetch or quantise it again.")
    if format.zeros and (scales.view(torch.int32) & 255).any():
        raise UnsupportedModelError(
            f"{matrix.key} has zero points beside fp32 scales. megac takes those with 16-bit scales."
        )

    def spread(values: torch.Tensor) -> torch.Tensor:
        values = values[torch.arange(matrix.rows, device=values.device) // (scheme.rows or matrix.rows)]
        if not format.group:
            return values
        return values[:, torch.arange(0, matrix.columns, format.group, device=values.device) // scheme.columns]

    return Fields(codes, spread(scales), None if zeros is None else spread(zeros))


def dequantised(
    method: Method, scheme: Scheme, experts: list[list[Matrix]], use: Use, shape: tuple[int, ...], dtype: torch.dtype
) -> torch.Tensor:
    """The values are exact in fp32, and are rounded once to `dtype`."""
    format = replace(scheme.format, ordered=is_ordered(method, scheme, experts))
    return fill(Coded.empty(format, use, shape, dtype, experts[0][0].files.device), method, scheme, experts).dense()


def all_dequantised(method: Method, tensors: Mapping[str, torch.Tensor], dtype: torch.dtype) -> dict[str, torch.Tensor]:
    """The tensors that an unquantised checkpoint would have in place of these."""
    files, made = Files(tensors, method.name, torch.device("cpu")), {}
    for key in sorted({method.weight_of(key) for key in tensors}):
        if method.holds(files, key) and (scheme := method.scheme(Module((key.rpartition(".")[0],)))):
            *stack, rows, columns = shape = method.shape(files, key, scheme)
            count = stack[0] if stack else 0
            experts = [[Matrix(files, key, rows, columns, False, expert, count)] for expert in range(count or 1)]
            made[key] = dequantised(method, scheme, experts, Use(stack="rows" if stack else None), shape, dtype)
    return {key: tensor for key, tensor in tensors.items() if key in files.unused} | made
