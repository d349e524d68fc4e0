"""Checkpoints of AWQ, GPTQ, FP8 and MXFP4."""

import copy
import json
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForImageTextToText, FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

import megac
from megac.cli.memory import RESERVE, Memory, quantize_that_fits
from megac.generation.adapter import engine_of
from megac.ir import serial
from megac.ir.graph import Format
from megac.ir.target import MEMORY_BYTES
from megac.measure.verify import continuation, random_prompts, verify
from megac.models import load
from megac.models.drafters.chosen import choose
from megac.models.load.prepare import Checkpoint
from tests import real, tiny
from tests.generation import test_seeing as seeing
from tests.models.load.folders import MIXTRAL, edit_json, edit_tensors
from tests.quantise import packers
from tests.quantise.packers import AWQ, FP8, GPTQ, MXFP4, PROJECTIONS, assert_same, formats, loaded, quantised
from tests.speculation import test_mtp as mtp

pytestmark = pytest.mark.filterwarnings("error:The model does not use")
CPU, UP, DOWN = torch.device("cpu"), "model.layers.0.mlp.up_proj", "model.layers.0.mlp.down_proj"
ORDERED, STACKS = GPTQ | dict(desc_act=True), r".*experts\.(gate_up|down)_proj$"


def llama(**changes):
    return tiny.build("llama", torch.float16, **dict(num_hidden_layers=1, intermediate_size=176) | changes)


def gpt_oss():
    return tiny.build("gpt_oss", **tiny.NEWER_CASES["sinks"][2] | dict(intermediate_size=96))


def mixtral():
    return tiny.build("mixtral", **MIXTRAL | dict(num_local_experts=8), num_hidden_layers=1)


@pytest.mark.parametrize(
    ("build", "settings", "pattern"),
    [
        (llama, AWQ, PROJECTIONS),
        (lambda: llama(num_hidden_layers=3), ORDERED, PROJECTIONS),
        (mixtral, ORDERED, PROJECTIONS),
        (gpt_oss, MXFP4, STACKS),
    ],
    ids=["awq", "gptq-in-activation-order", "experts-in-activation-order", "mxfp4"],
)
def test_it_gives_the_tokens_of_its_values(build, settings, pattern, tmp_path, device):
    reference = quantised(build(), tmp_path, settings, pattern)
    compiled = megac.compile(tmp_path, precision="exact", device=device)
    assert_same(compiled, reference)
    assert formats(compiled) == formats(Checkpoint(tmp_path, None, None).shell) != {}
    assert continuation(compiled, [1, 2, 3], 6) == continuation(tiny.reference(reference), [1, 2, 3], 6)
    assert verify(compiled, [random_prompts(compiled, [6]), random_prompts(compiled, [40])], 3).holds


@pytest.mark.parametrize(
    ("settings", "format"),
    [
        (AWQ | dict(version="GEMM", group_size=-1), Format("int4", 0, True)),
        (GPTQ, Format("int4", 32, True)),
        (GPTQ | dict(bits=8, group_size=96), Format("int8", 32, True)),
        (
            GPTQ | dict(bits=8, checkpoint_format="gptq_v2", desc_act=True, group_size=48),
            Format("int8", 16, True, True),
        ),
        (GPTQ | dict(sym=True, group_size=-1, desc_act=True), Format("int4", 0, False)),
        (FP8 | dict(weight_block_size=[48, 128]), Format("fp8", 128, False)),
        (FP8 | dict(scale_fmt="ue8m0"), Format("fp8", 32, False)),
        (dict(quant_method="fp8", activation_scheme="static"), Format("fp8", 0, False)),
    ],
    ids=str,
)
def test_variants(settings, format, tmp_path):
    reference = quantised(llama(tie_word_embeddings=True), tmp_path, settings)
    assert_same(model := loaded(tmp_path), reference)
    assert list(formats(model).values()) == [format] * 7 and model.lm_head.weight is model.model.embed_tokens.weight


