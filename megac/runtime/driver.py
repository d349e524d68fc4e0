"""The CUDA driver, through cuda-python's bindings, in torch's own context."""

import ctypes
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import torch

from megac.errors import DeviceError
from megac.ir.target import BULK_ARCH, SUPPORTED_ARCHS, Target


@cache
def bindings() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise DeviceError("cuda-bindings is not installed. Install it with `pip install cuda-bindings`.") from error
    return driver


def call(function: str, *args: Any) -> Any:
    status, *results = getattr(bindings(), function)(*args)
    if status:
        raise DeviceError(f"The CUDA driver's {function} failed with {status.name}.")
    return results[0] if results else None


@cache
def _context(index: int) -> Any:
    call("cuInit", 0)
    return call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", index))


@contextmanager
def on_device(device: torch.device) -> Iterator[None]:
    call("cuCtxPushCurrent", _context(device.index))
    try:
        yield
    finally:
        call("cuCtxPopCurrent")


@cache
def side_stream(device: torch.device) -> Any:
    """A stream that waits for no other."""
    with on_device(device):
        return call("cuStreamCreate", bindings().CUstream_flags.CU_STREAM_NON_BLOCKING)


@cache
def has_watchdog(device: torch.device) -> bool:
    """Whether the driver kills a kernel that runs for more than a few seconds, as it does on a GPU with a display."""
    call("cuInit", 0)
    limit = bindings().CUdevice_attribute.CU_DEVICE_ATTRIBUTE_KERNEL_EXEC_TIMEOUT
    return bool(call("cuDeviceGetAttribute", limit, call("cuDeviceGet", device.index)))


def device_target(device: torch.device) -> Target:
    return _target_of(torch.cuda.get_device_properties(device))


def _target_of(found: Any) -> Target:
    arch = 10 * found.major + found.minor
    if arch not in SUPPORTED_ARCHS:
        raise DeviceError(
            f"{found.name} is sm_{arch}, and megac's kernel runs on sm_80 (A100, RTX 30) to sm_121 (RTX 50). "
            'Pass device="cpu" for the CPU executor.'
        )
    return Target(found.name, arch, found.multi_processor_count, found.shared_memory_per_block_optin, arch >= BULK_ARCH)


class Kernel:
    """One function of a cubin, loaded on a device."""

    def __init__(self, cubin: bytes, name: str, threads: int, shared_bytes: int, device: torch.device) -> None:
        self.threads, self.shared_bytes, self.device = threads, shared_bytes, device
        with on_device(device):
            module = call("cuModuleLoadData", cubin)
            weakref.finalize(self, _unload, module, device).atexit = False
            self.function = call("cuModuleGetFunction", module, name.encode())
            limit = bindings().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            call("cuFuncSetAttribute", self.function, limit, shared_bytes)
            per_sm = call("cuOccupancyMaxActiveBlocksPerMultiprocessor", self.function, threads, shared_bytes)
        self.resident_blocks: int = per_sm * torch.cuda.get_device_properties(device).multi_processor_count

    def launch(self, blocks: int, *args: Any, together: bool = False) -> None:
        """Launch on torch's current stream, cooperatively if the blocks must run together. Call it `on_device`."""
        pointers = (ctypes.c_void_p * len(args))(*map(ctypes.addressof, args))
        stream = torch._C._cuda_getCurrentRawStream(self.device.index)  # a prefill is bound by what a launch costs here
        shape = self.function, blocks, 1, 1, self.threads, 1, 1, self.shared_bytes, stream, ctypes.addressof(pointers)
        call("cuLaunchCooperativeKernel", *shape) if together else call("cuLaunchKernel", *shape, 0)


def _unload(module: Any, device: torch.device) -> None:
    with suppress(DeviceError), on_device(device):
        call("cuCtxSynchronize")
        call("cuModuleUnload", module)
