"""`megac doctor` on a mock GPU, whose kernel can be made to fail, and on a real one."""

import ctypes
import re
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from megac.codegen import nvrtc
from megac.errors import DeviceError
from megac.runtime import driver


@pytest.fixture
def gpu(monkeypatch):
    """Its memory is the host's. A test may change any of its fields."""
    gpu = SimpleNamespace(name="Mock", major=8, minor=9, multi_processor_count=6, shared_memory_per_block_optin=1024)
    gpu.seen, gpu.watchdog, gpu.error, gpu.cuda = 6, False, None, nvrtc.Version(13, 0)

    class Kernel:
        def __init__(self, cubin, name, threads, shared_bytes, device):
            assert cubin.startswith(b"\x7fELF") and name.encode() in cubin

        def launch(self, blocks, words, together):
            assert together
            (ctypes.c_int * (1 + blocks)).from_address(words.value)[1:] = range(gpu.seen, gpu.seen + blocks)

    def call(function):
        if gpu.error:
            raise gpu.error

    monkeypatch.setattr("megac.cli.doctor._device", lambda: torch.device("cpu"))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (20e9, 24e9))
    monkeypatch.setattr(nvrtc, "driver_version", lambda: gpu.cuda)
    monkeypatch.setattr(nvrtc, "compiler_for", nvrtc.compiler_for.__wrapped__)
    monkeypatch.setattr(driver, "has_watchdog", lambda device: gpu.watchdog)
    monkeypatch.setattr(driver, "on_device", nullcontext)
    monkeypatch.setattr(driver, "Kernel", Kernel)
    monkeypatch.setattr(driver, "call", call)
    return gpu


@pytest.mark.parametrize(("watchdog", "limit"), [(False, "none"), (True, "a display's watchdog")])
def test_a_healthy_gpu(megac, gpu, watchdog, limit):
    gpu.watchdog = watchdog
    status, printed = megac("doctor")
    assert status == 0 and "Mock, sm_89, 6 SMs, 20.0 of 24.0 GB free" in printed
    assert re.search(r"driver +for CUDA 13\.0, fits NVRTC 1\d\.\d+'s code for sm_89", printed)
    assert re.search(f"time limit +{limit}", printed) and "6 blocks ran together" in printed


@pytest.mark.parametrize(
    ("field", "value", "line"),
    [
        ("seen", 5, "kernel +6 of 6 blocks gave a wrong result"),
        ("error", DeviceError("The launch failed."), "kernel +The launch failed"),
        ("cuda", nvrtc.Version(11, 8), "driver +No NVRTC fits Mock .* Update the NVIDIA driver"),
        ("major", 7, "driver +Mock is sm_79"),
    ],
)
def test_a_gpu_that_cannot_run_the_kernel_is_a_failure(megac, gpu, field, value, line):
    setattr(gpu, field, value)
    status, printed = megac("doctor")
    assert status == 1 and re.match(f"failed +{line}", printed.splitlines()[-1])


@pytest.mark.parametrize(
    ("built", "cuda", "cause"),
    [
        (None, None, "this torch is built without CUDA"),
        ("13.0", None, "torch finds no GPU or driver"),
        ("13.0", nvrtc.Version(12, 8), "this torch is built for CUDA 13.0 and the driver is for 12.8"),
    ],
)
def test_the_lack_of_a_gpu_is_explained_and_is_no_failure(megac, monkeypatch, built, cuda, cause):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", built)
    monkeypatch.setattr(nvrtc, "driver_version", lambda: cuda)
    monkeypatch.setattr(nvrtc, "compiler_for", nvrtc.compiler_for.__wrapped__)
    status, printed = megac("doctor")
    assert status == 0 and re.match(f"missing +GPU +{cause}", printed.splitlines()[-1])


@pytest.mark.gpu
def test_the_kernel_runs_on_a_real_gpu(megac):
    status, printed = megac("doctor")
    assert status == 0 and "blocks ran together and gave the right result" in printed, printed
    assert re.search(r"ok +driver +for CUDA 1\d\.\d+, fits NVRTC", printed) and re.search("ok +time limit", printed)
