"""generate() against transformers' own, which also guards the private hook that the adapter overrides."""

import pytest
import torch
from transformers import GenerationConfig, TextStreamer

import megac
from tests import tiny

PROMPT = torch.tensor([[5, 6, 7]])


@pytest.fixture(scope="module")
def models():
    model = tiny.model("llama")
    return megac.compile(model, precision="exact", max_context=64), tiny.reference(model)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        dict(max_length=9),
        dict(max_new_tokens=4, max_length=30),
        dict(max_new_tokens=61, do_sample=False, num_beams=1, use_cache=True, pad_token_id=0),
        dict(generation_config=GenerationConfig(max_new_tokens=5)),
        dict(max_new_tokens=5, attention_mask=torch.ones_like(PROMPT), streamer=None, temperature=None),
    ],
    ids=lambda settings: ",".join(settings),
)
def test_lengths(models, settings):
    compiled, reference = models
    assert torch.equal(compiled.generate(input_ids=PROMPT, **settings), reference.generate(PROMPT, **settings))


def test_eos_is_one_id_or_a_list_and_counts_only_when_generated(models):
    compiled, reference = models
    tokens = reference.generate(PROMPT, max_new_tokens=20)[0].tolist()
    for eos in tokens[8], [tokens[12], tokens[6]], [6, tokens[9]]:
        settings = dict(max_new_tokens=20, eos_token_id=eos, attention_mask=torch.ones_like(PROMPT))
        result = compiled.generate(PROMPT, **settings)
        assert torch.equal(result, reference.generate(PROMPT, **settings)) and result.shape[1] <= 13


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(do_sample=True), "`do_sample`"),
        (dict(num_beams=2), "beam search"),
        (dict(repetition_penalty=1.2), "RepetitionPenalty"),
        (dict(min_new_tokens=3, eos_token_id=1), "MinLength"),
        (dict(max_time=1.0), "MaxTime"),
        (dict(return_dict_in_generate=True), "`return_dict_in_generate`"),
        (dict(streamer=TextStreamer(None)), "`streamer`"),
        (dict(position_ids=PROMPT), "`position_ids`"),
        (dict(max_tokens=3), "`max_tokens`"),
        (dict(attention_mask=torch.tensor([[0, 1, 1]])), "padding"),
        (dict(max_new_tokens=0), "max_new_tokens"),
        (dict(max_new_tokens=62), "do not fit max_context=64"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_any_other_option_raises(models, settings, message):
    with pytest.raises(megac.InputError, match=message):
        models[0].generate(PROMPT, **settings)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        (None, "prompt is empty"),
        (torch.tensor([[]]), "prompt is empty"),
        (torch.tensor([[1, 256]]), "Token id 256 at position 1 is outside"),
        (torch.tensor([[-1]]), "Token id -1"),
        (torch.ones(1, 64, dtype=torch.long), "64 tokens, and max_context=64"),
        (torch.ones(2, 3, dtype=torch.long), "a batch of 2"),
        ("text", "integer tensor"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_prompt(models, prompt, message):
    with pytest.raises(megac.InputError, match=message):
        models[0].generate(prompt, max_new_tokens=2)
