"""From a HuggingFace causal language model to the op graph of one decode step."""

from dataclasses import dataclass
from typing import cast

import torch
from transformers import DynamicCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from megac.errors import UnsupportedModelError
from megac.ir.graph import ITEM_BYTES, DType, Graph, Heads, MatVec, Node, Parameter, Source
from megac.models.capture import capture
from megac.models.sequence_axis import MANY, check_tokenwise
from megac.models.tables import Tables
from megac.models.translate import translate


@dataclass(frozen=True)
class Traced:
    graph: Graph
    tables: Tables


def trace(model: PreTrainedModel) -> Traced:
    """Run the model's own forward on fake tensors. It needs no weights, and the model is not touched."""
    windows = _cache_windows(model)
    captured = capture(model)
    tables = Tables(captured)
    nodes = translate(captured, tables)
    check_tokenwise(captured, capture(model, MANY))
    traced = [node.operation.window for node in nodes if isinstance(node.operation, Heads)]
    if traced != windows:
        raise UnsupportedModelError(
            f"{type(model).__name__} has {len(windows)} cache layers, and its {len(traced)} calls of transformers' "
            "attention hook do not match them in number or window. Run this model with transformers instead."
        )
    return Traced(Graph(nodes, _parameters(model, nodes), tables.widths), tables)


def _cache_windows(model: PreTrainedModel) -> list[int]:
    """The window of each cache layer. A trace without a cache would hide any state but keys and values."""
    try:
        layers = DynamicCache(config=model.config).layers
    except Exception as error:
        raise UnsupportedModelError(f"transformers cannot make a KV cache for this model's config: {error}") from error
    for place, layer in enumerate(layers):
        if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer):
            raise UnsupportedModelError(
                f"Layer {place} of {type(model).__name__} keeps state other than keys and values "
                f"({type(layer).__name__}), which megac cannot lower. Run this model with transformers instead."
            )
    return [getattr(layer, "sliding_window", 0) for layer in layers]


def _parameters(model: PreTrainedModel, nodes: tuple[Node, ...]) -> dict[str, Parameter]:
    tensors = dict(model.named_parameters(remove_duplicate=False))
    found = {}
    for node in nodes:
        match node.operation:
            case MatVec(name) | Source("weight" | "embedding", name):
                found[name] = Parameter(tuple(tensors[name].shape), _dtype(name, tensors[name].dtype))
    return found


def _dtype(name: str, dtype: torch.dtype) -> DType:
    short = str(dtype).removeprefix("torch.")
    if short not in ITEM_BYTES:
        raise UnsupportedModelError(f"{name} is {short}. megac takes weights in {', '.join(ITEM_BYTES)}.")
    return cast(DType, short)
