"""Tiny random models whose faults show, and their references."""

import copy
from dataclasses import dataclass
from functools import cache

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from megac.generation.adapter import uncompiled_model
from megac.ir.target import TARGETS
from megac.models.load.prepare import placed
from megac.models.trace import trace
from megac.runtime.kv import KVCache
from megac.runtime.request import Member, Request, Run, in_steps
from megac.runtime.weights import copy_weights, pack_weights, stored_forms
from megac.schedule.knobs import Knobs
from megac.schedule.plan import plan
from megac.validator.certify import certify

SMALL = dict(vocab_size=256, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4)
LLAMA3 = dict(
    rope_type="llama3",
    rope_theta=10000.0,
    factor=32.0,
    low_freq_factor=1.0,
    high_freq_factor=4.0,
    original_max_position_embeddings=32,
)
WIDE = dict(hidden_size=1088, intermediate_size=1160, num_hidden_layers=1, num_attention_heads=2, head_dim=128)
EXPERTS = dict(num_key_value_heads=2, num_experts=6, num_experts_per_tok=3)

# name: (model type, dtype, what differs from SMALL)
CASES = {
    "llama": ("llama", torch.bfloat16, dict(num_key_value_heads=2, rope_parameters=LLAMA3, num_hidden_layers=3)),
    "neox": ("gpt_neox", torch.float16, dict(num_hidden_layers=3)),
    "llama-fp32": ("llama", torch.float32, dict(num_key_value_heads=2, tie_word_embeddings=True)),
    "neox-serial": ("gpt_neox", torch.bfloat16, dict(use_parallel_residual=False, hidden_size=96, vocab_size=257)),
    "wide": ("llama", torch.bfloat16, dict(WIDE, num_key_value_heads=1, initializer_range=0.05, vocab_size=40)),
    "odd-group": ("qwen2", torch.float16, dict(hidden_size=112, num_attention_heads=7, num_key_value_heads=1)),
    "head-norms": ("qwen3", torch.bfloat16, dict(num_key_value_heads=2, head_dim=32)),
    "window-softcap": (
        "gemma2",
        torch.bfloat16,
        dict(num_key_value_heads=2, head_dim=16, sliding_window=5, attn_logit_softcapping=2.0),
    ),
    "experts": (
        "qwen3_moe",
        torch.bfloat16,
        dict(EXPERTS, num_experts=40, moe_intermediate_size=192, norm_topk_prob=True),
    ),
    "shared-expert": (
        "qwen2_moe",
        torch.float16,
        dict(EXPERTS, hidden_size=72, moe_intermediate_size=21, shared_expert_intermediate_size=40),
    ),
    "mixed-windows": (
        "gemma3_text",
        torch.bfloat16,
        dict(num_key_value_heads=1, head_dim=32, sliding_window=5, num_hidden_layers=4, sliding_window_pattern=3),
    ),
    "gpt2": ("gpt2", torch.bfloat16, dict(n_inner=128)),
    "odd-sizes": (
        "phi3",
        torch.bfloat16,
        dict(hidden_size=60, num_attention_heads=3, intermediate_size=104, vocab_size=99),
    ),
}
_DELTA, _FULL, _SLIDING = "linear_attention", "full_attention", "sliding_attention"
LATENT = dict(num_key_value_heads=4, first_k_dense_replace=1, moe_intermediate_size=64, num_experts_per_tok=2)
# Kinds of layer in an irregular order make a loop with skips.
RECURRENT_CASES = {
    "delta": (
        "qwen3_5_text",
        torch.bfloat16,
        dict(
            layer_types=[_DELTA, _DELTA, _FULL, _DELTA, _FULL, _FULL, _DELTA],
            num_hidden_layers=7,
            num_key_value_heads=2,
            head_dim=32,
            linear_num_key_heads=1,
            linear_num_value_heads=2,
            linear_key_head_dim=40,
            linear_value_head_dim=72,
            initializer_range=0.1,
        ),
    ),
    "state-space": ("mamba2", torch.bfloat16, dict(num_heads=4, head_dim=32, n_groups=2, state_size=16, chunk_size=8)),
    "short-conv": (
        "lfm2",
        torch.float16,
        dict(
            full_attn_idxs=[2, 5, 6], num_hidden_layers=8, num_key_value_heads=2, conv_bias=True, initializer_range=0.1
        ),
    ),
}
NEWER_CASES = RECURRENT_CASES | {
    "latent-groups": (
        "deepseek_v3",
        torch.bfloat16,
        dict(
            LATENT,
            num_hidden_layers=3,
            q_lora_rank=48,
            kv_lora_rank=32,
            qk_nope_head_dim=20,
            qk_rope_head_dim=8,
            v_head_dim=12,
            n_routed_experts=12,
            n_group=3,
            topk_group=2,
        ),
    ),
    "wide-latent": (
        "deepseek_v2",
        torch.bfloat16,
        dict(
            LATENT,
            q_lora_rank=None,
            kv_lora_rank=512,
            qk_nope_head_dim=16,
            qk_rope_head_dim=64,
            v_head_dim=16,
            n_routed_experts=6,
            initializer_range=0.1,
        ),
    ),
    "sinks": (
        "gpt_oss",
        torch.bfloat16,
        dict(
            num_key_value_heads=2,
            head_dim=16,
            sliding_window=5,
            num_local_experts=6,
            num_experts_per_tok=3,
            intermediate_size=704,
            initializer_range=0.1,
        ),
    ),
    "wide-shared": (
        "gemma4_text",
        torch.bfloat16,
        dict(
            layer_types=[_SLIDING, _SLIDING, _FULL] * 3,
            num_hidden_layers=9,
            num_kv_shared_layers=3,
            num_attention_heads=2,
            num_key_value_heads=1,
            head_dim=16,
            global_head_dim=512,
            sliding_window=5,
            vocab_size_per_layer_input=256,
            hidden_size_per_layer_input=16,
        ),
    ),
}
# Its LayerNorm takes several chunks in a batch.
BATCH_CASES = {
    "wide-neox": (
        "gpt_neox",
        torch.float16,
        dict(hidden_size=1088, num_attention_heads=17, num_hidden_layers=1, initializer_range=0.05),
    )
}


