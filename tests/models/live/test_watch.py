"""A watcher walks a model only after a change, and after every change."""

import gc
import weakref
from collections import OrderedDict
from types import MethodType, SimpleNamespace

import peft
import pytest
import torch
import transformers as hf

import megac
from megac.generation.adapter import engine_and_weights
from megac.models.live import guards
from megac.models.live.state import Snapshot
from megac.models.live.watch import Watcher
from tests import tiny
from tests.models.live.test_adapters import KINDS, adapted, lora

SETTINGS = SimpleNamespace(strength=1.0)


class Own(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.sizes, self.settings, self.vector, self._hidden = [1, [2]], SimpleNamespace(on=1), torch.ones(3), 1
        self.steps = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Tanh())
        self.steps._modules = OrderedDict(self.steps._modules)

    def forward(self, x):
        return x * SETTINGS.strength


def customised():
    model, steering = tiny.build("llama", torch.float32, tie_word_embeddings=True), {"strength": 1.0}
    model.model.own = Own()
    hook = model.model.norm.register_forward_hook(lambda _, __, x: x * steering["strength"])
    layer = model.model.layers[0]
    return SimpleNamespace(
        model=model, own=model.model.own, layer=layer, up=layer.mlp.up_proj, steering=steering, hook=hook
    )


def facts(now):
    return now.structure, now.roles, now.obstacle, {role: id(tensor) for role, tensor in now.weights.items()}


def is_quick(watcher, model):
    """Whatever the way, the result must be a new Snapshot's."""
    now = watcher.look(model)
    assert facts(now) == facts(Snapshot(model))
    return type(now) is not Snapshot


def watching(model):
    watcher = Watcher()
    assert not is_quick(watcher, model) and is_quick(watcher, model)
    return watcher


def rename(m):
    m.own.other = vars(m.own).pop("_hidden")


CHANGES = {
    "a parameter": lambda m: setattr(m.up, "weight", torch.nn.Parameter(m.up.weight.clone())),
    "a bias where there was none": lambda m: setattr(m.up, "bias", torch.nn.Parameter(torch.ones(3))),
    "a first parameter": lambda m: m.layer.register_parameter("gate", torch.nn.Parameter(torch.ones(3))),
    "a tie": lambda m: setattr(m.model.lm_head, "weight", torch.nn.Parameter(m.model.lm_head.weight.clone())),
    "a shape": lambda m: setattr(m.up.weight, "data", m.up.weight[:8]),
    "a dtype": lambda m: setattr(m.up.weight, "data", m.up.weight.half()),
    "a device": lambda m: torch.utils.swap_tensors(m.up.weight, torch.nn.Parameter(m.up.weight.to("meta"), False)),
    "a module": lambda m: setattr(m.layer.mlp, "act_fn", torch.nn.ReLU()),
    "a first child": lambda m: m.up.add_module("child", torch.nn.ReLU()),
    "a removed layer": lambda m: m.model.model.layers.pop(1),
    "the order of modules": lambda m: m.own.steps._modules.move_to_end("0"),
    "a class": lambda m: setattr(m.own.steps[0], "__class__", torch.nn.Sigmoid),
    "a module's dict": lambda m: setattr(m.own, "__dict__", vars(m.own) | {"_hidden": 2}),
    "a hook": lambda m: m.up.register_forward_hook(lambda _, __, x: -x),
    "a pre-hook": lambda m: m.model.register_forward_pre_hook(lambda *_: print()),
    "a second hook": lambda m: m.model.model.norm.register_forward_hook(lambda _, __, x: -x),
    "a removed hook": lambda m: m.hook.remove(),
    "a closure": lambda m: m.steering.update(strength=2.0),
    "a forward": lambda m: setattr(m.up, "forward", MethodType(lambda self, x: x, m.up)),
    "a number": lambda m: setattr(m.layer.self_attn, "scaling", 3.0),
    "a write to vars()": lambda m: vars(m.layer.self_attn).update(scaling=3.0),
    "a new attribute": lambda m: setattr(m.up, "flag", True),
    "a removed attribute": lambda m: delattr(m.own, "sizes"),
    "a renamed attribute": rename,
    "a list": lambda m: m.own.sizes[1].append(3),
    "an object in a list": lambda m: m.own.sizes.append(SETTINGS),
    "an object": lambda m: setattr(m.own.settings, "on", 0),
    "a tensor": lambda m: m.own.vector.data.neg_(),
    "a buffer's values": lambda m: m.model.model.rotary_emb.inv_freq.data.mul_(2),
    "a first buffer": lambda m: m.up.register_buffer("mean", torch.ones(3)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_the_model_is_seen(change):
    m = customised()
    watcher, before = watching(m.model), Snapshot(m.model)
    CHANGES[change](m)
    assert not is_quick(watcher, m.model) and is_quick(watcher, m.model)
    assert facts(watcher.look(m.model)) != facts(before) or change == "a class"


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (SETTINGS, "strength", 2.0),
        (torch.nn.Linear, "forward", lambda self, x: x),
        (hf.models.llama.modeling_llama, "apply_rotary_pos_emb", lambda q, k, *_: (q, k)),
        (torch.nn.modules.module, "_global_forward_hooks", {0: print}),
    ],
    ids=["a global", "a class's forward", "a library's function", "a global hook"],
)
def test_a_change_outside_the_model_is_seen(monkeypatch, owner, name, value):
    model = customised().model
    watcher = watching(model)
    monkeypatch.setattr(owner, name, value)
    assert not is_quick(watcher, model)


