"""One matrix of a compressed-tensors checkpoint, as codes, scales and zero points."""

from collections.abc import Callable

import torch

from megac.errors import InputError, UnsupportedModelError
from megac.ir.graph import Format
from megac.models.load.layout import check_shape
from megac.models.load.schemes import Scheme

Read = Callable[[str], torch.Tensor]
Has = Callable[[str], bool]


def _sized(name: str, tensor: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    check_shape(name, tensor.shape, shape)
    return tensor


def _fields(words: torch.Tensor, bits: int, count: int) -> torch.Tensor:
    """The unsigned numbers that are packed along the last side of int32 words, the lowest bits first."""
    octets = words.contiguous().view(torch.uint8)
    return (torch.stack([octets & 15, octets >> 4], -1).flatten(-2) if bits == 4 else octets)[..., :count]


def _check_extras(read: Read, has: Has, module: str, scheme: Scheme) -> None:
    """What the files hold and the config does not announce would change the weights."""
    if scheme.packed and has(f"{module}.weight") and not has(f"{module}.weight_packed"):
        raise InputError(f"The checkpoint's {module} was saved without compressing, and its config says packed.")
    zeros, order = f"{module}.weight_zero_point", f"{module}.weight_g_idx"
    if has(zeros) and not scheme.format.zeros and read(zeros).float().any():
        raise InputError(f"The checkpoint has {zeros}, and its config says symmetric.")
    if has(order) and (read(order).diff() < 0).any():
        raise UnsupportedModelError(f"The checkpoint has {order}. megac does not take activation order by group.")


def unpacked(read: Read, has: Has, module: str, scheme: Scheme, shape: tuple[int, ...]) -> tuple[torch.Tensor, ...]:
    """Unsigned codes; and for each row and group, the scale and the zero point."""
    format: Format = scheme.format
    (rows, columns), bits = shape, 8 // format.depth
    _check_extras(read, has, module, scheme)
    if scheme.packed:
        words = _sized(f"{module}.weight_packed", read(f"{module}.weight_packed"), (rows, -(-columns * bits // 32)))
        codes = _fields(words, bits, columns)
    elif (codes := read(f"{module}.weight")).dtype != (torch.float8_e4m3fn if format.codes == "fp8" else torch.int8):
        raise InputError(f"The checkpoint's {module}.weight is {codes.dtype}, and its config says {format.codes}.")
    else:
        codes = codes.view(torch.uint8) + (0 if format.codes == "fp8" else 1 << bits - 1)
        if bits == 4 and (codes > 15).any():
            raise InputError(f"The checkpoint's {module}.weight has codes of 8 bits, and its config says 4.")
    groups = -(-columns // scheme.columns) if scheme.columns else 1
    sides = -(-rows // scheme.rows) if scheme.rows else 1, groups
    scales = read(f"{module}.weight_scale").float()
    scales = _sized(f"{module}.weight_scale", scales.view(1, 1) if scales.numel() == 1 else scales, sides)
    zeros = torch.zeros_like(scales)
    if format.zeros:
        zeros = read(f"{module}.weight_zero_point")
        packed, zeros = zeros.dtype == torch.int32, zeros.view(1, 1) if zeros.numel() == 1 else zeros
        check_shape(
            f"{module}.weight_zero_point", zeros.shape, (-(-sides[0] * bits // 32), groups) if packed else sides
        )
        zeros = _fields(zeros.T, bits, sides[0]).T if packed else zeros.int() + (1 << bits - 1)
        if (scales.view(torch.int32) & 255).any():
            raise UnsupportedModelError(
                f"{module} has zero points beside fp32 scales. megac takes those with 16-bit scales."
            )
    if not scales.isfinite().all() or (format.codes == "fp8" and (codes & 127 == 127).any()):
        raise InputError(f"The checkpoint's {module} holds NaN or infinity.")

    def spread(values: torch.Tensor) -> torch.Tensor:
        values = values.reshape(sides).repeat_interleave(scheme.rows or rows, 0)[:rows]
        if format.group:
            values = values.repeat_interleave(scheme.columns // format.group, 1)[:, : -(-columns // format.group)]
        return values

    return _sized(f"{module}.weight", codes, shape), spread(scales), spread(zeros)
