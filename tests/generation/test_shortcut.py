"""A call with settings that a model has had before skips most of transformers' preparation, and is the same call."""

import copy
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
import transformers as hf

import megac
from megac.generation import adapter, serve, shortcut
from tests import tiny
from tests.generation.test_contract import BY_TOKEN, IN_KERNEL, ONE, PADDED, Recorder, both, same

pytestmark = pytest.mark.filterwarnings("error:megac", "ignore:Using the model-agnostic")


@pytest.fixture
def models(pair):
    """With their own configs, and no shortcuts yet."""
    shared, reference = pair()
    compiled = adapter.compiled_model(shared, adapter.engine_of(shared), shared._megac.build)
    compiled.config, reference = copy.deepcopy(compiled.config), copy.deepcopy(reference)
    return compiled, reference


@pytest.fixture
def taken():
    """Counts the calls that take a shortcut."""
    with mock.patch.object(shortcut.Shortcut, "call", autospec=True, side_effect=shortcut.Shortcut.call) as call:
        yield call


def described(thing):
    if isinstance(thing, torch.Tensor):
        return thing.dtype, thing.tolist()
    if isinstance(thing, list):
        return list(map(described, thing))
    if hasattr(thing, "__dict__") and not callable(getattr(thing, "__get__", None)):
        return type(thing), {name: described(value) for name, value in vars(thing).items() if name != "_mask_length"}
    return thing


CASES = IN_KERNEL | BY_TOKEN
CASES |= {
    "special tokens": dict(PADDED, eos_token_id=[3, 4], bos_token_id=1, min_new_tokens=2, max_new_tokens=4),
    "no mask": dict(attention_mask=None, min_length=5, eos_token_id=9),
}
NONE = {"a length from numpy", "a static cache", "num_return_sequences", "sampling a batch in groups"}


@pytest.mark.parametrize("case", CASES)
def test_the_loop_gets_what_transformers_would_give_it(models, taken, monkeypatch, case):
    calls = []

    def decode(model, call, cache, engine, weights, prompt, drafting, run_prompt):
        assert weights() if callable(weights) else weights
        parts = call.input_ids, call.processors, call.criteria, call.config, prompt.mask, prompt.rows
        calls.append([*map(described, parts), call.input_ids.device, torch.is_grad_enabled()])
        return serve.Result(call.input_ids)

    monkeypatch.setattr(serve, "_decode", decode)
    both([models[0]] * 3, **CASES[case])
    assert calls[0] == calls[1] == calls[2] and taken.call_count == (0 if case in NONE else 2)


def test_another_prompt_and_length_take_the_same_shortcut(models, taken):
    for prompt, count in (ONE, 2), (PADDED["input_ids"], 5), ([[9]], 3):
        ids, streamers = torch.tensor(prompt, device=models[0].device), (Recorder(), Recorder())
        for model, streamer in zip(models, streamers, strict=True):
            model.generate(ids, attention_mask=ids != 0, streamer=streamer, max_new_tokens=count, eos_token_id=255)
        assert streamers[0].calls == streamers[1].calls
    assert taken.call_count == 2


@pytest.mark.parametrize("where", ["the model's config", "a passed config", "the arguments"])
def test_a_list_that_is_edited_in_place_is_seen(models, taken, where):
    ids, stops, settings = torch.tensor(ONE, device=models[0].device), [255], dict(max_new_tokens=4)
    if where == "the model's config":
        models[0].generation_config.eos_token_id = stops
    elif where == "a passed config":
        settings = dict(generation_config=hf.GenerationConfig(eos_token_id=stops, **settings))
    else:
        settings["eos_token_id"] = stops
    free = [models[0].generate(ids, **settings) for _ in range(2)][1]
    stops.append(int(free[0, 3]))
    assert models[0].generate(ids, **settings).equal(free[:, :4]) and taken.call_count == 1
    stops.pop()
    assert models[0].generate(ids, **settings).equal(free) and taken.call_count == 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(max_new_tokens=0), "must be greater than 0"),
        (dict(max_tokens=3), "not used by the model"),
        (dict(top_k=5.0), "strictly positive integer"),
        (dict(input_ids=[[999]]), "outside the model's vocabulary"),
        (dict(attention_mask=[[1, 1]]), "attention_mask is"),
    ],
    ids=str,
)
def test_errors_stay(models, settings, message):
    usual = dict(max_new_tokens=1, do_sample=True, top_k=5)
    same(models, **usual)
    with pytest.raises(megac.InputError, match=message):
        both(models[:1], **usual | settings)


def test_the_models_config_is_read_again(models):
    same(models)
    for model in models:
        model.config.max_position_embeddings = 6
    assert len(same(models)[0]) == 6
    models[0].config.top_k = 3
    with pytest.raises(megac.InputError, match="modified the pretrained model configuration"):
        both(models[:1])


def test_what_the_kernel_cannot_serve_is_prepared_by_transformers(device, taken):
    model, streamer = tiny.model("llama-fp32").to(device), Recorder()
    models = megac.compile(model), model
    same(models, max_new_tokens=2)
    with pytest.warns(UserWarning, match="right padding"):
        same(models, input_ids=[[5, 6, 0]], max_new_tokens=2)
    assert not taken.called
    with model.model.norm.register_forward_hook(lambda *_: print()), pytest.warns(UserWarning, match="forward hook"):
        models[0].generate(torch.tensor(ONE), max_new_tokens=2, streamer=streamer)
    assert len(streamer.calls) == 4 and megac.last_call(models[0]).route == "transformers"


@pytest.mark.parametrize("where", ["object", "class"])
def test_a_replaced_step_is_always_run(models, monkeypatch, taken, where):
    same(models, max_new_tokens=1)
    step = mock.Mock()
    monkeypatch.setattr(models[0] if where == "object" else hf.GenerationMixin, "_validate_model_kwargs", step)
    both([models[0]] * 2, max_new_tokens=1)
    assert step.call_count == 2 and not taken.called


def test_token_types_have_no_shortcut_in_a_model_that_embeds_them(device, taken):
    model = megac.compile(tiny.build("gpt2").to(device))
    ids = torch.tensor(ONE, device=device)
    for _ in range(2):
        model.generate(ids, max_new_tokens=1)
        with pytest.warns(megac.FallbackWarning, match="token_type_ids"):
            model.generate(ids, token_type_ids=0 * ids, max_new_tokens=1)
    assert taken.call_count == 1


def test_numbers_from_numpy_are_never_remembered(models, taken):
    both([models[0]] * 2, max_new_tokens=1, repetition_penalty=np.float64(1.5))
    assert not taken.called


def test_threads_share_a_bounded_number(models, monkeypatch):
    monkeypatch.setattr(shortcut, "_MOST_KEPT", 3)
    lengths = [4, 5, 6, 7] * 3
    with ThreadPoolExecutor(3) as pool:
        results = pool.map(lambda length: both(models[:1], max_length=length)[0], lengths)
    assert [result.shape[1] for result in results] == lengths and len(models[0]._megac.shortcuts._known) == 3