def test_fp8_as_transformers_packs_and_reads_it(tmp_path):
    quantizer = SimpleNamespace(quantization_config=FineGrainedFP8Config(weight_block_size=(16, 32)))

    def pack(key, shape, **_):
        tensors = Fp8Quantize(quantizer).convert({key: 0.2 * torch.randn(shape)})
        own = {"weight$": [tensors[key]], "weight_scale_inv": [tensors[f"{key}_scale_inv"]]}
        return tensors, Fp8Dequantize(quantizer).convert(own, full_layer_name=key)[key]

    settings = json.loads(quantizer.quantization_config.to_json_string(use_diff=False))
    reference = quantised(llama(intermediate_size=160), tmp_path, settings, pack=pack)
    assert_same(loaded(tmp_path), reference)


def test_the_tensors_decide_which_matrices_have_codes_and_an_order(tmp_path):
    def only(shuffled):
        return lambda key, shape, **_: packers.gptq(key, shape, desc_act=key == shuffled)

    model, pattern = llama(num_hidden_layers=2), r".*(mlp.*|lm_head)\.weight"
    for folder, settings, shuffled in (tmp_path / "a", ORDERED, None), (tmp_path / "b", GPTQ, f"{DOWN}.weight"):
        reference = quantised(model, folder, settings, pattern, only(shuffled))
        assert_same(compiled := megac.compile(folder, precision="exact", device="cpu"), reference)
        assert list(formats(compiled).values()) == [Format("int4", 32, True, bool(shuffled))] * 7
        assert continuation(compiled, [1, 2, 3], 4) == continuation(reference, [1, 2, 3], 4)


def test_gptq_with_overrides_a_file_of_its_own_and_biases_of_zero(tmp_path):
    def pack(key, shape, **settings):
        tensors, values = packers.gptq(
            key, shape, **settings | dict(bits=8, group_size=16) if "down" in key else settings
        )
        return tensors | {key.replace("weight", "bias"): torch.zeros(shape[0])}, values

    dynamic = {r"-:.*attn.*": {}, r"+:.*\.down_proj": dict(bits=8, group_size=16)}
    settings = GPTQ | dict(checkpoint_format="gptq_v2", dynamic=dynamic)
    reference = quantised(llama(), tmp_path, settings, r".*mlp.*", pack)
    edit_json(tmp_path / "config.json", quantization_config=GPTQ)
    (tmp_path / "quantize_config.json").write_text(json.dumps(settings), "utf-8-sig")
    checkpoint = Checkpoint(tmp_path, None, None)
    assert_same(model := checkpoint.load(CPU), reference)
    assert formats(model) == formats(checkpoint.shell) and formats(model)[f"{DOWN}.weight"].codes == "int8"


def test_the_two_files_of_gptq_must_agree_on_the_format(tmp_path):
    reference = quantised(llama(), tmp_path, GPTQ | dict(checkpoint_format="gptq_v2"))
    (tmp_path / "quantize_config.json").write_text(json.dumps(GPTQ | dict(checkpoint_format="gptq_v2")))
    edit_json(tmp_path / "config.json", quantization_config=GPTQ | dict(quant_method="GPTQ", checkpoint_format=None))
    assert_same(loaded(tmp_path), reference)
    edit_json(tmp_path / "config.json", quantization_config=GPTQ | dict(checkpoint_format="gptq"))
    with pytest.raises(megac.InputError, match=r"'gptq' in config.json and 'gptq_v2' in quantize_config.json"):
        loaded(tmp_path)


@pytest.mark.parametrize(
    ("build", "settings", "pattern", "quantize"),
    [(gpt_oss, MXFP4, STACKS, "lossless"), (llama, AWQ, PROJECTIONS, None), (llama, FP8, PROJECTIONS, "int8")],
)
def test_a_config_without_a_dtype_takes_that_of_the_tensors(build, settings, pattern, quantize, tmp_path):
    """gpt-oss is published without one."""
    quantised(model := build(), tmp_path, settings, pattern)
    edit_json(tmp_path / "config.json", dtype=None)
    compiled = megac.compile(tmp_path, quantize=quantize, precision="exact", device="cpu")
    assert {parameter.dtype for parameter in compiled.parameters()} == {model.dtype}
    assert continuation(compiled, [1, 2], 2) == continuation(tiny.reference(compiled), [1, 2], 2)


