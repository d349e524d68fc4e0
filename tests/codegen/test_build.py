import re
from dataclasses import replace

import pytest

import megac
from megac.codegen import cache, nvrtc, prefill, source
from megac.measure.ceiling import read_source
from megac.measure.verify import continuation
from megac.runtime.cpu import CpuBackend
from megac.runtime.cuda import checksum_source
from megac.schedule.knobs import Variant
from tests import tiny
from tests.gpu import edited
from tests.marks import slow

EMPTY = 'extern "C" __global__ void empty() {}'


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        slow("llama", "fast"),
        ("neox", "exact"),
        slow("llama-fp32", "fast"),
        slow("head-norms", "fast"),
        ("wide", "exact"),
        ("experts", "fast"),
    ],
)
def test_kernels_compile_without_spills(name, precision):
    compiled = nvrtc.compile_source(source.render(tiny.lowered(name, precision).certified), 90)
    assert compiled.cubin.startswith(b"\x7fELF")
    assert compiled.local_bytes == 0 and "warning" not in compiled.log


@pytest.mark.parametrize(("name", "variant"), [("llama", Variant(1, True)), ("neox", Variant(8, True))], ids=str)
def test_variants_compile_without_spills(name, variant):
    assert (
        nvrtc.compile_source(source.render(tiny.lowered(name, "fast", variant=variant).certified), 90).local_bytes == 0
    )


@pytest.mark.parametrize("edit", [edited.with_delays, edited.with_unbounded_waits])
@pytest.mark.slow
def test_the_gpu_tests_edits_still_fit_the_templates(edit):
    kernel = source.render(tiny.lowered("experts", "fast").certified)
    assert cache.build(edit(kernel), 90).cubin != cache.build(kernel, 90).cubin


def test_the_other_kernels_compile(monkeypatch):
    sources, formula = [read_source(), checksum_source(132)], CpuBackend.formula
    monkeypatch.setattr(
        CpuBackend, "formula", lambda self, work: (sources.append(prefill.render(work)), formula(self, work))[1]
    )
    continuation(megac.compile(tiny.model("neox")), [*range(20)], 1)
    assert len(sources) > 6 and not any(nvrtc.compile_source(text, 90).local_bytes for text in sources)


def test_a_second_build_comes_from_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MEGAC_CACHE_DIR", str(tmp_path))
    first = cache.build(EMPTY, 90)
    assert [path.read_text() for path in tmp_path.glob("*/kernel.cu")] == [EMPTY]
    monkeypatch.delattr(nvrtc, "compile_source")
    assert cache.build(EMPTY, 90) == first


