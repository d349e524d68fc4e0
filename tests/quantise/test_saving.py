"""`save_pretrained` and `get_memory_footprint` of quantised models."""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, CompressedTensorsConfig

import megac
from megac.generation.adapter import compiled_model
from megac.models.load.prepare import placed
from tests import tiny
from tests.generation import test_seeing as seeing
from tests.quantise.packers import AWQ, FP8, MXFP4, assert_same, formats, loaded, quantised
from tests.quantise.test_methods import CPU, ORDERED, STACKS, gpt_oss, llama, mixtral

pytestmark = pytest.mark.filterwarnings("error:The model does not use", "ignore:You passed `quantization_config`")


def compiled(model, quantize=None):
    """Without an engine, which saving does not need."""
    return compiled_model(placed(model, CPU, None, quantize), None, None)


def assert_transformers_reads(folder, model, auto=AutoModelForCausalLM):
    """In fp32, since transformers rounds the scales to the dtype that it loads in."""
    pytest.importorskip("compressed_tensors")
    settings = CompressedTensorsConfig(dequantize=True)
    theirs = auto.from_pretrained(folder, dtype=torch.float32, quantization_config=settings).state_dict()
    for name, parameter in model.named_parameters(remove_duplicate=False):
        expected = parameter.dense(torch.float32) if name in formats(model) else parameter.float()
        assert torch.equal(theirs[name], expected), name


@pytest.mark.parametrize("tied", [True, False])
def test_lossless_writes_the_original_files(tied, tmp_path):
    model = tiny.build(
        "qwen3_moe", **tiny.EXPERTS, hidden_size=128, moe_intermediate_size=128, tie_word_embeddings=tied
    )
    model.save_pretrained(tmp_path / "original")
    packed = megac.compile(tmp_path / "original", quantize="lossless", device="cpu")
    packed.save_pretrained(tmp_path / "again")
    assert {"lm_head.weight", "model.layers.0.mlp.experts.down_proj"} <= formats(packed).keys()
    for file in "model.safetensors", "config.json":
        assert (tmp_path / "again" / file).read_bytes() == (tmp_path / "original" / file).read_bytes()
    assert not packed.config.tie_word_embeddings


def test_a_head_that_packs_badly_stays_tied(tmp_path):
    model = tiny.build("llama", num_hidden_layers=1, tie_word_embeddings=True)  # Its rows fill half a record.
    packed = compiled(model, "lossless")
    assert formats(packed) and packed.lm_head.weight is packed.model.embed_tokens.weight
    packed.save_pretrained(tmp_path)
    assert "lm_head.weight" not in load_file(tmp_path / "model.safetensors")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("quantize", ["int8", "lossless"])
def test_a_failed_save_leaves_the_folder_as_it_was(quantize, tmp_path, monkeypatch):
    def full(*_, **__):
        raise OSError("No space left on device")

    tiny.build("llama", hidden_size=128, num_hidden_layers=1).save_pretrained(tmp_path, max_shard_size="100KB")
    before = contents(tmp_path)
    monkeypatch.setattr("transformers.modeling_utils.safe_save_file", full)
    with pytest.raises(OSError, match="No space"):
        compiled(loaded(tmp_path, quantize)).save_pretrained(tmp_path)
    assert contents(tmp_path) == before


def test_saving_over_a_checkpoint_replaces_its_weights_and_nothing_else(tmp_path):
    llama().save_pretrained(folder := tmp_path / "model")
    others = dict.fromkeys(["tokenizer.json", "model.fp16.safetensors", "adapter_model.safetensors"], b"kept")
    for name, content in others.items():
        (folder / name).write_bytes(content)
    model = compiled(loaded(folder, "int8"))
    for size in "30KB", "1GB":
        for each in folder, tmp_path / size:
            model.save_pretrained(each, max_shard_size=size)
        assert contents(folder) == contents(tmp_path / size) | others
        assert_same(loaded(folder), model)


def test_an_embedding_that_was_changed_is_not_tied_again(tmp_path):
    model = compiled(tiny.build("llama", hidden_size=128, num_hidden_layers=1, tie_word_embeddings=True), "lossless")
    model.model.embed_tokens.weight[3] = 0
    model.save_pretrained(tmp_path)
    assert_same(model, AutoModelForCausalLM.from_pretrained(tmp_path))


