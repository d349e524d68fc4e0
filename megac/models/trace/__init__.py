"""From a HuggingFace causal language model to the op graph of one decode step."""

from contextlib import suppress
from dataclasses import dataclass
from typing import cast

import torch
from transformers import PreTrainedModel

from megac.collector import no_collection
from megac.errors import UnsupportedModelError
from megac.ir.graph import ITEM_BYTES, DType, Graph, Parameter, weights_read
from megac.models.live.adapters import named_scales
from megac.models.live.patches import has_users_code
from megac.models.trace.cache_layers import CacheLayers, cache_layers, cache_windows
from megac.models.trace.capture import Capture, capture
from megac.models.trace.derived import Derived
from megac.models.trace.sequence_axis import MANY, check_tokenwise
from megac.models.trace.tables import Tables
from megac.models.trace.translate import Translator
from megac.quantise.coded import Coded

_FEWEST_POSITIONS = 4


@dataclass(frozen=True)
class Traced:
    graph: Graph
    tables: Tables
    derived: Derived
    sources: dict[str, Parameter]  # the model's own tensors that the graph, the tables and the derived ones depend on
    cache_layers: CacheLayers
    stateful: str | None  # a user's module that keeps state, so that the graph holds for one token only
    mixes_rows: bool  # whether a user's code makes one row of a batch depend on another


@no_collection()
def trace(model: PreTrainedModel, exported: tuple[int, ...] = ()) -> Traced:
    """Run the model's own forward on fake tensors. It needs no weights, and the model is not touched.

    `exported` are the numbers, in rising order, of the hidden states that a drafter reads.
    """
    traced = _trace(model, 0, exported)
    if traced.tables.positions < _FEWEST_POSITIONS:
        raise UnsupportedModelError(
            f"{type(model).__name__} treats position {traced.tables.positions} unlike those before it, which megac "
            "cannot lower. Run this model with transformers instead."
        )
    if traced.tables.ends_at_branch():
        with suppress(UnsupportedModelError):  # as for dynamic RoPE, and the context then ends at the branch
            long = _trace(model, traced.tables.positions, exported)
            if long.graph == traced.graph and not long.tables.ends_at_branch() and not traced.derived.names:
                traced.tables.extend(long.tables)
    return traced


@no_collection()
def trace_embedded(model: PreTrainedModel, exported: tuple[int, ...]) -> Traced:
    """The forward that takes `inputs_embeds`, which may do other things than look them up."""
    return _trace(model, 0, exported, embedded=True)


def _trace(model: PreTrainedModel, start: int, exported: tuple[int, ...], embedded: bool = False) -> Traced:
    windows, captured = cache_windows(model), capture(model, 1, start, 1, exported, embedded)
    translator = Translator(captured, dict(model.named_parameters(remove_duplicate=False)) | named_scales(model))
    nodes, tables, derived = translator.run(), translator.tables, translator.derived
    tensors, copies = translator.matrices.tensors, translator.matrices.copies
    check_tokenwise(captured, capture(model, MANY, start, 1, exported, embedded))
    layers = cache_layers(model, nodes, captured, windows)
    used = weights_read(nodes)
    names = [copies[name][0].tensor if name in copies else name for name in [*used, *tables.lookups.values()]]
    known = {name: _parameter(name, tensors[name]) for name in [*names, *derived.parameters()]}
    made = {name: Parameter(shape, known[copy.tensor].dtype) for name, (copy, shape) in copies.items()}
    made |= {name: _parameter(name, t.stored()) for name, t in tensors.items() if isinstance(t, Coded)}
    parameters = {name: made.get(name) or known[name] for name in used}
    originals = {name: copy for name, (copy, _) in copies.items()}
    graph = Graph(nodes, parameters, tables.widths, originals, tuple(translator.exports))
    sources = {
        name: parameter
        for name, parameter in known.items()
        if name not in {*derived.names.values(), *derived.constants}
    }
    mixes_rows = not embedded and _mixes_rows(model, captured, start, exported)
    return Traced(graph, tables, derived, sources, layers, captured.stateful, mixes_rows)


def _mixes_rows(model: PreTrainedModel, captured: Capture, start: int, exported: tuple[int, ...]) -> bool:
    try:
        if has_users_code(model):
            check_tokenwise(captured, capture(model, 1, start, MANY, exported))
    except UnsupportedModelError:
        return True
    return False


def _parameter(name: str, tensor: torch.Tensor) -> Parameter:
    short = str(tensor.dtype).removeprefix("torch.")
    if short not in ITEM_BYTES:
        raise UnsupportedModelError(f"{name} is {short}. megac takes weights in {', '.join(ITEM_BYTES)}.")
    return Parameter(tuple(tensor.shape), cast(DType, short), tensor.format if isinstance(tensor, Coded) else None)
