"""An adapter or a hook is honoured or refused, and never ignored."""

import pytest
import torch

import megac
from megac.measure.verify import continuation
from tests import tiny

PROMPT = [1, 2, 3, 4]


def adapted(rank=4):
    import peft  # the GPU tests run without it

    config = peft.LoraConfig(r=rank, lora_alpha=16, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    return peft.get_peft_model(tiny.build("llama", torch.float32), config).eval()


def follows(compiled, model):
    tokens = continuation(compiled, PROMPT, 12)
    assert tokens == continuation(tiny.reference(model), PROMPT, 12)
    return tokens


@pytest.mark.filterwarnings("error:megac's kernel")
def test_an_unmerged_adapter_is_compiled_in_and_its_switches_are_followed():
    wrapper = adapted(rank=3)
    model = wrapper.get_base_model()
    compiled = megac.compile(model)
    with_adapter = follows(compiled, model)
    with wrapper.disable_adapter():
        assert follows(compiled, model) != with_adapter
    wrapper.merge_adapter()
    assert follows(compiled, model) == with_adapter
    assert follows(megac.compile(wrapper.merge_and_unload()), model) == with_adapter


def test_a_wrapped_or_saved_adapter_is_refused(tmp_path):
    wrapper = adapted()
    wrapper.save_pretrained(tmp_path / "alone"), wrapper.save_pretrained(tmp_path / "beside")
    tiny.build("llama").save_pretrained(tmp_path / "beside")
    for source in (wrapper, tmp_path / "alone", tmp_path / "beside"):
        with pytest.raises(megac.InputError, match=r"unmerged adapter.*merge_and_unload"):
            megac.compile(source)


@pytest.mark.filterwarnings("error:megac's kernel")
def test_a_steering_hook_is_compiled_in_and_what_it_reads_is_followed():
    model, steering = tiny.build("llama", torch.float32), {"strength": 1.0, "direction": torch.randn(64)}
    compiled = megac.compile(model)
    runs = [follows(compiled, model)]
    model.model.layers[0].register_forward_hook(lambda _, __, x: x + steering["strength"] * steering["direction"])
    runs.append(follows(compiled, model))
    steering["strength"] = 8.0
    runs.append(follows(compiled, model))
    steering["direction"].data *= -1
    runs.append(follows(compiled, model))
    assert len(set(map(tuple, runs))) == 4


@pytest.mark.parametrize("returns", [False, True])
def test_a_hook_with_side_effects_runs_in_transformers(returns):
    model, seen = tiny.build("llama", torch.float32), []
    model.model.norm.register_forward_hook(lambda _, __, x: seen.append(x.shape[1]) or (x if returns else None))
    compiled = megac.compile(model)
    with pytest.warns(UserWarning, match=r"side effects of the hook on model\.norm"):
        continuation(compiled, PROMPT, 3)
    assert seen[-3:] == [4, 1, 1]


def test_a_global_hook_runs_in_transformers():
    compiled, seen = megac.compile(tiny.model("llama")), []
    hook = torch.nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module))
    with hook, pytest.warns(UserWarning, match="a global forward hook"):
        continuation(compiled, PROMPT, 2)
    assert seen.count(compiled.lm_head) == 2
