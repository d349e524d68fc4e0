"""Time the public generate() beside the ceiling and the baselines, all in one run."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median

import torch
from transformers import PreTrainedModel

from megac.codegen.layout import Layout
from megac.errors import MegacError
from megac.generation import schedule_of, uncompiled_model
from megac.ir import cost
from megac.measure.ceiling import ceiling_seconds, device_seconds
from megac.measure.verify import PLAIN_GREEDY, Parity, random_prompts, verify

SPAN = 128  # positions that are timed
_REPLAYS = 8  # of a CUDA graph in one timing, so that their launches overlap


@dataclass(frozen=True)
class Benchmark:
    gpu: str
    dtype: str
    precision: str
    positions: tuple[int, int]
    bytes_per_token: int  # weights, and the keys and values at the middle position
    parity: Parity
    ms_per_token: dict[str, float]
    efficiency: float  # the ceiling's time over megac's


def bench(model: PreTrainedModel, context: int, compiled_baseline: bool, progress: Callable[[str], None]) -> Benchmark:
    """Time positions `context` to `context + SPAN`. A model that breaks its promise gets no time."""
    schedule, original = schedule_of(model), uncompiled_model(model)
    (prompt,) = random_prompts(model, [context - 1])
    size = cost.weight_bytes(schedule) + cost.attended_bytes(schedule, context + SPAN // 2)
    with torch.cuda.device(model.device):
        progress("checking the timed tokens against the reference")
        parity = verify(model, [prompt], SPAN + 1)
        if not parity.holds:
            raise MegacError(f"{parity} A wrong result is not timed.")
        torch.cuda.empty_cache()
        timers = {
            "ceiling": lambda: ceiling_seconds(size, model.device),
            "megac": lambda: generate_seconds(model, prompt, repeats=7),
            "cuBLAS products": lambda: _cublas_seconds(model),
            "transformers": lambda: generate_seconds(original, prompt, repeats=1),
        }
        if compiled_baseline:
            timers["transformers, compiled"] = lambda: generate_seconds(
                original, prompt, 3, cache_implementation="static"
            )
        times = {}
        for name, timer in timers.items():
            progress(f"timing {name}")
            times[name] = 1000 * timer()
    gpu, dtype = torch.cuda.get_device_name(model.device), str(model.dtype).removeprefix("torch.")
    efficiency = times["ceiling"] / times["megac"]
    return Benchmark(gpu, dtype, schedule.precision, (context, context + SPAN), size, parity, times, efficiency)


def generate_seconds(model: PreTrainedModel, prompt: list[int], repeats: int, **settings: object) -> float:
    """Wall time a token: a call that makes SPAN + 1 tokens, less one that makes 1, so that the prompt cancels."""
    ids = torch.tensor([prompt], device=model.device)
    settings |= PLAIN_GREEDY | {"attention_mask": torch.ones_like(ids), "max_length": None, "eos_token_id": None}

    def call(new_tokens: int) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        result = model.generate(ids, max_new_tokens=new_tokens, **settings)
        torch.cuda.synchronize()
        if result.shape[1] != len(prompt) + new_tokens:
            raise MegacError(f"A timed call stopped after {result.shape[1] - len(prompt)} of {new_tokens} tokens.")
        return time.perf_counter() - start

    call(SPAN + 1), call(1)  # warm up
    return median(call(SPAN + 1) - call(1) for _ in range(repeats)) / SPAN


@torch.no_grad()
def _cublas_seconds(model: PreTrainedModel) -> float:
    """A token's matrix products and nothing else, replayed from a CUDA graph."""
    matrices = [model.get_parameter(name) for weight in Layout(schedule_of(model)).matrices for name in weight.tensors]
    inputs = [torch.randn_like(matrix[:1]) for matrix in matrices]

    def multiply() -> None:
        for x, matrix in zip(inputs, matrices, strict=True):
            torch.nn.functional.linear(x, matrix)

    multiply()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        multiply()

    def replay() -> None:
        for _ in range(_REPLAYS):
            graph.replay()

    return device_seconds(replay) / _REPLAYS
