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
from megac.models.translate import Translator
from megac.quantise.coded import Coded

_FEWEST_POSITIONS = 4


@dataclass(frozen=True)
class Traced:
    graph: Graph
    tables: Tables
    sources: dict[str, Parameter]  # the model's own tensors that the graph and the tables depend on
    observed: list[str]  # modules with hooks that only transformers can run


def trace(model: PreTrainedModel) -> Traced:
    """Run the model's own forward on fake tensors. It needs no weights, and the model is not touched."""
    windows = _cache_windows(model)
    tensors, captured = dict(model.named_parameters(remove_duplicate=False)), capture(model)
    translator = Translator(captured, dict(tensors))
    nodes, tables, copies = translator.run(), translator.tables, translator.matrices.copies
    check_tokenwise(captured, capture(model, MANY))
    traced = [node.operation.window for node in nodes if isinstance(node.operation, Heads)]
    if traced != windows:
        raise UnsupportedModelError(
            f"{type(model).__name__} has cache layers with the windows {windows}, and its calls of transformers' "
            f"attention hook have {traced}. Run this model with transformers instead."
        )
    if tables.positions < _FEWEST_POSITIONS:
        raise UnsupportedModelError(
            f"{type(model).__name__} treats position {tables.positions} unlike those before it, which megac cannot "
            "lower. Run this model with transformers instead."
        )
    used = _weights(nodes)
    names = [copies[name][0].tensor if name in copies else name for name in [*used, *tables.lookups.values()]]
    sources = {name: _parameter(name, tensors[name]) for name in names}
    made = {name: Parameter(shape, sources[copy.tensor].dtype) for name, (copy, shape) in copies.items()}
    made |= {name: _parameter(name, t.stored()) for name, t in tensors.items() if isinstance(t, Coded)}
    parameters = {name: made.get(name) or sources[name] for name in used}
    graph = Graph(nodes, parameters, tables.widths, {name: copy for name, (copy, _) in copies.items()})
    return Traced(graph, tables, sources, captured.observed)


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


def _weights(nodes: tuple[Node, ...]) -> list[str]:
    found = []
    for node in nodes:
        match node.operation:
            case MatVec(name) | Source("weight" | "embedding", name):
                found.append(name)
    return found


def _parameter(name: str, tensor: torch.Tensor) -> Parameter:
    short = str(tensor.dtype).removeprefix("torch.")
    if short not in ITEM_BYTES:
        raise UnsupportedModelError(f"{name} is {short}. megac takes weights in {', '.join(ITEM_BYTES)}.")
    return Parameter(tuple(tensor.shape), cast(DType, short), tensor.format if isinstance(tensor, Coded) else None)
