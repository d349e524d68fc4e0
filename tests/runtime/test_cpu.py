import time

import pytest
import torch
from transformers import AutoModelForCausalLM

import megac
from megac.measure.verify import continuation
from megac.runtime.cpu import CpuExecutor
from tests import real, tiny
from tests.marks import slow


@pytest.mark.parametrize("knobs", [slow(dict(sms=1)), dict(sms=3), dict()], ids=str)
@pytest.mark.parametrize("name", tiny.CASES)
def test_tiny_models_match_the_reference(name, knobs):
    lowered = tiny.lowered(name, **knobs)
    lowered.check(CpuExecutor(lowered.certified), [1, 2, 3], 48 if knobs else 8)


@pytest.mark.parametrize(
    "name",
    [real.PYTHIA, slow(real.SMOLLM2), slow("distilbert/distilgpt2"), slow("EleutherAI/pythia-70m")],
    ids=["pythia-14m", "smollm2", "distilgpt2", "pythia-70m"],
)
def test_real_models_give_the_references_tokens(name):
    compiled = megac.compile(name, precision="exact", device="cpu")
    reference = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="eager")
    prompts, start = real.prompts(name, reference.config.vocab_size), time.perf_counter()
    ours = [continuation(compiled, prompt, 64) for prompt in prompts]
    print(f"{sum(len(tokens) - 1 for tokens in ours) / (time.perf_counter() - start):.1f} tokens/s")
    for prompt, tokens in zip(prompts, ours, strict=True):
        with torch.no_grad():  # if each token is the best after those before it, they are the greedy ones
            best = reference(torch.tensor([tokens[:-1]])).logits[0, -64:].argmax(1)
        assert tokens == prompt + best.tolist()
