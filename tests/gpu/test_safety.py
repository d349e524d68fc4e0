"""No hang, and the same bits under any timing."""

import _thread
import os
import shutil
import signal
import statistics
import subprocess
import sys
import threading
import time

import pytest
import torch
from transformers import AutoModelForCausalLM

import megac
from megac.measure.verify import continuation
from megac.runtime.driver import device_target
from megac.runtime.kv import KVCache
from megac.runtime.request import Member, Request, Run
from megac.schedule.knobs import Variant
from megac.validator.certify import Certified
from tests import real, rows, tiny
from tests.codegen import formats
from tests.gpu import edited
from tests.validator.build import edit

pytestmark = pytest.mark.gpu

SOAK = 1 if os.environ.get("SOAK") else 0.02  # the share of the full soak that runs


def lower(model, **knobs):
    return tiny.lower(model, "fast", 512, device_target(model.device), **knobs)


def soaked(name, llama):
    if name == "pythia-14m":
        return AutoModelForCausalLM.from_pretrained(real.PYTHIA).cuda()
    if name == "lossless":
        return formats.lossless_experts().cuda()
    return tiny.model(name).cuda() if name in tiny.CASES | tiny.NEWER_CASES else llama


def test_a_planted_deadlock_raises_and_the_process_goes_on():
    lowered = lower(tiny.model("llama").cuda())
    sound = edited.executor(lowered)
    before = lowered.decode(sound, [1], 16).tokens
    stuck = edit(lowered.schedule, "stages.1.phases.2.tasks.1.waits.0.extra", 1)
    executor, start = edited.executor(lowered, certified=Certified(stuck)), time.perf_counter()
    with pytest.raises(megac.DeviceError, match=r"SM 1 was in \S+o_proj .*waiting for the counter phase2"):
        lowered.decode(executor, [1], 16)
    print(f"a planted deadlock raised after {time.perf_counter() - start:.2f} s")
    assert time.perf_counter() - start < 5
    assert lowered.decode(sound, [1], 16).tokens == before


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
def test_memcheck_is_clean(pytestconfig):
    command = ["compute-sanitizer", "--tool", "memcheck", "--kernel-name", "kns=megac", "--show-backtrace", "no"]
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}  # so each tensor has bounds of its own
    script = [sys.executable, "-m", "tests.gpu.memcheck", *filter(None, [pytestconfig.getoption("--limits")])]
    result = subprocess.run(
        [*command, *script], cwd=real.ROOT, env=environment, capture_output=True, text=True, timeout=600
    )
    # cuda-bindings asks the driver for every function that it knows, and each one that is lacking counts as an error.
    probes = result.stdout.count("on CUDA API call to cuGetProcAddress")
    print(
        *(line for line in result.stdout.splitlines() if "cuGetProcAddress" not in line and line.strip("= ")), sep="\n"
    )
    print(f"{probes} of these are probes for driver functions")
    assert result.returncode == 0 and f"ERROR SUMMARY: {probes} error" in result.stdout, result.stderr[-1500:]


@pytest.fixture
def interruptible():
    """A shell's background job ignores Ctrl-C."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.alone
def test_ctrl_c_stops_a_long_generation(llama, interruptible):
    compiled = megac.compile(llama)
    before = continuation(compiled, [1, 2], 8)
    for delay in (0.05, 0.3, 0.7):
        threading.Timer(delay, _thread.interrupt_main).start()
        start = time.perf_counter()
        with pytest.raises(KeyboardInterrupt):
            continuation(compiled, [1, 2], 4000)
        torch.cuda.synchronize()
        late = time.perf_counter() - start - delay
        print(f"Ctrl-C stopped the kernel after {1000 * late:.1f} ms")
        assert late < 1 and continuation(compiled, [1, 2], 8) == before


@pytest.mark.alone
@pytest.mark.parametrize(
    ("name", "tokens"),
    [
        ("pythia-14m", 1_000_000),
        ("llama-3.2-1b", 20_000),
        ("experts", 200_000),
        ("delta", 200_000),
        ("lossless", 100_000),
    ],
)
def test_random_delays_change_no_bit(name, tokens, llama):
    model, split = soaked(name, llama), dict(split_above=150, split_step=32)  # so that the longer requests are split
    lowered = lower(model, **split)
    plain, delayed = edited.executor(lowered), edited.executor(lowered, edited.with_delays)
    requests = [([11 * k + 1, 7 * k + 2], 100 + 37 * k) for k in range(8)]
    expected = [lowered.decode(plain, *request) for request in requests]

    def check(executor, k):
        decoded = lowered.decode(executor, *requests[k])
        assert decoded.tokens == expected[k].tokens
        assert torch.equal(decoded.logits.view(torch.int32), expected[k].logits.view(torch.int32))
        return len(decoded.logits)

    if name != "lossless":  # whose hand-overs are those of "experts"
        with_fences = edited.executor(lower(model, tagged=False, **split))
        assert all(check(with_fences, k) for k in range(len(requests)))
    done, launches, start = 0, 0, time.perf_counter()
    while done < SOAK * tokens:
        done, launches = done + check(delayed, launches % len(requests)), launches + 1
    print(
        f"{name}: {done} delayed tokens in {launches} launches and {time.perf_counter() - start:.0f} s, the same bits"
    )


@pytest.mark.alone
@pytest.mark.parametrize(
    ("name", "steps"), [("pythia-14m", 100_000), ("llama-3.2-1b", 4_000), ("experts", 20_000), ("delta", 20_000)]
)
def test_random_delays_change_no_bit_of_mixed_rows(name, steps, llama):
    lowered, fenced = (lower(soaked(name, llama), variant=Variant(8), tagged=tagged) for tagged in (True, False))
    plain, delayed = edited.executor(lowered), edited.executor(lowered, edited.with_delays)
    recurrent = name in tiny.RECURRENT_CASES
    requests = [rows.mixed_steps(8, 1 + 7 * k // 3, 20 + 10 * k, seed=k, within_run=recurrent) for k in range(4)]
    expected = [rows.launch(lowered, plain, given) for given in requests]

    def check(executor, k):
        logits, tokens = rows.launch(lowered, executor, requests[k])
        assert tokens == expected[k][1] and torch.equal(logits.view(torch.int32), expected[k][0].view(torch.int32))
        return len(requests[k])

    with_fences = edited.executor(fenced)
    assert all(check(with_fences, k) for k in range(len(requests)))
    done = launches = 0
    while done < SOAK * steps:
        done, launches = done + check(delayed, launches % len(requests)), launches + 1
    print(f"{name}: {done} delayed steps of up to 8 rows in {launches} launches, the same bits")


@pytest.mark.alone
def test_bounding_the_waits_costs_under_one_percent(llama):
    lowered, weights = lower(llama), dict(llama.named_parameters(remove_duplicate=False))
    bounded, unbounded = edited.executor(lowered), edited.executor(lowered, edited.with_unbounded_waits)
    member = Member(KVCache(lowered.schedule, 256, llama.device))
    bounded.bind(weights, lowered.tables), unbounded.bind(weights, lowered.tables)

    def seconds(executor):
        start = time.perf_counter()
        with executor.launch(Request([member], [[Run(0, 0, [1])]], 255)) as flight:
            assert len(list(flight)) == 255
        return time.perf_counter() - start

    cost = statistics.median(seconds(bounded) / seconds(unbounded) for _ in range(9)) - 1
    print(f"bounded waits cost {cost:.2%}")
    assert cost < 0.01
