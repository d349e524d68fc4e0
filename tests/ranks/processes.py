"""Ranks as processes that meet over gloo, as under torchrun."""

import multiprocessing
import os
import pickle
import tempfile
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["megac.api", "tests.tiny", "pytest"])  # so that only one process imports torch


def _rank(rank, count, folder, environment, function, args):
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.FileStore(f"{folder}/store", count), rank=rank, world_size=count)
    try:
        outcome = True, function(dist.group.WORLD, *args)
    except BaseException:
        outcome = False, traceback.format_exc()
    Path(folder, str(rank)).write_bytes(pickle.dumps(outcome))


def on_each(count, function, *args, seconds=600, stopped=()):
    """What `function(group, *args)` returns on each rank, or None where its process has died or is `stopped`.

    Every other process must exit by itself, with status 0.
    """
    with tempfile.TemporaryDirectory() as folder:
        shared = count, folder, dict(os.environ), function, args
        processes = [_CONTEXT.Process(target=_rank, args=(rank, *shared)) for rank in range(count)]
        try:
            for process in processes:
                process.start()
            for rank in set(range(count)) - set(stopped):
                processes[rank].join(seconds)
                assert processes[rank].exitcode is not None, f"rank {rank} hangs"
        finally:
            for process in processes:
                process.kill()
        paths = [Path(folder, str(rank)) for rank in range(count)]
        outcomes = [pickle.loads(path.read_bytes()) if path.exists() else (True, None) for path in paths]
        assert all(ended for ended, _ in outcomes), "\n".join(text for ended, text in outcomes if not ended)
        assert not any(process.exitcode for process, path in zip(processes, paths, strict=True) if path.exists())
    return [result for _, result in outcomes]
