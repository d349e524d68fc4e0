import gc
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
    r"test_a_padded_batch_matches_the_reference\[(shared-expert|wide|neox|head-norms|llama-fp32)-",
    r"test_distribution\[(cpu|twin)-\d+-(top-k by default|no filter|top-p alone|min-p alone)",
    r"test_distribution\[(cpu-\d+-top-k past|\w+-\d+-a top-k of two)",
    r"test_exact_matches_the_reference\[(llama|llama-fp32|neox-serial|window-softcap|experts|wide|odd-sizes)\]",
    r"test_exact_matches_the_dequantised_reference\[cpu-(llama|experts)-",
    r"test_the_prefill_in_the_weights_dtype_keeps_the_fast_promise\[neox",
    r"test_the_cache_grows_during_a_call\[cpu-penalty",
    r"test_every_shape_fits_99_kib_on_few_sms_or_many\[(mistral|tinyllama|llama-3.2|qwen3-0.6b|qwen2.5-0.5b)",
    r"test_kernels_compile_without_spills\[(llama|head-norms)",
    r"test_real_models_give_the_references_tokens\[(smollm2|distilgpt2|pythia-70m)",
    r"test_tiny_models_match_the_reference\[.*'sms': 1",
)


def pytest_itemcollected(item):
    if any(re.match(pattern, item.name) for pattern in SLOW):
        item.add_marker("slow")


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
