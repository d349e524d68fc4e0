import gc
import os

import pytest
import torch
from hypothesis import settings

from megac.ir.target import TARGETS
from tests.gpu.limits import keep_to_limits

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--limits", choices=TARGETS, help="Keep to this GPU's SMs, shared memory and kind of copies.")


def pytest_configure(config):
    if not torch.cuda.is_available():  # on a GPU, garbage would hold its memory
        gc.set_threshold(20_000)  # by default, collecting takes a twentieth of the run
    if name := config.getoption("--limits"):
        keep_to_limits(name)


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    base = tmp_path_factory.getbasetemp()  # a run's workers share its parent
    os.environ["MEGAC_CACHE_DIR"] = str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache")
    os.environ["MEGAC_TUNING_DIR"] = str(base / "tuning")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
