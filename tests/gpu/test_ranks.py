"""Two ranks side by side on one GPU, each on half of its SMs: their speed, and the same bits under any timing."""

import statistics
import time
from contextlib import contextmanager

import pytest
import torch
from transformers import AutoModelForCausalLM

from megac.models import load
from megac.runtime.driver import device_target
from megac.runtime.kv import KVCache
from megac.runtime.request import Member, Request, Run
from megac.schedule.knobs import Variant
from tests import real, tiny
from tests.gpu import edited
from tests.gpu.test_safety import SOAK
from tests.ranks import threads

pytestmark = [pytest.mark.gpu, pytest.mark.alone]

CONTEXT = 512


@pytest.fixture(autouse=True)
def side_by_side(monkeypatch):
    """A decode kernel usually waits for the last one on its GPU, since it takes all of that."""

    @contextmanager
    def at_once(device):
        yield torch.cuda.current_stream(device)

    for module in "cuda", "inbox":
        monkeypatch.setattr(f"megac.runtime.{module}.in_turn", at_once)


def model_of(name):
    if name == "pythia-14m":
        return AutoModelForCausalLM.from_pretrained(real.PYTHIA).cuda()
    if name == "qwen3-8b":
        return load.load_random(load.load_config(real.SHAPES / name), None, torch.device("cuda"))
    return tiny.model(name).cuda()


class Pair:
    def __init__(self, model, precision="fast", rows=1):
        target, self.ranks = device_target(model.device), threads.team(2)
        self.lowered = threads.lower(model, self.ranks, precision, CONTEXT, target, Variant(rows), sms=target.sms // 2)
        self.streams = [torch.cuda.Stream() for _ in self.ranks]

    def executors(self, edit=None):
        pairs = zip(self.lowered, self.ranks, strict=True)
        return [own.bind(edited.executor(own, edit, ranks=rank)) for own, rank in pairs]

    def run(self, function, executors):
        """`function(lowered, executor)` on each rank."""

        def on_its_stream(_, stream, *own):
            with torch.cuda.stream(stream):
                return function(*own)

        torch.cuda.synchronize()
        results = threads.on_each(self.ranks, on_its_stream, self.streams, self.lowered, executors)
        torch.cuda.synchronize()
        return results


@contextmanager
def launched(executor, first_tokens, position, steps, **options):
    members = [Member(KVCache(executor.schedule, CONTEXT, executor.device)) for _ in first_tokens]
    for member in members:
        member.cache.storage.zero_()
        member.cache.tokens = [0] * position
    runs = [Run(k, position, [token]) for k, token in enumerate(first_tokens)]
    with executor.launch(Request(members, [runs], steps, **options)) as flight:
        yield flight, list(flight)


def step_seconds(_, executor):
    with launched(executor, [1], 128, 128, timed=True) as (flight, tokens):
        return flight.running.seconds() / len(tokens)


@pytest.mark.parametrize("name", ["llama", "experts", "delta", "state-space"])
def test_both_ranks_have_the_references_logits(name):
    torch.eye(1).cuda().inverse()  # The reference needs linear algebra, which two threads must not load at once.
    pair = Pair(model_of(name), "exact")
    first, second = pair.run(lambda own, executor: own.check(executor, [1, 2, 3], 24).logits, pair.executors())
    assert torch.equal(first, second)


def test_two_halves_of_a_gpu_run_qwen3_8b_within_8_percent_of_the_whole():
    model = model_of("qwen3-8b")
    pair, alone = Pair(model), tiny.lower(model, "fast", CONTEXT, device_target(model.device))
    halves, whole = pair.executors(), alone.bind(edited.executor(alone))
    times = [(step_seconds(alone, whole), max(pair.run(step_seconds, halves))) for _ in range(6)][1:]
    one, two = map(statistics.median, zip(*times, strict=True))
    print(f"a step takes {1000 * one:.3f} ms on one rank and {1000 * two:.3f} on two: {two / one - 1:+.1%}")
    assert two <= 1.08 * one


@pytest.mark.parametrize(("name", "rows"), [("pythia-14m", 1), ("qwen3-8b", 8), ("experts", 8), ("state-space", 1)])
def test_random_delays_change_no_bit(name, rows):
    pair, tokens = Pair(model_of(name), rows=rows), 100_000
    plain, delayed = pair.executors(), pair.executors(edited.with_delays)

    def logits(executors, k):
        def run(_, executor):
            with launched(executor, range(k, k + rows), 0, 100 + 67 * k, keep_logits=True) as (flight, _):
                return flight.logits().view(torch.int32)

        first, second = pair.run(run, executors)
        assert torch.equal(first, second)
        return first

    expected, done, launches, start = [logits(plain, k) for k in range(4)], 0, 0, time.perf_counter()
    while done < SOAK * tokens:
        assert torch.equal(logits(delayed, launches % 4), expected[launches % 4])
        done, launches = done + rows * len(expected[launches % 4]), launches + 1
    seconds = time.perf_counter() - start
    print(f"{name} on two ranks: {done} delayed tokens in {launches} launches and {seconds:.0f} s, the same bits")
