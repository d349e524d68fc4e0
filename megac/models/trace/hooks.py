"""transformers' hooks, which turn each attention, and each product with chosen experts, into one opaque op.

Two more ops carry hidden states to a drafter.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, get_proxy_mode, get_proxy_slot
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.moe import ExpertsInterface, use_experts_implementation

from megac.errors import UnsupportedModelError
from megac.models.live.state import sees
from megac.models.trace.rules import op_name

IMPLEMENTATION = "megac"

# Arguments that do not change what attention computes here. The window is taken from the mask,
# since some models apply one without passing it.
_HARMLESS = {"dropout", "sliding_window", "position_ids", "cache_position", "use_cache", "logits_to_keep"}
_HARMLESS |= {"output_attentions", "output_router_logits", "output_hidden_states"}
# The options of transformers' experts that the hook follows. Any other must be at its default.
_EXPERT_FORMS = {"has_gate", "has_bias", "is_transposed", "is_concatenated"}
_ODD = -1
PROBED_POSITIONS = 1 << 21


@torch.library.custom_op("megac::attention", mutates_args=())
def attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    scale: float,
    window: int,
    softcap: float,
    causal: bool,
    sinks: torch.Tensor | None = None,
) -> torch.Tensor:
    raise NotImplementedError("megac::attention exists only in traces")


@attention.register_fake
def _attention_shape(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: Any) -> torch.Tensor:
    return query.new_empty(query.shape[0], query.shape[2], query.shape[1], value.shape[3])


@torch.library.custom_op("megac::experts", mutates_args=())
def experts(x: torch.Tensor, weight: torch.Tensor, chosen: torch.Tensor, transposed: bool) -> torch.Tensor:
    """Each chosen expert times a token's x; or, if x has a row for each, the sum of each times its own."""
    raise NotImplementedError("megac::experts exists only in traces")


@experts.register_fake
def _experts_shape(x: torch.Tensor, weight: torch.Tensor, chosen: torch.Tensor, transposed: bool) -> torch.Tensor:
    return x.new_empty(*chosen.shape[: 4 - x.dim()], weight.shape[2 if transposed else 1])


@torch.library.custom_op("megac::states", mutates_args=())
def states(tokens: torch.Tensor, table: str, width: int) -> torch.Tensor:
    """For each token, its row of one of the STATE_TABLES, or of GIVEN_EMBEDDINGS."""
    raise NotImplementedError("megac::states exists only in traces")


@states.register_fake
def _states_shape(tokens: torch.Tensor, table: str, width: int) -> torch.Tensor:
    return tokens.new_empty(*tokens.shape, width, dtype=torch.float32)


@torch.library.custom_op("megac::export", mutates_args=())
def export(x: torch.Tensor) -> torch.Tensor:
    """x itself, which is also kept among the position's states, after those that were exported before it."""
    raise NotImplementedError("megac::export exists only in traces")


export.register_fake(torch.empty_like)


def export_hidden_states(model: Any, numbers: tuple[int, ...]) -> None:
    """As transformers numbers them: the input of each layer, and last that of the head."""
    count = model.config.get_text_config(decoder=True).num_hidden_layers
    decoder = model.get_decoder() if sees(model) else model  # a tower has layers too
    lists = (module for module in decoder.modules() if isinstance(module, torch.nn.ModuleList) and len(module) == count)
    if (layers := next(lists, None)) is None:
        raise UnsupportedModelError(f"{type(model).__name__} has no list of its {count} layers for a drafter to read.")

    def exporting(_: torch.nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        if args:
            return (export(args[0]), *args[1:]), kwargs
        return args, kwargs | {"hidden_states": export(kwargs["hidden_states"])}

    for number in numbers:
        [*layers, model.get_output_embeddings()][number].register_forward_pre_hook(exporting, with_kwargs=True)


def _experts_hook(
    module: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    """The router's weights scale the second product's input, so that its sum over the experts needs no phase."""
    for name, option in inspect.signature(use_experts_implementation).parameters.items():
        if name not in _EXPERT_FORMS and getattr(module, name, option.default) is not option.default:
            raise UnsupportedModelError(
                f"{type(module).__name__} has experts with `{name}`, which megac cannot lower. "
                "Run this model with transformers instead."
            )
    first, activate = ("gate_up_proj", module._apply_gate) if module.has_gate else ("up_proj", module.act_fn)
    hidden = experts(hidden_states, getattr(module, first), top_k_index, module.is_transposed)
    hidden = hidden + getattr(module, f"{first}_bias")[top_k_index] if module.has_bias else hidden
    scaled = activate(hidden.flatten(0, 1)).unflatten(0, top_k_index.shape) * top_k_weights[..., None]
    result = experts(scaled, module.down_proj, top_k_index, module.is_transposed)
    biases = (module.down_proj_bias[top_k_index] * top_k_weights[..., None]).unbind(1) if module.has_bias else ()
    return sum(biases, result)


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
    return mask(window)


def mask(window: int, causal: bool = True) -> torch.Tensor:
    """It stands for a mask in a trace."""
    made = torch.zeros(1, 1, 1, 1)
    made.megac_window, made.megac_causal = window, causal  # type: ignore[attr-defined]
    return made


def op_that_made(tensor: torch.Tensor | None) -> fx.Node | None:
    """In the running trace."""
    mode: Any = get_proxy_mode()
    slot: Any = tensor is not None and get_proxy_slot(tensor, mode.tracer, False)
    return slot.proxy.node if slot else None


def _attention_hook(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    name = type(module).__name__
    if unknown := sorted(k for k, given in others.items() if given is not None and k not in _HARMLESS):
        raise UnsupportedModelError(f"{name} passes `{unknown[0]}` to attention, which megac cannot lower.")
    if (made_by := op_that_made(attention_mask)) and op_name(made_by) == "alias":  # a slice that takes all of it
        attention_mask = attention_mask._base  # type: ignore[union-attr]
    window = getattr(attention_mask, "megac_window", None)
    if window is None:
        raise UnsupportedModelError(f"{name} makes or edits its own attention mask, which megac cannot lower.")
    if window == _ODD:
        raise UnsupportedModelError(f"{name} has a mask that is neither causal nor a causal sliding window.")
    scale = query.shape[-1] ** -0.5 if scaling is None else float(scaling)
    return attention(query, key, value, scale, window, float(softcap or 0), attention_mask.megac_causal, s_aux), None  # type: ignore[union-attr]


def register() -> None:
    AttentionInterface.register(IMPLEMENTATION, _attention_hook)
    AttentionMaskInterface.register(IMPLEMENTATION, _mask_hook)
    ExpertsInterface.register(IMPLEMENTATION, _experts_hook)
