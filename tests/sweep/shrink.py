"""A tiny config for any model type, made from its default config."""

import copy
import dataclasses

from transformers import CONFIG_MAPPING

from tests.sweep.overrides import OVERRIDES

VOCABULARY = 256
LAYERS = 4  # at least; more where the default has more kinds of layer

_DEPTHS = "num_hidden_layers num_layers n_layer n_layers decoder_layers encoder_layers num_decoder_layers depth"

# (value, the fields that take it). A field that is None by default stays so: transformers derives it or does without.
_SIZES = [
    (VOCABULARY, "vocab_size vocab_size_per_layer_input encoder_hash_byte_group_vocab shape_vocab_size"),
    (128, "intermediate_size intermediate_size_mlp dense_intermediate_size ffn_dim ffn_hidden_size decoder_ffn_dim"),
    (128, "encoder_ffn_dim dff d_inner dim_ff feed_forward_size mlp_dim mamba_d_ssm"),
    (64, "hidden_size hidden_size_global backbone_hidden_size d_model n_embd emb_dim"),
    (32, "embedding_size input_embedding_size output_embedding_size shape_embed_dim pronunciation_embed_dim"),
    # Attention
    (4, "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads"),
    (4, "num_decoder_attention_heads swa_num_attention_heads index_n_heads"),
    (2, "swa_num_key_value_heads o_groups"),
    (16, "head_dim swa_head_dim dim_head attention_head_size kv_channels v_head_dim qk_nope_head_dim index_head_dim"),
    (8, "qk_rope_head_dim rotary_dim"),
    (12, "query_pre_attn_scalar"),
    (48, "q_lora_rank"),
    (32, "kv_lora_rank o_lora_rank"),
    # Windows and the like, shorter than the sequence
    (8, "sliding_window sliding_window_size window_size attention_window_size attention_chunk_size local_attention"),
    (8, "keep_window_size index_topk floor_scale"),
    # Limits, low enough to bite
    (1.0, "attn_logit_softcapping swiglu_limit"),
    # Experts
    (32, "moe_intermediate_size expert_ffn_hidden_size router_hidden_size"),
    (48, "shared_expert_intermediate_size shared_intermediate_size moe_shared_expert_intermediate_size"),
    (2, "n_group"),
    (1, "topk_group"),
    # Recurrent layers
    (16, "linear_head_dim linear_key_head_dim linear_value_head_dim"),
    (16, "mamba_head_dim mamba_d_state ssm_state_size state_size"),
    (8, "mamba_n_heads mamba_num_heads mamba_chunk_size chunk_size"),
    (4, "linear_num_heads linear_num_value_heads"),
    (2, "linear_num_key_heads n_groups"),
    # Side paths
    (16, "hidden_size_per_layer_input laurel_rank adapter_rank"),
]
# These are set even where the default is None.
_ALWAYS = [
    (8, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    (2, "num_experts_per_tok num_experts_per_token moe_topk moe_top_k moe_k top_k_experts"),
    (1, "first_k_dense_replace"),
    (2, "num_key_value_heads"),
    (True, "is_decoder use_cache"),
    (False, "tie_word_embeddings"),
]


def tiny_config(kind, changes=None):
    """`kind` is a config class. The generic sizes give way to the type's overrides, and those to `changes`."""
    overrides = copy.deepcopy(OVERRIDES.get(kind.model_type, {}) | (changes or {}))
    fields = {field.name: field.default for field in dataclasses.fields(kind)}
    default = kind()
    settings = _layers(default, fields)
    settings |= {name: value for name, value in _by_name(_SIZES) if fields.get(name) is not None}
    settings |= {name: value for name, value in _by_name(_ALWAYS) if name in fields}
    if "qk_nope_head_dim" in fields:  # latent attention has no groups
        settings["num_key_value_heads"] = settings["num_attention_heads"]
    for token, name in enumerate(("pad_token_id", "bos_token_id", "eos_token_id")):
        if isinstance(fields.get(name), int) and fields[name] >= VOCABULARY:
            settings[name] = token
    named = {}  # sub-configs whose type an override names
    for name in kind.sub_configs:
        inner, sub = overrides.pop(name, {}), getattr(default, name, None)
        if "model_type" in inner:
            named[name] = tiny_config(CONFIG_MAPPING[inner.pop("model_type")], inner)
        elif sub is not None:
            settings[name] = tiny_config(type(sub), inner)
    config = kind(**settings | overrides)
    vars(config).update(named)  # the constructor would refuse a stand-in of another class
    return config


def _by_name(table):
    return [(name, value) for value, names in table for name in names.split()]


def _layers(default, fields):
    """The depth and the per-layer lists: the default's first layer of each kind, its last, and others to fill up."""
    depths = [name for name in _DEPTHS.split() if fields.get(name) is not None]
    depth = getattr(default, depths[0]) if depths else 0
    if depth <= LAYERS:
        return {}
    lists = {
        name: value
        for name, value in vars(default).items()
        if name in fields and isinstance(value, list | tuple) and len(value) == depth
        if value != list(range(depth))  # layer numbers, not one entry a layer
    }
    kinds = list(zip(*lists.values(), strict=True))
    kept = {kinds.index(kind) for kind in kinds} | {depth - 1}
    others = [place for place in range(depth) if place not in kept]
    places = sorted([*kept, *others[: max(0, LAYERS - len(kept))]])
    return dict.fromkeys(depths, len(places)) | {name: [value[p] for p in places] for name, value in lists.items()}
