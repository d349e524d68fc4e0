"""Prompts with images, video or sound. transformers runs all but their last token, and the kernel takes over."""

import copy
from typing import Any

import torch
from torch.utils._pytree import tree_map_only
from transformers import DynamicCache, PreTrainedModel

from megac.generation import past
from megac.generation.call import Call
from megac.models.live.state import sees
from megac.models.live.twin import reference_of, widened
from megac.runtime.attend import true_fp32

TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")  # 0 for text
_BY_COLUMN = ("attention_mask", "position_ids", *TOKEN_TYPES)


def without_idle(model: PreTrainedModel, arguments: dict[str, Any]) -> dict[str, Any]:
    """A processor gives token types for a prompt of text alone too."""
    idle = {name for name in TOKEN_TYPES if isinstance(x := arguments.get(name), torch.Tensor) and not x.any()}
    return {name: given for name, given in arguments.items() if name not in idle} if sees(model) else arguments


def obstacle(model: PreTrainedModel, call: Call, arguments: dict[str, Any]) -> str | None:
    cache, ends = past.cache_in(arguments), call.input_ids[:, -1:]
    if cache is not None and type(cache) is not DynamicCache:
        return f"images with a {type(cache).__name__}"
    special = {getattr(model.config, f"{kind}_token_id", None) for kind in ("image", "video", "audio")}
    typed = any(arguments[name][:, -1].any() for name in TOKEN_TYPES if arguments.get(name) is not None)
    return "a prompt that ends within an image" if typed or special & set(ends.flatten().tolist()) else None


def run_prompt(model: Any, call: Call, arguments: dict[str, Any], exact: bool, cache: DynamicCache) -> None:
    """Extend the cache by all of the prompt but its last column. `model` is not a compiled one."""
    given = {name: x[..., :-1] if name in _BY_COLUMN and x is not None else x for name, x in arguments.items()}
    if given.get("attention_mask") is None and (mask := call.mask(arguments)) is not None:
        given["attention_mask"] = mask[:, :-1].to(call.input_ids)
    if exact and model.dtype != torch.float32:
        model, given = reference_of(model), tree_map_only(torch.Tensor, widened, given)
    config = copy.copy(call.config)
    config.prefill_chunk_size = None  # transformers gives the images to none of its chunks
    with true_fp32(model.device):
        model._prefill(call.input_ids[:, :-1], config, given | {past.NAME: cache, "use_cache": True})
