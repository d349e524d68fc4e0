import os
import re

import pytest
import torch
from hypothesis import settings

from megac.ir.target import TARGETS
from tests.gpu.limits import keep_to_limits

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Further cases of tests that CI runs on others. With these too, it would take over 15 minutes.
SLOW = (
    r"test_a_padded_batch_matches_the_reference\[(shared-expert|wide-neox|neox|head-norms)-",
    r"test_distribution\[(cpu|twin)-\d+-(top-k by default|no filter|top-p alone|min-p alone)",
    r"test_real_models_give_the_references_tokens\[(distilgpt2|pythia-70m)",
    r"test_tiny_models_match_the_reference\[.*'sms': 1",
)


def pytest_itemcollected(item):
    if any(re.match(pattern, item.name) for pattern in SLOW):
        item.add_marker("slow")


def pytest_addoption(parser):
    parser.addoption("--limits", choices=TARGETS, help="Keep to this GPU's SMs, shared memory and kind of copies.")


def pytest_configure(config):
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
