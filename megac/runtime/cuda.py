"""The GPU backend: one cooperative launch for all of a call's tokens."""

import ctypes
import time
from contextlib import AbstractContextManager
from functools import partial
from typing import cast

import torch

from megac.codegen import cache, prefill, source
from megac.codegen.arguments import Launch, SpeculationLaunch
from megac.errors import DeviceError
from megac.ir import block
from megac.ir.graph import DType, Format
from megac.ir.schedule import Schedule
from megac.quantise.coded import Coded
from megac.runtime import driver
from megac.runtime.backend import Evaluate, Recorder, Spans
from megac.runtime.graphs import CudaRecorder, in_turn
from megac.runtime.launch import KernelExecutor, KernelFlight, Mailbox, ProgramMemory
from megac.runtime.prefill.arguments import dense_argument, formula_argument, multiply_launches
from megac.runtime.ranks import ALONE, Ranks
from megac.runtime.speculation.launch import KernelSpeculator, SpeculationFlight
from megac.runtime.tensor_maps import TensorMap
from megac.validator.certify import Certified
from megac.validator.speculation import CertifiedSpeculation

_POLL_SECONDS = 50e-6
_CHECKSUM_THREADS = 1024  # a block, as in checksum.cu


def checksum_source(blocks: int) -> str:
    return (
        f"{source.template('base/primitives.cuh')}\nconstexpr int BLOCKS = {blocks};\n{source.template('checksum.cu')}"
    )


