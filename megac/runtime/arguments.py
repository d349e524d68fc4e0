"""The kernels' arguments. Keep them in step with block.cuh, formula.cu.j2 and dense.cu.j2."""

from ctypes import Array, Structure, c_float, c_int, c_uint, c_uint64, c_void_p

import torch

from megac.ir import block
from megac.quantise.coded import Coded

SEEN, BANNED = 1, 2  # the bits of a token's mark
NO_DRAW = -2  # in place of a token, where the logits give no distribution to sample from


class SequenceArgument(Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("cache", "maps", "marks")),
        *((name, c_int) for name in ("capacity", "start")),
        *((name, c_uint) for name in ("token", "finished")),
    )


class SamplingArgument(Structure):
    _fields_ = (
        ("seed", c_uint64),
        *((name, c_float) for name in ("penalty", "temperature", "top_p", "min_p")),
        *((name, c_int) for name in ("top_k", "banned_steps")),
    )


class Launch(Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("arena", "addresses", "maps", "halt", "cancel", "stops", "given", "tokens")),
        *((name, c_void_p) for name in ("logits", "timeline")),
        *((name, c_int) for name in ("stop_count", "given_steps", "steps")),
        ("sampling", SamplingArgument),
        ("sequences", SequenceArgument * max(block.BATCHES)),
    )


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
