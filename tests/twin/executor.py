"""An executor that runs the generated kernel's own source on the host twin."""

import ctypes
import struct
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import torch

from megac.codegen import source
from megac.runtime.launch import KernelExecutor

HERE = Path(__file__).parent
FLAGS = ["-std=c++17", "-O1", "-shared", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing", "-U_FORTIFY_SOURCE"]


class TwinFault(Exception):
    """The kernel did what a GPU does not allow."""


@cache
def build(kernel):
    primitives = source.template("primitives.cuh")
    assert primitives in kernel
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cpp")
        path.write_text(kernel.replace(primitives, '#include "primitives.h"\n') + '#include "main.h"\n')
        subprocess.run(["c++", *FLAGS, f"-I{HERE}", path, "-o", path.with_suffix(".so")], check=True)
        return ctypes.CDLL(str(path.with_suffix(".so")))


class TwinExecutor(KernelExecutor):
    """`edit` may change the source first. Each launch takes the next seed."""

    def __init__(self, certified, tables, seed=0, edit=None):
        super().__init__(certified, tables, torch.device("cpu"))
        kernel = source.render(certified)
        self.library, self.seed, self.weights = build(edit(kernel) if edit else kernel), seed, []

    def encode(self, description):
        padding = 3 - len(description.sides)
        sides, box = (*description.sides, *[1] * padding), (*description.box, *[1] * padding)
        strides = (*description.strides, *[0] * padding)
        return struct.pack("10Q48x", description.address, description.item_bytes, *sides, *strides, *box)

    def bind(self, bound):
        self.weights = [tensor for tensors in bound.values() for tensor in tensors]
        super().bind(bound)

    def run(self, launch, control):
        self.arena.fill_(-1)[: self.schedule.arena.cleared] = 0
        for kv in self.caches:
            kv.fill_(torch.nan)
        tensors = [self.arena, self.addresses, self.maps, control, *self.tables, *self.caches, *self.weights]
        edges = [edge for tensor in tensors for edge in (tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes)]
        fault = ctypes.create_string_buffer(256)
        self.seed += 1
        allocations = (ctypes.c_uint64 * len(edges))(*edges)
        self.library.twin_launch(ctypes.byref(launch), allocations, len(tensors), ctypes.c_uint64(self.seed), fault)
        if fault.value:
            raise TwinFault(fault.value.decode())
