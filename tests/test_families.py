"""Each family, and each input on which another engine went wrong, through the public interface."""

import json

import pytest
import torch

import megac
from megac.generation.adapter import engine_of
from megac.ir import serial
from megac.measure.verify import continuation, greedy, random_prompts, verify
from megac.runtime.weights import copy_weights
from tests import tiny
from tests.marks import slow_but
from tests.sweep import build as swept

GQA = dict(num_key_value_heads=2)
MIXED = dict(GQA, head_dim=16, sliding_window=7, layer_types=["sliding_attention", "full_attention"])
EXPERTS = tiny.EXPERTS | dict(moe_intermediate_size=64)
PROMPT = [5, 1, 9, 200, 3, 77, 31, 8, 2]  # long enough for a prefill


def rope(kind, **more):
    return dict(GQA, max_position_embeddings=128, rope_parameters=dict(rope_type=kind, rope_theta=1e4, **more))


LONGROPE = rope("longrope", short_factor=[1 + k / 4 for k in range(8)], long_factor=[4.0] * 8, factor=2.0) | dict(
    original_max_position_embeddings=64
)

# name: (model type, what differs from tiny.SMALL)
FAMILIES = {
    **{kind: (kind, {}) for kind in ("gpt_neox", "phi3", "olmo2")},
    **{kind: (kind, GQA) for kind in ("llama", "mistral", "qwen2", "qwen3", "stablelm", "starcoder2")},
    **{kind: (kind, MIXED) for kind in ("gemma2", "gemma3_text", "olmo3", "exaone4")},
    "llama-linear": ("llama", rope("linear", factor=4.0)),
    "llama-llama3": ("llama", dict(GQA, rope_parameters=tiny.LLAMA3)),
    "llama-yarn": ("llama", rope("yarn", factor=4.0, original_max_position_embeddings=32)),
    "llama-dynamic": ("llama", rope("dynamic", factor=4.0)),
    "phi3-longrope": ("phi3", LONGROPE),
    "gemma": ("gemma", dict(GQA, head_dim=256)),
    "phi": ("phi", dict(hidden_size=160, num_attention_heads=2, partial_rotary_factor=0.4, qk_layernorm=True)),
    "gpt2": ("gpt2", dict(n_inner=100, scale_attn_by_inverse_layer_idx=True)),
    "opt": ("opt", dict(ffn_dim=128, init_std=0.2, word_embed_proj_dim=64)),
    "opt-norm-after": ("opt", dict(ffn_dim=128, init_std=0.2, word_embed_proj_dim=32, do_layer_norm_before=False)),
    "bert": ("bert", dict(is_decoder=True)),
    "granite": ("granite", dict(GQA, embedding_multiplier=3.0, residual_multiplier=0.4, logits_scaling=2.0)),
    "smollm3": ("smollm3", dict(GQA, no_rope_layers=[1, 0])),
    "cohere": ("cohere", dict(GQA, use_qk_norm=True)),
    "glm4": ("glm4", dict(GQA, head_dim=96)),
    "mixtral": ("mixtral", dict(GQA, num_local_experts=4, num_experts_per_tok=2)),
    "qwen2_moe": ("qwen2_moe", dict(EXPERTS, shared_expert_intermediate_size=96)),
    "qwen3_moe": ("qwen3_moe", dict(EXPERTS, norm_topk_prob=True, mlp_only_layers=[0], num_hidden_layers=4)),
    "olmoe": ("olmoe", dict(tiny.EXPERTS, norm_topk_prob=True)),
    "gemma4-experts": (
        "gemma4_text",
        dict(
            MIXED | EXPERTS,
            enable_moe_block=True,
            top_k_experts=2,
            attention_k_eq_v=True,
            global_head_dim=32,
            num_global_key_value_heads=1,
            hidden_size_per_layer_input=0,
        ),
    ),
    "no multiples": ("llama", dict(GQA, hidden_size=52, head_dim=18, intermediate_size=77, vocab_size=203)),
}
NEWER = [
    *("qwen3_5", "qwen3_5_moe", "qwen3_next", "lfm2", "mamba2", "granitemoehybrid", "nemotron_h", "falcon_h1"),
    *("deepseek_v2", "deepseek_v3", "glm4_moe_lite", "glm4_moe", "gpt_oss", "gemma4"),
]
FAULTS = {
    "theta": ("qwen3", dict(GQA, rope_parameters=dict(rope_type="default", rope_theta=1e6))),
    "head_dim": ("mistral", dict(GQA, head_dim=32)),
    "odd group": ("qwen2", dict(hidden_size=112, num_attention_heads=7, num_key_value_heads=1)),
    "window": ("mistral", dict(GQA, sliding_window=12)),
    "soft-cap": ("gemma2", dict(GQA, head_dim=16, attn_logit_softcapping=2.0)),
    "router weights": ("olmoe", dict(tiny.EXPERTS, norm_topk_prob=False)),
}


