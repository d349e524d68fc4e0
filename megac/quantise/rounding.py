"""Quantise a matrix from its weights alone, a piece at a time."""

import torch
from torch.nn.functional import pad

from megac.errors import InputError
from megac.ir.graph import Format
from megac.quantise.coded import Coded, Use

INT8, INT4 = Format("int8", 0, False), Format("int4", 128, True)
SHRINKS = (1.0, 0.95, 0.9, 0.85, 0.8)  # of a group's range. The first alone is plain round-to-nearest.

_PIECE = 1 << 23  # numbers. torch keeps the memory of a piece's temporaries, which counts towards the peak.


def quantised(
    name: str, weight: torch.Tensor, format: Format, use: Use, dtype: torch.dtype, device: torch.device
) -> Coded:
    """Only a piece of the weight is ever on the device."""
    coded = Coded.empty(format, use, tuple(weight.shape), dtype, device)
    matrices = weight.detach().mT if use.transposed else weight.detach()
    step = max(1, _PIECE // (16 * matrices.shape[-1])) * 16
    for expert, matrix in enumerate(matrices if weight.dim() == 3 else [matrices]) if not weight.is_meta else ():
        for first in range(0, len(matrix), step):
            piece = matrix[first : first + step].to(device).float()
            if not piece.isfinite().all():
                raise InputError(f"{name} holds NaN or infinity, so it cannot be quantised.")
            coded.write(expert, first, *(_by_groups(piece, format.group) if format.zeros else _by_rows(piece)))
    return coded


def _by_rows(piece: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, None]:
    scales = (piece.abs().amax(1, keepdim=True) / 127).clamp_(min=1e-30)
    return (piece / scales).round_().add_(INT8.zero_code).to(torch.uint8), scales, None


def _by_groups(piece: torch.Tensor, group: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Each group takes the range with the least error. Zero is always a value, so padding costs nothing."""
    groups = pad(piece, (0, -piece.shape[1] % group)).unflatten(1, (-1, group))
    low, high = groups.amin(2, keepdim=True).clamp_(max=0), groups.amax(2, keepdim=True).clamp_(min=0)

    def codes(scales: torch.Tensor, zeros: torch.Tensor) -> torch.Tensor:
        return (groups / scales).round_().add_(zeros).clamp_(0, 15)

    tries = []
    for shrink in SHRINKS:
        scales = ((high - low) * (shrink / 15)).clamp_(min=1e-30)
        scales = (scales.view(torch.int32) & ~255).view(torch.float32)  # the low byte is for the zero point
        zeros = (-low * shrink / scales).round_().clamp_(0, 15)
        errors = codes(scales, zeros).sub_(zeros).sub_(groups / scales).abs_().pow_(2.4).sum(2, keepdim=True)
        tries.append(torch.stack([errors * shrink**2.4, scales, zeros]))
    found = torch.stack(tries)
    _, scales, zeros = found.take_along_dim(found[:, :1].argmin(0, keepdim=True), 0)[0]
    return codes(scales, zeros).to(torch.uint8).flatten(1)[:, : piece.shape[1]], scales[..., 0], zeros[..., 0]
