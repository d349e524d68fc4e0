"""Compile CUDA source to a cubin with NVRTC. It needs no GPU, driver or nvcc."""

import re
from dataclasses import dataclass
from typing import Any

from megac.errors import DeviceError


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


def options(arch: int) -> list[str]:
    quiet = "--diag-suppress=177,550"  # generated code declares names that some formulas leave unused
    return [f"-arch=sm_{arch}", "-std=c++17", "-default-device", "--ptxas-options=-v", quiet]


def version() -> str:
    return ".".join(map(str, _call("nvrtcVersion")))


def compile_source(source: str, arch: int) -> Compiled:
    (program,) = _call("nvrtcCreateProgram", source.encode(), b"kernel.cu", 0, [], [])
    try:
        flags = [option.encode() for option in options(arch)]
        (failed,) = _library().nvrtcCompileProgram(program, len(flags), flags)
        log = _fetch("ProgramLog", program).rstrip(b"\0").decode(errors="replace")
        if failed:
            raise DeviceError(f"NVRTC {version()} could not compile the kernel for sm_{arch}:\n{log[:4000]}")
        return Compiled(_fetch("CUBIN", program), log)
    finally:
        _call("nvrtcDestroyProgram", program)


def _fetch(part: str, program: Any) -> bytes:
    data = bytearray(*_call(f"nvrtcGet{part}Size", program))
    _call(f"nvrtcGet{part}", program, data)
    return bytes(data)


def _library() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        raise DeviceError(
            f"NVRTC cannot be loaded ({str(error).splitlines()[0]}). "
            "Install it with `pip install cuda-bindings nvidia-cuda-nvrtc`."
        ) from error
    return nvrtc


def _call(function: str, *args: Any) -> list[Any]:
    status, *results = getattr(_library(), function)(*args)
    if status:
        raise DeviceError(f"{function} failed with {status.name}.")
    return results
