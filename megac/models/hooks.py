"""transformers' attention and mask hooks, which turn each attention into one opaque op."""

from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from transformers import AttentionInterface, AttentionMaskInterface

from megac.errors import UnsupportedModelError

IMPLEMENTATION = "megac"

# Arguments that do not change what attention computes here. The window is taken from the mask,
# since some models apply one without passing it.
_HARMLESS = {"dropout", "sliding_window", "position_ids", "cache_position", "use_cache", "output_attentions"}
_PROBED_POSITIONS = 1 << 21


@torch.library.custom_op("megac::attention", mutates_args=())
def attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float, window: int, softcap: float
) -> torch.Tensor:
    raise NotImplementedError("megac::attention exists only in traces")


@attention.register_fake
def _attention_shape(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: float) -> torch.Tensor:
    return query.new_empty(query.shape[0], query.shape[2], query.shape[1], value.shape[3])


def _mask_hook(mask_function: Callable[..., torch.Tensor], **_: Any) -> torch.Tensor:
    """Ask the model's own predicate which keys a query sees, and send the window along with the mask."""
    with disable_proxy_modes_tracing(), unset_fake_temporarily():
        zero, keys = torch.tensor(0), torch.arange(_PROBED_POSITIONS)
        window = int(mask_function(zero, zero, keys[-1], keys).sum())
        for query in {place % _PROBED_POSITIONS for place in (0, 1, window - 1, window, window + 1, -1)}:
            seen = mask_function(zero, zero, torch.tensor(query), keys)
            if not window or not torch.equal(seen, (keys <= query) & (keys > query - window)):
                raise UnsupportedModelError(
                    "This model's attention mask is neither causal nor a causal sliding window, "
                    "so megac cannot compile it. Run it with transformers instead."
                )
    mask = torch.zeros(1, 1, 1, 1)
    mask.megac_window = 0 if window == _PROBED_POSITIONS else window  # type: ignore[attr-defined]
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
    scale = query.shape[-1] ** -0.5 if scaling is None else float(scaling)
    return attention(query, key, value, scale, window, float(softcap or 0)), None


def register() -> None:
    AttentionInterface.register(IMPLEMENTATION, _attention_hook)
    AttentionMaskInterface.register(IMPLEMENTATION, _mask_hook)