def build(name):
    kind, changes = (FAMILIES | FAULTS)[name]
    return tiny.build(kind, **changes)


def check(model, device, source=None, prompt=PROMPT, new_tokens=48):
    """`source` is what is compiled, if not the model itself."""
    compiled = megac.compile(source or model, precision="exact", device=device)
    tokens = continuation(compiled, prompt, new_tokens)
    assert tokens == continuation(tiny.reference(model.to(device)), prompt, new_tokens)
    return tokens[len(prompt) :]


def check_tokens_and_last_logits(compiled, reference, prompt, new_tokens):
    tokens = continuation(compiled, prompt, new_tokens)
    expected = greedy(reference, [prompt], new_tokens, output_logits=True, return_dict_in_generate=True)
    assert tokens == expected.sequences[0].tolist() and megac.last_call(compiled).route == "kernel"
    last = greedy(compiled, [tokens[:-1]], 1, output_logits=True, return_dict_in_generate=True).logits[0]
    torch.testing.assert_close(last, expected.logits[-1], atol=1e-4 * float(last.max() - last.min()), rtol=0)


@pytest.mark.parametrize("name", FAMILIES | FAULTS)
def test_the_references_tokens(name, device):
    model = build(name).to(device)
    check_tokens_and_last_logits(megac.compile(model, precision="exact"), tiny.reference(model), PROMPT, 48)


@pytest.mark.parametrize("kind", slow_but(NEWER, "qwen3_next", "glm4_moe"))
def test_a_newer_type_as_the_sweep_builds_it(kind, device):
    compiled = megac.compile(swept.tiny_model(kind), precision="exact", device=device)
    check_tokens_and_last_logits(compiled, swept.reference(kind).to(device), swept.PROMPT, 24)


@pytest.mark.parametrize("name", slow_but(tiny.NEWER_CASES, "sinks"))
def test_newer_layers_take_quantised_weights(name, device):
    compiled = megac.compile(tiny.model(name), precision="exact", quantize="int8", device=device)
    assert verify(compiled, [random_prompts(compiled, [21])], 12).holds


def test_experts_that_are_stored_transposed_take_their_memory_once(tmp_path):
    tiny.model("sinks").save_pretrained(tmp_path)
    compiled = megac.compile(tmp_path, device="cpu")
    own = {parameter.untyped_storage().data_ptr() for parameter in compiled.parameters()}
    graph = engine_of(compiled).traced.graph
    copies = copy_weights(graph, dict(compiled.named_parameters()))
    matrices = [copy for name, copy in copies.items() if "experts" in name and copy.dim() == 3]
    assert len(matrices) == 4 and all(matrix.untyped_storage().data_ptr() in own for matrix in matrices)


def test_a_buffer_of_the_checkpoint_is_followed_as_weights_are(device):
    model = tiny.model("wide-shared").to(device)
    compiled = megac.compile(model, precision="exact")
    before = continuation(compiled, PROMPT, 8)
    model.model.layers[-1].layer_scalar.neg_()
    assert before != continuation(compiled, PROMPT, 8) == continuation(tiny.reference(model), PROMPT, 8)


def test_the_last_row_of_an_odd_vocabulary_can_win(device):
    model = tiny.build("llama", vocab_size=257, **GQA)
    model.lm_head.weight[256] *= 4
    assert 256 in check(model, device)


@pytest.mark.slow
def test_large_shapes(device):
    changes = dict(hidden_size=5120, intermediate_size=17408, num_attention_heads=40, num_key_value_heads=8)
    with torch.device(device):
        model = tiny.build("qwen3", num_hidden_layers=1, initializer_range=0.02, **changes)
    check(model, device)


@pytest.mark.parametrize("layout", ["tied", "sharded", "bin", "stray files"])
def test_checkpoints_as_people_have_them(layout, device, tmp_path):
    dtype = {"sharded": torch.float16, "bin": torch.float32}.get(layout, torch.bfloat16)
    model = tiny.build("llama", dtype, tie_word_embeddings=layout == "tied", **GQA)
    model.save_pretrained(tmp_path, max_shard_size="40KB" if layout == "sharded" else "1GB")
    if layout == "bin":
        (tmp_path / "model.safetensors").unlink()
        torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    if layout == "stray files":
        for name in ("consolidated.safetensors", "._model.safetensors", "training_args.bin", "optimizer.pt"):
            (tmp_path / name).write_bytes(b"not weights")
    assert (layout == "sharded") == (tmp_path / "model.safetensors.index.json").exists()
    check(model, device, tmp_path)


