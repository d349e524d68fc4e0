"""Which layer of a transformers cache each of the graph's attentions and recurrent ops stands for.

A trace has no cache. So it would hide any state that the hooks do not see, and the model's cache must have none such.
"""

from dataclasses import dataclass

from transformers import DynamicCache, PreTrainedModel, cache_utils

from megac.errors import UnsupportedModelError
from megac.ir.graph import Conv, Delta, Heads, Node
from megac.models.trace.capture import Capture

_ATTENDING = {
    cache_utils.DynamicLayer,
    cache_utils.DynamicSlidingWindowLayer,
    cache_utils.LinearAttentionAndFullAttentionLayer,
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer,
}
# Later releases of transformers have an empty layer for one that shares its keys, or that has only an MLP.
_WITHOUT_KEYS = {cache_utils.LinearAttentionLayer, getattr(cache_utils, "DummyLayer", None)}


@dataclass(frozen=True)
class CacheLayers:
    attentions: list[int]  # one that takes another's keys and values has that one's layer
    recurrents: list[int]
    unlike: str | None = None  # why the model's own cache holds something other than megac's does


def cache_windows(model: PreTrainedModel) -> dict[int, int]:
    """The window of each layer that keeps keys and values."""
    try:
        layers = DynamicCache(config=model.config).layers
    except Exception as error:
        raise UnsupportedModelError(f"transformers cannot make a KV cache for this model's config: {error}") from error
    for place, layer in enumerate(layers):
        if type(layer) not in _ATTENDING | _WITHOUT_KEYS:
            raise UnsupportedModelError(
                f"Layer {place} of {type(model).__name__} has sparse or compressed attention, or keeps another kind of "
                f"past that megac lacks ({type(layer).__name__}). Run this model with transformers instead."
            )
    return {k: getattr(layer, "sliding_window", 0) for k, layer in enumerate(layers) if type(layer) in _ATTENDING}


def cache_layers(
    model: PreTrainedModel, nodes: tuple[Node, ...], captured: Capture, windows: dict[int, int]
) -> CacheLayers:
    attentions = [(node, node.operation) for node in nodes if isinstance(node.operation, Heads)]
    firsts: dict[tuple[int, ...], int] = {}
    owners = [firsts.setdefault(node.args[1:3], k) for k, (node, _) in enumerate(attentions)]
    traced = {k: attentions[k][1].window for k in firsts.values()}
    layers = dict(zip(traced, _attending(model, traced, captured, windows), strict=True))
    kinds = [type(node.operation) for node in nodes if isinstance(node.operation, Conv | Delta)]
    recurrents, unlike = [layer for layer in captured.recurring if isinstance(layer, int)], None
    if len(recurrents) != len(kinds) or len(set(zip(recurrents, kinds, strict=True))) < len(kinds):
        unlike = "a layer with several recurrent states of one kind"
    expands = any(hasattr(module, "expand_kv") for module in model.modules())  # as transformers' latent attention does
    if expands and not all(shape.latent for _, shape in attentions):
        unlike = "latent attention whose matrix has an adapter, or rows that are no multiple of 16 bytes"
    return CacheLayers([layers[owner] for owner in owners], recurrents, unlike)


def _attending(model: PreTrainedModel, traced: dict[int, int], captured: Capture, windows: dict[int, int]) -> list[int]:
    """The config may count layers that have been removed from the model. Each that is left must attend once."""
    own = list(traced.values())
    if own == list(windows.values()):
        return list(windows)
    layers = [layer for layer in captured.attending if isinstance(layer, int) and layer in windows]
    live = {getattr(module, "layer_idx", None) for module in model.modules()} - {None, *captured.recurring}
    if not layers or len(layers) != len(live) or set(layers) != live or [windows[k] for k in layers] != own:
        raise UnsupportedModelError(
            f"{type(model).__name__} has cache layers with the windows {list(windows.values())}, and its calls of "
            f"transformers' attention hook have {own}. Run this model with transformers instead."
        )
    return layers
