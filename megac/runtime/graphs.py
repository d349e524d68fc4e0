"""CUDA graphs, and the order of all that must not run side by side on a GPU."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache

import torch

from megac.errors import DeviceError
from megac.runtime import driver

_TURN = threading.RLock()
_LAST: dict[torch.device, torch.cuda.Event] = {}


@contextmanager
def in_turn(device: torch.device) -> Iterator[torch.cuda.Stream]:
    """What is queued inside follows the last such work, whatever thread or stream queued that.

    A decode kernel takes the whole GPU, and all graphs share cuBLAS's workspace.
    """
    stream = torch.cuda.current_stream(device)
    with _TURN:
        if device in _LAST:
            stream.wait_event(_LAST[device])
        try:
            yield stream
        finally:
            _LAST[device] = stream.record_event()


@cache
def _capturing(device: torch.device) -> tuple[torch.cuda.Stream, list[torch.cuda.CUDAGraph]]:
    """The stream that captures, and the first graph that it made.

    torch's own streams are handed out in turn, so a program might use the same one. cuBLAS allocates its workspace for
    this stream from the graphs' memory pool, and that graph keeps the pool alive. It is never replayed once stale.
    """
    with driver.on_device(device):
        stream = driver.call("cuStreamCreate", driver.bindings().CUstream_flags.CU_STREAM_NON_BLOCKING.value)
    return torch.cuda.ExternalStream(int(stream), device), []


class CudaRecorder:
    def __init__(self, device: torch.device) -> None:
        self.device = device

    def replaying(self) -> AbstractContextManager[object]:
        return in_turn(self.device)

    def record(self, work: Callable[[], object]) -> Callable[[], object]:
        """Unlike `torch.cuda.graph`, this neither waits for the GPU nor empties torch's caches."""
        collecting = gc.isenabled()
        with driver.CAPTURING, torch.cuda.device(self.device):
            gc.disable()  # a finalizer might call CUDA, which would end the capture
            try:
                return self._capture(work).replay
            except RuntimeError as error:
                raise DeviceError(str(error).partition("\n")[0]) from error
            finally:
                if collecting:
                    gc.enable()

    def _capture(self, work: Callable[[], object]) -> torch.cuda.CUDAGraph:
        (stream, first), graph = _capturing(self.device), torch.cuda.CUDAGraph()
        torch.cuda.current_blas_handle()  # a thread's first one cannot be made during a capture
        with torch.cuda.stream(stream):
            # A capture's generator state outlives the call, and a later capture may be outside inference mode.
            with torch.inference_mode(False):
                graph.capture_begin(first[0].pool() if first else None, capture_error_mode="thread_local")
            try:
                work()
            except BaseException:
                with suppress(RuntimeError):
                    graph.capture_end()
                raise
            graph.capture_end()
        first[:] = first or [graph]
        return graph
