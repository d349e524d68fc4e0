"""The lossless table of docs/performance.md for one shape, on random weights.

python -m benchmarks.lossless benchmarks/shapes/qwen3-8b
"""

import sys
import time
from functools import partial
from typing import Any

import torch

import megac
from benchmarks.first_token import show
from megac.generation.adapter import engine_of, uncompiled_model
from megac.ir import cost
from megac.measure import first_token
from megac.measure.bench import SPAN, step_seconds
from megac.measure.ceiling import ceiling_seconds
from megac.measure.verify import random_prompts, verify
from megac.models import load
from megac.models.load.quantised import quantised_model

CONTEXT = 128
MORE_OUTLIERS = 4e-4  # of the weights. One Gaussian weight in 10,000 needs a patch already.


def add_outliers(model: Any) -> None:
    """Half of them tiny, and half huge."""
    for weights in (parameter.view(-1) for parameter in model.parameters() if parameter.dim() == 2):
        places = torch.randint(len(weights), (int(len(weights) * MORE_OUTLIERS),), device=weights.device)
        weights[places[::2]] *= 2.0**-20
        weights[places[1::2]] *= 2.0**6


def packed(plain: Any) -> Any:
    torch.cuda.synchronize()
    start = time.perf_counter()
    model = quantised_model(uncompiled_model(plain), engine_of(plain).traced.graph, "lossless", None, plain.device)
    torch.cuda.synchronize()
    print(f"packed in {time.perf_counter() - start:.2f} s")
    return model


def measure(plain: Any, lossless: Any, outlying: Any) -> None:
    models = {"bf16": plain, "lossless": lossless}
    print(*(f"{name} {model.get_memory_footprint() / 1e9:.3f} GB" for name, model in models.items()), sep="; ")
    prompts = random_prompts(plain, [CONTEXT - 1])
    for model in lossless, outlying:
        if not (parity := verify(model, [prompts], 16)).holds:
            sys.exit(f"{parity} A wrong result is not timed.")
    torch.cuda.empty_cache()
    for name, model in models.items():
        schedule = engine_of(model).schedule
        size = cost.weight_bytes(schedule) + cost.attended_bytes(schedule, CONTEXT + SPAN // 2)
        show(name, {"ceiling": ceiling_seconds(size, model.device), **first_token.steps_by_rows(model, CONTEXT)})
    timed = models | {"with five times the outliers": outlying}
    show(
        "a token", first_token.medians({n: partial(step_seconds, m, prompts, {}, SPAN) for n, m in timed.items()}, 3, 1)
    )
    for length in 16, 128, 2048:
        firsts = {
            name: first_token.after_fresh_prompts(model, length, 1, False)["megac"] for name, model in models.items()
        }
        show(f"the first token after {length}", firsts)


def main(shape: str) -> None:
    plain = megac.compile(load.load_random(load.load_config(shape), None, torch.device("cuda")))
    print(shape, "on", torch.cuda.get_device_name())
    lossless = megac.compile(packed(plain))
    add_outliers(plain)
    measure(plain, lossless, megac.compile(packed(plain)))


if __name__ == "__main__":
    main(*sys.argv[1:])
