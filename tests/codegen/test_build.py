import pytest

import megac
from megac.codegen import cache, nvrtc, prefill, source
from megac.measure.ceiling import read_source
from megac.measure.verify import continuation
from megac.runtime.cpu import CpuBackend
from megac.runtime.cuda import checksum_source
from megac.schedule.knobs import Variant
from tests import tiny

EMPTY = 'extern "C" __global__ void empty() {}'


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        ("llama", "fast"),
        ("neox", "exact"),
        ("llama-fp32", "fast"),
        ("head-norms", "fast"),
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


def test_the_other_kernels_compile(monkeypatch):
    sources, formula = [read_source(), checksum_source(132)], CpuBackend.formula
    monkeypatch.setattr(
        CpuBackend, "formula", lambda self, work: (sources.append(prefill.render(work)), formula(self, work))[1]
    )
    continuation(megac.compile(tiny.model("neox")), [1, 2, 3], 1)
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
