"""`megac doctor`: what is installed and what is missing."""

import platform
import tempfile
from collections.abc import Callable
from functools import partial
from importlib import metadata

import typer

from megac import __version__

_PACKAGES = ("torch", "transformers", "safetensors", "cuda-bindings", "jinja2", "networkx")


def _package(name: str) -> str:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        raise LookupError(f"install it with `pip install {name}`") from None


def _nvrtc() -> str:
    from megac.codegen import nvrtc

    nvrtc.compile_source('extern "C" __global__ void empty() {}', 90)
    return f"{nvrtc.version()}, compiles for sm_90"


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

    from megac.runtime import driver

    if not torch.cuda.is_available():
        cause = "torch finds no GPU or driver" if torch.version.cuda else "this torch is built without CUDA"
        raise LookupError(f"{cause}; models run on the CPU executor")
    device = torch.device("cuda", torch.cuda.current_device())
    target, (free, total) = driver.device_target(device), torch.cuda.mem_get_info(device)
    major, minor = divmod(driver.call("cuDriverGetVersion") // 10, 100)
    memory = f"{free / 1e9:.1f} of {total / 1e9:.1f} GB free"
    return f"{target.name}, sm_{target.arch}, {target.sms} SMs, {memory}, driver for CUDA {major}.{minor}"


def doctor() -> None:
    """Say what is installed and what is missing. Exits with 1 if more than a GPU is missing."""
    print(f"ok       {'megac':15}{__version__}, on Python {platform.python_version()}")
    checks: dict[str, Callable[[], str]] = {name: partial(_package, name) for name in _PACKAGES}
    broken = False
    for name, check in (checks | {"NVRTC": _nvrtc, "cache": _cache, "GPU": _gpu}).items():
        try:
            print(f"ok       {name:15}{check()}")
        except Exception as error:  # whatever is broken, the doctor reports it
            print(f"missing  {name:15}{error}")
            broken |= name != "GPU"
    raise typer.Exit(broken)