def test_compressed_tensors_in_activation_order(tmp_path):
    helpers = pytest.importorskip("compressed_tensors.compressors.pack_quantized.helpers")

    def pack(key, shape, **_):
        codes, scales, _, groups, values = packers.integers(*shape, sym=True, desc_act=True)
        own = dict(packed=helpers.pack_to_int32((codes - 8).to(torch.int8), 4), scale=scales, g_idx=groups.int())
        return {f"{key}_{name}": tensor for name, tensor in own.items()}, values

    weights = dict(num_bits=4, strategy="group", group_size=32, actorder="group")
    settings = dict(quant_method="compressed-tensors", format="pack-quantized", ignore=["lm_head"])
    settings["config_groups"] = {"group_0": dict(targets=["Linear"], weights=weights)}
    reference = quantised(llama(), tmp_path, settings, pack=pack)
    assert_same(model := loaded(tmp_path), reference)
    assert set(formats(model).values()) == {Format("int4", 32, False, True)}


@pytest.mark.parametrize(
    ("build", "settings", "pattern", "saving"),
    [
        (mixtral, AWQ | dict(modules_to_not_convert=["gate"]), PROJECTIONS, {}),
        (mixtral, GPTQ, r".*(_proj|\.w\d|\.gate)\.weight", {}),
        (mixtral, FP8 | dict(weight_block_size=[48, 48]), PROJECTIONS, {}),
        (mixtral, FP8, STACKS, dict(save_original_format=False)),
        (mixtral, dict(quant_method="fp8"), STACKS, dict(save_original_format=False)),
        (gpt_oss, FP8, STACKS, {}),
    ],
)
def test_experts_one_by_one_and_whole(build, settings, pattern, saving, tmp_path):
    reference = quantised(build(), tmp_path, settings, pattern, **saving)
    assert_same(model := loaded(tmp_path), reference)
    found = formats(model)
    assert "model.layers.0.mlp.experts.gate_up_proj" in found and "model.layers.0.mlp.gate.weight" not in found


def test_matrices_that_the_model_holds_as_in_by_out(tmp_path):
    def pack(key, shape, **settings):
        tensors, values = packers.gptq(key, shape[::-1], **settings)
        return tensors, values.T

    reference = quantised(tiny.model("gpt2"), tmp_path, ORDERED, r".*\.c_\w+\.weight", pack)
    assert_same(model := loaded(tmp_path), reference)
    assert len(formats(model)) == 8


def with_moe():
    text = seeing.CONFIGS["qwen3_vl"]["text_config"] | tiny.EXPERTS | dict(moe_intermediate_size=96)
    config = AutoConfig.for_model("qwen3_vl_moe", **copy.deepcopy(seeing.CONFIGS["qwen3_vl"] | dict(text_config=text)))
    model = AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    for parameter in (parameter for name, parameter in model.named_parameters() if ".experts." in name):
        parameter.data = parameter.data.mT.contiguous()  # as published
    return model


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "settings", "pattern", "saving"),
    [
        (lambda: seeing.built("gemma3"), AWQ, r".*language_model.*_proj\.weight", {}),
        (lambda: seeing.built("gemma3"), ORDERED | dict(group_size=16), r".*(_proj|fc\d)\.weight", {}),
        (with_moe, FP8, r".*(gate_up_proj|_proj\.weight|qkv\.weight)$", dict(save_original_format=False)),
    ],
)
def test_a_vision_tower_may_be_plain_or_quantised(build, settings, pattern, saving, tmp_path):
    reference = quantised(build(), tmp_path, settings, pattern, auto=AutoModelForImageTextToText, **saving)
    assert_same(compiled := megac.compile(tmp_path, precision="exact", device="cpu"), reference)
    assert formats(compiled) and all("language_model" in name for name in formats(compiled))
    assert verify(compiled, [random_prompts(compiled, [4])], 3).holds


