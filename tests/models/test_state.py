"""An adapter or a hook is honoured or refused, and never ignored."""

from functools import wraps
from types import MethodType

import numpy as np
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
