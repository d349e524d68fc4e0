"""What the kernel cannot serve. It goes to transformers, with a warning that names the reason."""

import warnings
from typing import Any

import torch
from transformers import DynamicCache

from megac.generation import past
from megac.generation.call import Call
from megac.generation.prompt import Prompt
from megac.ir.ops import Attention
from megac.ir.schedule import Schedule

_UNDERSTOOD = {
    "attention_mask",
    "position_ids",
    past.NAME,
    "use_cache",
    "logits_to_keep",
    "cache_position",
    "tokenizer",
}


def hand_over(reason: str, cache: Any, dtype: torch.dtype) -> None:
    message = f"megac's kernel cannot serve {reason}, so transformers runs this call, at its own speed."
    warnings.warn(message, stacklevel=3)
    # A cache from an "exact" call is fp32, which transformers cannot mix with the model's dtype.
    for layer in cache.layers if type(cache) is DynamicCache else ():
        if layer.keys is not None and layer.keys.dtype != dtype:
            layer.keys, layer.values, layer.dtype = layer.keys.to(dtype), layer.values.to(dtype), dtype


def reason_in_entry(arguments: dict[str, Any]) -> str | None:
    """Why generate() will use none of transformers' decoding loops."""
    if arguments.get("custom_generate") is not None:
        return "custom_generate"
    return "continuous batching" if arguments.get("cache_implementation") == "paged" else None


def reason_in_arguments(call: Call, arguments: dict[str, Any]) -> str | None:
    reasons = [
        name
        for name, given in arguments.items()
        if name not in _UNDERSTOOD and given is not None and given is not False
    ]
    reasons += [name for name in ("output_attentions", "output_hidden_states") if getattr(call.config, name)]
    cache = past.cache_in(arguments)
    if (
        cache is not None
        and type(cache) is not DynamicCache
        and (cache.get_seq_length() or "Quantized" in type(cache).__name__)
    ):
        reasons.append(f"a {type(cache).__name__}")
    return reasons[0] if reasons else None


def reason_in_prompt(prompt: Prompt, position_ids: torch.Tensor | None, schedule: Schedule) -> str | None:
    mask = prompt.mask
    if not mask[:, -1].all():
        return "right padding"
    slides = any(isinstance(op, Attention) and any(op.windows or [op.shape.window]) for _, op in schedule.ops())
    if slides and (mask[:, :-1] & ~mask[:, 1:]).any():  # transformers' window counts the holes
        return "holes in the attention mask of a model with a sliding window"
    if position_ids is not None:
        width = min(position_ids.shape[-1], mask.shape[1] - prompt.past)
        differs = position_ids.cpu()[..., -width:] != (mask.cumsum(1) - 1)[:, -width:]
        if (differs & mask[:, -width:]).any():
            return "position_ids that do not follow the attention mask"
    return None
