"""What a user changes in a model takes effect, in the kernel or with a warning, and is never ignored."""

import copy
import warnings
from functools import partial, wraps
from types import MethodType, SimpleNamespace

import numpy as np
import pytest
import torch
import transformers as hf

import megac
from megac.measure.verify import continuation, greedy
from tests import tiny

PROMPT = [1, 2, 3, 4]
IN_KERNEL = pytest.mark.filterwarnings("error:megac's kernel")


def follows(compiled, model):
    tokens = continuation(compiled, PROMPT, 12)
    assert tokens == continuation(tiny.reference(model), PROMPT, 12)
    return tokens


@IN_KERNEL
def test_a_steering_hook_is_compiled_in_and_what_it_reads_is_followed():
    model, steering = tiny.build("llama", torch.float32), {"strength": 1.0, "direction": torch.randn(64)}
    compiled = megac.compile(model)
    runs = [follows(compiled, model)]
    model.model.layers[0].register_forward_hook(lambda _, __, x: x + steering["strength"] * steering["direction"])
    runs.append(follows(compiled, model))
    steering["strength"] = np.int64(8)
    runs.append(follows(compiled, model))
    steering["direction"].data *= -1
    runs.append(follows(compiled, model))
    assert len(set(map(tuple, runs))) == 4


class Steering:
    strength = 1.0

    def __call__(self, module, inputs, x):
        return x * self.strength + 1


OPAQUE = {
    "an object": Steering(),
    "a method": Steering().__call__,
    "a class attribute": lambda _, __, x: x + Steering.strength,
    "its module": lambda module, _, x: x + module.weight,
    "a shape": lambda _, __, x: -x if x.shape[1] == 4 else x,
    "in place": lambda _, __, x: x.neg_(),
}


@pytest.mark.parametrize("name", OPAQUE)
def test_a_hook_that_cannot_be_followed_runs_in_transformers(name):
    model = tiny.build("llama", torch.float32)
    model.model.norm.register_forward_hook(OPAQUE[name])
    with pytest.warns(UserWarning, match=r"the forward hook on model\.norm"):
        follows(megac.compile(model), model)


def test_a_hook_that_collects_sees_each_step_and_nothing_else():
    model, seen = tiny.build("llama", torch.float32), []
    model.model.norm.register_forward_hook(lambda _, __, x: seen.append(x))
    with pytest.warns(UserWarning, match=r"the forward hook on model\.norm"):
        continuation(megac.compile(model), PROMPT, 3)
    assert [x.shape[1] for x in seen] == [4, 1, 1]


@IN_KERNEL
def test_a_patched_forward_is_followed():
    model = tiny.build("llama", torch.float32)
    compiled, mlp = megac.compile(model), model.model.layers[0].mlp
    before = follows(compiled, model)
    mlp.forward = MethodType(wraps(type(mlp).forward)(lambda self, x: -type(self).forward(self, x)), mlp)
    assert follows(compiled, model) != before


def test_a_global_hook_runs_in_transformers():
    compiled, seen = megac.compile(tiny.model("llama")), []
    hook = torch.nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module))
    with hook, pytest.warns(UserWarning, match="a global forward hook"):
        continuation(compiled, PROMPT, 2)
    assert seen.count(compiled.lm_head) == 2


def shifted(method):
    """It changes the first token that the method is given."""

    @wraps(method)
    def wrapper(*args, **kwargs):
        inputs = method(*args, **kwargs)
        return inputs | {"input_ids": inputs["input_ids"] + 1}

    return wrapper


def replace_preparation(model):
    model.prepare_inputs_for_generation = shifted(model.prepare_inputs_for_generation)


def subclass_preparation(model):
    own = shifted(hf.LlamaForCausalLM.prepare_inputs_for_generation)
    model.__class__ = type("Mine", (type(model),), {"prepare_inputs_for_generation": own})


def subclass_loop(model):
    def _sample(self, input_ids, **kwargs):
        return hf.LlamaForCausalLM._sample(self, input_ids + 1, **kwargs)

    model.__class__ = type("Mine", (type(model),), {"_sample": _sample})


def replace_update(model):
    def update(*args, real=model._update_model_kwargs_for_generation, **kwargs):
        found = real(*args, **kwargs)
        return found | {"position_ids": found["position_ids"] * 2}

    model._update_model_kwargs_for_generation = update


def wrap_forward(model):
    def forward(input_ids, real=model.forward, **kwargs):
        return real(input_ids=input_ids + (input_ids.shape[1] == 1), **kwargs)

    model.forward = wraps(model.forward)(forward)


def wrap_inner_forward(model):
    real = model.model.norm.forward
    model.model.norm.forward = lambda x: -real(x)


def count_in_forward(model):
    calls, mlp = [], model.model.layers[0].mlp
    mlp.forward = MethodType(lambda self, x: calls.append(1) or type(self).forward(self, x) * len(calls), mlp)


def replace_generate(model):
    model.generate = partial(lambda real, input_ids, **kwargs: real(input_ids + 1, **kwargs), model.generate)


