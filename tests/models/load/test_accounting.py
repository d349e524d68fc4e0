"""Every tensor of a checkpoint is used, refused or warned of."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import megac
from megac.measure.verify import continuation
from megac.models import load
from megac.models.load.prepare import Checkpoint
from megac.quantise.coded import Coded
from tests import tiny
from tests.models.load.folders import MIXTRAL, edit_json, edit_tensors, saved, to_fp8

pytestmark = pytest.mark.filterwarnings("error:The model does not use")
CPU, UP = torch.device("cpu"), "model.layers.0.mlp.up_proj"
EXPERT = "model.layers.0.block_sparse_moe.experts"


def loaded(folder):
    return Checkpoint(folder, None, None).load(CPU)


def quantised_and_reference(tmp_path, model_type, changes, pattern, targets=None):
    folder, plain = tmp_path / "fp8", tmp_path / "plain"
    saved(folder, model_type, **changes)
    shutil.copytree(folder, plain)
    edit_tensors(plain, to_fp8(folder, pattern, targets))
    return folder, AutoModelForCausalLM.from_pretrained(plain)


def assert_same(model, reference):
    own = dict(model.named_buffers()) | dict(model.named_parameters(remove_duplicate=False))
    for name, expected in reference.state_dict().items():
        assert torch.equal(own[name].dense() if isinstance(own[name], Coded) else own[name], expected), name


def test_a_mixtral_with_targets_in_the_checkpoints_names(tmp_path):
    folder, reference = quantised_and_reference(tmp_path, "mixtral", MIXTRAL, r".*\.w[123]$")
    compiled = megac.compile(folder, precision="exact", device="cpu")
    assert isinstance(compiled.model.layers[0].mlp.experts.gate_up_proj, Coded)
    assert_same(compiled, reference)
    assert continuation(compiled, [1, 2, 3], 6) == continuation(tiny.reference(reference), [1, 2, 3], 6)


@pytest.mark.parametrize(
    ("model_type", "changes", "pattern", "targets"),
    [
        ("mixtral", MIXTRAL, r".*(\.w\d|_proj|lm_head)$", ["Linear"]),
        ("mixtral", MIXTRAL, r".*block_sparse_moe.*\.w2$", None),
        ("gpt_neox", {}, "embed_out", ["embed_out"]),
        ("gpt_neox", {}, "embed_out", ["lm_head"]),
    ],
)
def test_other_renamed_modules(tmp_path, model_type, changes, pattern, targets):
    folder, reference = quantised_and_reference(tmp_path, model_type, changes, pattern, targets)
    assert_same(loaded(folder), reference)


def test_a_quantised_checkpoints_buffers_are_loaded(tmp_path):
    saved(tmp_path)
    to_fp8(tmp_path, ".*_proj$")
    checkpoint = Checkpoint(tmp_path, None, None)
    checkpoint.plain.model.register_buffer("gain", torch.ones(4))
    with pytest.raises(megac.InputError, match=r"lacks the weight model\.gain"):
        checkpoint.load(CPU)
    edit_tensors(tmp_path, {"model.gain": torch.arange(4.0)})
    assert checkpoint.load(CPU).model.gain.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("targets", "message"),
    [(["re:.*q_proj"], r"w1\.weight_scale"), ([r"re:.*\.w[12]$"], r"w1\.weight and .*w3\.weight differently")],
)
def test_targets_that_miss_quantised_experts(tmp_path, targets, message):
    saved(tmp_path, "mixtral", **MIXTRAL)
    to_fp8(tmp_path, r".*(\.w[123]|q_proj)$", targets)
    with pytest.raises(megac.MegacError, match=message):
        loaded(tmp_path)


@pytest.mark.parametrize(("model_type", "changes"), [("llama", {}), ("mixtral", MIXTRAL)])
def test_fp8_without_a_quantization_config(tmp_path, model_type, changes):
    saved(tmp_path, model_type, **changes)
    keys = to_fp8(tmp_path, r".*\.(w1|up_proj)$")
    edit_json(tmp_path / "config.json", quantization_config=None)
    with pytest.raises(megac.InputError, match=r"weight_scale, which no quantization_config"):
        megac.compile(tmp_path, device="cpu")
    edit_tensors(tmp_path, {f"{key}_scale": None for key in keys})
    with pytest.raises(megac.InputError, match=r"\.weight as float8_e4m3fn codes"):
        load.load_pretrained(tmp_path, None)


@pytest.mark.parametrize(
    "own", ["weight_scale_inv", "scales", "weight_zero_point", "qzeros", "g_idx", "weight_packed", "qweight", "SCB"]
)
def test_any_tensor_of_a_quantisation_is_an_error(tmp_path, own):
    saved(tmp_path)
    edit_tensors(tmp_path, {f"{UP}.{own}": torch.ones(1), f"{UP}.weight": None})
    with pytest.raises(megac.InputError, match=f"holds {UP}.{own}, "):
        load.load_pretrained(tmp_path, None)


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int32, torch.float8_e5m2], ids=str)
def test_codes_are_never_cast_even_from_a_pickle(tmp_path, dtype):
    tensors = saved(tmp_path).state_dict()
    (tmp_path / "model.safetensors").unlink()
    torch.save(tensors, tmp_path / "pytorch_model.bin")
    assert torch.equal(load.load_pretrained(tmp_path, None).lm_head.weight, tensors["lm_head.weight"])
    torch.save(tensors | {f"{UP}.weight": torch.ones(128, 64).to(dtype)}, tmp_path / "pytorch_model.bin")
    with pytest.raises(megac.InputError, match=rf"{UP}\.weight as \w+ codes"):
        load.load_pretrained(tmp_path, None)


@pytest.fixture(params=["plain", "compressed"])
def mixtral(request, tmp_path):
    saved(tmp_path, "mixtral", **MIXTRAL)
    if request.param == "compressed":
        to_fp8(tmp_path, ".*q_proj$")
    return tmp_path


def test_other_unused_tensors_are_a_warning_unless_transformers_ignores_them(mixtral):
    norm = load_file(mixtral / "model.safetensors")["model.norm.weight"].clone()
    edit_tensors(mixtral, {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)})
    loaded(mixtral)
    unused = [f"{EXPERT}.4.w1.weight", "model.layers.0.self_attn.o_proj.bias", "norm.weight"]
    edit_tensors(mixtral, {"value_head.reward_scale": torch.ones(1)})
    edit_tensors(mixtral, dict.fromkeys(unused, torch.zeros(64)))
    with pytest.warns(UserWarning, match=f"does not use {', '.join(unused)} and 1 more, which"):
        assert torch.equal(loaded(mixtral).model.norm.weight, norm)


@pytest.mark.parametrize(
    ("key", "tensor", "message"),
    [
        ("lm_head.weight", torch.ones(250, 64), r"lm_head.weight is \(250, 64\), and its config says \(256, 64\)"),
        (f"{EXPERT}.2.w3.weight", torch.ones(64, 128), r"2.w3.weight is \(64, 128\), and its config says \(128, 64\)"),
        (f"{EXPERT}.2.w3.weight", None, r"lacks the weight 2.w3.weight of model.layers.0.mlp.experts"),
    ],
)
def test_a_wrong_or_absent_tensor_is_named(mixtral, key, tensor, message):
    edit_tensors(mixtral, {key: tensor})
    with pytest.raises(megac.InputError, match=message):
        loaded(mixtral)


def test_shards_load_as_in_transformers_and_their_index_is_checked(tmp_path):
    tiny.build("gpt2", tie_word_embeddings=True).save_pretrained(tmp_path, max_shard_size="50KB")
    reference, index = AutoModelForCausalLM.from_pretrained(tmp_path), tmp_path / "model.safetensors.index.json"
    index.write_text(index.read_text(), "utf-8-sig")
    model = load.load_pretrained(tmp_path, None)
    assert_same(model, reference)
    assert model.lm_head.weight is model.transformer.wte.weight
    assert model.config.to_dict() == reference.config.to_dict() and model.name_or_path == str(tmp_path)
    for text, message in (
        ('{"weight_map": {},\n}', r"index.json is not valid JSON \(line 1"),
        ('{"weight_map": []}', 'has no "weight_map"'),
        (json.dumps({"weight_map": {"a": "gone.safetensors"}}), "gone.safetensors"),
    ):
        index.write_text(text)
        with pytest.raises(megac.InputError, match=message):
            load.load_pretrained(tmp_path, None)


def test_a_wrong_tensor_that_transformers_converts_is_named(tmp_path):
    original = saved(tmp_path, "olmo_hybrid", num_hidden_layers=4)
    assert_same(load.load_pretrained(tmp_path, None), original)
    edit_tensors(tmp_path, {"model.layers.0.linear_attn.k_conv1d.weight": torch.ones(3, 3)})
    with pytest.raises(megac.InputError, match=r"k_conv1d\.weight is \(3, 3\), and its config says"):
        load.load_pretrained(tmp_path, None)
