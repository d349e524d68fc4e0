"""Checkpoints that the compressed-tensors library writes."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import megac
from megac.measure.verify import random_prompts, verify
from megac.models import load
from megac.quantise.coded import Coded
from tests import tiny

library = pytest.importorskip("compressed_tensors")


def written(model, folder, preset, ignore=("lm_head",), **weights):
    """Returns each quantised module's weight, as the library dequantises it."""
    from compressed_tensors import quantization as q
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme = q.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = args = type(scheme.weights)(**scheme.weights.model_dump() | weights)
    q.apply_quantization_config(model, q.QuantizationConfig(config_groups={"group_0": scheme}, ignore=list(ignore)))
    expected = {}
    for name, module in model.named_modules():
        if hasattr(module, "weight_scale"):
            rows, groups = module.weight_scale.shape if module.weight_scale.dim() == 2 else (1, 1)
            blocks = module.weight.unflatten(1, (groups, -1)).unflatten(0, (rows, -1))
            scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args)
            module.weight_scale.data.copy_(scale.view_as(module.weight_scale))
            if hasattr(module, "weight_zero_point"):
                module.weight_zero_point.data.copy_(zero.view_as(module.weight_zero_point))
            expected[name] = q.fake_quantize(
                module.weight, module.weight_scale, getattr(module, "weight_zero_point", None), args
            )
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(str(folder))
    return expected


def llama(**changes):
    return tiny.build(
        "llama", hidden_size=128, intermediate_size=384, num_key_value_heads=4, num_hidden_layers=1, **changes
    )


@pytest.mark.filterwarnings("error:The model does not use")
@pytest.mark.parametrize(
    ("preset", "weights"),
    [
        ("W8A16", {}),
        ("W8A16", dict(strategy="channel", group_size=None, symmetric=False)),
        ("W4A16", {}),
        ("W4A16_ASYM", dict(group_size=32)),
        ("FP8", {}),
        ("FP8_DYNAMIC", {}),
        ("FP8_BLOCK", {}),
    ],
)
def test_it_loads_as_it_is_and_keeps_the_promise(preset, weights, tmp_path):
    expected = written(llama(tie_word_embeddings=True), tmp_path, preset, **weights)
    compiled = megac.compile(tmp_path, precision="exact", device="cpu")
    assert len(expected) == 7 and compiled.lm_head.weight is compiled.model.embed_tokens.weight
    for name, values in expected.items():
        weight = compiled.get_parameter(f"{name}.weight")
        assert isinstance(weight, Coded) and torch.equal(weight.dense(), values), name
    assert verify(compiled, [random_prompts(compiled, [6])], 3).holds


def test_experts_that_are_stored_one_by_one_are_fused(tmp_path):
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

    model = tiny.build("qwen3_moe", **tiny.EXPERTS, hidden_size=128, moe_intermediate_size=128, num_hidden_layers=1)
    written(model, tmp_path, "W4A16", ignore=("lm_head", "re:.*mlp.gate$"))
    tensors, expected = load_file(tmp_path / "model.safetensors"), {}
    for key in [key for key in tensors if ".experts." in key]:
        codes, scales = (tensors.pop(key) * 16).round().clamp(-8, 7), torch.full((128, 1), 1 / 16, dtype=torch.bfloat16)
        tensors |= {f"{key}_packed": pack_to_int32(codes.to(torch.int8), 4), f"{key}_scale": scales}
        expected[key.partition("experts.")[2]] = codes / 16
    save_file(tensors, tmp_path / "model.safetensors")
    compiled = megac.compile(tmp_path, precision="exact", device="cpu")
    fused = compiled.model.layers[0].mlp.experts.gate_up_proj
    assert torch.equal(fused[4], torch.cat([expected["4.gate_proj.weight"], expected["4.up_proj.weight"]]))
    assert verify(compiled, [random_prompts(compiled, [6])], 3).holds


