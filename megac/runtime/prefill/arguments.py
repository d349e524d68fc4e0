"""The arguments of the prefill's kernels."""

from typing import Any

import torch

from megac.codegen.arguments import DenseLaunch, formula_launch
from megac.quantise.coded import Coded


def dense_argument(matrix: Coded, room: torch.Tensor) -> tuple[Any, torch.Tensor]:
    """The kernel fills whole units of rows in `room`. The stored form's values, which are returned, are the first."""
    if len(room) < matrix.format.depth * matrix.codes.numel():
        raise AssertionError("there is too little room for a dequantised matrix")
    pointers = (tensor.data_ptr() for tensor in (matrix.codes, matrix.scales, room))
    argument = DenseLaunch(*pointers, matrix.codes.shape[2], matrix.scales.shape[1], matrix.codes.numel() // 16)
    return argument, room[: matrix.numel()].view(matrix.shape)


def formula_argument(inputs: list[torch.Tensor], output: torch.Tensor) -> Any:
    return formula_launch(len(inputs))(tuple(x.data_ptr() for x in inputs), output.data_ptr())