@pytest.mark.slow
@pytest.mark.parametrize(("name", "settings"), [("latent-groups", FP8), ("delta", GPTQ | dict(group_size=16))])
def test_latent_attention_and_the_prediction_layer(name, settings, tmp_path):
    def with_layer(folder):
        mtp.checkpoint(name, folder)

    pattern = r"(?!.*eh_proj).*(_proj|_mqa)\.weight"
    with pytest.warns(UserWarning, match="does not use") if name == "latent-groups" else nullcontext():
        reference = quantised(SimpleNamespace(save_pretrained=with_layer), tmp_path, settings, pattern)
        compiled = megac.compile(tmp_path, precision="exact", device="cpu", drafter="mtp")
    assert_same(compiled, reference)
    assert formats(compiled) and not any("kv_b_proj" in name for name in formats(compiled))
    assert continuation(compiled, [1, 2, 3], 4) == continuation(tiny.reference(compiled), [1, 2, 3], 4)
    own, plain = (choose("mtp", load.load_config(f), CPU, {}, load.Source(f)) for f in (tmp_path, tmp_path / "plain"))
    assert all(torch.equal(tensor, plain.tensors[key].to(tensor.dtype)) for key, tensor in own.tensors.items())


@pytest.mark.slow
def test_tensors_that_transformers_joins_are_loaded(tmp_path):
    reference = quantised(tiny.build("olmo_hybrid", num_hidden_layers=4), tmp_path, AWQ, r".*mlp.*_proj\.weight")
    assert_same(loaded(tmp_path), reference)


def test_quantize_applies_to_what_is_left_plain(tmp_path):
    quantised(llama(), tmp_path / "awq", AWQ)
    own = formats(compiled := megac.compile(tmp_path / "awq", device="cpu"))
    for source in tmp_path / "awq", compiled:
        both = megac.compile(source, quantize="int4", device="cpu")
        assert formats(both) == own | {"lm_head.weight": Format("int8", 0, False)}
    with pytest.raises(megac.InputError, match="no other matrix"):
        megac.compile(both, quantize="int8")
    model = tiny.build("gpt_oss", **tiny.NEWER_CASES["sinks"][2] | dict(hidden_size=128, intermediate_size=64))
    reference = quantised(model, tmp_path / "mxfp4", MXFP4, STACKS)
    assert_same(model := loaded(tmp_path / "mxfp4", "lossless"), reference)
    assert model.lm_head.weight.format.lossless and {f.codes for f in formats(model).values()} == {"mxfp4", "lossless"}


@pytest.mark.parametrize(("settings", "quantize"), [(FP8, "int8"), (AWQ, None)], ids=["fp8", "awq"])
def test_a_schedule_sets_quantize_for_what_is_left_plain(settings, quantize, tmp_path):
    quantised(llama(), tmp_path, settings)
    first = megac.compile(tmp_path, quantize=quantize, device="cpu")
    (tmp_path / serial.FILE_NAME).write_text(serial.dumps(engine_of(first).schedule))
    assert formats(megac.compile(tmp_path, schedule=tmp_path, device="cpu")) == formats(first)


def test_a_saved_adapter_goes_on_top_of_both(tmp_path):
    peft, reference = pytest.importorskip("peft"), quantised(llama(), tmp_path / "base", AWQ)
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "lm_head"], init_lora_weights=False)
    peft.get_peft_model(reference, config).save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    edit_json(tmp_path / "adapter/adapter_config.json", base_model_name_or_path=str(tmp_path / "base"))
    compiled = megac.compile(tmp_path / "adapter", quantize="int8", precision="exact", device="cpu")
    assert formats(compiled)["lm_head.base_layer.weight"].codes == "int8" and len(formats(compiled)) == 8
    assert verify(compiled, [random_prompts(compiled, [4])], 2).holds


