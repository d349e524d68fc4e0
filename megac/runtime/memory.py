"""Running out of memory, as one clear message."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from megac.errors import DeviceError


@contextmanager
def room_for(what: str, size: int | None, device: torch.device, advice: str) -> Iterator[None]:
    what += f" ({size / 1e9:.2f} GB)" if size else ""
    try:
        yield
    except torch.OutOfMemoryError:
        free, total = torch.cuda.mem_get_info(device)
        raise DeviceError(
            f"There is too little GPU memory for {what}: "
            f"{device} has {free / 1e9:.2f} of {total / 1e9:.2f} GB free. {advice}"
        ) from None
    except RuntimeError as error:
        if "can't allocate memory" not in str(error):
            raise
        raise DeviceError(f"There is too little main memory for {what}. {advice}") from None
