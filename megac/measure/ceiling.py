"""The ceiling: the time that this GPU needs only to read a token's bytes."""

from collections.abc import Callable
from ctypes import c_uint, c_void_p
from functools import partial
from importlib.resources import files
from statistics import median
from typing import Any

import torch

from megac.codegen import cache
from megac.codegen.source import template
from megac.ir.target import BULK_ARCH
from megac.runtime.driver import Kernel, device_target, on_device
from megac.runtime.memory import room_for

_PIECE_BYTES = 16384
_BUFFER_BYTES = 8 << 30  # at least, where there is room: going round a small buffer would read from the L2 cache
_LAUNCH_BYTES = 32 << 30  # a launch reads many tokens' worth, so that its own cost does not count


def read_source() -> str:
    return template("base/primitives.cuh") + (files("megac.measure") / "read.cu").read_text(encoding="utf-8")


def device_seconds(run: Callable[[], object], repeats: int = 5) -> float:
    """The median time on the GPU, after one run to warm up."""
    times = []
    for _ in range(repeats + 1):
        start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        run()
        stop.record()
        stop.synchronize()
        times.append(start.elapsed_time(stop) / 1000)
    return median(times[1:])


def ceiling_seconds(size: int, device: torch.device) -> float:
    """The fastest of several plain reads of `size` random bytes: by vector loads, and by bulk copies."""
    target = device_target(device)
    found: Any = torch.cuda.get_device_properties(device)  # the whole GPU, whatever a schedule takes of it
    sms, shared_bytes = found.multi_processor_count, found.shared_memory_per_block_optin
    cubin = cache.build(read_source(), target.arch).cubin
    buffer_pieces = max(1, min(max(size, _BUFFER_BYTES), torch.cuda.mem_get_info(device)[0] // 2) // _PIECE_BYTES)
    with room_for("the ceiling's buffer", size, device, "Free some."):
        buffer = torch.empty(buffer_pieces * _PIECE_BYTES // 4, dtype=torch.int32, device=device).random_()
    pieces = max(size, _LAUNCH_BYTES) // _PIECE_BYTES
    args = c_void_p(buffer.data_ptr()), c_uint(buffer_pieces), c_uint(pieces)
    by_loads = Kernel(cubin, "read_by_loads", 256, 0, device)
    reads = [partial(by_loads.launch, blocks, *args, args[0]) for blocks in (4 * sms, by_loads.resident_blocks)]
    if target.arch >= BULK_ARCH:
        depths = [slots for slots in (2, 3, 4, 6, 8) if slots * _PIECE_BYTES < shared_bytes]
        by_copies = Kernel(cubin, "read_by_copies", 1, depths[-1] * _PIECE_BYTES, device)
        reads += [partial(by_copies.launch, sms, *args, c_uint(in_flight)) for in_flight in depths]
    with on_device(device):
        return min(device_seconds(read) for read in reads) * size / (pieces * _PIECE_BYTES)