@pytest.mark.parametrize(
    ("build", "quantize"),
    [
        (lambda: llama(tie_word_embeddings=True, intermediate_size=172), "int8"),
        (lambda: llama(tie_word_embeddings=True, hidden_size=72, intermediate_size=320), "int4"),
        (lambda: tiny.build("gpt_neox", num_hidden_layers=1, intermediate_size=256), "int4"),
        (mixtral, "int8"),
        pytest.param(lambda: tiny.model("latent-groups"), "int8", marks=pytest.mark.slow),
    ],
)
def test_rounded_weights_load_again_in_megac_and_transformers(build, quantize, tmp_path):
    model = compiled(build(), quantize)
    model.save_pretrained(tmp_path, max_shard_size="50KB")
    assert_same(again := loaded(tmp_path), model)
    assert formats(again).keys() == formats(model).keys() and not hasattr(model.config, "quantization_config")
    assert_transformers_reads(tmp_path, model)


@pytest.mark.slow
def test_a_model_that_sees(tmp_path):
    model = compiled(seeing.built("gemma3"), "int4")
    model.save_pretrained(tmp_path)
    assert_same(loaded(tmp_path), model)
    assert_transformers_reads(tmp_path, model, AutoModelForImageTextToText)


def test_experts_with_zero_points_load_again_in_megac(tmp_path):
    model = compiled(tiny.build("qwen3_moe", **tiny.EXPERTS, num_hidden_layers=1, moe_intermediate_size=160), "int4")
    with pytest.warns(UserWarning, match="experts have zero points"):
        model.save_pretrained(tmp_path)
    assert_same(loaded(tmp_path), model)
    assert "model.layers.0.mlp.experts.5.up_proj.weight_packed" in load_file(tmp_path / "model.safetensors")


@pytest.mark.parametrize(("settings", "quantize"), [(AWQ, "lossless"), (FP8, "int8"), (FP8, None)], ids=str)
def test_a_checkpoints_codes_are_saved_too(settings, quantize, tmp_path):
    original = tiny.build("llama", num_hidden_layers=1, hidden_size=128, tie_word_embeddings=True)
    quantised(original, tmp_path / "in", settings)
    model = compiled(loaded(tmp_path / "in", quantize))
    model.save_pretrained(tmp_path / "out")
    assert_same(loaded(tmp_path / "out"), model)
    assert_transformers_reads(tmp_path / "out", model)
    assert json.loads((tmp_path / "out/config.json").read_text())["tie_word_embeddings"] == (quantize != "int8")


def test_an_adapter_on_a_quantised_model_is_saved_alone(tmp_path):
    peft, model = pytest.importorskip("peft"), llama()
    model.add_adapter(peft.LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False))
    compiled(model, "int8").save_pretrained(tmp_path / "again")
    model.save_pretrained(tmp_path / "original")
    files = [(tmp_path / folder / "adapter_model.safetensors").read_bytes() for folder in ("again", "original")]
    assert files[0] == files[1]


def test_what_cannot_be_expressed_is_refused_before_anything_is_written(tmp_path):
    quantised(llama(), tmp_path / "gptq", ORDERED)
    quantised(gpt_oss(), tmp_path / "mxfp4", MXFP4, STACKS)
    for message, model, options in (
        ("q_proj.weight is in activation order", compiled(loaded(tmp_path / "gptq")), {}),
        ("gate_up_proj is in MXFP4", compiled(loaded(tmp_path / "mxfp4")), {}),
        (r"c_attn.weight is stored as \[in, out\]", compiled(tiny.model("gpt2"), "int8"), {}),
        ("do not divide its 136 columns", compiled(llama(intermediate_size=136), "int4"), {}),
        ("Leave `state_dict`", compiled(llama(), "int8"), dict(state_dict={})),
    ):
        with pytest.raises(megac.InputError, match=message):
            model.save_pretrained(tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_the_footprint_counts_codes_and_scales_and_a_tie_once():
    model = llama(tie_word_embeddings=True, hidden_size=128, intermediate_size=256)
    assert compiled(model).get_memory_footprint() == model.get_memory_footprint()
    coded = compiled(model, "int8")
    matrices = [coded.get_parameter(name) for name in formats(coded)]
    plain = 2 * (model.model.embed_tokens.weight.numel() + 3 * 128)
    assert coded.get_memory_footprint(False) == plain + sum(matrix.numel() + 4 * len(matrix) for matrix in matrices)