def own_attention(model):
    def attend(*args, **kwargs):
        return -hf.integrations.sdpa_attention.sdpa_attention_forward(*args, **kwargs)[0], None

    hf.AttentionInterface.register("negated", attend)
    model.config._attn_implementation = "negated"


REPLACED = {
    replace_preparation: "a replaced prepare_inputs_for_generation",
    subclass_preparation: "a replaced prepare_inputs_for_generation",
    subclass_loop: "a replaced _sample",
    replace_update: "a replaced _update_model_kwargs_for_generation",
    wrap_forward: "the replaced forward of LlamaForCausalLM",
    wrap_inner_forward: "the replaced forward of model.norm",
    count_in_forward: "the replaced forward of model.layers.0.mlp",
    replace_generate: "a replaced generate",
    own_attention: "a replaced attention function",
}


@pytest.mark.parametrize("change", REPLACED, ids=lambda change: change.__name__)
def test_code_between_the_loop_and_the_forward_runs_in_transformers(change):
    plain, ours, theirs = (tiny.build("llama", torch.float32) for _ in range(3))
    change(ours), change(theirs)
    with pytest.warns(UserWarning, match=REPLACED[change]):
        tokens = continuation(megac.compile(ours), PROMPT, 8)
    assert tokens == continuation(theirs, PROMPT, 8) != continuation(plain, PROMPT, 8)


SETTINGS = SimpleNamespace(strength=1.0)


