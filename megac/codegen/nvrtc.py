"""Compile CUDA source to a cubin, with the installed NVRTC that best fits the driver and the GPU.

It needs no GPU, driver or nvcc. NVRTC is called through ctypes because cuda-bindings offers no choice of library: it
takes one that happens to be loaded, else NVRTC 13 before 12, whatever the driver. Here the choice does not depend on
what was imported, so the tuner's worker processes, which load no torch, fill the cache for their parent.
"""

import re
import sys
from collections.abc import Iterator
from ctypes import CDLL, byref, c_char_p, c_int, c_size_t, c_void_p, create_string_buffer
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from megac.errors import DeviceError

# Where NVIDIA's wheels keep the library on Linux and on Windows, and where torch for Windows keeps its own.
_IN_WHEELS = ("nvidia/*/lib/libnvrtc.so.1[2-9]", "nvidia/*/bin/**/nvrtc64_1[2-9]0_0.dll", "torch/lib/nvrtc64_*_0.dll")

# A cubin for sm_XY also runs on sm_XZ where Z >= Y, but CUDA makes no such promise to or from a Tegra (Orin, Thor).
_TEGRA = (87, 101, 110)


class Version(NamedTuple):
    major: int
    minor: int

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"


@dataclass(frozen=True)
class Compiled:
    cubin: bytes
    log: str

    @property
    def registers(self) -> int:
        return max(map(int, re.findall(r"Used (\d+) registers", self.log)))

    @property
    def local_bytes(self) -> int:
        """Of stack and spills, which the kernel should have none of."""
        return sum(map(int, re.findall(r"(\d+) bytes (?:stack frame|spill stores)", self.log)))


@dataclass(frozen=True)
class Compiler:
    """One installed NVRTC."""

    library: CDLL
    version: Version
    file_bytes: int  # tells patch releases apart, which nvrtcVersion does not
    archs: tuple[int, ...]

    def arch_for(self, arch: int) -> int:
        """The newest architecture that it knows whose cubins run on `arch`, or 0."""
        if arch in self.archs:
            return arch
        earlier = [own for own in self.archs if own // 10 == arch // 10 and own < arch and own not in _TEGRA]
        return 0 if arch in _TEGRA else max(earlier, default=0)

    def fits_driver(self) -> bool:
        """A driver loads the cubins of every minor release of its own major version of CUDA, and of earlier ones."""
        driver = driver_version()
        return driver is None or self.version.major <= driver.major


@cache
def driver_version() -> Version | None:
    """The newest CUDA that the driver supports, if there is a driver. Asking does not initialise CUDA."""
    try:
        from cuda.bindings import driver

        failed, number = driver.cuDriverGetVersion()
    except (ImportError, RuntimeError):
        return None
    return None if failed or not number else Version(*divmod(number // 10, 100))


@cache
def compiler_for(arch: int, gpu: str | None = None) -> Compiler:
    """The best NVRTC for `arch`. It must also fit the driver if `gpu` names a GPU that is to run the result."""
    found, faults = [], []
    for search in (_in_wheels, _elsewhere):
        for path in search():
            try:
                found.append(_load(path))
            except OSError as error:
                faults.append(f"{path} cannot be loaded ({error})")
        if any(one.arch_for(arch) and one.fits_driver() for one in found):
            break
    if able := [one for one in found if one.arch_for(arch) and (one.fits_driver() or not gpu)]:
        return max(able, key=lambda one: (one.fits_driver(), one.arch_for(arch), one.version))
    for one in found:
        fault = f"needs a driver for CUDA {one.version.major}" if one.arch_for(arch) else f"does not know sm_{arch}"
        faults.append(f"NVRTC {one.version} {fault}")
    driver = driver_version() if gpu else None
    subject = f"{gpu} (sm_{arch}) and its driver for CUDA {driver}" if driver else f"sm_{arch}"
    cause = "; ".join(dict.fromkeys(faults)) or "none is installed"
    raise DeviceError(f"No NVRTC fits {subject}: {cause}. {_remedy(driver)}")


def _remedy(driver: Version | None) -> str:
    if driver is None or driver.major >= 13:
        return 'Run `pip install -U "nvidia-cuda-nvrtc<14"`.'
    if driver.major == 12:
        return "Run `pip install -U nvidia-cuda-nvrtc-cu12`, or update the NVIDIA driver to 580 or later."
    return "Update the NVIDIA driver to 580 or later."


def _in_wheels() -> Iterator[Path]:
    for folder in sys.path:
        for pattern in _IN_WHEELS:
            yield from sorted(Path(folder).absolute().glob(pattern))


def _elsewhere() -> list[Path]:
    """The library of a conda environment or a CUDA toolkit."""
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        return [Path(load_nvidia_dynamic_lib("nvrtc").abs_path)]
    except (ImportError, RuntimeError, OSError):
        return []


@cache
def _load(path: Path) -> Compiler:
    library = CDLL(str(path))
    library.nvrtcGetErrorString.restype = c_char_p
    major, minor, count = c_int(), c_int(), c_int()
    _call(library, "nvrtcVersion", byref(major), byref(minor))
    version = Version(major.value, minor.value)
    # NVRTC opens its builtins by their bare name, and the loader does not search a wheel's folder for them.
    for name in (f"libnvrtc-builtins.so.{version}", f"nvrtc-builtins64_{version.major}{version.minor}.dll"):
        if path.with_name(name).exists():
            CDLL(str(path.with_name(name)))
    _call(library, "nvrtcGetNumSupportedArchs", byref(count))
    archs = (c_int * count.value)()
    _call(library, "nvrtcGetSupportedArchs", archs)
    return Compiler(library, version, path.stat().st_size, tuple(archs))


def options(arch: int) -> list[str]:
    compiler = compiler_for(arch)
    flags = [f"-arch=sm_{compiler.arch_for(arch)}", "-std=c++17", "-default-device", "--ptxas-options=-v"]
    flags.append("--diag-suppress=177,550")  # generated code declares names that some formulas leave unused
    # From 12.9 on, NVRTC keeps results in the driver's cache, and one from there has no log of registers and spills.
    return flags + ["--no-cache"] * (compiler.version >= (12, 9))


def compile_source(source: str, arch: int) -> Compiled:
    compiler, program = compiler_for(arch), c_void_p()
    library, flags = compiler.library, [option.encode() for option in options(arch)]
    _call(library, "nvrtcCreateProgram", byref(program), source.encode(), b"kernel.cu", 0, None, None)
    try:
        failed = library.nvrtcCompileProgram(program, len(flags), (c_char_p * len(flags))(*flags))
        log = _fetch(library, "ProgramLog", program).rstrip(b"\0").decode(errors="replace")
        if failed:
            raise DeviceError(f"NVRTC {compiler.version} could not compile the kernel for sm_{arch}:\n{log[:4000]}")
        return Compiled(_fetch(library, "CUBIN", program), log)
    finally:
        _call(library, "nvrtcDestroyProgram", byref(program))


def _fetch(library: CDLL, output: str, program: c_void_p) -> bytes:
    size = c_size_t()
    _call(library, f"nvrtcGet{output}Size", program, byref(size))
    data = create_string_buffer(size.value)
    _call(library, f"nvrtcGet{output}", program, data)
    return data.raw


def _call(library: CDLL, function: str, *args: Any) -> None:
    if status := getattr(library, function)(*args):
        raise DeviceError(f"{function} failed with {library.nvrtcGetErrorString(status).decode()}.")
