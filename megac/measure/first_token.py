"""Time the first token beside its yardstick, and a step of several positions beside a step of one."""

import logging
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import count
from statistics import median

import torch
from transformers import PreTrainedModel

from megac.engine.engine import MOST_ROWS
from megac.generation.adapter import engine_of, uncompiled_model
from megac.measure.ceiling import device_seconds
from megac.measure.rig import rig
from megac.measure.verify import Rows, greedy, greedy_arguments, random_prompts
from megac.schedule.knobs import Variant

REPEATS = 7
STEPS = 16  # in a launch that is timed by the GPU's clock

_WARM_ROUNDS = 2  # a prefill records its graphs in the second
_SEEDS = count(1000)  # prompts of one seed start alike, so a second one would find its start cached

log = logging.getLogger("megac")


class Sink:
    """A streamer that takes every token, and notes when the first new one came."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.last = tokens.tolist()
        if len(self.times) < 2:  # the first is the prompt's
            self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def medians(timers: Mapping[str, Callable[..., float]], repeats: int, warm: int = _WARM_ROUNDS) -> dict[str, float]:
    """The timers take turns, so that drift hits them alike."""
    rounds = [[timer() for timer in timers.values()] for _ in range(warm + repeats)][warm:]
    return {name: median(times) for name, times in zip(timers, zip(*rounds, strict=True), strict=True)}


def first_token_seconds(model: PreTrainedModel, prompts: Rows) -> float:
    """From the call of generate() to the streamer's first new token."""
    arguments, sink = greedy_arguments(model, prompts, 2), Sink()
    torch.cuda.synchronize()
    start = time.perf_counter()
    model.generate(**arguments, streamer=sink)
    return sink.times[1] - start


def after_fresh_prompts(model: PreTrainedModel, length: int, batch: int, baseline: bool) -> dict[str, float]:
    """Each call has other prompts. megac is not `frozen` here."""
    models = {"megac": model} | ({"transformers": uncompiled_model(model)} if baseline else {})

    def seconds(timed: PreTrainedModel) -> float:
        return first_token_seconds(timed, random_prompts(model, [length] * batch, next(_SEEDS)))

    with _frozen(model, False):
        return medians({name: partial(seconds, timed) for name, timed in models.items()}, REPEATS)


def after_a_turn(model: PreTrainedModel, kept: int, new: int, batch: int, frozen: bool) -> float:
    """For `new` tokens after a conversation of `kept`, which the last call left."""

    def seconds() -> float:
        prompts = random_prompts(model, [kept + new] * batch, next(_SEEDS))
        greedy(model, [prompt[:kept] for prompt in prompts], 1)
        return first_token_seconds(model, prompts)

    with _frozen(model, frozen):
        return medians({"": seconds}, REPEATS)[""]


@contextmanager
def _frozen(model: PreTrainedModel, frozen: bool) -> Iterator[None]:
    """The shares of a model that is spread over ranks cannot change, so those stay frozen."""
    weights = (engine := engine_of(model)).weights
    before, weights.frozen = weights.frozen, frozen or engine.schedule.ranks > 1
    try:
        yield
    finally:
        weights.frozen = before


@torch.no_grad()
def stock_graph_seconds(model: PreTrainedModel, length: int, batch: int) -> float | None:
    """The model's own forward over a prompt, up to its last logits. None if it waits for the GPU, as no graph can."""
    ids = torch.tensor(random_prompts(model, [length] * batch), device=model.device)
    forward, graph = partial(uncompiled_model(model), input_ids=ids, logits_to_keep=1), torch.cuda.CUDAGraph()
    forward()
    try:
        with torch.cuda.graph(graph), _refusing_to_wait():
            forward()
    except RuntimeError as error:
        log.warning("The stock forward cannot be put into a CUDA graph: %s", str(error).partition("\n")[0])
        return None
    return device_seconds(graph.replay, REPEATS)


@contextmanager
def _refusing_to_wait() -> Iterator[None]:
    """torch then raises before CUDA does. A capture that CUDA ends leaves torch's random generator unusable."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)


def steps_by_rows(model: PreTrainedModel, position: int) -> dict[str, float]:
    """The kernel's own time for a step of one sequence, from `position` on."""
    engine = engine_of(model)
    with rig(model, position + STEPS * MOST_ROWS, 1) as ready:

        def seconds(rows: int) -> float:
            return ready.step_seconds(engine.executor(Variant(rows), position), position, STEPS, rows)

        names = {1: "the kernel, 1 position a step", MOST_ROWS: f"the kernel, {MOST_ROWS} positions a step"}
        return medians({name: partial(seconds, rows) for rows, name in names.items()}, REPEATS)