def test_the_finest_format_that_fits_is_one_that_the_model_can_take(tmp_path, monkeypatch):
    def suggestion(folder):
        checkpoint = Checkpoint(folder, None, None)
        monkeypatch.setitem(MEMORY_BYTES, "h100", RESERVE + 10**9)
        return quantize_that_fits(checkpoint, Memory(2 * 10**9, 0, 1, 0), "h100")

    for dtype, expected in (torch.bfloat16, "lossless"), (torch.float16, "int8"):
        tiny.build("llama", dtype, num_hidden_layers=1, hidden_size=128).config.save_pretrained(tmp_path)
        assert suggestion(tmp_path) == expected
    for settings, expected in (GPTQ, "int8"), (GPTQ | dict(lm_head=True), None):
        edit_json(tmp_path / "config.json", quantization_config=settings)
        assert suggestion(tmp_path) == expected


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (AWQ | dict(version="gemv"), 'AWQ and version "gemv"'),
        (AWQ | dict(backend="llm-awq"), "llm-awq"),
        (AWQ | dict(bits=8), "AWQ and 8 bits"),
        (AWQ | dict(zero_point=False), "no zero points"),
        (AWQ | dict(group_size=24), "groups of 24 columns"),
        (AWQ | dict(group_size="128"), "group_size='128'. Make it an integer"),
        (AWQ | dict(modules_to_not_convert=[3]), "is damaged"),
        (GPTQ | dict(bits=3), "GPTQ and 3 bits"),
        (GPTQ | dict(desc_act="false"), "desc_act='false'. Make it true or false"),
        (GPTQ | dict(checkpoint_format="marlin"), 'format "marlin"'),
        (GPTQ | dict(is_marlin_format=True), 'format "marlin"'),
        (GPTQ | dict(checkpoint_format="gptq", format="gptq_v2"), "zero points are in doubt"),
        (GPTQ | dict(pack_dtype="int16"), "words of int16"),
        (GPTQ | dict(rotation="hadamard"), "rotation"),
        (GPTQ | dict(dynamic={".*": dict(bits=2)}), "GPTQ and 2 bits"),
        (GPTQ | dict(dynamic={"(": {}}), "not a valid regular expression"),
        (GPTQ | dict(dynamic={".*w1": dict(bits=8)}), r"w1\.weight and .*w3\.weight differently"),
        (FP8 | dict(fmt="e5m2"), "e5m2 codes"),
        (FP8 | dict(weight_block_size=[128]), "is damaged"),
        (dict(bits=4), "no quant_method"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_the_config_shows_is_refused_without_weights(settings, message, tmp_path):
    AutoConfig.for_model("mixtral", **tiny.SMALL | MIXTRAL | dict(num_hidden_layers=1)).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", quantization_config=settings)
    with pytest.raises(megac.MegacError, match=message):
        megac.compile(tmp_path, device="cpu")


def each(value):
    return lambda tensor: torch.full_like(tensor.float(), value).to(tensor.dtype)


EXPERT, STACK = "model.layers.0.block_sparse_moe.experts.1.w2", "model.layers.1.mlp.experts.down_proj"
DAMAGE = {
    "awq": (
        (llama, AWQ, PROJECTIONS),
        (f"{UP}.qzeros", None, f"lacks the weight {UP}.qzeros"),
        (f"{UP}.qweight", lambda t: t.T, r"qweight is \(22, 64\), and its config says \(64, 22\)"),
        (f"{UP}.qweight", torch.Tensor.short, "qweight is torch.int16"),
        (f"{UP}.scales", each(torch.inf), "NaN or infinity"),
        (f"{UP}.scales", lambda t: t.float() * 1.0001, "zero points beside fp32 scales"),
        (f"{UP}.g_idx", torch.zeros(64), f"holds {UP}.g_idx"),
        ("model.layers.0.mlp.act_fn.scales", torch.ones(176), "act_fn.scales, by which AWQ divides"),
    ),
    "gptq": (
        (llama, ORDERED | dict(sym=True), PROJECTIONS),
        (f"{UP}.g_idx", None, f"lacks the weight {UP}.g_idx"),
        (f"{UP}.g_idx", lambda t: t + 1, "does not give 32 columns to each of the groups 0 to 1"),
        (f"{UP}.g_idx", each(0), "does not give 32 columns"),
        (f"{UP}.qzeros", lambda t: t + 1, "are not all 8, and its config says symmetric"),
    ),
    "experts": (
        (mixtral, GPTQ, PROJECTIONS),
        (f"{EXPERT[:-1]}3.g_idx", lambda t: t.flip(0), r"1\.w1\.weight and .* different activation orders"),
        (f"{EXPERT}.qweight", None, "lacks the weight 1.w2.weight"),
    ),
    "fp8": (
        (llama, FP8, PROJECTIONS),
        (f"{UP}.weight_scale_inv", None, f"lacks the weight {UP}.weight_scale_inv"),
        (f"{UP}.weight_scale_inv", lambda t: t[:1], r"is \(1, 2\), and its config says \(6, 2\)"),
        (f"{UP}.weight", lambda t: t.view(torch.float8_e5m2), "float8_e5m2"),
        (f"{UP}.weight", each(torch.nan), "NaN or infinity"),
        (f"{UP}.weight", torch.Tensor.half, f"holds {UP}.weight_scale_inv"),
    ),
    "mxfp4": (
        (gpt_oss, MXFP4, STACKS),
        (f"{STACK}_scales", each(255), "holds NaN"),
        (f"{STACK}_scales", each(241), r"holds 2\^114"),
        (f"{STACK}_blocks", lambda t: t[1:], r"blocks is \(5, 64, 3, 16\)"),
    ),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_damage_is_named(name, tmp_path):
    (build, settings, pattern), *cases = DAMAGE[name]
    quantised(build(), tmp_path, settings, pattern)
    checkpoint = Checkpoint(tmp_path, None, None)
    tensors = {key: tensor.clone() for key, tensor in load_file(tmp_path / "model.safetensors").items()}
    for key, change, message in cases:
        edit_tensors(tmp_path, {key: change(tensors[key]).contiguous() if callable(change) else change})
        with pytest.raises(megac.MegacError, match=message):
            checkpoint.load(CPU)
        edit_tensors(tmp_path, {key: tensors.get(key)})


def test_a_gate_and_an_up_in_different_orders_are_refused(tmp_path):
    quantised(llama(), tmp_path, ORDERED)
    edit_tensors(tmp_path, {f"{UP}.g_idx": (torch.arange(64) % 2).int()})
    with pytest.raises(megac.MegacError, match="order"):
        continuation(megac.compile(tmp_path, device="cpu"), [1], 2)


@pytest.mark.parametrize("shape", sorted(path.name for path in (real.SHAPES.parent / "quantised").iterdir()))
def test_random_codes_are_seeded_and_like_initial_weights(shape):
    config = load.load_config(real.SHAPES.parent / "quantised" / shape)
    config.update(dict(num_hidden_layers=1, hidden_size=256, intermediate_size=384, vocab_size=64, pad_token_id=None))
    config.update(dict(num_attention_heads=8, num_local_experts=4, layer_types=["full_attention"]))
    model = load.load_random(config, None, CPU)
    assert_same(load.load_random(config, None, CPU), model)
    assert len(formats(model)) == (2 if "mxfp4" in shape else 7) and (model.model.norm.weight == 1).all()
    for name in *formats(model), "lm_head.weight", "model.embed_tokens.weight":
        deviation, mean = torch.std_mean(model.get_parameter(name).float())
        assert 0.017 < deviation < 0.023 and abs(mean) < 1e-3, name
    if "act-order" in shape:
        orders = {name.split(".")[-2]: model.get_parameter(name).order for name in formats(model)}
        assert orders["gate_proj"].equal(orders["up_proj"]) and orders["q_proj"].equal(orders["v_proj"])
        assert not orders["q_proj"].equal(orders["up_proj"])
