"""transformers' hooks, which turn each attention, and each product with chosen experts, into one opaque op."""

from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.moe import ExpertsInterface

from megac.errors import UnsupportedModelError

IMPLEMENTATION = "megac"

# Arguments that do not change what attention computes here. The window is taken from the mask,
# since some models apply one without passing it.
_HARMLESS = {"dropout", "sliding_window", "position_ids", "cache_position", "use_cache", "logits_to_keep"}
_HARMLESS |= {"output_attentions", "output_router_logits", "output_hidden_states"}
_ODD = -1
PROBED_POSITIONS = 1 << 21


@torch.library.custom_op("megac::attention", mutates_args=())
def attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float, window: int, softcap: float
) -> torch.Tensor:
    raise NotImplementedError("megac::attention exists only in traces")


@attention.register_fake
def _attention_shape(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: float) -> torch.Tensor:
    return query.new_empty(query.shape[0], query.shape[2], query.shape[1], value.shape[3])


@torch.library.custom_op("megac::experts", mutates_args=())
def experts(x: torch.Tensor, weight: torch.Tensor, chosen: torch.Tensor, transposed: bool) -> torch.Tensor:
    """Each chosen expert times a token's x; or, if x has a row for each, the sum of each times its own."""
    raise NotImplementedError("megac::experts exists only in traces")


@experts.register_fake
def _experts_shape(x: torch.Tensor, weight: torch.Tensor, chosen: torch.Tensor, transposed: bool) -> torch.Tensor:
    return x.new_empty(*chosen.shape[: 4 - x.dim()], weight.shape[2 if transposed else 1])


def _experts_hook(
    module: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    """The router's weights scale the second product's input, so that its sum over the experts needs no phase."""
    if module.has_bias:
        raise UnsupportedModelError(f"{type(module).__name__} has a bias for each expert, which megac cannot lower.")
    first, activate = (module.gate_up_proj, module._apply_gate) if module.has_gate else (module.up_proj, module.act_fn)
    hidden = activate(experts(hidden_states, first, top_k_index, module.is_transposed).flatten(0, 1))
    scaled = hidden.unflatten(0, top_k_index.shape) * top_k_weights[..., None]
    return experts(scaled, module.down_proj, top_k_index, module.is_transposed)


def _window(mask_function: Callable[..., torch.Tensor]) -> int:
    """Ask the model's own predicate which keys a query sees."""
    zero, keys = torch.tensor(0), torch.arange(PROBED_POSITIONS)
    try:
        window = int(mask_function(zero, zero, keys[-1], keys).sum())
    except IndexError:  # it looks something up for each token
        return _ODD
    for query in {place % PROBED_POSITIONS for place in (0, 1, window - 1, window, window + 1, -1)}:
        seen = mask_function(zero, zero, torch.tensor(query), keys)
        if not window or not torch.equal(seen, (keys <= query) & (keys > query - window)):
            return _ODD
    return window % PROBED_POSITIONS


def _mask_hook(mask_function: Callable[..., torch.Tensor], **_: Any) -> torch.Tensor:
    """The window travels with the mask. A model may make masks that it never uses, so none is refused here."""
    with disable_proxy_modes_tracing(), unset_fake_temporarily():
        window = _window(mask_function)
    mask = torch.zeros(1, 1, 1, 1)
    mask.megac_window = window  # type: ignore[attr-defined]
    return mask


def _attention_hook(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    scaling: float | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    name = type(module).__name__
    if unknown := sorted(k for k, given in others.items() if given is not None and k not in _HARMLESS):
        raise UnsupportedModelError(f"{name} passes `{unknown[0]}` to attention, which megac cannot lower.")
    window = getattr(attention_mask, "megac_window", None)
    if window is None:
        raise UnsupportedModelError(f"{name} makes or edits its own attention mask, which megac cannot lower.")
    if window == _ODD:
        raise UnsupportedModelError(f"{name} has a mask that is neither causal nor a causal sliding window.")
    scale = query.shape[-1] ** -0.5 if scaling is None else float(scaling)
    return attention(query, key, value, scale, window, float(softcap or 0)), None


def register() -> None:
    AttentionInterface.register(IMPLEMENTATION, _attention_hook)
    AttentionMaskInterface.register(IMPLEMENTATION, _mask_hook)
    ExpertsInterface.register(IMPLEMENTATION, _experts_hook)