def build(model_type, dtype=torch.bfloat16, **changes):
    settings = SMALL | dict(initializer_range=0.2, tie_word_embeddings=False) | copy.deepcopy(changes)
    tokens = dict(bos_token_id=None, eos_token_id=None, pad_token_id=None)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **tokens | settings), dtype=dtype)
    for parameter in model.requires_grad_(False).parameters():
        if parameter.dim() == 1:
            parameter += 0.2 * torch.randn_like(parameter)
    for name, tensor in model.state_dict().items():
        if name.endswith(("_proj_bias", "correction_bias", "layer_scalar")):
            tensor += 0.2 * torch.randn_like(tensor)
        elif name.endswith("q_norm.weight") and len(tensor) > 256:
            tensor *= 0.1  # Gemma does not scale its scores, so with random weights they would magnify every rounding
        elif name.endswith("A_log"):  # else a state is forgotten within a position or two
            tensor.uniform_(-4, -1)
    return model.eval()


def model(name, quantize=None):
    model_type, dtype, changes = (CASES | NEWER_CASES | BATCH_CASES)[name]
    return placed(build(model_type, dtype, **changes), torch.device("cpu"), None, quantize)


def reference(model):
    """The same weights in fp32, with eager attention."""
    wide = copy.deepcopy(uncompiled_model(model)).float()
    wide.set_attn_implementation("eager")
    wide.set_experts_implementation("eager")
    return wide


@dataclass(frozen=True)
class Decoded:
    tokens: list
    logits: torch.Tensor


@dataclass(frozen=True)
class Lowered:
    model: torch.nn.Module
    certified: object
    tables: dict
    copies: dict

    @property
    def schedule(self):
        return self.certified.schedule

    def bind(self, executor):
        executor.bind(dict(self.model.named_parameters(remove_duplicate=False)) | self.copies, self.tables)
        return executor

    def decode(self, executor, prompt, length, stops=()):
        """Feeds even the prompt through the decode kernel, for the logits at every position."""
        member = Member(KVCache(self.schedule, length - 1, self.model.device), stops)
        given = in_steps([Run(0, 0, prompt)], self.schedule.batch)
        with self.bind(executor).launch(Request([member], given, length - len(prompt), keep_logits=True)) as flight:
            logits, new = flight.logits(), [token for (token,) in flight]
        counts = [len(run.tokens) for (run,) in given] + [1] * (len(new) - 1)
        return Decoded(prompt + new, torch.cat([step[:count] for step, count in zip(logits, counts, strict=False)]))

    def check(self, executor, prompt, length, tolerance=2e-5):
        """The reference's tokens, and its logits to within `tolerance` of their range."""
        decoded = self.decode(executor, prompt, length)
        assert len(decoded.tokens) == length
        expected = reference(self.model)(torch.tensor([decoded.tokens[:-1]], device=self.model.device)).logits[0]
        assert (decoded.logits - expected).abs().max() <= tolerance * (expected.max() - expected.min())
        chosen = (expected if self.schedule.precision == "exact" else decoded.logits).argmax(1).tolist()
        assert decoded.tokens == prompt + chosen[len(prompt) - 1 :]
        return decoded


def lower(model, precision="exact", max_context=64, target=TARGETS["h100"], variant=None, traced=None, **knobs):
    traced = traced or trace(model)
    schedule = plan(traced.graph, target, precision, max_context, Knobs(**knobs), variant)
    weights = dict(model.named_parameters(remove_duplicate=False))
    tables = traced.tables.compute(max_context, weights, model.device)
    derived = traced.derived.compute(weights, model.device)
    copies = derived | copy_weights(traced.graph, weights) | stored_forms(traced.graph, weights)
    return Lowered(model, certify(schedule), tables, copies | pack_weights(schedule, weights | copies))


@cache
def _traced(name, quantize):
    made = model(name, quantize)
    return made, trace(made)


@cache
def lowered(name, precision="exact", quantize=None, **knobs):
    """Shared between tests, which must leave the model as it is."""
    made, traced = _traced(name, quantize)
    return lower(made, precision, traced=traced, **knobs)
