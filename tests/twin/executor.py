"""A backend that runs the generated kernels' own source on the host twin."""

import ctypes
import struct
import subprocess
import tempfile
import threading
from functools import cache, partial
from pathlib import Path

import torch

from megac.codegen import prefill, source
from megac.ir import block
from megac.ir.target import TARGETS
from megac.quantise.coded import tensors_of
from megac.runtime.cpu import CpuBackend
from megac.runtime.launch import KernelExecutor, ProgramMemory
from megac.runtime.prefill.arguments import dense_argument, formula_argument, multiply_launches
from megac.runtime.ranks import ALONE
from megac.runtime.speculation.launch import KernelSpeculator

HERE = Path(__file__).parent
FLAGS = ["-std=c++17", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing", "-U_FORTIFY_SOURCE"]
# These passes of g++ cost more time than they save in one test.
SKIPPED = "tree-dominator-opts", "tree-loop-optimize", "tree-pta", "tree-ch", "ivopts", "inline-functions-called-once"

_BUILDING = threading.Lock()


class TwinFault(Exception):
    """The kernel did what a GPU does not allow."""


@cache
def compiler():
    version = subprocess.run(["c++", "--version"], capture_output=True, text=True, check=True).stdout
    return "c++", *FLAGS, *(f"-fno-{name}" for name in SKIPPED if "Free Software Foundation" in version)


@cache
def precompiled(level):
    """A folder in which g++ finds the twin's header parsed already. Other compilers pass it by."""
    folder = tempfile.TemporaryDirectory()
    header = ["-x", "c++-header", HERE / "primitives.h"]
    subprocess.run([*compiler(), level, *header, "-o", Path(folder.name, "primitives.h.gch")], check=True)
    return folder


def build(kernel, name):
    with _BUILDING:  # ranks want the same kernel at the same time
        return _build(kernel, name)


@cache
def _build(kernel, name):
    primitives = source.template("base/primitives.cuh")
    assert primitives in kernel
    level = "-O1" if name == source.KERNEL_NAME else "-Og"  # the others take longer to build than to run
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cpp")
        path.write_text(kernel.replace(primitives, '#include "primitives.h"\n') + '#include "main.h"\n')
        options = level, "-shared", f"-DENTRY={name}", f"-I{precompiled(level).name}", f"-I{HERE}"
        subprocess.run([*compiler(), *options, path, "-o", path.with_suffix(".so")], check=True)
        return ctypes.CDLL(str(path.with_suffix(".so")))


def run(library, argument, blocks, shared_bytes, tensors, seed, inboxes=None):
    """With `inboxes`, the ranks are threads, and the first runs all their kernels. A dead rank's argument is None."""
    ranks = inboxes.ranks if inboxes else ALONE
    arguments, memory = zip(*ranks.meet("the twin", (argument, tensors)), strict=True)
    fault = ctypes.create_string_buffer(256)
    if not ranks.rank:
        owned = enumerate((*memory, inboxes.mapped if inboxes else ()))
        edges = [edge for k, own in owned for t in own for edge in (k, t.data_ptr(), t.data_ptr() + t.nbytes)]
        launches = (ctypes.c_void_p * ranks.count)(*(own and ctypes.addressof(own) for own in arguments))
        allocations = (ctypes.c_uint64 * len(edges))(*edges)
        library.twin_launch(launches, ranks.count, blocks, shared_bytes, allocations, len(edges) // 3, seed, fault)
    if found := ranks.first("its fault", fault.value):
        raise TwinFault(found.decode())


class Ended:
    def ended(self):
        return True


def encode(description):
    padding = 3 - len(description.sides)
    sides, box = (*description.sides, *[1] * padding), (*description.box, *[1] * padding)
    strides = (*description.strides, *[0] * padding)
    return struct.pack("10Q48x", description.address, description.item_bytes, *sides, *strides, *box)


def states_of(caches, unwritten=True):
    """A state of no positions may hold anything."""
    for own in caches:
        if own.recurrent and unwritten and not own.tokens:
            own.recurrent.words.fill_(torch.nan)
    return [cache.recurrent.words for cache in caches if cache.recurrent]


class TwinExecutor(KernelExecutor):
    """`edit` may change the source first. Each launch takes the next seed."""

    def __init__(self, certified, seed=0, edit=None, timeline=False, ranks=ALONE):
        super().__init__(certified, torch.device("cpu"), encode, timeline, ranks)
        kernel = source.render(certified, timeline)
        self.library, self.seed, self.inputs = build(edit(kernel) if edit else kernel, source.KERNEL_NAME), seed, []

    def bind(self, weights, tables):
        self.inputs = [part for tensor in (*weights.values(), *tables.values()) for part in tensors_of(tensor)]
        super().bind(weights, tables)

    def start(self, launch, flight):
        with torch.inference_mode():  # as a memset is indifferent to the mode in which the arena was made
            self.arena.fill_(-1)[: self.schedule.arena.cleared] = 0
        request, unwritten = flight.request, []
        caches = [member.cache for member in request.members if member.cache]
        for k, (own, last) in enumerate(zip(caches, request.last_runs(), strict=False)):
            ends = [
                last.end + request.new_tokens - 1,
                *(r.end for runs in request.given for r in runs if r.member == k),
            ]
            unwritten += [planes[..., len(own.tokens) : max(ends), :] for planes in own.caches.values()]
        for positions in unwritten if not flight.fed else ():
            positions.fill_(torch.nan)
        own = [self.arena, self.addresses, self.maps, flight.shared, flight.words]
        own += [m.mask.shared for m in request.members if m.mask]
        own += [self.cache_maps(cache) for cache in caches if cache.caches] + [flight.timeline] * self.records_timeline
        self.seed += 1
        tensors = own + self.inputs + [cache.storage for cache in caches] + states_of(caches, not flight.fed)
        if launch.fed:
            tensors.append(torch.frombuffer((ctypes.c_int64 * len(caches)).from_address(launch.fed), dtype=torch.int64))
        run(
            self.library, launch, self.schedule.sms, block.shared_bytes(self.schedule), tensors, self.seed, self.inboxes
        )
        flight.running = Ended()


class TwinSpeculator(KernelSpeculator):
    def __init__(self, certified, seed=0, edit=None, timeline=False, ranks=ALONE):
        super().__init__(certified, torch.device("cpu"), encode, timeline, ranks)
        kernel = source.render(certified, timeline)
        self.library, self.seed, self.inputs = build(edit(kernel) if edit else kernel, source.KERNEL_NAME), seed, {}
        for program in self.programs:
            program.bind = partial(self.bind, program)

    def bind(self, program, weights, tables):
        """On the CPU a drafter's tensors stay where its file has them, which no GPU would find aligned."""
        weights = {name: t.clone() if type(t) is torch.nn.Parameter else t for name, t in weights.items()}
        self.inputs[program] = [part for t in (*weights.values(), *tables.values()) for part in tensors_of(t)]
        ProgramMemory.bind(program, weights, tables)

    def start(self, argument, flight):
        request = flight.request
        caches = [request.member.cache] * 2 + [request.drafter_cache] * 2
        tensors = [flight.shared, flight.words, request.member.marks, request.token_map, *flight.timelines.values()]
        for program, own in zip(self.programs, caches, strict=False):
            program.arena.fill_(-1)[: program.schedule.arena.cleared] = 0
            for planes in own.caches.values():
                planes[..., len(own.tokens) :, :] = torch.nan
            if own.states is not None:
                own.states[len(own.tokens) :] = torch.nan
            tensors += [program.arena, program.addresses, program.maps, program.cache_maps(own), own.storage]
            tensors += states_of([own])
            tensors += self.inputs[program]
        self.seed += 1
        tensors = [tensor for tensor in tensors if tensor is not None]
        run(
            self.library,
            argument,
            self.programs[0].schedule.sms,
            self.speculation.shared_bytes,
            tensors,
            self.seed,
            self.inboxes,
        )
        flight.running = Ended()


class TwinBackend(CpuBackend):
    target = TARGETS["h100"]  # of the prefill's kernels

    def speculator(self, certified):
        return TwinSpeculator(certified, ranks=self.ranks)

    def executor(self, certified):
        return TwinExecutor(certified, ranks=self.ranks)

    def dense(self, matrix, room):
        library = build(prefill.render_dense(matrix.format, str(room.dtype).removeprefix("torch.")), prefill.DENSE_NAME)
        argument, values = dense_argument(matrix, room)
        run(library, argument, -(-argument.pieces // prefill.THREADS), 0, tensors_of(matrix), 0)
        return values

    def multiply(self, matrix, first, x, y, room):
        kind = prefill.Multiplier.fitting(len(x), self.target)
        argument, launches = multiply_launches(kind, 8, matrix, first, x, y, room)
        for name, blocks in launches.items():
            run(build(kind.render(), name), argument, blocks, kind.shared_bytes, [*tensors_of(matrix), x], 0)

    def formula(self, work):
        library = build(prefill.render(work), prefill.KERNEL_NAME)
        return lambda inputs, output: run(
            library, formula_argument(inputs, output), len(output), work.shared_bytes, inputs, 0
        )
