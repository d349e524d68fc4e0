"""The driver's errors and queries, on a mock of the bindings that keeps their real enums."""

from types import SimpleNamespace

import pytest
import torch

import megac
from megac.codegen import nvrtc
from megac.runtime import driver

cu = pytest.importorskip("cuda.bindings.driver")
GPU, OK = torch.device("cuda", 1), cu.CUresult.CUDA_SUCCESS


@pytest.fixture
def mock(monkeypatch):
    bindings = SimpleNamespace(
        CUdevice_attribute=cu.CUdevice_attribute,
        cuInit=lambda flags: (OK,),
        cuDeviceGet=lambda index: (OK, f"device {index}"),
        cuCtxPushCurrent=lambda context: (OK,),
    )
    monkeypatch.setattr(driver, "bindings", lambda: bindings)
    monkeypatch.setattr(driver, "_context", lambda index: None)
    return bindings


def failing(name):
    return lambda *args: (getattr(cu.CUresult, f"CUDA_ERROR_{name}"),)


@pytest.mark.parametrize(
    ("name", "advice", "sticky"),
    [
        ("ILLEGAL_ADDRESS", "cannot use the GPU again", True),
        ("LAUNCH_FAILED", "cannot use the GPU again", True),
        ("ASSERT", "cannot use the GPU again", True),
        ("LAUNCH_TIMEOUT", "drives a display", True),
        ("OUT_OF_MEMORY", "too little GPU memory", False),
        ("INVALID_IMAGE", "Update the NVIDIA driver", False),
        ("COOPERATIVE_LAUNCH_TOO_LARGE", "all SMs", False),
        ("INVALID_VALUE", "megac doctor", False),
    ],
)
def test_an_error_says_what_to_do(mock, name, advice, sticky):
    mock.cuCtxSynchronize = failing(name)
    with pytest.raises(megac.DeviceError, match=f"cuCtxSynchronize failed with CUDA_ERROR_{name}.*{advice}") as raised:
        driver.call("cuCtxSynchronize")
    assert ("must be restarted" in str(raised.value)) == sticky


def test_every_error_that_cuda_documents_as_sticky_asks_for_a_restart(mock):
    sticky = [code for code in cu.CUresult if "relaunched" in (code.__doc__ or "")]
    if not sticky:
        pytest.skip("this cuda-bindings does not document its error codes")
    for code in sticky:
        mock.cuCtxSynchronize = lambda code=code: (code,)
        with pytest.raises(megac.DeviceError, match="must be restarted"):
            driver.call("cuCtxSynchronize")


def test_a_function_that_the_driver_lacks_is_a_device_error(mock):
    def missing():
        raise RuntimeError('Function "cuTensorMapEncodeTiled" not found')

    mock.cuTensorMapEncodeTiled = missing
    with pytest.raises(megac.DeviceError, match=r"not found\)\. Install or update the NVIDIA driver"):
        driver.call("cuTensorMapEncodeTiled")


def test_a_failed_pop_is_raised_unless_it_would_hide_the_first_error(mock):
    mock.cuCtxSynchronize = mock.cuCtxPopCurrent = failing("ILLEGAL_ADDRESS")
    with pytest.raises(megac.DeviceError, match="cuCtxSynchronize"), driver.on_device(GPU):
        driver.call("cuCtxSynchronize")
    with pytest.raises(megac.DeviceError, match="cuCtxPopCurrent"), driver.on_device(GPU):
        pass


def test_the_context_is_popped_once_after_an_interrupt(mock):
    pops = []
    mock.cuCtxPopCurrent = lambda: (OK, pops.append(1))
    with pytest.raises(KeyboardInterrupt), driver.on_device(GPU):
        raise KeyboardInterrupt
    assert pops == [1]


def test_the_watchdog_is_asked_of_the_right_gpu(mock):
    limited = cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_KERNEL_EXEC_TIMEOUT, "device 1"
    mock.cuDeviceGetAttribute = lambda *asked: (OK, int(asked == limited))
    assert [driver.has_watchdog.__wrapped__(torch.device("cuda", index)) for index in (0, 1)] == [False, True]


@pytest.mark.parametrize(("number", "version"), [(12080, (12, 8)), (13000, (13, 0)), (0, None)])
def test_the_drivers_version(monkeypatch, number, version):
    monkeypatch.setattr(cu, "cuDriverGetVersion", lambda: (OK, number))
    assert nvrtc.driver_version.__wrapped__() == version


def test_a_gpu_whose_driver_no_nvrtc_fits_is_refused_before_any_compile(monkeypatch):
    found = SimpleNamespace(name="A100", major=8, minor=0, multi_processor_count=108, shared_memory_per_block_optin=1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: found)
    monkeypatch.setattr(nvrtc, "driver_version", lambda: nvrtc.Version(11, 8))
    with pytest.raises(megac.DeviceError, match=r"A100 \(sm_80\) and its driver for CUDA 11\.8: NVRTC 1\d\.\d+ needs"):
        driver.device_target(GPU)


@pytest.mark.gpu
def test_a_real_lack_of_memory_is_named_and_leaves_the_gpu_usable():
    device = torch.device("cuda", 0)
    with pytest.raises(megac.DeviceError, match="too little GPU memory"), driver.on_device(device):
        driver.call("cuMemAlloc", 4 * torch.cuda.get_device_properties(device).total_memory)
    assert torch.ones(3, device=device).sum().item() == 3
