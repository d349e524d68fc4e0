"""The kernel's own sampler against the distribution that transformers' processors give."""

from functools import cache

import numpy as np
import pytest
import torch
import transformers as hf

import megac
from megac.engine.sequence import Rules
from megac.engine.session import open_session
from megac.generation.adapter import engine_and_weights
from megac.measure.verify import greedy
from megac.runtime.choice import chosen
from megac.runtime.request import Sampling
from tests import tiny
from tests.marks import slow_but
from tests.twin.executor import TwinBackend

FILTERS = {
    "top-k by default": dict(top_k=50),
    "no filter": dict(top_k=0, temperature=0.4),
    "all together": dict(top_k=6, temperature=0.7, top_p=0.9, min_p=0.1),
    "top-p alone": dict(top_k=0, top_p=0.6, temperature=1.2),
    "top-k past the shortlist": dict(top_k=1800, top_p=0.3, temperature=1.5),
    "min-p alone": dict(top_k=0, min_p=0.2),
    "a top-k of two": dict(top_k=2, temperature=5.0),
}
WARPERS = dict(
    temperature=hf.TemperatureLogitsWarper,
    top_k=hf.TopKLogitsWarper,
    top_p=hf.TopPLogitsWarper,
    min_p=hf.MinPLogitsWarper,
)


@cache
def steady(where):
    """A model whose logits are the same after any token, so that each step is one more draw."""
    model = tiny.build(
        "llama", torch.float32, vocab_size=2051, hidden_size=32, num_hidden_layers=1, initializer_range=0.4
    )
    model.model.embed_tokens.weight[:] = model.model.embed_tokens.weight[0].clone()
    model.model.layers[0].self_attn.o_proj.weight[:] = 0
    with pytest.MonkeyPatch.context() as patch:
        if where == "twin":
            patch.setattr("megac.api.CpuBackend", TwinBackend)
        return megac.compile(model.to("cuda" if where == "cuda" else "cpu"))


@pytest.mark.parametrize("case", slow_but(FILTERS, "all together", "top-k past the shortlist"))
@pytest.mark.parametrize(
    ("where", "steps"), [("cpu", 400), ("twin", 30), pytest.param("cuda", 4000, marks=pytest.mark.gpu)]
)
def test_distribution(where, steps, case):
    model, filters = steady(where), FILTERS[case]
    scores = model(torch.tensor([[1]], device=model.device)).logits[0].cpu()
    for name, warper in WARPERS.items():
        scores = warper(filters[name])(None, scores) if filters.get(name) else scores
    expected, order = scores[0].softmax(0).double().sort(descending=True)
    torch.manual_seed(0)
    drawn = greedy(model, [[1]] * 8, steps, do_sample=True, **filters)[:, 1:].cpu()
    counts = torch.bincount(drawn.flatten(), minlength=len(order))[order].double()
    assert counts[expected == 0].sum() == 0
    assert len({tuple(row) for row in drawn.tolist()}) == 8

    # Chi-squared, with rare tokens pooled into bins that expect ten draws or more.
    bins = ((expected.cumsum(0) - expected) * drawn.numel() // 10).unique(return_inverse=True)[1][expected > 0]
    seen, due = (torch.bincount(bins, x[expected > 0]) for x in (counts, expected * drawn.numel()))
    statistic = ((seen - due) ** 2 / due.clamp(min=5)).sum()
    assert torch.special.gammaincc(torch.tensor((len(due) - 1) / 2), statistic / 2) > 1e-4


def released_noise(seed, draw, size):
    """SplitMix64 of the draw's number and the token's id. A seed keeps its tokens from release to release."""
    x = np.uint64(seed) + np.uint64(0x9E3779B97F4A7C15) * (np.arange(size, dtype=np.uint64) | np.uint64(draw << 32))
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        x = (x ^ x >> np.uint64(shift)) * np.uint64(factor)
    return torch.from_numpy(-np.log(-np.log1p(-((x >> np.uint64(32)) + 0.5) / 2**32))).float()


@pytest.mark.parametrize(("where", "steps"), [("twin", 12), pytest.param("cuda", 200, marks=pytest.mark.gpu)])
def test_a_draw_is_the_best_noisy_logit_among_those_that_the_filters_keep(where, steps):
    model, filters = steady(where), [*FILTERS.values(), dict(top_p=0.05, min_p=0.001, temperature=3.0)]
    logits = model(torch.tensor([[1]], device=model.device)).logits[0, 0].cpu()
    samplings = [Sampling(**{"temperature": 1.0} | own, seed=k) for k, own in enumerate(filters)]
    with open_session(*engine_and_weights(model)) as session:
        sequences = [session.add([1], Rules(steps, sampling=sampling)) for sampling in samplings]
        while session.step():
            pass
    for sequence, own in zip(sequences, samplings, strict=True):
        noises = [released_noise(own.seed, made, len(logits)) for made in range(steps)]
        assert sequence.new == [chosen(logits, None, own, 0, noise.clone) for noise in noises]


def test_sampling_repeats_under_a_seed(pair):
    compiled, _ = pair(precision="fast")
    runs = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        runs.append(greedy(compiled, [[1, 2]], 30, do_sample=True, top_p=0.95, repetition_penalty=1.1).tolist())
    assert runs[0] == runs[1] != runs[2]


def test_the_draws_do_not_depend_on_how_much_of_the_prompt_was_cached():
    model, runs = steady("twin"), []
    for _ in range(2):
        torch.manual_seed(1)
        runs.append(greedy(model, [[5, 6, 7]] * 8, 3, do_sample=True).tolist())
    assert runs[0] == runs[1]


def test_a_top_k_of_one_is_greedy_with_the_penalty(pair):
    compiled, _ = pair(precision="fast")
    settings = dict(repetition_penalty=1.4)
    assert torch.equal(
        greedy(compiled, [[1, 2]], 30, do_sample=True, top_k=1, **settings), greedy(compiled, [[1, 2]], 30, **settings)
    )
