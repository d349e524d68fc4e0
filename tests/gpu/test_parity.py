"""The two promises, through the public interface, on real weights and on a full-size shape."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import megac
from megac.measure.verify import continuation, random_prompts, verify
from megac.models import load
from tests import real, tiny

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("precision", ["exact", "fast"])
@pytest.mark.parametrize("case", ["pythia-14m", "smollm2-cut", "llama-3.2-1b"])
def test_promise(case, precision):
    if case == "llama-3.2-1b":
        model = load.load_random(load.load_config(real.SHAPES / case), None, torch.device("cuda"))
        compiled = megac.compile(model, precision=precision)
        prompts = random_prompts(compiled, [1, 5, 9, 17, 40])
    else:
        name = real.PYTHIA if case == "pythia-14m" else real.smollm2_cut()
        model, compiled = AutoModelForCausalLM.from_pretrained(name).cuda(), megac.compile(name, precision=precision)
        prompts = real.prompts(name, model.config.vocab_size)
    parity = verify(compiled, [[prompt] for prompt in prompts], 64)
    print(f"\n{case}: {parity}")
    assert parity.holds and parity.promise == precision
    if precision == "exact":
        reference = tiny.reference(model)
        for prompt in prompts:
            assert continuation(compiled, prompt, 64) == continuation(reference, prompt, 64)


@pytest.mark.parametrize("precision", ["exact", "fast"])
@pytest.mark.parametrize(("name", "changes"), [("llama", {}), ("mistral", dict(sliding_window=3000, head_dim=256))])
def test_long_contexts(name, changes, precision):
    """A tiny model's attention is sharp, so a part that went missing would show."""
    model = tiny.build(name, num_key_value_heads=2, max_position_embeddings=1 << 15, **changes)
    compiled = megac.compile(model.cuda(), precision=precision)
    parity = verify(compiled, [random_prompts(compiled, [length]) for length in (2040, 16380)], 48)
    assert parity.holds, parity


@pytest.mark.parametrize(
    "name", ["llama", "neox", "wide", "wide-neox", "head-norms", "window-softcap", "experts", "gpt2"]
)
def test_fast_batches_after_a_prefill(name):
    compiled = megac.compile(tiny.model(name).cuda())
    (first,) = random_prompts(compiled, [300])
    size = {"llama": 8, "wide": 8, "neox": 2}.get(name, 3)
    parity = verify(compiled, [[first], [first + more for more in random_prompts(compiled, [20] * size)]], 32)
    assert parity.holds, parity
