"""Products with a model's matrices, in the forms that the kernel can read."""

from dataclasses import replace

import torch

from megac.ir import block
from megac.ir.graph import Axis, Copy, MatVec, Top
from megac.models.trace.builder import Builder, CannotLower, Value
from megac.quantise.coded import Coded, Use


class Matrices:
    def __init__(self, builder: Builder, tensors: dict[str, torch.Tensor]) -> None:
        self.builder, self.tensors = builder, tensors
        self.copies: dict[str, tuple[Copy, tuple[int, ...]]] = {}  # with their shapes

    def multiply(self, x: Value, name: str, transposed: bool) -> Value:
        """`x` is [1, in]. The parameter is [out, in], or the reverse if `transposed`."""
        rows, columns = self._sides(name, transposed)
        weight, _, wide = self._readable(name, Use(transposed), rows, self._whole(columns, name, block.ROW_ALIGNMENT))
        return self.builder.value(MatVec(weight), (self.builder.flat(x.padded(wide)),), (1, rows))

    def multiply_experts(self, x: Value, name: str, chosen: Value, transposed: bool) -> Value:
        """As megac::experts. No copy of the ring's may straddle two experts, so each is whole units or strips."""
        count, (rows, columns) = chosen.ids.numel(), self._sides(name, transposed)
        top = self.builder.nodes[chosen.node].operation
        if not isinstance(top, Top) or chosen.ids.tolist() != [list(range(top.count, 2 * top.count))]:
            raise CannotLower("with experts that are not the indices of one top-k")
        if self.builder.nodes[self.builder.nodes[chosen.node].args[0]].size > len(self.tensors[name]):
            raise CannotLower("with a router that can choose experts that are not there")
        axis: Axis = "rows" if x.ids.dim() == 2 else "columns"
        tall = rows + -rows % block.UNIT_ROWS * (axis == "rows")
        wide = self._whole(columns, name, block.ROW_ALIGNMENT if axis == "rows" else block.STRIP_BYTES)
        weight, tall, wide = self._readable(name, Use(transposed, axis), tall, wide)
        product = MatVec(weight, stack=axis)
        args, shape = (
            (self.builder.flat(x.padded(wide)), chosen.node),
            (1, count, tall) if axis == "rows" else (1, tall),
        )
        whole = self.builder.value(product, args, shape)
        return whole.moved(whole.ids[..., :rows])

    def multiply_blocks(self, x: Value, name: str, first: int, stop: int, transposed: bool) -> Value:
        """`x` is [blocks, in]. Each line takes rows `first` to `stop` of its own block of the parameter's rows."""
        (blocks, columns), tensor = x.ids.shape, self.tensors[name]
        if isinstance(tensor, Coded):
            raise CannotLower("with a quantised matrix for its latent keys and values")
        rows, wide = tensor.shape[1] if transposed else stop - first, self._whole(columns, name, block.ROW_ALIGNMENT)
        copy = f"{name}[{first}:{stop} of {blocks} blocks]{'.T' * transposed}"
        self.copies[copy] = Copy(name, transposed, (blocks, first, stop)), (blocks * rows, wide)
        return self.builder.value(MatVec(copy, blocks=blocks), (self.builder.flat(x.padded(wide)),), (blocks, rows))

    def halves(self, whole: Value, parts: list[Value]) -> list[Value]:
        """Where the parts are the halves of a product's rows, as a fused gate and up are, make each a product."""
        node = self.builder.nodes[whole.node]
        if not isinstance(node.operation, MatVec) or node.operation.blocks > 1 or len(parts) != 2:
            return parts
        count = self.builder.nodes[node.args[1]].size // 2 if node.operation.stack == "rows" else 1
        tensor = self.tensors.get(node.operation.weight)
        if node.size % (2 * count * block.UNIT_ROWS * (tensor.format.depth if isinstance(tensor, Coded) else 1)):
            return parts
        ids = torch.arange(node.size).view(count, 2, -1)
        if not all(torch.equal(part.ids.flatten(), ids[:, k].flatten()) for k, part in enumerate(parts)):
            return parts
        firsts = (node.operation.first_row + k * ids.shape[2] for k in range(2))
        shape = tuple(parts[0].ids.shape)
        return [self.builder.value(replace(node.operation, first_row=first), node.args, shape) for first in firsts]

    def _sides(self, name: str, transposed: bool) -> tuple[int, int]:
        *_, first, second = self.tensors[name].shape
        return (second, first) if transposed else (first, second)

    def _whole(self, columns: int, name: str, step_bytes: int) -> int:
        return columns + -columns % (step_bytes // self.tensors[name].element_size())

    def _readable(self, name: str, use: Use, rows: int, columns: int) -> tuple[str, int, int]:
        """The weight to multiply by, and its sides. A quantised one is stored for its use."""
        tensor = self.tensors[name]
        if isinstance(tensor, Coded):
            if tensor.use != use:
                raise CannotLower("with a matrix that was quantised for another use")
            *_, rows, columns = tensor.stored().shape
            return name, rows, columns
        shape = *tensor.shape[:-2], rows, columns
        if not use.transposed and shape == tensor.shape:
            return name, rows, columns
        copy = f"{name}{'.T' * use.transposed} as {rows}x{columns}"
        self.copies[copy] = Copy(name, use.transposed), shape
        return copy, rows, columns
