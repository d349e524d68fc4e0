"""The host's side of the kernel's interface: its arguments, tensor maps and results."""

import ctypes
import threading
from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch

from megac.codegen.layout import Layout
from megac.errors import InputError
from megac.ir import block
from megac.runtime.executor import (
    Decoded,
    Request,
    Tensors,
    allocate_caches,
    bound_weights,
    check_request,
    room_for,
)
from megac.runtime.stall import RUNNING, stall_error
from megac.validator.certify import Certified

_HEADER_WORDS = 4  # halt (two words), length, padding; then the tokens, then the stops


class Launch(ctypes.Structure):
    """Keep in step with Launch in block.cuh."""

    _fields_ = (
        *(
            (name, ctypes.c_void_p)
            for name in ("arena", "addresses", "maps", "halt", "length", "stops", "tokens", "logits")
        ),
        *((name, ctypes.c_int) for name in ("stop_count", "prompt_length", "steps")),
    )


@dataclass(frozen=True)
class TensorMap:
    """A matrix as the copy engine sees it, innermost side first. Boxes land with the 128-byte swizzle."""

    address: int
    item_bytes: int
    sides: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes, of all sides but the first
    box: tuple[int, ...]


def tensor_map(matrix: torch.Tensor) -> TensorMap:
    (rows, columns), item = matrix.shape, matrix.element_size()
    strip = block.STRIP_BYTES // item
    if columns % strip:
        return TensorMap(matrix.data_ptr(), item, (columns, rows), (columns * item,), (strip, block.UNIT_ROWS))
    sides, box = (strip, rows, columns // strip), (strip, block.UNIT_ROWS, min(block.WARPS, columns // strip))
    return TensorMap(matrix.data_ptr(), item, sides, (columns * item, block.STRIP_BYTES), box)


class KernelExecutor(ABC):
    """Runs the generated kernel on the model's own tensors. Nothing is copied or repacked."""

    def __init__(self, certified: Certified, tables: Tensors, device: torch.device) -> None:
        self.schedule = schedule = certified.schedule
        self.layout, self.device = Layout(schedule), device
        self.caches = list(allocate_caches(schedule, device).values())
        size = 4 * schedule.arena.words + sum(table.nbytes for table in tables.values())
        with room_for("the activations and tables", size, device, "Compile with a smaller max_context."):
            self.tables = [tables[table.name].to(device) for table in schedule.tables]
            self.arena = torch.empty(schedule.arena.words, dtype=torch.int32, device=device)
        self.bound_to: list[int] = []
        self.addresses = self.maps = self.arena[:0]
        self.lock = threading.Lock()

    @abstractmethod
    def encode(self, description: TensorMap) -> bytes:
        """The 128 bytes of a tensor map."""

    @abstractmethod
    def run(self, launch: Launch, control: torch.Tensor) -> None:
        """Clear the arena's counters and tags, and run the kernel to its end."""

    def decode(self, weights: Tensors, request: Request) -> Decoded:
        check_request(self.schedule, request)
        prompt, steps, size = request.prompt, request.length - 1, self.schedule.vocabulary()
        stops = [token for token in request.stops if 0 <= token < size]
        words = [RUNNING, RUNNING, 1, 0, *prompt, *[0] * (request.length - len(prompt)), *stops]
        with self.lock:
            bound = bound_weights(self.schedule, weights, self.device)
            with room_for(
                "a call's tokens and logits", 4 * steps * size * request.keep_logits, self.device, "Free some."
            ):
                self.bind(bound)
                control = torch.tensor(words, dtype=torch.int32, device=self.device)
                logits = self.arena.new_empty(steps, size, dtype=torch.float32) if request.keep_logits else None
            header = control.data_ptr()
            launch = Launch(
                arena=self.arena.data_ptr(),
                addresses=self.addresses.data_ptr(),
                maps=self.maps.data_ptr(),
                halt=header,
                length=header + 8,
                tokens=header + 4 * _HEADER_WORDS,
                stops=header + 4 * (_HEADER_WORDS + request.length),
                logits=None if logits is None else logits.data_ptr(),
                stop_count=len(stops),
                prompt_length=len(prompt),
                steps=steps,
            )
            self.run(launch, control)
            results = control.cpu()
        halt, length = int(results[:2].view(torch.int64)), int(results[2])
        if halt != RUNNING:
            raise stall_error(self.schedule, halt)
        return Decoded(results[_HEADER_WORDS:][:length].tolist(), None if logits is None else logits[: length - 1])

    def bind(self, bound: dict[str, list[torch.Tensor]]) -> None:
        """Point the kernel at the weights, unless they are where they were."""
        for weight in self.schedule.weights:
            for name, tensor in zip(weight.tensors, bound[weight.name], strict=True):
                if not tensor.is_contiguous() or tensor.data_ptr() % block.ROW_ALIGNMENT:
                    raise InputError(
                        f"{name} is not contiguous and aligned to {block.ROW_ALIGNMENT} bytes. "
                        "Replace its data with `.clone(memory_format=torch.contiguous_format)`."
                    )
        vectors = [tensor for weight in self.layout.vectors for tensor in bound[weight.name]]
        matrices = [tensor for weight in self.layout.matrices for tensor in bound[weight.name]]
        pointers = [tensor.data_ptr() for tensor in vectors + matrices]
        if pointers != self.bound_to:
            addresses = [tensor.data_ptr() for tensor in vectors + self.tables + self.caches]
            maps = bytearray().join(self.encode(tensor_map(matrix)) for matrix in matrices)
            self.addresses = torch.tensor([*addresses, 0], dtype=torch.int64, device=self.device)
            self.maps = torch.frombuffer(maps, dtype=torch.uint8).to(self.device, copy=True)
            self.bound_to = pointers
