"""The tables of docs/speculation.md for one shape and one drafter, on random weights.

python -m benchmarks.speculation benchmarks/shapes/qwen3-8b benchmarks/drafters/qwen3-8b-eagle3 [QUANTIZE]
"""

import sys
from functools import partial
from typing import Any

import torch

import megac
from megac.generation.adapter import engine_of
from megac.measure import first_token, rounds
from megac.measure.bench import call_seconds
from megac.measure.ceiling import ceiling_seconds
from megac.measure.verify import continuation, random_prompts, verify
from megac.models import load
from megac.models.drafters.chosen import RandomWeights
from megac.models.load.prepare import placed

CONTEXT, SPAN, LONG_SPAN = 128, 128, 256


def token_seconds(model: Any, prompt: list[int], span: int) -> float:
    """A call that makes span + 1 tokens, less one that makes 1. Each finds the prompt cached for the target alone."""

    def seconds(new_tokens: int) -> float:
        for drafter in engine_of(model).drafters:
            drafter.pool.kept.clear()
        return call_seconds(model, [prompt], new_tokens)

    first = seconds(1)
    return (seconds(span + 1) - first) / span


def beside_plain(title: str, plain: Any, drafted: Any, prompt: list[int], span: int) -> None:
    timers = {name: partial(token_seconds, m, prompt, span) for name, m in (("plain", plain), ("", drafted))}
    for model in plain, drafted, drafted:  # the second use of a prefill records it
        token_seconds(model, prompt, 2)
    step, token = first_token.medians(timers, 3, warm=0).values()
    report = megac.last_call(drafted)
    assert report
    counts = f"{report.kept_drafts} of {report.drafted_tokens} drafts kept in {report.rounds} rounds"
    print(f"{title}, {span} tokens: {1000 * token:.4f} ms, {token / step:.3f} steps of {1000 * step:.4f} ms; {counts}")


def all_kept(plain: Any, drafted: Any) -> None:
    """With no attention, each token follows from the last alone. So an answer that is in the prompt comes again."""
    for layer in plain.model.layers:
        layer.self_attn.o_proj.weight.zero_()
    start = random_prompts(plain, [1])[0]
    answer = continuation(plain, start, LONG_SPAN + 8)
    beside_plain("every draft kept", plain, drafted, answer + start, LONG_SPAN)


def measure(plain: Any, drafted: Any) -> None:
    (prompt,) = random_prompts(plain, [CONTEXT])
    parity = verify(drafted, [[prompt]], 24)
    if not parity.holds:
        sys.exit(f"{parity} A wrong result is not timed.")
    step, by_length = rounds.rounds(drafted, CONTEXT, (8 << 30) / ceiling_seconds(8 << 30, plain.device))
    print(f"a plain step takes {1000 * step:.4f} ms", *by_length, sep="\n")
    beside_plain("a random prompt", plain, drafted, prompt, SPAN)


def main(shape: str, name: str, quantize: str | None = None) -> None:
    model = load.load_random(load.load_config(shape), None, torch.device("cuda")).requires_grad_(False)
    model = placed(model, model.device, None, quantize)
    drafter: Any = name if name == "ngram" else RandomWeights(load.Source(name))
    plain, drafted = megac.compile(model), megac.compile(model, drafter=drafter)
    print(shape, "with", name, "on", torch.cuda.get_device_name())
    measure(plain, drafted)
    if name == "ngram" and not quantize:
        all_kept(plain, drafted)


if __name__ == "__main__":
    main(*sys.argv[1:])
