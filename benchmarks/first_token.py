"""The first-token tables of docs/performance.md for one shape, on random weights.

python -m benchmarks.first_token benchmarks/shapes/llama-3.2-1b
"""

import sys

import torch

import megac
from megac.measure import first_token
from megac.measure.verify import random_prompts, verify
from megac.models import load


def show(title: str, seconds: dict[str, float | None] | dict[str, float]) -> None:
    print(f"{title}:", "; ".join(f"{name} {1000 * t:.3f} ms" for name, t in seconds.items() if t), flush=True)


def main(shape: str) -> None:
    model = megac.compile(load.load_random(load.load_config(shape), None, torch.device("cuda")))
    print(shape, "on", torch.cuda.get_device_name())
    # Rows, the prefill's first run, and its graphs.
    parity = verify(model, [random_prompts(model, [length], seed) for seed, length in enumerate((7, 100, 100))], 8)
    if not parity.holds:
        sys.exit(f"{parity} A wrong result is not timed.")
    for position in (128, 2048):
        show(f"position {position}", first_token.steps_by_rows(model, position))
    turns = {name: first_token.after_a_turn(model, 512, 7, 1, name == "frozen") for name in ("frozen", "not frozen")}
    show("7 tokens after a kept 512", turns)
    for length, batch in (16, 1), (128, 1), (2048, 1), (128, 8):
        times = first_token.after_fresh_prompts(model, length, batch, baseline=True)
        show(f"{batch} of {length}", {**times, "stock graph": first_token.stock_graph_seconds(model, length, batch)})


if __name__ == "__main__":
    main(*sys.argv[1:])
