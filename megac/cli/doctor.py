"""`megac doctor`: what is installed, what is missing, and whether a kernel runs on the GPU."""

import ctypes
import platform
import tempfile
from collections.abc import Callable
from functools import partial
from importlib import metadata
from typing import TYPE_CHECKING

import typer

from megac import __version__
from megac.cli.terminal import show
from megac.codegen import nvrtc

if TYPE_CHECKING:
    import torch

_PACKAGES = ("torch", "transformers", "safetensors", "cuda-bindings", "jinja2", "networkx")

# Like the decode kernel, it has one block on each SM, and the blocks wait for one another. Each adds itself to
# words[0], polls that for a bounded time, and then writes its own index plus the number of blocks that it saw.
_ROLL_CALL = """
extern "C" __global__ void roll_call(unsigned* words) {
  unsigned seen = atomicAdd(words, 1u) + 1;
  for (int polls = 0; seen < gridDim.x && polls < (1 << 20); polls++) seen = *(volatile unsigned*)words;
  words[1 + blockIdx.x] = seen + blockIdx.x;
}
"""


class _NoGpuError(LookupError):
    """The one lack that is no fault, since models then run on the CPU."""


def _package(name: str) -> str:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        raise LookupError(f"install it with `pip install {name}`") from None


def _nvrtc() -> str:
    nvrtc.compile_source(_ROLL_CALL, 90)
    return f"{nvrtc.compiler_for(90).version}, compiles for sm_90"


def _cache() -> str:
    from megac.codegen.cache import cache_dir

    try:
        cache_dir().mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=cache_dir()).close()
    except OSError as error:
        raise LookupError(f"cannot write to {cache_dir()} ({error.strerror}); set MEGAC_CACHE_DIR") from None
    return str(cache_dir())


def _gpu() -> str:
    import torch

    device = _device()
    found, (free, total) = torch.cuda.get_device_properties(device), torch.cuda.mem_get_info(device)
    memory = f"{free / 1e9:.1f} of {total / 1e9:.1f} GB free"
    return f"{found.name}, sm_{found.major}{found.minor}, {found.multi_processor_count} SMs, {memory}"


def _device() -> "torch.device":
    import torch

    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    built, driver = torch.version.cuda, nvrtc.driver_version()
    if not built:
        cause = "this torch is built without CUDA"
    elif driver and driver.major < int(built.split(".")[0]):
        cause = f"this torch is built for CUDA {built} and the driver is for {driver} (update it, or change torch)"
    else:
        cause = "torch finds no GPU or driver"
    raise _NoGpuError(f"{cause}; models run on the CPU executor")


def _driver() -> str:
    from megac.runtime import driver

    arch = driver.device_target(_device()).arch
    compiler = nvrtc.compiler_for(arch)
    return f"for CUDA {nvrtc.driver_version()}, fits NVRTC {compiler.version}'s code for sm_{compiler.arch_for(arch)}"


def _time_limit() -> str:
    from megac.runtime import driver

    return "a display's watchdog ends any kernel that runs for seconds" if driver.has_watchdog(_device()) else "none"


def _kernel() -> str:
    import torch

    from megac.runtime import driver

    device = _device()
    target = driver.device_target(device)
    cubin = nvrtc.compile_source(_ROLL_CALL, target.arch).cubin
    kernel = driver.Kernel(cubin, "roll_call", 1, target.shared_bytes, device)
    words = torch.zeros(1 + target.sms, dtype=torch.int32, device=device)
    with driver.on_device(device):
        kernel.launch(target.sms, ctypes.c_void_p(words.data_ptr()), together=True)
        driver.call("cuCtxSynchronize")
    if wrong := sum(word != target.sms + block for block, word in enumerate(words[1:].tolist())):
        raise LookupError(f"{wrong} of {target.sms} blocks gave a wrong result; check the GPU and its driver")
    return f"{target.sms} blocks ran together and gave the right result"


def doctor() -> None:
    """Say what is installed, and run a small kernel on the GPU. Exits with 1 on any fault but the lack of a GPU."""
    show(f"ok       {'megac':15}{__version__}, on Python {platform.python_version()}")
    checks: dict[str, Callable[[], str]] = {name: partial(_package, name) for name in _PACKAGES}
    on_gpu = {"GPU": _gpu, "driver": _driver, "time limit": _time_limit, "kernel": _kernel}
    broken = False
    for name, check in (checks | {"NVRTC": _nvrtc, "cache": _cache} | on_gpu).items():
        try:
            show(f"ok       {name:15}{check()}")
        except Exception as error:  # whatever is broken, the doctor reports it
            fault = not isinstance(error, _NoGpuError)
            show(f"{'failed' if fault and name in on_gpu else 'missing':9}{name:15}{error}")
            broken |= fault
            if name in on_gpu:  # the later checks would only say the same
                break
    raise typer.Exit(broken)
