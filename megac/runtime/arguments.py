"""The arguments of the prefill's kernels, as formula.cu.j2 and dense.cu.j2 take them."""

from ctypes import Array, c_uint64

import torch

from megac.quantise.coded import Coded


def dense_argument(matrix: Coded, dtype: torch.dtype) -> tuple[Array, torch.Tensor]:
    """With the values that the kernel fills, of which the stored form's are the first."""
    (_, _, columns), (units, groups, rows) = matrix.codes.shape, matrix.scales.shape
    values = matrix.codes.new_empty(units * rows * columns, dtype=dtype)
    words = *(t.data_ptr() for t in (matrix.codes, matrix.scales, values)), columns, groups, matrix.codes.numel() // 16
    return (c_uint64 * len(words))(*words), values[: matrix.numel()].view(matrix.shape)


def formula_argument(inputs: list[torch.Tensor], output: torch.Tensor) -> Array:
    words = [x.data_ptr() for x in inputs] or [0]
    words += output.data_ptr(), *output.stride()[:2]
    return (c_uint64 * len(words))(*words)
