"""Time the public generate() beside the ceiling and the baselines, all in one run."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel

from megac.errors import InputError, MegacError
from megac.generation.adapter import engine_of, uncompiled_model
from megac.generation.leading import everywhere
from megac.ir import cost
from megac.ir.ops import Product
from megac.measure import first_token
from megac.measure.ceiling import ceiling_seconds, device_seconds
from megac.measure.rounds import Round, rounds
from megac.measure.verify import Parity, Rows, greedy, random_prompts, verify
from megac.models.load.quantised import is_quantised

SPAN = 128  # positions that are timed
FOLLOW_UP, SHORT_TURN = 32, 7  # new prompt tokens after a cached prompt
SAMPLING = {"do_sample": True, "temperature": 0.7, "top_k": 50, "top_p": 0.9, "repetition_penalty": 1.1}

_EAGER_SPAN = 32  # transformers' step is bound by the host, so a few positions tell
_REPLAYS = 8  # of a CUDA graph in one timing, so that their launches overlap


@dataclass(frozen=True)
class Benchmark:
    gpu: str
    dtype: str
    precision: str
    batch: int
    positions: tuple[int, int]
    bytes_per_token: int  # of a rank's step: the weights, and every sequence's keys and values at the middle position
    parity: Parity
    ms_per_token: dict[str, float]  # of a step
    efficiency: float  # the ceiling's time over megac's
    ms_to_first_token: dict[str, float]  # for prompts as long as the first position
    rounds: list[Round] = field(default_factory=list)  # with a drafter: for each length of draft
    ranks: int = 1


def bench(
    model: PreTrainedModel,
    context: int,
    batch: int,
    compiled: bool,
    progress: Callable[[str], None],
    brief: bool = False,
    whole: PreTrainedModel | None = None,
) -> Benchmark:
    """Time positions `context` to `context + SPAN`. A model that breaks its promise gets no time.

    `brief` times only greedy decoding and its baselines, and takes fewer repeats. A model that is spread over ranks is
    checked against the `whole` one, and has no baselines.
    """
    schedule = engine_of(model).schedule
    if context + SPAN > schedule.max_context:
        raise InputError(
            f"This takes {context + SPAN} tokens, and the model has room for {schedule.max_context}. Lower --context."
        )
    prompts = random_prompts(model, [context - 1] * batch)
    with torch.cuda.device(model.device):
        progress("checking the timed tokens against the reference")
        parity = verify(model, [prompts], SPAN + 1, whole)
        if not parity.holds:
            raise MegacError(f"{parity} A wrong result is not timed.")
        torch.cuda.empty_cache()
        progress("timing")
    return everywhere(model, _timed, prompts, parity, compiled, brief)


def _timed(model: PreTrainedModel, prompts: Rows, parity: Parity, compiled: bool, brief: bool) -> Benchmark:
    schedule, original = engine_of(model).schedule, uncompiled_model(model)
    batch, context, alone = len(prompts), len(prompts[0]) + 1, schedule.ranks == 1
    size = cost.weight_bytes(schedule) + batch * cost.attended_bytes(schedule, context + SPAN // 2)
    variants: dict[str, dict[str, Any]] = {
        "megac": {},
        "megac, sampling": SAMPLING,
        "megac, streaming": {"streamer": first_token.Sink()},
        "megac, a launch a token": {"logits_processor": [lambda _, scores: scores]},
    }
    variants = {"megac": {}} if brief else variants
    with torch.cuda.device(model.device):
        steps = {"ceiling": ceiling_seconds(size, model.device)}
        steps |= first_token.medians(
            {name: partial(step_seconds, model, prompts, s, SPAN) for name, s in variants.items()},
            3 if brief else 7,
            warm=1,
        )
        baselines = alone and not is_quantised(model)  # which they would dequantise for every product
        if baselines:
            steps |= {
                "cuBLAS products": _cublas_seconds(model, batch),
                "transformers": _eager_seconds(original, prompts),
            }
        if baselines and compiled:
            static = partial(step_seconds, original, prompts, {"cache_implementation": "static"}, SPAN)
            steps |= first_token.medians({"transformers, compiled": static}, 3, warm=1)
        has_room = context + SPAN < schedule.max_context
        if alone and not brief and batch == 1 and has_room and engine_of(model).fits_most_rows(False, context):
            steps |= first_token.steps_by_rows(model, context)
        by_length: list[Round] = []
        if alone and engine_of(model).drafter:
            steps["the kernel, with no drafter"], by_length = rounds(model, context, size / steps["ceiling"])
        firsts = {} if brief else _first_tokens(model, context, batch, baselines)
    times, first_times = ({name: 1000 * seconds for name, seconds in found.items()} for found in (steps, firsts))
    gpu, dtype = torch.cuda.get_device_name(model.device), str(model.dtype).removeprefix("torch.")
    efficiency, span = times["ceiling"] / times["megac"], (context, context + SPAN)
    return Benchmark(
        gpu,
        dtype,
        schedule.precision,
        batch,
        span,
        size,
        parity,
        times,
        efficiency,
        first_times,
        by_length,
        schedule.ranks,
    )


def _first_tokens(model: PreTrainedModel, context: int, batch: int, baselines: bool) -> dict[str, float]:
    found = first_token.after_fresh_prompts(model, context, batch, baselines)
    for new, frozen in (FOLLOW_UP, False), (SHORT_TURN, False), (SHORT_TURN, True):
        name = f"megac, {new} more after a cached prompt{', frozen' * frozen}"
        found[name] = first_token.after_a_turn(model, context, new, batch, frozen)
    if baselines and (seconds := first_token.stock_graph_seconds(model, context, batch)):
        found["the stock forward in a CUDA graph"] = seconds
    return found


def call_seconds(model: PreTrainedModel, prompts: Rows, new_tokens: int, **settings: Any) -> float:
    ids = torch.tensor(prompts, device=model.device)
    torch.cuda.synchronize()
    start = time.perf_counter()
    made = greedy(model, ids, new_tokens, **settings).shape[1] - ids.shape[1]
    torch.cuda.synchronize()
    if made != new_tokens:
        raise MegacError(f"A timed call stopped after {made} of {new_tokens} tokens.")
    return time.perf_counter() - start


def step_seconds(model: PreTrainedModel, prompts: Rows, settings: dict[str, Any], span: int) -> float:
    """Wall time a step: a call that makes span + 1 tokens, less one that makes 1, so that the prompt cancels."""
    return (call_seconds(model, prompts, span + 1, **settings) - call_seconds(model, prompts, 1, **settings)) / span


def _eager_seconds(model: PreTrainedModel, prompts: Rows) -> float:
    """The warm-up must cover every length, since torch's attention makes a plan for each."""
    return first_token.medians({"": partial(step_seconds, model, prompts, {}, _EAGER_SPAN)}, 1, warm=1)[""]


@torch.no_grad()
def _cublas_seconds(model: PreTrainedModel, batch: int) -> float:
    """A step's matrix products and nothing else, replayed from a CUDA graph."""
    engine = engine_of(model)
    tensors = {**dict(model.named_parameters(remove_duplicate=False)), **(engine.weights.copies or {})}
    passes = {weight.name: weight.tensors for weight in engine.schedule.weights}
    matrices = []
    for op in (op for _, op in engine.schedule.ops() if isinstance(op, Product)):
        for weight, first in op.starts():
            for name in passes[weight]:
                chosen = tensors[name][: op.experts.count] if op.experts else [tensors[name]]
                matrices += [matrix[first : first + op.expert_shape()[0]] for matrix in chosen]
    inputs = [matrix.new_empty(batch, matrix.shape[1]).normal_() for matrix in matrices]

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