class CudaBackend:
    def __init__(self, device: torch.device, ranks: Ranks = ALONE) -> None:
        self.device, self.ranks, self.target = device, ranks, driver.device_target(device)
        self.watchdog = driver.has_watchdog(device)
        self.recorder: Recorder | None = CudaRecorder(device)
        self.summed: tuple[Spans, torch.Tensor] | None = None  # the last checksum's spans, here and on the GPU
        cubin = cache.build(checksum_source(self.target.sms), self.target.arch).cubin
        self.summer = driver.Kernel(cubin, "megac_checksum", _CHECKSUM_THREADS, 0, device)
        self.dequantisers: dict[tuple[Format, torch.dtype], driver.Kernel] = {}
        self.multipliers: dict[tuple[prefill.Multiplier, str], driver.Kernel] = {}

    def executor(self, certified: Certified) -> "CudaExecutor":
        return CudaExecutor(certified, self.device, ranks=self.ranks)

    def speculator(self, certified: CertifiedSpeculation) -> "CudaSpeculator":
        return CudaSpeculator(certified, self.device, ranks=self.ranks)

    def current(self) -> AbstractContextManager[None]:
        return driver.on_device(self.device)

    def formula(self, work: prefill.Elementwise) -> Evaluate:
        cubin = cache.build(prefill.render(work), self.target.arch).cubin
        kernel = driver.Kernel(cubin, prefill.KERNEL_NAME, prefill.THREADS, work.shared_bytes, self.device)
        return lambda inputs, output: kernel.launch(output.shape[0], formula_argument(inputs, output))

    def dense(self, matrix: Coded, room: torch.Tensor) -> torch.Tensor:
        if (key := (matrix.format, room.dtype)) not in self.dequantisers:
            text = prefill.render_dense(matrix.format, cast(DType, str(room.dtype).removeprefix("torch.")))
            cubin = cache.build(text, self.target.arch).cubin
            self.dequantisers[key] = driver.Kernel(cubin, prefill.DENSE_NAME, prefill.THREADS, 0, self.device)
        argument, values = dense_argument(matrix, room)
        self.dequantisers[key].launch(-(-argument.pieces // prefill.THREADS), argument)
        return values

    def multiply(self, matrix: Coded, first: int, x: torch.Tensor, y: torch.Tensor, room: torch.Tensor) -> None:
        kind = prefill.Multiplier.fitting(len(x), self.target)
        argument, launches = multiply_launches(kind, self.target.sms, matrix, first, x, y, room)
        for name, blocks in launches.items():
            if (kind, name) not in self.multipliers:
                cubin = cache.build(kind.render(), self.target.arch).cubin
                shared = kind.shared_bytes * (name == prefill.MULTIPLY_NAME)
                self.multipliers[kind, name] = driver.Kernel(cubin, name, prefill.MULTIPLY_THREADS, shared, self.device)
            self.multipliers[kind, name].launch(blocks, argument)

    def checksum(self, spans: Spans) -> torch.Tensor:
        if not self.summed or self.summed[0] is not spans:
            self.summed = spans, torch.tensor(list(spans.items()), device=self.device)
        listed = self.summed[1]
        sums = listed.new_empty(self.target.sms * _CHECKSUM_THREADS)
        pointers = ctypes.c_void_p(listed.data_ptr()), ctypes.c_void_p(sums.data_ptr())
        with self.current():
            self.summer.launch(self.target.sms, pointers[0], ctypes.c_int(len(spans)), pointers[1])
        return sums.sum()


class _Running:
    def __init__(self, done: torch.cuda.Event) -> None:
        self.done = done
        self.began: torch.cuda.Event | None = None

    def seconds(self) -> float:
        """Of a timed launch."""
        assert self.began
        self.done.synchronize()
        return self.began.elapsed_time(self.done) / 1000

    def ended(self) -> bool:
        if self.done.query():
            return True
        time.sleep(_POLL_SECONDS)  # unlike a synchronize, this lets Python raise KeyboardInterrupt
        return False


def _encode(device: torch.device, description: TensorMap) -> bytes:
    cu = driver.bindings()
    kinds = cu.CUtensorMapDataType
    with driver.on_device(device):
        encoded = driver.call(
            "cuTensorMapEncodeTiled",
            getattr(kinds, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * description.item_bytes}"),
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


def _kernel(text: str, schedule: Schedule, shared_bytes: int, device: torch.device) -> driver.Kernel:
    kernel = driver.Kernel(
        cache.build(text, schedule.target.arch).cubin, source.KERNEL_NAME, block.THREADS, shared_bytes, device
    )
    if kernel.resident_blocks < schedule.sms:
        raise DeviceError(f"The schedule needs {schedule.sms} blocks at once; {device} holds {kernel.resident_blocks}.")
    return kernel


def _start(
    kernel: driver.Kernel, programs: list[ProgramMemory], argument: object, flight: Mailbox, timed: bool
) -> None:
    with driver.on_device(kernel.device), in_turn(kernel.device) as stream:
        try:
            for program in programs:
                driver.call(
                    "cuMemsetD32Async", program.arena.data_ptr(), 0, program.schedule.arena.cleared, stream.cuda_stream
                )
            began = stream.record_event(torch.cuda.Event(enable_timing=True)) if timed else None
            kernel.launch(programs[0].schedule.sms, argument, together=True)
        finally:  # Ctrl-C may come at any point, and the flight must then know what to wait for
            flight.running = running = _Running(stream.record_event(torch.cuda.Event(enable_timing=timed)))
        running.began = began


class CudaExecutor(KernelExecutor):
    def __init__(
        self, certified: Certified, device: torch.device, timeline: bool = False, ranks: Ranks = ALONE
    ) -> None:
        schedule = certified.schedule
        self.kernel = _kernel(source.render(certified, timeline), schedule, block.shared_bytes(schedule), device)
        super().__init__(certified, device, partial(_encode, device), timeline, ranks)

    def start(self, launch: Launch, flight: KernelFlight) -> None:
        _start(self.kernel, [self], launch, flight, flight.request.timed)


class CudaSpeculator(KernelSpeculator):
    def __init__(
        self, certified: CertifiedSpeculation, device: torch.device, timeline: bool = False, ranks: Ranks = ALONE
    ) -> None:
        whole = certified.speculation
        self.kernel = _kernel(source.render(certified, timeline), whole.programs[0], whole.shared_bytes, device)
        super().__init__(certified, device, partial(_encode, device), timeline, ranks)

    def start(self, argument: SpeculationLaunch, flight: SpeculationFlight) -> None:
        _start(self.kernel, self.programs, argument, flight, flight.request.timed)
