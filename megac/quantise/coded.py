"""A quantised matrix as a tensor. Any torch op that reads it gets its dequantised values."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import prod
from typing import Any, Self

import torch
from torch.nn.functional import pad
from torch.utils._pytree import tree_map_only

from megac.errors import InputError, UnsupportedModelError
from megac.ir import block
from megac.ir.graph import Axis, Format

MXFP4 = Format("mxfp4", 32, False)
MOST_MXFP4_SCALE = 240  # as a biased exponent. The kernel adds 14 to it.

_PIECE = 1 << 24  # numbers that are converted at a time, which bounds the memory that this takes
_UNCHANGEABLE = "A quantised weight cannot be changed. Change the original model, and compile it again."
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)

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
        step = block.STRIP_BYTES if self.stack == "columns" or format == MXFP4 else block.ROW_ALIGNMENT
        return *shape[:-2], rows, columns + -columns % step

    def units(self, shape: tuple[int, ...], format: Format) -> int:
        *experts, rows, _ = self.stored_shape(shape, format)
        return -(-rows // (format.depth * block.UNIT_ROWS)) * (experts[0] if experts else 1)


class Coded(torch.Tensor):
    """With experts one below another, `codes` is uint8 [units, 8, columns], and `scales` int32 [units, words, rows].

    A unit has 8 rows. With codes of 4 bits it has 16, and the high nibbles are the last 8. A scale is an fp32, whose
    low byte is the zero point if the format has those; or in MXFP4 one byte. Scales are padded to whole strips.

    In activation order the codes' columns are sorted by their group. `order` is then int32 [2, columns], or that for
    each expert: the place among them of each of the input's columns, and the input's column for each place.
    """

    codes: torch.Tensor
    scales: torch.Tensor
    order: torch.Tensor | None = None
    format: Format
    use: Use

    def __new__(
        cls, codes: torch.Tensor, scales: torch.Tensor, format: Format, use: Use, shape: Any, dtype: torch.dtype
    ) -> Self:
        with torch.inference_mode(False):
            made = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=codes.device)
        made.codes, made.scales, made.format, made.use = codes, scales, format, use
        return made

    @staticmethod
    def empty(format: Format, use: Use, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> "Coded":
        units, columns = use.units(shape, format), use.stored_shape(shape, format)[-1]
        words = block.scaled_strips(format, columns) * block.STRIP_BYTES // format.word_columns if format.group else 1
        with torch.inference_mode(False):
            codes = torch.zeros(units, block.UNIT_ROWS, columns, dtype=torch.uint8, device=device)
            scales = codes.new_zeros(units, words, format.depth * block.UNIT_ROWS, dtype=torch.int32)
            made = Coded(codes, scales, format, use, shape, dtype)
            if format.ordered:
                made.order = torch.arange(columns, dtype=torch.int32, device=device).repeat(*shape[:-2], 2, 1)
        return made

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Coded({self.format}, shape={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"

    def __setitem__(self, *_: Any) -> None:
        raise InputError(_UNCHANGEABLE)

    def __setattr__(self, name: str, value: Any) -> None:
        """torch's own `data = ...` would take only the shape, dtype and device."""
        if name == "data":
            if type(value) is not type(self):
                raise InputError(_UNCHANGEABLE)
            self.codes, self.scales, self.order = value.codes, value.scales, value.order
            self.format, self.use = value.format, value.use
        super().__setattr__(name, value)

    @property
    def unit_rows(self) -> int:
        return self.format.depth * block.UNIT_ROWS

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return self.use.stored_shape(tuple(self.shape), self.format)

    @property
    def padded_size(self) -> int:
        """The numbers in all its units."""
        return len(self.codes) * self.unit_rows * self.stored_shape[-1]

    def stored(self) -> Self:
        """The same storage as the kernel takes it: padded, and not transposed."""
        made = self._with(lambda part: part, shape=self.stored_shape)
        made.use = replace(self.use, transposed=False)
        return made

    def sort_by(self, groups: torch.Tensor, expert: int = 0) -> None:
        """Before `write`, in activation order: the group of each of the input's columns."""
        columns = groups.sort(stable=True).indices
        self._orders()[expert, :, : len(groups)] = torch.stack([columns.argsort(), columns])

    def write(
        self, expert: int, first: int, codes: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor | None
    ) -> None:
        """Rows from `first`, which starts a unit: unsigned codes [rows, columns], and the others [rows, groups].

        The codes' columns are in the input's order. MXFP4's scales are uint8: their biased exponents.
        """
        unit, (rows, columns) = self.unit_rows, codes.shape
        start = self._first_unit(expert) + first // unit
        units = slice(start, start - (-rows // unit))
        codes = codes if self.order is None else codes[:, self._orders()[expert, 1, :columns]]
        codes = pad(codes, (0, 0, 0, -rows % unit)).view(-1, self.format.depth, block.UNIT_ROWS, columns)
        self.codes[units, :, :columns] = codes[:, 0] | codes[:, 1] << 4 if self.format.depth == 2 else codes[:, 0]
        scales = pad(scales, (0, -scales.shape[1] % 4)) if self.format == MXFP4 else scales.float()
        words = scales.contiguous().view(torch.int32) | (0 if zeros is None else zeros.int())
        self.scales[units, : words.shape[1]] = pad(words, (0, 0, 0, -rows % unit)).view(-1, unit, words.shape[1]).mT

    def read(self, expert: int = 0) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
        """What `write` was given for all the rows of one matrix."""
        rows, columns = self.shape[:-3:-1] if self.use.transposed else self.shape[-2:]
        codes, scales, zeros = self._fields(units := slice(self._first_unit(expert), self._first_unit(expert + 1)))
        groups = slice(-(-columns // (self.format.group or columns)))
        codes = self._in_input_order(codes, units)[:rows, :columns]
        return codes, scales[:rows, groups], None if zeros is None else zeros[:rows, groups]

    def _first_unit(self, expert: int) -> int:
        return expert * len(self.codes) // (len(self) if self.dim() == 3 else 1)

    def _orders(self) -> torch.Tensor:
        """[experts, 2, columns], where a matrix without experts counts as one."""
        assert self.order is not None
        return self.order.view(-1, *self.order.shape[-2:])

    def _in_input_order(self, lines: torch.Tensor, units: slice) -> torch.Tensor:
        if self.order is None:
            return lines
        experts = torch.arange(units.start, units.stop, device=lines.device) // self._first_unit(1)
        by_unit = lines.unflatten(0, (-1, self.unit_rows))
        return by_unit.gather(2, self._orders()[experts, :1].long().expand_as(by_unit)).flatten(0, 1)

    def _fields(self, units: slice) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
        codes, words = (
            self.codes[units],
            self.scales[units].mT.flatten(0, 1).clone(memory_format=torch.contiguous_format),
        )
        codes = (torch.cat([codes & 15, codes >> 4], 1) if self.format.depth == 2 else codes).flatten(0, 1)
        if self.format.zeros:
            return codes, (words & ~255).view(torch.float32), words & 255
        return codes, words.view(torch.uint8 if self.format == MXFP4 else torch.float32), None

    def _units(self, units: slice) -> torch.Tensor:
        (codes, scales, zeros), format = self._fields(units), self.format
        groups = pad(codes, (0, scales.shape[1] * format.group - codes.shape[1])) if format.group else codes
        groups = groups.unflatten(1, (scales.shape[1], -1))
        if format.codes == "fp8":
            numbers = groups.view(torch.float8_e4m3fn).float()
        elif format == MXFP4:
            numbers = codes.new_tensor([*_E2M1, *(-x for x in _E2M1)], dtype=torch.float32)[groups.int()]
            scales = scales.view(torch.float8_e8m0fnu).float()
        else:
            numbers = groups.float().sub_(format.zero_code if zeros is None else zeros[..., None])
        return self._in_input_order(numbers.mul_(scales[..., None]).flatten(1)[:, : codes.shape[1]], units)

    def rows(self, start: int, stop: int, dtype: torch.dtype) -> torch.Tensor:
        """Of the stored form, with experts one below another."""
        unit, columns = self.unit_rows, self.stored_shape[-1]
        first, end, step = start // unit, -(-stop // unit), max(1, _PIECE // (unit * columns))
        values = self.codes.new_empty((end - first) * unit, columns, dtype=dtype)
        for at in range(first, end, step):
            values[(at - first) * unit :][: step * unit] = self._units(slice(at, min(at + step, end)))
        return values[start - first * unit : stop - first * unit]

    def dense(self, dtype: torch.dtype | None = None, expert: int | None = None) -> torch.Tensor:
        """In fp32 the values are exact."""
        shape = self.stored_shape[expert is not None :]
        first = (expert or 0) * shape[-2]
        values = self.rows(first, first + prod(shape[:-1]), dtype or self.dtype).view(shape)
        return (values.mT if self.use.transposed else values)[..., : self.shape[-2], : self.shape[-1]].contiguous()

    def _with(
        self, convert: Callable[[torch.Tensor], torch.Tensor], dtype: torch.dtype | None = None, shape: Any = None
    ) -> Self:
        parts = {name: convert(getattr(self, name)) for name in self.__tensor_flatten__()[0]}
        return self.__tensor_unflatten__(parts, (self.format, self.use, dtype or self.dtype), shape or self.shape, None)

    # torch moves a module's parameters by swapping those that have these two.
    def __tensor_flatten__(self) -> tuple[list[str], tuple]:
        return ["codes", "scales", *["order"] * self.format.ordered], (self.format, self.use, self.dtype)

    @classmethod
    def __tensor_unflatten__(cls, parts: dict, context: tuple, shape: Any, _: Any) -> Self:
        made = cls(parts["codes"], parts["scales"], context[0], context[1], shape, context[2])
        made.order = parts.get("order")
        return made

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
        if func is aten.select.int and first.dim() == 3 and args[1] == 0:
            return first.dense(expert=range(len(first))[args[2]])
        if func._schema.is_mutable and isinstance(kwargs.get("out", first), Coded):
            raise InputError(_UNCHANGEABLE)
        with torch.inference_mode(False):  # a view of a parameter may not be an inference tensor
            args, kwargs = tree_map_only(Coded, Coded.dense, (args, kwargs))
        return func(*args, **kwargs)


def check_one_order(first: torch.Tensor | None, second: torch.Tensor | None, matrices: str) -> None:
    """Matrices that are multiplied together need one activation order. None is that of adjacent groups."""
    if first is None and second is None:
        return
    if first is None or second is None or not first.equal(second):
        raise UnsupportedModelError(
            f"{matrices} have one input and different activation orders, and megac multiplies them together. "
            "Quantise the model again, or without activation order."
        )


def tensors_of(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The memory behind a weight."""
    if not isinstance(tensor, Coded):
        return [tensor]
    return [tensor.codes, tensor.scales] if tensor.order is None else [tensor.codes, tensor.scales, tensor.order]
