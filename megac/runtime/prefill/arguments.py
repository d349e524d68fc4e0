"""The arguments of the prefill's kernels."""

from typing import Any

import torch

from megac.codegen.arguments import DenseLaunch, MultiplyLaunch, formula_launch
from megac.codegen.prefill import ADD_SPLITS_NAME, BLOCK_UNITS, MULTIPLY_NAME, MULTIPLY_THREADS, Multiplier
from megac.ir import block
from megac.quantise.coded import Coded

_LEAST_SPLIT = 2  # records


def dense_argument(matrix: Coded, room: torch.Tensor) -> tuple[Any, torch.Tensor]:
    """The kernel fills whole units of rows in `room`. The stored form's values, which are returned, are the first."""
    if len(room) < matrix.padded_size:
        raise AssertionError("there is too little room for a dequantised matrix")
    pointers = (tensor.data_ptr() for tensor in (matrix.codes, matrix.scales, room))
    if matrix.format.lossless:
        groups = matrix.codes.shape[1]
        pieces = len(matrix.codes) * groups * block.UNIT_ROWS * block.RECORD_COLUMNS // 16
    else:
        groups, pieces = matrix.scales.shape[1], matrix.codes.numel() // 16
    return DenseLaunch(*pointers, matrix.shape[-1], groups, pieces), room[: matrix.numel()].view(matrix.shape)


def multiply_launches(
    kernel: Multiplier, sms: int, matrix: Coded, first: int, x: torch.Tensor, y: torch.Tensor, room: torch.Tensor
) -> tuple[Any, dict[str, int]]:
    """The argument, and each kernel's blocks. Where the rows would leave SMs idle, those take splits of the columns."""
    (tokens, rows), records = y.shape, matrix.codes[first // block.UNIT_ROWS :]
    tiles = -(-rows // (BLOCK_UNITS * block.UNIT_ROWS)) * -(-tokens // kernel.tokens)
    splits = max(1, min(sms // tiles, records.shape[1] // _LEAST_SPLIT, room.nbytes // (4 * y.numel())))
    pointers = (tensor.data_ptr() for tensor in (records, matrix.scales, x, y, room))
    blocks = {MULTIPLY_NAME: tiles * splits}
    if splits > 1:
        blocks[ADD_SPLITS_NAME] = -(-y.numel() // MULTIPLY_THREADS)
    return MultiplyLaunch(*pointers, tokens, rows, x.shape[1], splits), blocks


def formula_argument(inputs: list[torch.Tensor], output: torch.Tensor) -> Any:
    return formula_launch(len(inputs))(tuple(x.data_ptr() for x in inputs), output.data_ptr())
