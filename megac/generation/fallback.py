"""What the kernel cannot serve. It goes to transformers, with a warning that names the reason."""

import warnings
from dataclasses import replace
from typing import Any

import torch
from transformers import DynamicCache, GenerationConfig
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from megac.errors import FallbackWarning, InputError
from megac.generation import past
from megac.generation.prompt import Prompt
from megac.ir.ops import Attention
from megac.ir.schedule import Schedule
from megac.models.live.absent import is_spread
from megac.models.live.patches import is_stock
from megac.models.live.state import Snapshot
from megac.models.trace import Traced

_UNDERSTOOD = {
    "attention_mask",
    "position_ids",
    *past.NAMES,
    "inputs_embeds",
    "use_cache",
    "logits_to_keep",
    "cache_position",
    "tokenizer",
}
_ON_THE_WAY = (
    "_prefill",
    "prepare_inputs_for_generation",
    "_update_model_kwargs_for_generation",
    "_has_unfinished_sequences",
    "__call__",
)
_UPDATES = ("update", "update_conv_state", "update_recurrent_state")
_INTERFACES = {
    "attention function": (ALL_ATTENTION_FUNCTIONS, "_attn_implementation"),
    "mask function": (ALL_MASK_ATTENTION_FUNCTIONS, "_attn_implementation"),
    "experts function": (ALL_EXPERTS_FUNCTIONS, "_experts_implementation"),
}


def hand_over(model: Any, reason: str, cache: Any = None) -> None:
    if is_spread(model):
        raise InputError(
            f"megac's kernel cannot serve {reason}, and transformers cannot run a model that is spread over ranks."
        )
    watch, dtype = model._megac.calls.last, model.dtype
    watch.route, watch.reason = "transformers", reason
    message = f"megac's kernel cannot serve {reason}, so transformers runs this call, at its own speed."
    warnings.warn(message, FallbackWarning, stacklevel=3)
    # A cache from an "exact" call is fp32, which transformers cannot mix with the model's dtype.
    for layer in cache.layers if type(cache) is DynamicCache else ():
        if getattr(layer, "keys", None) is not None and layer.keys.dtype != dtype:
            layer.keys, layer.values, layer.dtype = layer.keys.to(dtype), layer.values.to(dtype), dtype
        if inputs := getattr(layer, "conv_states", None):
            layer.conv_states = {k: x if x is None else x.to(dtype) for k, x in inputs.items()}


def reason_in_loop(model: Any, loop: Any) -> str | None:
    """The kernel stands in for transformers' loop and all that it calls on the way to the forward."""
    methods = {"_sample": loop} | {name: getattr(model, name) for name in _ON_THE_WAY}
    config = model.config.get_text_config()
    for name, (interface, setting) in _INTERFACES.items():  # a trace puts megac's own in their place
        if (chosen := getattr(config, setting, None)) in interface:
            methods[f"{name} ({chosen!r})"] = interface[chosen]
    return next((f"a replaced {name}" for name, method in methods.items() if not is_stock(method)), None)


def others_in(arguments: dict[str, Any]) -> list[str]:
    """The arguments of the model's forward that the kernel does not know."""
    return [name for name, given in arguments.items() if name not in _UNDERSTOOD and not _is_nothing(given)]


def reason_in_arguments(config: GenerationConfig, arguments: dict[str, Any], sees: bool) -> str | None:
    """A model that `sees` takes tensors with the prompt, such as its images."""
    takes_tensors = sees and arguments.get("inputs_embeds") is None
    reasons = [name for name in others_in(arguments) if not (takes_tensors and _is_of_the_prompt(name))]
    reasons += [name for name in ("output_attentions", "output_hidden_states") if getattr(config, name)]
    cache = past.cache_in(arguments)
    if cache is not None and not _only_stores(cache):
        reasons.append(f"a {type(cache).__name__}")
    return reasons[0] if reasons else None


def _only_stores(cache: Any) -> bool:
    """Whether it gives back the keys and values that it is given, and what it holds already can be read."""
    readable = type(cache) is DynamicCache or not past.length_of(cache)
    parts = cache, *getattr(cache, "layers", ())
    methods = (getattr(part, name) for part in parts for name in _UPDATES if hasattr(part, name))
    return readable and "Quantized" not in type(cache).__name__ and all(map(is_stock, methods))


def _is_of_the_prompt(name: str) -> bool:
    """transformers gives these to the forward only with the prompt, or they describe what it so gives."""
    return bool({"pixel", "image", "video", "audio", "vision", "features", "type", "mm", "grid"} & {*name.split("_")})


def _is_nothing(given: Any) -> bool:
    """A model that can see gets an empty dict of its encoders' outputs, for a prompt with no image."""
    return given is None or given is False or (isinstance(given, dict) and all(map(_is_nothing, given.values())))


def reason_in_trace(traced: Traced, rows: int) -> str | None:
    if traced.stateful:
        return f"the state that {traced.stateful} keeps"
    return "a batch whose rows the model's own code mixes" if rows > 1 and traced.mixes_rows else None


def warn_if_changed(model: Any, before: Snapshot) -> None:
    after = model._megac.watcher.look(model)
    if after.structure is not before.structure and after.structure != before.structure:
        warnings.warn(
            "The model's modules, hooks or adapters changed during this call, and megac's kernel takes such a change "
            "only from the next call on. End the call there, and make another.",
            stacklevel=3,
        )


def checked_prompt(prompt: Prompt, position_ids: torch.Tensor | None, schedule: Schedule) -> Prompt | str:
    """The prompt with its shifts. After a cache, a row's position ids may stay behind its count of tokens."""
    mask = prompt.mask.numpy()
    if not mask[:, -1].all():
        return "right padding"
    if (mask[:, :-1] > mask[:, 1:]).any() and _slides(schedule):  # transformers' window counts the holes
        return "holes in the attention mask of a model with a sliding window"
    if (mask[:, :-1] > mask[:, 1:]).any() and schedule.recurrent:  # transformers advances the state over the holes
        return "holes in the attention mask of a model with a recurrent state"
    if position_ids is None:
        return prompt
    width, given = min(position_ids.shape[-1], mask.shape[1] - prompt.past), position_ids.cpu()
    given = given[1:] if given.dim() == 3 and len(given) == 4 else given  # RoPE's three axes follow one for the mask
    offsets = (given[..., -width:] - (prompt.mask.cumsum(1) - 1)[:, -width:]).reshape(-1, len(mask), width)
    shifts, earlier = offsets[0, :, -1:], prompt.mask[:, : prompt.past].sum(1, keepdim=True)
    if ((offsets != shifts) & prompt.mask[:, -width:]).any() or ((shifts > 0) | (shifts < -earlier)).any():
        return "position_ids that do not follow the attention mask"
    return replace(prompt, shifts=shifts.flatten().tolist())


def _slides(schedule: Schedule) -> bool:
    return any(isinstance(op, Attention) and any(op.windows or [op.shape.window]) for _, op in schedule.ops())
