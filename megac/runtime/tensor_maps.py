"""Matrices and KV caches as the kernel's copies see them."""

import struct
from dataclasses import dataclass

import torch

from megac.codegen.layout import box_strips
from megac.ir import block
from megac.quantise.coded import tensors_of


@dataclass(frozen=True)
class TensorMap:
    """A matrix as the copy engine sees it, innermost side first. Boxes land with the 128-byte swizzle."""

    address: int
    item_bytes: int
    sides: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes, of all sides but the first
    box: tuple[int, ...]

    def plain(self) -> bytes:
        """For a kernel without bulk copies, as copies.cuh reads it."""
        sides, strides = (*self.sides, 1)[:3], (*self.strides, 0)
        return struct.pack("2Q4I96x", self.address, strides[1], *sides, strides[0])


def tensor_map(matrix: torch.Tensor) -> TensorMap:
    """Experts lie one below another."""
    shape, format, matrix = matrix.shape, getattr(matrix, "format", None), tensors_of(matrix)[0]
    columns, item = matrix.shape[-1], matrix.element_size()
    rows = matrix.numel() // columns
    strip = block.STRIP_BYTES // item
    if columns % strip:
        return TensorMap(matrix.data_ptr(), item, (columns, rows), (columns * item,), (strip, block.UNIT_ROWS))
    sides, box = (strip, rows, columns // strip), (strip, block.UNIT_ROWS, box_strips(shape, item, format))
    return TensorMap(matrix.data_ptr(), item, sides, (columns * item, block.STRIP_BYTES), box)


def packed_map(copy: torch.Tensor) -> TensorMap:
    """The copy is [units, strips, rows, columns], and its map runs through all the strips."""
    units, strips, rows, columns = copy.shape
    strides, box = (block.STRIP_BYTES, rows * block.STRIP_BYTES), (columns, rows, min(block.WARPS, strips))
    return TensorMap(copy.data_ptr(), copy.element_size(), (columns, rows, units * strips), strides, box)


def cache_map(cache: torch.Tensor) -> TensorMap:
    """Each head's keys or values are a plane, so that a box that starts before position 0 gets zeros."""
    layers, sides, heads, capacity, size = cache.shape
    item = cache.element_size()
    strides, box = (size * item, capacity * size * item), (block.STRIP_BYTES // item, block.KV_ROWS, 1)
    return TensorMap(cache.data_ptr(), item, (size, capacity, layers * sides * heads), strides, box)