def test_each_of_the_checkpoints_eos_ids_stops(device, tmp_path):
    model, ids = build("llama"), torch.tensor([PROMPT])
    tokens = check(model, device)
    model.save_pretrained(tmp_path)
    for stops in ([tokens[5], tokens[30]], [tokens[30], tokens[5]]):
        (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": stops}))
        made = megac.compile(tmp_path, precision="exact", device=device).generate(ids, max_new_tokens=48)
        assert made[0, len(PROMPT) :].tolist() == tokens[: min(map(tokens.index, stops)) + 1]


@pytest.mark.parametrize("name", ["llama", "gpt2", "opt", "qwen2_moe"])
def test_left_padding_is_not_attended_to(name, device):
    model = build(name).to(device)
    ids = torch.tensor([[0] * 5 + PROMPT, [4] * 5 + PROMPT, [0] * 12 + [7, 7]], device=device)
    settings = dict(attention_mask=(ids != 0).long(), max_new_tokens=48, pad_token_id=0)
    ours, theirs = megac.compile(model, precision="exact"), tiny.reference(model)
    assert torch.equal(ours.generate(ids, **settings), theirs.generate(ids, **settings))


@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_nan_logits_give_a_valid_token(name, device):
    kind, changes = FAMILIES[name]
    model = tiny.build(kind, torch.float16, **changes)
    next(p for path, p in model.named_parameters() if "down_proj" in path).mul_(1e4).mul_(1e4)
    compiled = megac.compile(model, device=device)
    stepped = greedy(compiled, [PROMPT], 2, output_logits=True, return_dict_in_generate=True)
    assert stepped.logits[0].isnan().all()
    assert all(0 <= token < 256 for token in continuation(compiled, PROMPT, 48))


@pytest.mark.parametrize(("name", "most"), [("gpt2", 33), ("opt", 33), ("bert", 33), ("llama-dynamic", 32)])
def test_the_context_ends_where_the_models_positions_do(name, most, device):
    kind, changes = FAMILIES[name]
    model = tiny.build(kind, **changes | dict(max_position_embeddings=32))
    tokens = check(model, device, new_tokens=most - len(PROMPT))
    with pytest.raises(megac.InputError, match=f"do not fit this model's {most}"):
        continuation(megac.compile(model), PROMPT, most - len(PROMPT) + 1)
    ids, compiled = torch.tensor([PROMPT]), megac.compile(model, precision="exact", device=device)
    ended = compiled.generate(ids, max_new_tokens=1000, eos_token_id=tokens[-1])
    assert ended[0, len(PROMPT) :].tolist() == tokens[: tokens.index(tokens[-1]) + 1]
    for settings in {}, dict(no_repeat_ngram_size=50):
        with pytest.raises(megac.InputError, match=f"had not ended at {most} tokens"):
            compiled.generate(ids, max_new_tokens=1000, eos_token_id=min({*range(256)} - {*tokens}), **settings)
    with pytest.raises(megac.InputError, match=f"above this model's {most}"):
        megac.compile(model, max_context=most + 1)


def test_a_stored_schedule_without_a_limit_does_not_lift_the_models(tmp_path):
    """It can come from the same shape with another RoPE."""
    unlimited = engine_of(megac.compile(build("llama"), precision="exact", device="cpu")).schedule
    (tmp_path / "schedule.json").write_text(serial.dumps(unlimited))
    model = tiny.build("llama", **rope("dynamic", factor=4.0) | dict(max_position_embeddings=32))
    compiled, room = megac.compile(model, schedule=tmp_path, device="cpu"), 32 - len(PROMPT)
    assert continuation(compiled, PROMPT, room) == continuation(tiny.reference(model), PROMPT, room)
    with pytest.raises(megac.InputError, match="do not fit this model's 32"):
        continuation(compiled, PROMPT, room + 1)


def test_what_is_copied_from_weights_follows_them(device):
    model = build("gpt2").to(device)
    compiled = megac.compile(model, precision="exact")
    runs = [continuation(compiled, PROMPT, 16)]
    for weight in (model.transformer.wpe.weight, model.transformer.h[1].mlp.c_fc.weight):
        weight.data *= -1
        runs.append(continuation(compiled, PROMPT, 16))
        assert runs[-2] != runs[-1] == continuation(tiny.reference(model), PROMPT, 16)


def test_experts_of_odd_sizes_keep_the_fast_promise():
    """Over many positions, since one rounded key can change a token's experts."""
    compiled = megac.compile(tiny.model("shared-expert"), device="cpu")
    assert verify(compiled, [random_prompts(compiled, [9] * 8)], 48).holds


def test_a_cache_of_padded_heads_is_transformers_own(device):
    model = build("no multiples").float().to(device)
    compiled, reference = megac.compile(model), tiny.reference(model)
    for first, second in ((compiled, reference), (reference, compiled)):
        start = greedy(first, [PROMPT], 4, return_dict_in_generate=True)
        rest = greedy(second, start.sequences, 12, past_key_values=start.past_key_values)
        assert rest[0].tolist() == continuation(reference, PROMPT, 16)