def test_a_cache_that_cannot_be_written_costs_only_a_warning(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("MEGAC_CACHE_DIR", str(tmp_path / "file"))
    assert cache.build(EMPTY, 90).cubin.startswith(b"\x7fELF")
    assert "cannot use its cache" in caplog.text


def test_the_cache_follows_the_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("MEGAC_CACHE_DIR", str(tmp_path))
    own = nvrtc.compiler_for(90)
    for compiler in own, own, replace(own, version=nvrtc.Version(12, 1)), replace(own, file_bytes=own.file_bytes + 1):
        monkeypatch.setattr(nvrtc, "compiler_for", lambda arch, compiler=compiler: compiler)
        cache.build(EMPTY, 90)
    assert len(list(tmp_path.glob("*/kernel.cubin"))) == 3


def test_a_kernel_that_the_driver_has_seen_still_reports_its_registers(device):
    """The driver's own cache exists only where there is a GPU."""
    first, second = (nvrtc.compile_source(checksum_source(5), 90) for _ in range(2))
    assert first.registers == second.registers > 0


def test_a_compile_error_shows_the_log():
    with pytest.raises(megac.DeviceError, match=r'(?s)could not compile the kernel for sm_90.*"nothing" is undefined'):
        nvrtc.compile_source("__global__ void broken() { nothing(); }", 90)


# What nvrtcGetSupportedArchs gives for these releases, from sm_80 on.
KNOWN = {
    "12.6": (80, 86, 87, 89, 90),
    "12.8": (80, 86, 87, 89, 90, 100, 101, 120),
    "13.0": (80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121),
    "13.5": (80, 86, 87, 88, 89, 90, 100, 103, 107, 110, 120, 121),
}


@pytest.fixture
def machine(monkeypatch):
    """Sets the driver's CUDA version, and the releases of NVRTC that wheels and a toolkit provide."""

    def version(text):
        return nvrtc.Version(*map(int, text.split(".")))

    def install(driver, wheels, toolkit=""):
        monkeypatch.setattr(nvrtc, "driver_version", lambda: driver and version(driver))
        monkeypatch.setattr(nvrtc, "_in_wheels", wheels.split)
        monkeypatch.setattr(nvrtc, "_elsewhere", toolkit.split)
        monkeypatch.setattr(nvrtc, "_load", lambda name: nvrtc.Compiler(None, version(name), 0, KNOWN[name]))

    monkeypatch.setattr(nvrtc, "compiler_for", nvrtc.compiler_for.__wrapped__)
    return install


@pytest.mark.parametrize(
    ("driver", "wheels", "toolkit", "arch", "chosen", "compiled_for"),
    [
        ("12.8", "13.5 12.8", "", 90, "12.8", 90),
        ("12.2", "13.5 12.8", "", 90, "12.8", 90),
        ("12.8", "13.5", "12.6", 90, "12.6", 90),
        ("13.0", "12.8 13.5", "", 90, "13.5", 90),
        ("13.0", "12.8", "13.0", 90, "12.8", 90),
        ("13.0", "12.6", "13.0", 120, "13.0", 120),
        ("13.5", "13.0 13.5", "", 107, "13.5", 107),
        ("13.5", "13.0", "", 107, "13.0", 103),
        ("13.5", "12.8", "", 107, "12.8", 100),
        ("13.0", "12.8", "", 88, "12.8", 86),
        ("13.5", "13.5", "", 125, "13.5", 121),
        ("13.0", "13.5 12.8", "", 101, "12.8", 101),
    ],
)
def test_the_nvrtc_that_fits_is_chosen(machine, driver, wheels, toolkit, arch, chosen, compiled_for):
    machine(driver, wheels, toolkit)
    assert nvrtc.compiler_for(arch, "A GPU") == nvrtc.compiler_for(arch)
    assert str(nvrtc.compiler_for(arch).version) == chosen and f"-arch=sm_{compiled_for}" in nvrtc.options(arch)


@pytest.mark.parametrize(
    ("driver", "wheels", "arch", "cause", "remedy"),
    [
        ("12.8", "13.5", 90, "NVRTC 13.5 needs a driver for CUDA 13", "pip install -U nvidia-cuda-nvrtc-cu12"),
        ("12.8", "12.6 13.5", 120, "NVRTC 12.6 does not know sm_120; NVRTC 13.5 needs", "nvidia-cuda-nvrtc-cu12"),
        ("13.0", "12.8", 110, "NVRTC 12.8 does not know sm_110", 'pip install -U "nvidia-cuda-nvrtc<14"'),
        ("13.0", "", 90, "none is installed", 'pip install -U "nvidia-cuda-nvrtc<14"'),
        ("11.8", "12.8", 80, "NVRTC 12.8 needs a driver for CUDA 12", "Update the NVIDIA driver"),
    ],
)
def test_where_no_nvrtc_fits_the_error_says_how_to_mend_it(machine, driver, wheels, arch, cause, remedy):
    machine(driver, wheels)
    start = f"No NVRTC fits A GPU (sm_{arch}) and its driver for CUDA {driver}: {cause}"
    with pytest.raises(megac.DeviceError, match=f"{re.escape(start)}.*{re.escape(remedy)}"):
        nvrtc.compiler_for(arch, "A GPU")


@pytest.mark.parametrize("driver", [None, "12.4"])
def test_a_compile_for_another_machine_needs_no_fitting_driver(machine, driver):
    machine(driver, "12.6 13.5")
    assert str(nvrtc.compiler_for(100).version) == "13.5"


def test_wheels_are_found_on_linux_and_windows_and_a_damaged_one_is_named(tmp_path, monkeypatch):
    libraries = {
        "nvidia/cu13/lib/libnvrtc.so.13",
        "nvidia/cuda_nvrtc/lib/libnvrtc.so.12",
        "nvidia/cu13/bin/x86_64/nvrtc64_130_0.dll",
        "nvidia/cuda_nvrtc/bin/nvrtc64_120_0.dll",
        "torch/lib/nvrtc64_120_0.dll",
    }
    for name in *libraries, "nvidia/cu13/lib/libnvrtc.alt.so.13", "torch/lib/nvrtc64_120_0.alt.dll":
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    monkeypatch.setattr(nvrtc, "_elsewhere", list)
    with monkeypatch.context() as patch:
        patch.setattr("sys.path", [str(tmp_path)])
        assert set(nvrtc._in_wheels()) == {tmp_path / name for name in libraries}
        with pytest.raises(megac.DeviceError, match=r"libnvrtc\.so\.13 cannot be loaded .* Run `pip install"):
            nvrtc.compiler_for.__wrapped__(90)


def test_a_library_outside_the_wheels_compiles(monkeypatch):
    monkeypatch.setattr(nvrtc, "_in_wheels", list)
    monkeypatch.setattr(nvrtc, "compiler_for", nvrtc.compiler_for.__wrapped__)
    assert nvrtc.compile_source(EMPTY, 90).cubin.startswith(b"\x7fELF")
