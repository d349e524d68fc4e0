"""A folder with an adapter_config.json loads as its base model with the adapter in it."""

import json
import shutil
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM

import megac
from megac.measure.verify import continuation
from megac.models import load
from megac.models.load.prepare import Checkpoint
from megac.models.trace import trace
from tests import tiny
from tests.models.load.folders import edit_json, edit_tensors, save_tokenizer, saved, to_fp8

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("error:The model does not use", "error:megac's kernel")
CPU, PROMPT, WEIGHTS = torch.device("cpu"), [1, 2, 3, 4], "adapter_model.safetensors"
LORA = dict(r=4, lora_alpha=16, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
LORA_A = "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight"


def adapted(tmp_path, config=None):
    """Saves `base` and `adapter`, and returns the model that they make."""
    saved(tmp_path / "base", dtype=torch.float32)
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    wrapper = peft.get_peft_model(base, config or peft.LoraConfig(**LORA)).eval()
    with torch.no_grad():
        for parameter in (parameter for parameter in wrapper.parameters() if parameter.requires_grad):
            parameter += 0.1 * torch.randn_like(parameter)
    wrapper.save_pretrained(tmp_path / "adapter")
    return wrapper.get_base_model()


def logits(model):
    return model(torch.tensor([PROMPT])).logits


@pytest.mark.parametrize("beside", [False, True])
def test_it_gives_pefts_tokens(tmp_path, beside):
    expected = continuation(tiny.reference(adapted(tmp_path)), PROMPT, 10)
    assert expected != continuation(load.load_pretrained(tmp_path / "base", None), PROMPT, 10)
    shutil.copy(tmp_path / "base/config.json", tmp_path / "adapter")  # Without weights, this makes no base model.
    if beside:
        shutil.move(tmp_path / "base/model.safetensors", tmp_path / "adapter")
    assert continuation(megac.compile(tmp_path / "adapter", device="cpu"), PROMPT, 10) == expected


@pytest.mark.parametrize(
    "changes",
    [
        dict(use_dora=True),
        dict(modules_to_save=["lm_head"]),
        dict(target_modules=r".*\.(k|up)_proj"),
        dict(target_modules=["embed_tokens", "lm_head"]),
        dict(trainable_token_indices=[1, 2]),
        dict(init_lora_weights="pissa"),
        dict(rank_pattern={"0.*q_proj": 2, ".*q_proj": 3}, alpha_pattern={"layers.1.mlp.down_proj": 5}),
    ],
    ids=str,
)
def test_other_settings_load_as_in_peft(tmp_path, changes):
    model = adapted(tmp_path, peft.LoraConfig(**LORA | changes))
    live, (_, adapter) = load.load_pretrained(tmp_path / "adapter", None), load.find(tmp_path / "adapter")
    torch.testing.assert_close(logits(live), logits(model))
    adapter.add_to(shell := load.load_shell(live.config, None))
    assert shell.state_dict().keys() == live.state_dict().keys()
    assert continuation(megac.compile(tmp_path / "adapter", device="cpu"), PROMPT, 6) == continuation(model, PROMPT, 6)


def test_a_rank_pattern_that_would_backtrack_for_ever_is_answered(tmp_path):
    model = adapted(tmp_path)
    path = tmp_path / "adapter/adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | dict(rank_pattern={"(.*.*)*x": 2})))
    torch.testing.assert_close(logits(load.load_pretrained(tmp_path / "adapter", None)), logits(model))


@pytest.mark.parametrize("quantised", ["no", "on loading", "already"])
def test_the_config_alone_describes_the_model_with_its_adapter(tmp_path, quantised):
    model = adapted(tmp_path)
    if quantised == "already":
        for key, values in to_fp8(tmp_path / "base", ".*q_proj$").items():
            model.get_parameter(key.replace(".weight", ".base_layer.weight")).data.copy_(values)
    checkpoint = Checkpoint(tmp_path / "adapter", None, "int8" if quantised == "on loading" else None)
    assert sum("lora_" in name for name in checkpoint.traced.sources) == 4
    live = checkpoint.load(CPU)
    assert trace(live).graph == checkpoint.traced.graph
    torch.testing.assert_close(logits(live), logits(model), rtol=0, atol=0.5 if quantised == "on loading" else 1e-4)


def test_the_tokenizer_is_the_adapters_or_else_the_bases(tmp_path):
    adapted(tmp_path)
    save_tokenizer(tmp_path / "base", "a", "b")
    assert load.load_tokenizer(tmp_path / "adapter")("a").input_ids == [1]
    save_tokenizer(tmp_path / "adapter", "b", "a")
    assert load.load_tokenizer(tmp_path / "adapter")("a").input_ids == [2]


@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        (dict(base_model_name_or_path=None), {}, "names no base model"),
        (dict(base_model_name_or_path="/no/such/folder"), {}, "names the base model /no/such/folder"),
        (dict(peft_type=None), {}, "has no peft_type"),
        (dict(r=10**9), {}, "limit is 4096"),
        (dict(target_modules="(.*.*)*x$"), {}, "match no module"),
        ({}, {LORA_A: None}, r"lacks the weight .*q_proj\.lora_A"),
        ({}, {LORA_A: torch.ones(4, 9)}, r"lora_A.* is \(4, 9\), and its config says \(4, 64\)"),
    ],
)
def test_a_damaged_adapter(tmp_path, settings, tensors, message):
    adapted(tmp_path)
    edit_json(tmp_path / "adapter/adapter_config.json", **settings)
    edit_tensors(tmp_path / "adapter", tensors, WEIGHTS)
    with pytest.raises(megac.InputError, match=message):
        load.load_pretrained(tmp_path / "adapter", None)


def test_the_tensors_of_both_are_accounted_for(tmp_path):
    adapted(tmp_path)
    edit_json(tmp_path / "adapter/adapter_config.json", target_modules=["down_proj"])
    with pytest.warns(UserWarning, match=r"does not use .*q_proj\.lora_A"):
        load.load_pretrained(tmp_path / "adapter", None)
    edit_tensors(tmp_path / "base", {"lm_head.weight_scale": torch.ones(1)})
    with pytest.raises(megac.InputError, match=r"holds lm_head\.weight_scale"):
        load.load_pretrained(tmp_path / "adapter", None)


def test_what_cannot_work_is_refused(tmp_path, monkeypatch):
    adapted(tmp_path, peft.PromptTuningConfig(num_virtual_tokens=5, task_type="CAUSAL_LM"))
    folder = tmp_path / "adapter"
    with pytest.raises(megac.UnsupportedModelError, match="PROMPT_TUNING adapter"):
        megac.compile(folder)
    with pytest.raises(megac.InputError, match="For random weights, give its base model"):
        load.load_random(load.load_config(folder), None, CPU)
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(megac.InputError, match="pip install peft"):
        megac.compile(folder)
    edit_json(folder / "adapter_config.json", base_model_name_or_path=str(folder))
    with pytest.raises(megac.InputError, match="an adapter too"):
        megac.compile(folder)
