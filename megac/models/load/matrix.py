"""A quantised checkpoint's tensors, and the place among them of one matrix."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from megac.errors import InputError
from megac.models.load.layout import check_shape, lacks


class Files:
    """Keeps account of the tensors that nothing has read."""

    def __init__(self, tensors: Mapping[str, torch.Tensor], name: object, device: torch.device) -> None:
        self.tensors, self.name, self.device, self.unused = tensors, name, device, set(tensors)

    def __contains__(self, key: str) -> bool:
        return key in self.tensors

    def read(self, key: str) -> torch.Tensor:
        """The tensor is still mapped from its file."""
        if key not in self.tensors:
            raise lacks(self.name, key)
        self.unused.discard(key)
        return self.tensors[key]

    def plain_dtype(self) -> torch.dtype | None:
        """That of the largest unquantised weight, which is the embedding."""
        plain = (t for key, t in self.tensors.items() if key.endswith(".weight") and t.dtype in FLOATS[:3])
        return getattr(max(plain, key=torch.numel, default=None), "dtype", None)


@dataclass(frozen=True)
class Matrix:
    files: Files
    key: str  # that it would have unquantised
    rows: int  # outputs
    columns: int  # inputs
    transposed: bool = False  # whether it would be stored as [in, out]
    expert: int = 0
    experts: int = 0  # that are stored in one tensor; 0 if this matrix has its own

    def read(self, key: str, shape: tuple[int, ...] | None, *dtypes: torch.dtype) -> torch.Tensor:
        """This matrix's share of a tensor, on the device. With no dtypes, any floats of 16 bits or more will do."""
        tensor, dtypes = self.files.read(key), dtypes or FLOATS
        if tensor.dtype not in dtypes:
            wanted = " or ".join(map(str, dtypes))
            raise InputError(
                f"The checkpoint's {key} is {tensor.dtype}, and its config says {wanted}. "
                "Check that the config is its own."
            )
        stack = (self.experts,) if self.experts else ()
        check_shape(key, tensor.shape, (*stack, *(tensor.shape[len(stack) :] if shape is None else shape)))
        return (tensor[self.expert] if stack else tensor).to(self.files.device)


FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def beside(key: str, own: str) -> str:
    """The key of another tensor of the same module."""
    return f"{key.rpartition('.')[0]}.{own}"


def unpack_bits(words: torch.Tensor, bits: int, count: int) -> torch.Tensor:
    """The unsigned numbers that are packed along the last side of a tensor, the lowest bits first."""
    octets = words.flatten().contiguous().view(torch.uint8).view(*words.shape[:-1], -1)
    return (torch.stack([octets & 15, octets >> 4], -1).flatten(-2) if bits == 4 else octets)[..., :count]