class Scaled(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.settings = inner, SimpleNamespace(strength=1.0)

    def forward(self, x):
        return self.inner(x) * self.settings.strength * SETTINGS.strength


@IN_KERNEL
def test_what_a_users_code_reads_is_followed(monkeypatch):
    model = tiny.build("llama", torch.float32)
    first, second = model.model.layers
    first.mlp, second.mlp.vector = Scaled(first.mlp), torch.ones(64)
    second.mlp.forward = MethodType(lambda self, x: type(self).forward(self, x) * self.vector, second.mlp)
    compiled = megac.compile(model)
    runs = [follows(compiled, model)]
    for owner, name, value in (
        (SETTINGS, "strength", -3.0),
        (first.mlp.settings, "strength", 0.1),
        (second.mlp, "vector", -torch.ones(64)),
        (first.self_attn, "scaling", np.float32(3)),
        (hf.models.llama.modeling_llama, "apply_rotary_pos_emb", lambda q, k, *_: (q, k)),
    ):
        monkeypatch.setattr(owner, name, value)
        runs.append(follows(compiled, model))
    assert len(set(map(tuple, runs))) == 6


class Counting(Scaled):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return self.inner(x) * (1 if self.calls < 3 else -3)


class Recording(Scaled):
    def forward(self, x):
        self.settings.seen = x
        return self.inner(x)


@pytest.mark.parametrize("kind", [Counting, Recording])
def test_a_module_that_keeps_state_runs_in_transformers(kind):
    ours, theirs = (tiny.build("llama", torch.float32) for _ in range(2))
    for model in ours, theirs:
        model.model.layers[0].mlp = kind(model.model.layers[0].mlp)
    with pytest.warns(UserWarning, match=r"the state that model\.layers\.0\.mlp keeps"):
        assert continuation(megac.compile(ours), PROMPT, 8) == continuation(theirs, PROMPT, 8)


def test_a_subclass_that_looks_at_the_cache_runs_in_transformers():
    class Later(hf.LlamaForCausalLM):
        def forward(self, input_ids, attention_mask=None, **kwargs):
            cache = kwargs.get("past_key_values", kwargs.get("cache"))
            sign = -1 if cache and cache.get_seq_length() else 1
            output = super().forward(input_ids, attention_mask, **kwargs)
            output.logits = sign * output.logits
            return output

    model = tiny.build("llama", torch.float32)
    model.__class__ = Later
    with pytest.warns(UserWarning, match="the replaced forward of Later"):
        assert continuation(megac.compile(model), PROMPT, 8) == continuation(model, PROMPT, 8)


@pytest.mark.parametrize("mixes", [False, True])
def test_a_batch_whose_rows_a_hook_mixes_runs_in_transformers(mixes):
    model, prompts = tiny.build("llama", torch.float32), [PROMPT, PROMPT[::-1]]
    model.model.layers[0].register_forward_hook((lambda _, __, x: 3 * x - 2 * x[:1]) if mixes else lambda _, __, x: -x)
    compiled = megac.compile(model)
    with warnings.catch_warnings(record=True, action="always") as caught:
        follows(compiled, model)
        assert greedy(compiled, prompts, 8).equal(greedy(model, prompts, 8))
    assert sum("whose rows the model's own code mixes" in str(warning.message) for warning in caught) == mixes


@IN_KERNEL
def test_a_hook_on_the_original_is_on_the_compiled_model_too():
    model, seen = tiny.build("llama", torch.float32), []
    compiled = megac.compile(model)
    with model.register_forward_hook(lambda *_: seen.append(1)), pytest.warns(UserWarning, match="the forward hook"):
        continuation(compiled, PROMPT, 3)
    continuation(compiled, PROMPT, 3)
    assert len(seen) == 3


def test_a_change_in_the_middle_of_a_call_is_reported():
    model = tiny.build("llama", torch.float32)

    def processor(ids, scores):
        model.model.layers[0].self_attn.scaling = float(ids.shape[1])
        return scores

    with pytest.warns(UserWarning, match="changed during this call"):
        greedy(megac.compile(model), [PROMPT], 3, logits_processor=[processor])


def test_a_cache_that_changes_what_it_stores_runs_in_transformers():
    class Negating(hf.DynamicCache):
        def update(self, keys, values, *args, **kwargs):
            return super().update(keys, -values, *args, **kwargs)

    model = tiny.build("llama", torch.float32)
    with pytest.warns(UserWarning, match="a Negating"):
        tokens = greedy(megac.compile(model), [PROMPT], 8, past_key_values=Negating())
    assert tokens.equal(greedy(model, [PROMPT], 8, past_key_values=Negating()))


def test_a_change_that_cannot_be_compiled_runs_in_transformers():
    model = tiny.build("llama", torch.float32)
    compiled, mlp = megac.compile(model), model.model.layers[0].mlp
    mlp.act_fn, usual = torch.nn.Hardshrink(), mlp.act_fn
    with pytest.warns(UserWarning, match=r"as it has been changed \(model.layers.0.mlp.act_fn uses aten.hardshrink"):
        follows(compiled, model)
    mlp.act_fn = usual
    with warnings.catch_warnings(action="error"):
        follows(compiled, model)


def compile_forward(model):
    model.forward = torch.compile(model.forward)


def compile_layers(model):
    layers = model.model.layers
    layers[0], layers[1].forward = torch.compile(layers[0]), torch.compile(layers[1].forward)


def compile_generate(model):
    model.generate = torch.compile(model.generate)


def train(model):
    """As a Trainer leaves it."""
    from accelerate import Accelerator

    model.gradient_checkpointing_enable(), model.enable_input_require_grads()
    Accelerator(mixed_precision="bf16", cpu=True).prepare_model(model, device_placement=False).train()


def dispatch(model):
    from accelerate import dispatch_model

    dispatch_model(model, {"": "cpu"}, force_hooks=True)


TOOLS = [compile_forward, compile_layers, compile_generate, torch.nn.Module.compile, torch.compile, train, dispatch]


@IN_KERNEL
@pytest.mark.parametrize("when", ["before", "after", "before a conversion"])
@pytest.mark.parametrize("tool", TOOLS, ids=lambda tool: tool.__qualname__)
@pytest.mark.slow
def test_a_tool_that_changes_no_value_leaves_the_call_in_the_kernel(tool, when):
    model = tiny.build("llama")
    expected = continuation(tiny.reference(model), PROMPT, 8)
    compile = partial(megac.compile, precision="exact", dtype="float32" if "conversion" in when else None)
    first, second = (compile, tool) if when == "after" else (tool, compile)
    for step in first, second:
        model = model if (result := step(model)) is None else result
    with torch.compiler.set_stance("force_eager"):
        assert continuation(model, PROMPT, 8) == expected


@IN_KERNEL
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("resized", ["compiled", "original"])
def test_resizing_the_vocabulary_is_followed_by_both_models(resized, tied, device):
    model = tiny.build("llama", torch.float32, tie_word_embeddings=tied).to(device)
    compiled = megac.compile(model)
    follows(compiled, model)
    for size in (301, 100):
        (compiled if resized == "compiled" else model).resize_token_embeddings(size, mean_resizing=False)
        assert model.lm_head.out_features == compiled.lm_head.out_features == size
        assert continuation(compiled, [1, size - 1], 12) == continuation(model, [1, size - 1], 12)


@IN_KERNEL
@pytest.mark.parametrize("removed", [1, 3])
def test_layers_that_are_removed_are_gone_whatever_the_config_says(removed):
    model = tiny.build("llama", torch.float32, num_hidden_layers=4)
    compiled = megac.compile(model)
    before = follows(compiled, model)
    del model.model.layers[removed]
    tokens = follows(compiled, model)
    start = greedy(compiled, [PROMPT], 4, return_dict_in_generate=True)
    for other in (compiled, model):
        rest = greedy(other, start.sequences, 8, past_key_values=copy.deepcopy(start.past_key_values))
        assert rest[0].tolist() == tokens != before


@IN_KERNEL
def test_buffers_and_settings_of_transformers_modules_are_followed():
    model = tiny.model("experts").float()
    compiled = megac.compile(model)
    runs = [follows(compiled, model)]
    model.model.rotary_emb.inv_freq.data /= 16
    runs.append(follows(compiled, model))
    model.model.layers[0].mlp.gate.top_k = 1
    runs.append(follows(compiled, model))
    assert len(set(map(tuple, runs))) == 3


@IN_KERNEL
def test_a_parametrised_weight_is_followed():
    model = tiny.build("llama", torch.float32)
    layer = torch.nn.utils.parametrizations.weight_norm(model.model.layers[0].mlp.down_proj).requires_grad_(False)
    compiled = megac.compile(model)
    before = follows(compiled, model)
    layer.parametrizations.weight.original0.data *= -2
    assert follows(compiled, model) != before
