"""What the generic shrink gets wrong, by the config's model type. A dict under a sub-config's name is for that one."""

_SLIDING, _FULL = "sliding_attention", "full_attention"
_ROPE = dict(rope_type="default", rope_theta=10000.0)
_MROPE = dict(_ROPE, mrope_section=[3, 3, 2])
_ASSISTED = dict(hidden_size_per_layer_input=0, vocab_size_per_layer_input=0, num_kv_shared_layers=4)

OVERRIDES = {
    # The default config lacks a value that the model needs.
    "blt": dict(num_hidden_layers=4),
    "cohere_compass_text": dict(
        layer_types=[_SLIDING, _FULL] * 2, rope_parameters={_SLIDING: _MROPE, _FULL: None}, logit_scale=0.5
    ),
    "dbrx": dict(attn_config=dict(rope_theta=10000.0, clip_qkv=1.0, kv_n_heads=2), ffn_config=dict(ffn_hidden_size=32)),
    "dots1": dict(n_shared_experts=1),
    "gemma4_assistant": dict(text_config=dict(_ASSISTED, model_type="gemma4_text")),
    "gemma4_unified_assistant": dict(text_config=dict(_ASSISTED, model_type="gemma4_unified_text")),
    "hunyuan_v1_dense": dict(head_dim=16),
    "hunyuan_v1_moe": dict(head_dim=16),
    "ministral": dict(head_dim=16),
    "qwen4_exp_text": dict(
        indexer_n_heads=4, indexer_kv_heads=1, indexer_head_dim=16, indexer_budget=8, indexer_compress_ratio=2
    ),
    "xmod": dict(default_language="en_XX"),
    # Each kind of layer must occur.
    "bamba": dict(attn_layer_indices=[2]),
    "gemma3n_text": dict(layer_types=[_SLIDING, _FULL, _SLIDING, _SLIDING, _FULL], num_kv_shared_layers=2),
    "gpt_neo": dict(attention_types=[[["global", "local"], 2]]),
    "granitemoehybrid": dict(layer_types=["linear_attention", _FULL] * 2),
    "jamba": dict(attn_layer_period=4, attn_layer_offset=2),
    "lfm2": dict(layer_types=["conv", _FULL] * 2),
    "lfm2_moe": dict(layer_types=["conv", _FULL] * 2),
    "mllama_text_model": dict(cross_attention_layers=[2]),
    "starcoder2": dict(sliding_window=8),
    # Sizes with rules of their own.
    "gemma4_text": dict(global_head_dim=32),
    "gemma4_unified_text": dict(global_head_dim=32),
    "longcat_flash": dict(head_dim=8, num_layers=2, zero_expert_num=4),
    "mamba2": dict(num_heads=8),
    "musicgen_decoder": dict(num_codebooks=1, decoder_start_token_id=1),
    "musicgen_melody_decoder": dict(num_codebooks=1, decoder_start_token_id=1),
    "reformer": dict(axial_pos_embds_dim=(16, 48)),
    "xlstm": dict(hidden_size=128),
    "zaya": dict(num_experts_per_tok=1),
    # A stand-in for the vision tower, which needs timm and which text never reaches.
    "gemma3n": dict(
        vision_config=dict(model_type="siglip_vision_model", vocab_size=8, vocab_offset=256, rms_norm_eps=1e-6),
        audio_config=dict(vocab_offset=264, conf_num_hidden_layers=1),
    ),
}
