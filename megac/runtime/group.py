"""Ranks that are the processes of a torch.distributed group: its collectives, its mapped memory, and their failures."""

import os
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from megac.errors import DeviceError, InputError
from megac.ir.block import MAX_RANKS
from megac.runtime.ranks import ALONE, Ranks, Several, T

LAG_SECONDS = 120  # for which a rank waits for another's host, which may have a kernel to compile
LOAD_SECONDS = 3600  # and for it to load the model

_CPU = torch.device("cpu")
OVERLAP = "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"  # torch's own switch for tests, whose ranks share a GPU


def ranks_of(group: object) -> Ranks:
    if group is None:
        return ALONE
    if not dist.is_available() or not isinstance(group, dist.ProcessGroup):
        raise InputError(
            f"process_group must be a torch.distributed group that this process is in, not {group!r:.60}. "
            "After init_process_group, torch.distributed.group.WORLD has all the ranks."
        )
    if group.size() > MAX_RANKS:
        raise InputError(
            f"process_group has {group.size()} ranks, and megac takes up to {MAX_RANKS}. Pass a smaller one."
        )
    return Group(group) if group.size() > 1 else ALONE


class Group(Several):
    """The hosts meet in gloo groups of their own, so the program's use of `group` cannot come between them."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group, self.rank, self.count = group, group.rank(), group.size()
        self._lost = ""
        self._own: list[Any] = []  # one for loading, and one for all else
        with self._bounded():
            for seconds in LOAD_SECONDS, LAG_SECONDS:
                members, limit = dist.get_process_group_ranks(group), timedelta(seconds=seconds)
                self._own.append(dist.new_group(members, limit, "gloo", use_local_synchronization=True))

    @property
    def _hosts(self) -> Any:
        return self._own[-1]

    @contextmanager
    def _bounded(self) -> Iterator[None]:
        """After a collective has failed, nothing says which of its messages are still to come."""
        if self._lost:
            raise DeviceError(self._lost)
        try:
            with self.uninterrupted():
                yield
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            cause = str(error).strip().partition("\n")[0].rpartition("] ")[2].partition(". ")[0]
            self._lost = (
                f"Rank {self.rank} has lost another rank, which has ended or is over {LAG_SECONDS} s behind "
                f"({cause:.200}). Start all the ranks again."
            )
        if self._lost:
            self._close()
            raise DeviceError(self._lost)

    def _close(self) -> None:
        """That tells the ranks which wait for this one."""
        while self._own:
            dist.destroy_process_group(self._own.pop())

    @contextmanager
    def uninterrupted(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        caught = []
        handler = signal.signal(signal.SIGINT, lambda *_: caught.append(True))
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, handler or signal.SIG_DFL)
            if caught:
                signal.raise_signal(signal.SIGINT)

    def gathered(self, value: T) -> list[T]:
        values = [value] * self.count
        with self._bounded():
            dist.all_gather_object(values, value, self._hosts)
        return values

    @contextmanager
    def loading(self) -> Iterator[None]:
        """For work without meetings, which may take one rank much longer than another."""
        try:
            yield
        except KeyboardInterrupt:  # which must not wait for that
            self._lost = "This rank was interrupted."
            self._close()
            raise
        finally:
            if not self._lost:
                with self._bounded():
                    dist.barrier(self._own[0])

    def add_up(self, values: torch.Tensor) -> None:
        """With a limit, NCCL's wait holds the host until the sum is there. Else a lost rank would hang the GPU."""
        with self._bounded():
            work: Any = dist.all_reduce(values, group=self.group if values.is_cuda else self._hosts, async_op=True)
            work.wait(timedelta(seconds=LAG_SECONDS))

    def mapped(self, words: int, device: torch.device) -> list[torch.Tensor]:
        from torch.distributed import _symmetric_memory as symmetric

        with self.together():
            own = symmetric.empty(words, dtype=torch.int64, device=device)
        with self._bounded():
            handle = symmetric.rendezvous(own, self._hosts)
            return [own if k == self.rank else handle.get_buffer(k, (words,), own.dtype) for k in range(self.count)]

    def tell(self, order: T) -> T:
        box = [order]
        with self._bounded():
            dist.broadcast_object_list(box, group=self.group, device=_CPU, group_src=0)
        return box[0]

    def check_devices(self, device: torch.device) -> None:
        """Each rank needs a GPU of its own, of one kind, from which it can write into all the others'."""
        if device.type != "cuda":
            self.meet(_CPU.type)
            return
        visible = [str(torch.cuda.get_device_properties(k).uuid) for k in range(torch.cuda.device_count())]
        own = socket.gethostname(), torch.cuda.get_device_name(device), visible[device.index]
        hosts, names, gpus = zip(*self.meet(device.type, own), strict=True)
        if len(set(hosts)) > 1 or len(set(names)) > 1:
            found = ", ".join(sorted({f"{name} on {host}" for host, name in zip(hosts, names, strict=True)}))
            raise DeviceError(f"The ranks need GPUs of one kind in one machine, and have {found}.")
        if len(set(gpus)) < self.count and not os.environ.get(OVERLAP):
            raise DeviceError(
                f"{self.count} ranks have {len(set(gpus))} GPUs between them, and each needs one of its own. "
                "Start fewer ranks, or give each its `device`."
            )
        for rank, gpu in enumerate(gpus):
            if gpu not in visible:
                raise DeviceError(f"Rank {self.rank} cannot see the GPU of rank {rank}. Widen CUDA_VISIBLE_DEVICES.")
            if gpu != own[2] and not torch.cuda.can_device_access_peer(device.index, visible.index(gpu)):
                raise DeviceError(
                    f"{device} has no peer access to cuda:{visible.index(gpu)}, and the kernel writes into its peers' "
                    "memory. `nvidia-smi topo -p2p w` shows the GPUs that can; most GeForce cards cannot."
                )