def test_a_change_of_adapters_is_seen():
    wrapper = adapted(lora())
    model = wrapper.get_base_model()
    watcher, layer = watching(model), model.model.layers[0].self_attn.q_proj
    for change in (
        lambda: layer.scaling.update(default=3.0),
        lambda: wrapper.add_adapter("other", lora()),
        lambda: wrapper.set_adapter("other"),
        lambda: layer.active_adapters.append("default"),
        wrapper.merge_adapter,
        wrapper.base_model.disable_adapter_layers,
    ):
        change()
        assert not is_quick(watcher, model) and is_quick(watcher, model)


@pytest.mark.parametrize("kind", sorted(KINDS.keys() - {"experts"}))
def test_each_kind_of_adapter_can_be_watched(kind):
    watching(adapted(KINDS[kind]()).get_base_model())


def test_new_values_and_calls_are_no_change():
    compiled = megac.compile(peft.get_peft_model(tiny.model("llama"), lora()), quantize="int8")
    model = compiled.get_base_model()
    structure = model._megac.watcher.look(model).structure
    model.model.norm.weight.data = model.model.norm.weight * 2
    for _ in range(2):
        compiled.generate(input_ids=torch.tensor([[1, 2]]), max_new_tokens=1)
    assert is_quick(model._megac.watcher, model) and model._megac.watcher.look(model).structure is structure


def test_without_torchs_guards_each_look_is_a_walk(monkeypatch):
    monkeypatch.setattr(guards, "USABLE", False)
    watcher, model = Watcher(), tiny.model("llama")
    assert not is_quick(watcher, model) and not is_quick(watcher, model)


def test_what_is_replaced_is_freed_before_the_next_look():
    m = customised()
    mlp, attention = m.model.model.layers[1].mlp, m.layer.self_attn
    mlp.forward = MethodType(lambda self, x: x, mlp)
    torch.nn.utils.parametrizations.weight_norm(attention.o_proj)
    watcher = watching(m.model)
    mlp.register_buffer("late", torch.ones(3))
    gone = list(map(weakref.ref, (m.up.weight, mlp, mlp.up_proj.weight, mlp.late, attention.o_proj)))
    m.up.weight, attention.o_proj = torch.nn.Parameter(m.up.weight.clone()), torch.nn.Identity()
    del m.model.model.layers[1], mlp
    gc.collect(), gc.collect()  # the first frees the module, and the watch then lets go of its buffers
    assert [each() for each in gone] == [None] * len(gone) and not is_quick(watcher, m.model)


def test_the_weights_are_one_dict_while_they_are_the_same_tensors():
    compiled = megac.compile(tiny.model("llama"))
    engine, weights = engine_and_weights(compiled)
    assert engine_and_weights(compiled)[1] is weights
    compiled.train()
    assert engine_and_weights(compiled)[1] is weights
    norm = compiled.model.norm
    old, norm.weight = weakref.ref(norm.weight), torch.nn.Parameter(norm.weight.clone())
    same, other = engine_and_weights(compiled)
    assert same is engine and other is not weights and other["model.norm.weight"] is norm.weight
    del weights
    assert old() is None
