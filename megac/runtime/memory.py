"""The device's memory: copies into it, and running out of it or a fault of the GPU as one clear message."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from megac.errors import DeviceError, MegacError

_NO_GPU_MEMORY = ("CUDA error: out of memory", "CUBLAS_STATUS_ALLOC_FAILED")  # outside torch's own allocator
_SHORTAGE = "There is too little"
_ALWAYS_ASYNCHRONOUS = 64 << 10  # bytes: the driver takes so many from pageable memory at once, and does not wait


def staged(values: np.ndarray, device: torch.device) -> torch.Tensor:
    """The source for a copy to `device` for which the host does not wait.

    Drop it once the copy is queued. Freeing it records a CUDA event, which after a fault of the GPU aborts the process.
    """
    source = torch.from_numpy(values)
    return source.pin_memory() if device.type == "cuda" and values.nbytes > _ALWAYS_ASYNCHRONOUS else source


def upload(values: np.ndarray, device: torch.device) -> torch.Tensor:
    return staged(values, device).to(device, non_blocking=True, copy=True)


@contextmanager
def room_for(what: str, size: int | None, device: torch.device, advice: str) -> Iterator[None]:
    what += f" ({size / 1e9:.2f} GB)" if size else ""
    try:
        yield
    except MegacError:
        raise
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        if isinstance(error, torch.OutOfMemoryError) or any(sign in cause for sign in _NO_GPU_MEMORY):
            raise DeviceError(f"{_SHORTAGE} GPU memory for {what}{_free(device)}. {advice}") from None
        if "can't allocate memory" in cause:
            raise DeviceError(f"{_SHORTAGE} main memory for {what}. {advice}") from None
        if isinstance(error, torch.AcceleratorError) or cause.startswith("CUDA error"):
            raise DeviceError(
                f"The GPU failed ({cause}). After a fault, by megac or by other code, CUDA does not let a process use "
                "the GPU again: restart it."
            ) from error
        raise


def is_shortage(error: Exception) -> bool:
    """Whether `room_for` raised it for a lack of memory, after which the device still works."""
    return isinstance(error, DeviceError) and str(error).startswith(_SHORTAGE)


def _free(device: torch.device) -> str:
    try:
        free, total = torch.cuda.mem_get_info(device)
    except (RuntimeError, ValueError):  # there may be no room even for CUDA's context
        return ""
    return f": {device} has {free / 1e9:.2f} of {total / 1e9:.2f} GB free"
