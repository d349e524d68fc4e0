"""peft models run in the kernel as they are, and a change of adapter takes effect without compiling."""

import pickle
import warnings
from unittest import mock

import peft
import pytest
import torch

import megac
from megac import api
from megac.generation import serve
from megac.measure.verify import continuation, random_prompts, verify
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft", "error:megac's kernel")

PROMPT = [5, 1, 9, 200, 3, 77, 31, 8, 2]  # long enough for a prefill
USUAL = dict(target_modules=["q_proj", "down_proj"], task_type="CAUSAL_LM")


def lora(**changes):
    return peft.LoraConfig(**USUAL | dict(r=4) | changes)


KINDS = {
    "LoRA": lambda: lora(target_modules="all-linear", lora_dropout=0.1, use_rslora=True, lora_bias=True),
    "DoRA": lambda: lora(use_dora=True),
    "DoRA on the embedding and the head": lambda: lora(target_modules=["embed_tokens", "lm_head"], use_dora=True),
    "saved modules": lambda: lora(modules_to_save=["lm_head", "norm"]),
    "trainable tokens": lambda: lora(trainable_token_indices=[1, 3]),
    "experts": lambda: lora(target_modules=["q_proj"], target_parameters=["experts.gate_up_proj", "experts.down_proj"]),
    "replicated layers": lambda: lora(layer_replication=[(0, 2), (1, 2)]),
    "IA3": lambda: peft.IA3Config(**USUAL, feedforward_modules=["down_proj"]),
    "LoHa": lambda: peft.LoHaConfig(**USUAL),
    "VeRA": lambda: peft.VeraConfig(**USUAL),
    "OFT": lambda: peft.OFTConfig(**USUAL),
}


def train(model, adapter="default"):
    for name, parameter in model.named_parameters():
        if adapter in name.split("."):
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model.eval()


def adapted(config, base=None, device="cpu"):
    return train(peft.get_peft_model(base or tiny.build("llama", torch.float32), config)).to(device)


def follows(compiled, model):
    tokens = continuation(compiled, PROMPT, 12)
    assert tokens == continuation(model, PROMPT, 12)
    return tokens


def nothing_compiles():
    return mock.patch.object(api, "trace", side_effect=AssertionError("the model was traced again"))


@pytest.mark.parametrize("kind", KINDS)
def test_a_peft_model_runs_as_it_is_and_further_training_is_followed(kind, device):
    model = adapted(KINDS[kind](), tiny.model("experts").float() if kind == "experts" else None, device)
    inner, compiled = type(model.get_base_model()), megac.compile(model)
    assert type(compiled) is type(model) and type(model.get_base_model()) is inner
    with mock.patch.object(serve, "open_session", side_effect=serve.open_session) as session:
        before = follows(compiled, model)
    assert session.call_count == 1
    with nothing_compiles():
        assert follows(compiled, train(model)) != before


@pytest.mark.parametrize("kind", ["LoRA", "DoRA", "saved modules", "IA3"])
def test_an_adapter_of_the_same_shapes_compiles_nothing(kind, device):
    model, other = adapted(KINDS[kind](), device=device), KINDS[kind]()
    compiled = megac.compile(model)
    first = follows(compiled, model)
    if kind != "IA3":
        other.lora_alpha, other.lora_dropout = 3, 0.0 if other.lora_dropout else 0.5
    with nothing_compiles():
        compiled.add_adapter("other", other)
        assert follows(compiled, train(model, "other")) == first
        compiled.set_adapter("other")
        assert follows(compiled, model) != first
        compiled.set_adapter("default")
        assert follows(compiled, model) == first


def test_going_back_to_an_adapter_or_to_none_compiles_nothing():
    base = tiny.build("llama", torch.float32)
    compiled = megac.compile(base)
    runs = [follows(compiled, base)]
    model = adapted(lora(), compiled)
    runs.append(follows(model, base))
    model.add_adapter("other", lora(r=7, target_modules=["v_proj"], modules_to_save=["lm_head"]))
    train(model, "other").set_adapter("other")
    runs.append(follows(model, base))
    with model.disable_adapter():
        assert follows(model, base) == runs[0]
    with nothing_compiles():
        assert follows(model, base) == runs[2]
        with model.disable_adapter():
            assert follows(model, base) == runs[0]
        model.set_adapter("default")
        assert follows(model, base) == runs[1]
    model.base_model.set_adapter(["default"])
    assert follows(model.unload(), base) == runs[0] and len(set(map(tuple, runs))) == 3


def test_several_active_adapters_a_scale_and_a_merge_are_followed():
    model = adapted(lora())
    model.add_adapter("other", lora())
    compiled = megac.compile(train(model, "other"))
    alone = follows(compiled, model)
    with nothing_compiles(), peft.helpers.rescale_adapter_scale(model, 3.0):
        assert follows(compiled, model) != alone
    model.base_model.set_adapter(["other", "default"])
    assert follows(compiled, model) != alone
    model.set_adapter("default"), model.merge_adapter()
    assert follows(compiled, model) == alone
    with model.disable_adapter(), pytest.warns(UserWarning, match="both merged and disabled"):
        assert continuation(compiled, PROMPT, 12) == continuation(tiny.build("llama", torch.float32), PROMPT, 12)
    assert follows(compiled.merge_and_unload(), model) == alone


def test_an_fp32_adapter_on_a_bf16_model_keeps_both_promises(device):
    model = adapted(lora(use_dora=True), tiny.model("llama"), device)
    for options in dict(precision="exact"), dict(precision="fast"), dict(precision="exact", quantize="int8"):
        compiled = megac.compile(model, **options)
        assert type(compiled) is type(model)
        assert verify(compiled.get_base_model(), [random_prompts(compiled.get_base_model(), [9] * 2)], 24).holds


def test_a_compiled_peft_model_pickles():
    model = adapted(lora())
    follows(pickle.loads(pickle.dumps(megac.compile(model))), model)


@pytest.mark.parametrize("config", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
@pytest.mark.parametrize("order", ["compiled first", "wrapped first"])
def test_a_learned_prompt_runs_in_transformers(config, order):
    def wrapped(model):
        torch.manual_seed(3)
        return peft.get_peft_model(model, config(num_virtual_tokens=5, task_type="CAUSAL_LM")).eval()

    plain, ours, theirs = (tiny.build("llama", torch.float32) for _ in range(3))
    compiled = wrapped(megac.compile(ours)) if order == "compiled first" else megac.compile(wrapped(ours))
    with pytest.warns(UserWarning, match="a replaced prepare_inputs_for_generation"):
        tokens = follows(compiled, wrapped(theirs))
    with warnings.catch_warnings(action="error"):
        assert follows(compiled.get_base_model(), plain) != tokens


def test_an_adapter_for_each_row_runs_in_transformers():
    model, ids = adapted(lora()), torch.tensor([PROMPT] * 2)
    compiled, settings = megac.compile(model), dict(adapter_names=["default", "__base__"], max_new_tokens=8)
    with nothing_compiles(), pytest.warns(UserWarning, match="the forward hook on"):
        tokens = compiled.generate(input_ids=ids, **settings)
    assert tokens.equal(model.generate(input_ids=ids, **settings)) and not tokens[0].equal(tokens[1])
