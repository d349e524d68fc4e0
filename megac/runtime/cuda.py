"""The CUDA executor: one cooperative launch for all of a call's tokens."""

import ctypes
import threading
import time
from collections import defaultdict
from contextlib import suppress

import torch

from megac.codegen import cache, source
from megac.errors import DeviceError
from megac.ir import block
from megac.runtime import driver
from megac.runtime.executor import Tensors
from megac.runtime.launch import KernelExecutor, Launch, TensorMap
from megac.validator.certify import Certified

_POLL_SECONDS = 50e-6
_IN_USE: dict[torch.device, threading.Lock] = defaultdict(threading.Lock)  # a kernel takes the whole GPU


class CudaExecutor(KernelExecutor):
    def __init__(self, certified: Certified, tables: Tensors, device: torch.device) -> None:
        schedule = certified.schedule
        cubin = cache.build(source.render(certified), schedule.target.arch).cubin
        self.kernel = driver.Kernel(cubin, source.KERNEL_NAME, block.THREADS, block.shared_bytes(schedule), device)
        if self.kernel.resident_blocks < schedule.sms:
            raise DeviceError(
                f"The schedule needs {schedule.sms} blocks at once; {device} holds {self.kernel.resident_blocks}."
            )
        super().__init__(certified, tables, device)
        self.in_use = _IN_USE[device]
        self.side_stream = torch.cuda.Stream(device)
        self.cancelled = torch.zeros(2, dtype=torch.int32, device="cpu").pin_memory()

    def encode(self, description: TensorMap) -> bytes:
        cu = driver.bindings()
        kinds = cu.CUtensorMapDataType
        with driver.on_device(self.device):
            encoded = driver.call(
                "cuTensorMapEncodeTiled",
                {2: kinds.CU_TENSOR_MAP_DATA_TYPE_UINT16, 4: kinds.CU_TENSOR_MAP_DATA_TYPE_UINT32}[
                    description.item_bytes
                ],
                len(description.sides),
                description.address,
                [cu.cuuint64_t(side) for side in description.sides],
                [cu.cuuint64_t(stride) for stride in description.strides],
                [cu.cuuint32_t(side) for side in description.box],
                [cu.cuuint32_t(1)] * len(description.sides),
                cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
                cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
                cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        return ctypes.string_at(encoded.getPtr(), 128)

    def run(self, launch: Launch, control: torch.Tensor) -> None:
        stream = torch.cuda.current_stream(self.device)
        with self.in_use:
            try:
                with driver.on_device(self.device):
                    driver.call("cuMemsetD32Async", launch.arena, 0, self.schedule.arena.cleared, stream.cuda_stream)
                self.kernel.launch(self.schedule.sms, launch)
                done = stream.record_event()
                while not done.query():  # unlike a synchronize, this lets Python raise KeyboardInterrupt
                    time.sleep(_POLL_SECONDS)
            except BaseException:
                self.cancel(stream.record_event(), control)
                raise

    def cancel(self, done: torch.cuda.Event, control: torch.Tensor) -> None:
        """Have the copy engine write the halt word, and wait: the kernel must not outlive the tensors that it uses."""
        while not done.query():
            with suppress(KeyboardInterrupt), torch.cuda.stream(self.side_stream):
                control[:2].copy_(self.cancelled, non_blocking=True)
                self.side_stream.synchronize()
                time.sleep(_POLL_SECONDS)
