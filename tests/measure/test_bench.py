"""The benchmark's own logic, with the GPU's timers replaced."""

from contextlib import nullcontext

import pytest
import torch

import megac
from megac.measure import bench
from tests import tiny


@pytest.fixture
def model(monkeypatch):
    monkeypatch.setattr(bench, "SPAN", 4)
    monkeypatch.setattr(bench, "ceiling_seconds", lambda size, device: size / 1e9)
    monkeypatch.setattr(bench, "_cublas_seconds", lambda model, batch: 1.0)
    for name, stand_in in dict(device=nullcontext, synchronize=lambda: None, get_device_name=str).items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    return megac.compile(tiny.model("llama"), max_context=16 + bench.FOLLOW_UP + 1)


def test_every_time_comes_with_a_verdict(model):
    result = bench.bench(model, 16, 2, False, print)
    assert result.parity.holds and result.parity.positions == 2 * 5 and result.positions == (16, 20)
    assert result.bytes_per_token == 2 * (model.num_parameters() - 255 * 64) + 2 * 18 * 3 * 2 * 32 * 2
    assert result.efficiency == result.bytes_per_token / 1e6 / result.ms_per_token["megac"]
    assert len(result.ms_to_first_token) == 3 and min(result.ms_to_first_token.values()) > 0


def test_brief_times_only_greedy_decoding_and_its_baselines(model):
    result = bench.bench(model, 16, 1, False, print, brief=True)
    assert list(result.ms_per_token) == ["ceiling", "megac", "cuBLAS products", "transformers"]
    assert result.parity.holds and not result.ms_to_first_token


def test_a_wrong_result_is_not_timed(model, monkeypatch):
    monkeypatch.setattr("megac.runtime.cpu.CpuExecutor.multiply", lambda self, matrix, x: x @ matrix.float().T + 0.5)
    with pytest.raises(megac.MegacError, match=r"IS BROKEN.*not timed"):
        bench.bench(model, 16, 1, False, print)
