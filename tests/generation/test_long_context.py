"""Prompts past the length that a config states, and longrope's change of frequencies.

The reference is a whole forward for each token, since transformers 5.17's generate() loses its context at the change.
"""

from functools import cache

import pytest
import torch
import transformers as hf

import megac
from megac.generation.adapter import engine_of
from megac.measure.verify import continuation, greedy, random_prompts, verify
from tests import tiny

pytestmark = pytest.mark.filterwarnings("error:megac")

SWITCH = 32
LONGROPE = dict(rope_type="longrope", short_factor=[1 + k / 4 for k in range(8)], long_factor=[9.0] * 8)
BY_TOKEN = dict(logits_processor=[lambda ids, scores: scores])


@cache
def _phi3(device):
    model = tiny.build(
        "phi3", rope_parameters=LONGROPE, max_position_embeddings=128, original_max_position_embeddings=SWITCH
    ).to(device)
    return megac.compile(model, precision="exact"), tiny.reference(model)


@pytest.fixture
def phi3(device):
    return _phi3(device)


def forward_by_forward(model, rows, new_tokens):
    ids = torch.tensor(rows, device=model.device)
    mask = (ids >= 0).long()
    for _ in range(new_tokens):
        logits = model(ids.clamp(min=0), attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).logits
        ids, mask = torch.cat([ids, logits[:, -1:].argmax(2)], 1), torch.nn.functional.pad(mask, (0, 1), value=1)
    return ids.clamp(min=0).tolist()


@pytest.mark.parametrize("kind", ["yarn", "linear"])
def test_a_scaled_rope_takes_a_longer_prompt(kind, device):
    rope = dict(rope_type=kind, factor=4.0) | (dict(original_max_position_embeddings=32) if kind == "yarn" else {})
    model = tiny.build("qwen2", num_key_value_heads=2, max_position_embeddings=32, rope_parameters=rope).to(device)
    compiled = megac.compile(model, precision="exact")
    prompt, too_long = random_prompts(compiled, [70, 129])
    assert continuation(compiled, prompt, 12) == continuation(tiny.reference(model), prompt, 12)
    with pytest.raises(megac.InputError, match="the model's limit is 128"):
        continuation(compiled, too_long, 1)


@pytest.mark.parametrize("settings", [{}, BY_TOKEN], ids=["in the kernel", "by token"])
@pytest.mark.parametrize("length", [20, SWITCH - 1, SWITCH, SWITCH + 1, 50])
def test_longrope_before_at_and_past_its_change(phi3, length, settings):
    """The prompts begin alike, so each finds earlier sequences of both kinds."""
    compiled, reference = phi3
    prompt = random_prompts(compiled, [50])[0][:length]
    assert greedy(compiled, [prompt], 20, **settings).tolist() == forward_by_forward(reference, [prompt], 20)
    assert greedy(compiled, [prompt[:15]], 4, **settings).tolist() == forward_by_forward(reference, [prompt[:15]], 4)


@pytest.mark.parametrize("settings", [{}, BY_TOKEN], ids=["in the kernel", "by token"])
def test_the_longest_row_changes_the_frequencies_for_all(phi3, settings):
    compiled, reference = phi3
    rows = [[-1] * (26 - len(row)) + row for row in random_prompts(compiled, [4, 9, 9, 9, 9, 9, 9, 9, 26])]
    ids = torch.tensor(rows, device=compiled.device)
    made = compiled.generate(ids.clamp(min=0), attention_mask=(ids >= 0).long(), max_new_tokens=12, **settings)
    assert made.tolist() == forward_by_forward(reference, rows, 12)


def test_a_conversation_past_the_change_is_kept(phi3):
    compiled, reference = phi3
    tokens = continuation(compiled, random_prompts(compiled, [25], seed=1)[0], 20)
    prefill = engine_of(compiled).prefill
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(prefill, "run", None)
        assert [continuation(compiled, tokens, 5)] == forward_by_forward(reference, [tokens], 5)


def test_a_passed_cache_is_computed_again_at_the_change(phi3):
    compiled, reference = phi3
    rows, cache = random_prompts(compiled, [20], seed=2), hf.DynamicCache(config=compiled.config)
    expected, ids = forward_by_forward(reference, rows, 30), rows
    for new_tokens in (8, 12, 10):
        if new_tokens == 12:
            with pytest.raises(megac.InputError, match="Give the whole sequence"):
                compiled.generate(ids[:, -1:], attention_mask=torch.ones_like(ids), past_key_values=cache)
        ids = greedy(compiled, ids, new_tokens, past_key_values=cache)
        assert cache.get_seq_length() == ids.shape[1] - 1
    assert ids.tolist() == expected


def test_verify_follows_the_change(phi3):
    assert verify(phi3[0], [random_prompts(phi3[0], [length]) for length in (20, 50)], 24).holds