def test_other_formats_and_damage_are_refused_by_name(tmp_path):
    written(llama(), tmp_path, "W4A16")
    path = tmp_path / "config.json"
    config = json.loads(path.read_text())
    own, (group,) = config["quantization_config"], config["quantization_config"]["config_groups"].values()

    def with_group(**changes):
        return own | {"config_groups": {"group_0": group | changes}}

    for message, settings in {
        "with hqq": {"quant_method": "hqq", "bits": 4},
        "with bitsandbytes": {"load_in_4bit": True},
        "W4A8": with_group(input_activations={"num_bits": 8}),
        "W3A16": with_group(weights=group["weights"] | {"num_bits": 3}),
        "lacks the weight .*weight_g_idx": with_group(weights=group["weights"] | {"actorder": "group"}),
        "format nvfp4-pack-quantized": with_group(format="nvfp4-pack-quantized"),
        "KV cache": own | {"kv_cache_scheme": {"num_bits": 8}},
        "activations alone": with_group(weights=None),
        r"damaged \(ValueError": with_group(weights=group["weights"] | {"strategy": "block", "block_structure": "8x8"}),
        "weight_packed is": with_group(weights=group["weights"] | {"num_bits": 8}),
        "is damaged": own | {"config_groups": 3},
        "weight_scale is": with_group(weights=group["weights"] | {"group_size": 64}),
        "takes only unquantised": own | {"ignore": ["lm_head", "re:.*o_proj"]},
    }.items():
        path.write_text(json.dumps(config | {"quantization_config": settings}))
        with pytest.raises(megac.MegacError, match=message):
            megac.compile(tmp_path, device="cpu")


@pytest.mark.parametrize(
    ("message", "extras"),
    [
        ("config says symmetric", {"model.layers.0.mlp.up_proj.weight_zero_point": torch.ones(384, 1)}),
        ("activation order", {"model.layers.0.mlp.down_proj.weight_g_idx": torch.arange(384) % 3}),
        (r"holds model\.layers\.0\.self_attn\.k_scale", {"model.layers.0.self_attn.k_scale": torch.ones(1)}),
        (r"holds .*up_proj\.input_scale", {"model.layers.0.mlp.up_proj.input_scale": torch.ones(1)}),
        (r"holds .*weight_scale_inv", {"model.layers.0.mlp.up_proj.weight_scale_inv": torch.ones(1)}),
        ("norm.weight as int8 codes", {"model.norm.weight": torch.ones(128, dtype=torch.int8)}),
        (r"norm.weight is \(5,\), and its config says \(128,\)", {"model.norm.weight": torch.ones(5)}),
        ("Set tie_word_embeddings", {"lm_head.weight": torch.zeros(256, 128, dtype=torch.bfloat16)}),
    ],
)
def test_tensors_that_contradict_the_config_are_refused(message, extras, tmp_path):
    written(llama(tie_word_embeddings=True), tmp_path, "W4A16")
    save_file(load_file(tmp_path / "model.safetensors") | extras, tmp_path / "model.safetensors")
    with pytest.raises(megac.MegacError, match=message):
        megac.compile(tmp_path, device="cpu")


def test_the_index_names_the_shards_and_the_config_may_have_the_older_key(tmp_path):
    name, expected = written(llama(), tmp_path, "FP8_DYNAMIC").popitem()
    config, tensors = tmp_path / "config.json", load_file(tmp_path / "model.safetensors")
    config.write_text(config.read_text().replace('"quantization_config"', '"compression_config"'))
    (tmp_path / "model.safetensors").rename(tmp_path / "shard.safetensors")
    save_file({key: torch.zeros_like(tensor) for key, tensor in tensors.items()}, tmp_path / "stray.safetensors")
    with pytest.raises(megac.InputError, match="no index"):
        megac.compile(tmp_path, device="cpu")
    index = {"weight_map": dict.fromkeys(tensors, "shard.safetensors")}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index), "utf-8-sig")
    assert torch.equal(megac.compile(tmp_path, device="cpu").get_parameter(f"{name}.weight").dense(), expected)
    assert (
        load.load_random(load.load_config(tmp_path), None, torch.device("cpu"))
        .get_parameter(f"{name}.weight")
        .format.codes
        == "fp8"
    )
