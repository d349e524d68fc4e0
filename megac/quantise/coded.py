"""A quantised matrix as a tensor. Any torch op that reads it gets its dequantised values."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.nn.functional import pad
from torch.utils._pytree import tree_map_only

from megac.errors import InputError
from megac.ir import block
from megac.ir.graph import Axis, Format

_PIECE = 1 << 24  # numbers that are converted at a time, which bounds the memory that this takes
_UNCHANGEABLE = "A quantised weight cannot be changed. Change the original model, and compile it again."

aten = torch.ops.aten


@dataclass(frozen=True)
class Use:
    """How the model multiplies by a parameter, which decides how it is stored."""

    transposed: bool = False  # it is [in, out]
    stack: Axis | None = None

    def stored_shape(self, shape: tuple[int, ...], format: Format) -> tuple[int, ...]:
        """[experts, out, in] or [out, in], padded so that no copy straddles two experts."""
        rows, columns = shape[:-3:-1] if self.transposed else shape[-2:]
        rows += -rows % (format.depth * block.UNIT_ROWS) * bool(self.stack)
        step = block.STRIP_BYTES if self.stack == "columns" else block.ROW_ALIGNMENT
        return *shape[:-2], rows, columns + -columns % step


class Coded(torch.Tensor):
    """With experts one below another, `codes` is uint8 [units, 8, columns], and `scales` int32 [units, groups, rows].

    A unit has 8 rows. In int4 it has 16, and the high nibbles are the last 8. A scale is an fp32, whose low byte is
    the zero point if the format has those. Groups are padded to whole strips.
    """

    codes: torch.Tensor
    scales: torch.Tensor
    format: Format
    use: Use

    def __new__(
        cls, codes: torch.Tensor, scales: torch.Tensor, format: Format, use: Use, shape: Any, dtype: torch.dtype
    ) -> "Coded":
        with torch.inference_mode(False):
            made = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=codes.device)
        made.codes, made.scales, made.format, made.use = codes, scales, format, use
        return made

    @staticmethod
    def empty(format: Format, use: Use, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> "Coded":
        *experts, rows, columns = use.stored_shape(shape, format)
        unit = format.depth * block.UNIT_ROWS
        units = -(-rows // unit) * (experts[0] if experts else 1)
        groups = -(-columns // block.STRIP_BYTES) * block.STRIP_BYTES // format.group if format.group else 1
        with torch.inference_mode(False):
            codes = torch.zeros(units, block.UNIT_ROWS, columns, dtype=torch.uint8, device=device)
            return Coded(codes, codes.new_zeros(units, groups, unit, dtype=torch.int32), format, use, shape, dtype)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Coded({self.format}, shape={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"

    def __setitem__(self, *_: Any) -> None:
        raise InputError(_UNCHANGEABLE)

    def __setattr__(self, name: str, value: Any) -> None:
        """torch's own `data = ...` would take only the shape, dtype and device."""
        if name == "data":
            if not isinstance(value, Coded):
                raise InputError(_UNCHANGEABLE)
            self.codes, self.scales, self.format, self.use = value.codes, value.scales, value.format, value.use
        super().__setattr__(name, value)

    def stored(self) -> "Coded":
        """The same storage as the kernel takes it: padded, and not transposed."""
        shape = self.use.stored_shape(tuple(self.shape), self.format)
        return Coded(self.codes, self.scales, self.format, replace(self.use, transposed=False), shape, self.dtype)

    def write(
        self, expert: int, first: int, codes: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor | None
    ) -> None:
        """Rows from `first`, which starts a unit: unsigned codes [rows, columns], and the others [rows, groups]."""
        unit, (rows, columns) = self.scales.shape[2], codes.shape
        start = expert * len(self.codes) // (len(self) if self.dim() == 3 else 1) + first // unit
        units = slice(start, start - (-rows // unit))
        codes = pad(codes, (0, 0, 0, -rows % unit)).view(-1, self.format.depth, block.UNIT_ROWS, columns)
        self.codes[units, :, :columns] = codes[:, 0] | codes[:, 1] << 4 if self.format.depth == 2 else codes[:, 0]
        words = scales.float().contiguous().view(torch.int32) | (0 if zeros is None else zeros.int())
        self.scales[units, : words.shape[1]] = pad(words, (0, 0, 0, -rows % unit)).view(-1, unit, words.shape[1]).mT

    def rows(self, start: int, stop: int, dtype: torch.dtype) -> torch.Tensor:
        """Of the stored form, with experts one below another."""
        unit, columns = self.scales.shape[2], self.codes.shape[2]
        first, end, step = start // unit, -(-stop // unit), max(1, _PIECE // (unit * columns))
        values = self.codes.new_empty((end - first) * unit, columns, dtype=dtype)
        for at in range(first, end, step):
            values[(at - first) * unit :][: step * unit] = self._units(slice(at, min(at + step, end)))
        return values[start - first * unit : stop - first * unit]

    def _units(self, units: slice) -> torch.Tensor:
        codes, words, format = self.codes[units], self.scales[units].mT.flatten(0, 1), self.format
        codes = (torch.cat([codes & 15, codes >> 4], 1) if format.depth == 2 else codes).flatten(0, 1)
        groups = pad(codes, (0, words.shape[1] * format.group - codes.shape[1])) if format.group else codes
        groups, words = groups.unflatten(1, (words.shape[1], -1)), words[..., None]
        if format.codes == "fp8":
            numbers = groups.view(torch.float8_e4m3fn).float()
        else:
            numbers = groups.float().sub_(words & 255 if format.zeros else 128 if format.depth == 1 else 8)
        scales = (words & ~255 if format.zeros else words.contiguous()).view(torch.float32)
        return numbers.mul_(scales).flatten(1)[:, : codes.shape[1]]

    def dense(self, dtype: torch.dtype | None = None) -> torch.Tensor:
        """In fp32 the values are exact."""
        shape = self.use.stored_shape(tuple(self.shape), self.format)
        values = self.rows(0, shape[-2] * (shape[0] if len(shape) == 3 else 1), dtype or self.dtype).view(shape)
        return (values.mT if self.use.transposed else values)[..., : self.shape[-2], : self.shape[-1]].contiguous()

    def _with(self, convert: Any, dtype: torch.dtype | None = None, shape: Any = None) -> "Coded":
        parts = convert(self.codes), convert(self.scales)
        return Coded(*parts, self.format, self.use, shape or self.shape, dtype or self.dtype)

    # torch moves a module's parameters by swapping those that have these two.
    def __tensor_flatten__(self) -> tuple[list[str], tuple]:
        return ["codes", "scales"], (self.format, self.use, self.dtype)

    @staticmethod
    def __tensor_unflatten__(parts: dict, context: tuple, shape: Any, _: Any) -> "Coded":
        return Coded(parts["codes"], parts["scales"], context[0], context[1], shape, context[2])

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, _: Any, args: tuple = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs = args[0], kwargs or {}
        if func in (aten.detach.default, aten.alias.default):
            return first._with(lambda part: part)
        if func.overloadpacket is aten.to:  # in inference mode it comes whole
            return func.decompose(*args, **kwargs)
        if func is aten.clone.default:
            return first._with(torch.clone)
        if func is aten._to_copy.default and kwargs.get("dtype", first.dtype).is_floating_point:
            return first._with(lambda part: part.to(kwargs.get("device")), kwargs.get("dtype"))
        if func is aten.select.int and first.dim() == 3 and args[1] == 0:  # one expert
            return first._with(lambda part: part.unflatten(0, (len(first), -1))[args[2]], shape=first.shape[1:]).dense()
        if func._schema.is_mutable and isinstance(kwargs.get("out", first), Coded):
            raise InputError(_UNCHANGEABLE)
        with torch.inference_mode(False):  # a view of a parameter may not be an inference tensor
            args, kwargs = tree_map_only(Coded, Coded.dense, (args, kwargs))
        return func(*args, **kwargs)


def tensors_of(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The memory behind a weight."""
    return [tensor.codes, tensor.scales] if isinstance(tensor, Coded) else [tensor]
