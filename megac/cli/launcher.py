"""--tensor-parallel: this process is the first rank, and torch starts one more for each further GPU."""

import atexit
import logging
import os
import signal
import sys
import tempfile
import warnings
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import start_processes

from megac.compiler.options import parse_device
from megac.errors import DeviceError, InputError, MegacError
from megac.generation import leading
from megac.generation.adapter import engine_of
from megac.runtime.group import LAG_SECONDS, OVERLAP
from megac.runtime.ranks import Ranks
from megac.tuning.processes import end_with_parent

Compile = Callable[[torch.device, Any], Any]  # for a device and a process group

_FOR_EVER = timedelta(days=36500)  # a follower waits so long for an order, or until the first rank's process ends
_EXIT_SECONDS = 5


def devices_for(count: int, device: str | None) -> list[torch.device]:
    if device not in (None, "cpu", "cuda"):
        raise InputError("--tensor-parallel takes the first GPUs. Choose them with CUDA_VISIBLE_DEVICES, not --device.")
    if parse_device(device).type == "cpu":
        return [torch.device("cpu")] * count
    if sys.platform != "linux":
        raise DeviceError("--tensor-parallel needs NCCL, which torch has only on Linux.")
    if (gpus := torch.cuda.device_count()) < count and not os.environ.get(OVERLAP):
        raise DeviceError(f"--tensor-parallel {count} needs {count} GPUs, and torch sees {gpus}. Lower it.")
    return [torch.device("cuda", rank % gpus) for rank in range(count)]


def lead(compiled: Compile, devices: list[torch.device]) -> Any:
    """This rank's model. The others compile theirs, and then do what `leading.everywhere` tells them."""
    folder = tempfile.TemporaryDirectory(prefix="megac-ranks-")
    path = os.path.join(folder.name, "store")
    if sys.platform == "linux":  # the ranks are on one machine, so nothing need listen on the network
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)  # The followers inherit that.
    try:
        followers: Any = start_processes(_follow, (compiled, devices, path), len(devices) - 1, join=False, daemon=True)
        atexit.register(_kill, followers.processes, folder)
    finally:
        signal.signal(signal.SIGINT, handler)
    _await_started(followers.processes, path)
    # megac's own limit must come first, since NCCL ends the process at the group's.
    model = compiled(devices[0], _group(0, devices, path, timedelta(seconds=2 * LAG_SECONDS)))
    atexit.register(_dismiss, engine_of(model).backend.ranks)
    return model


def _await_started(followers: list[Any], path: str) -> None:
    """torch's own wait for them takes no Ctrl-C, and does not see one end."""
    for rank, process in enumerate(followers, 1):
        while not os.path.exists(f"{path}.{rank}"):
            process.join(0.05)
            if process.exitcode is not None:
                raise DeviceError(f"The process of rank {rank} ended as it started, with status {process.exitcode}.")


def _group(rank: int, devices: list[torch.device], path: str, timeout: timedelta) -> Any:
    if devices[rank].type == "cuda":
        torch.cuda.set_device(devices[rank])
    else:
        torch.set_num_threads(max(1, torch.get_num_threads() // len(devices)))
    backend = "cpu:gloo,cuda:nccl" if len(set(devices)) == len(devices) else "gloo"
    try:
        dist.init_process_group(backend, None, timeout, len(devices), rank, dist.FileStore(path, len(devices)))
    except RuntimeError as error:
        raise DeviceError(f"The ranks' processes did not meet ({str(error).splitlines()[0]:.200}).") from None
    return dist.group.WORLD


def _follow(number: int, compiled: Compile, devices: list[torch.device], path: str) -> None:
    """The first rank speaks for all, and takes the terminal's signals."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    end_with_parent()
    Path(f"{path}.{number + 1}").touch()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    with suppress(MegacError):
        leading.follow(compiled(devices[number + 1], _group(number + 1, devices, path, _FOR_EVER)))
        dist.destroy_process_group()
    os._exit(0)  # After an error there is no group left with which to shut down in order.


def _dismiss(ranks: Ranks) -> None:
    with suppress(MegacError):
        ranks.tell(None)
        dist.destroy_process_group()


def _kill(processes: list[Any], folder: tempfile.TemporaryDirectory) -> None:
    """A follower holds nothing that would be lost."""
    for process in processes:
        process.kill()
        process.join(_EXIT_SECONDS)
    folder.cleanup()
