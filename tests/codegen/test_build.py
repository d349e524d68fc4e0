import pytest

from megac.codegen import cache, nvrtc, source
from megac.measure.ceiling import read_source
from tests import tiny

EMPTY = 'extern "C" __global__ void empty() {}'


@pytest.mark.parametrize(
    ("name", "precision"),
    [("llama", "fast"), ("neox", "exact"), ("llama-fp32", "fast"), ("head-norms", "fast"), ("wide", "exact")],
)
def test_kernels_compile_without_spills(name, precision):
    compiled = nvrtc.compile_source(source.render(tiny.lowered(name, precision).certified), 90)
    assert compiled.cubin.startswith(b"\x7fELF")
    assert compiled.local_bytes == 0 and "warning" not in compiled.log


def test_the_ceilings_kernels_compile():
    assert nvrtc.compile_source(read_source(), 90).local_bytes == 0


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
