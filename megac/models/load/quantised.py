"""Which of a model's matrices are quantised, and the copy of the model that holds them."""

from collections.abc import Callable, Iterable, Iterator, Mapping

import torch
from transformers import PreTrainedModel

from megac.errors import InputError
from megac.ir.graph import Format, Graph, MatVec, Rows, Source, Top
from megac.models.live.twin import twin
from megac.quantise import rounding
from megac.quantise.coded import Coded, Use, tensors_of
from megac.quantise.lossless import LOSSLESS, lossless

FORMATS = {"lossless": LOSSLESS, "int8": rounding.INT8, "int4": rounding.INT4}  # the finest first

_LEAST_SIDE = 32  # a narrower matrix, such as a gate or an adapter, would save nothing


def is_quantised(model: PreTrainedModel) -> bool:
    return any(isinstance(parameter, Coded) for parameter in model.parameters())


def footprint(tensors: Iterable[torch.Tensor]) -> int:
    """The bytes behind these tensors, with those that several share counted once."""
    parts = [part for tensor in tensors for part in tensors_of(tensor)]
    return sum({(part.data_ptr() or id(part), part.nbytes): part.nbytes for part in parts}.values())


def uses(graph: Graph) -> dict[str, Use]:
    """The parameters that are only multiplied by, and in only one way."""
    found: dict[str, set[Use | None]] = {}
    for operation in (node.operation for node in graph.nodes):
        if isinstance(operation, MatVec):
            copy = graph.copies.get(operation.weight)
            use = None if copy and copy.part else Use(bool(copy and copy.transposed), operation.stack)
            found.setdefault(_source(graph, operation), set()).add(use)
        elif isinstance(operation, Source | Rows):
            found.setdefault(operation.name if isinstance(operation, Source) else operation.weight, set()).add(None)
    return {name: use for name, (use, *others) in found.items() if use and not others}


def _source(graph: Graph, product: MatVec) -> str:
    return graph.copies[product.weight].tensor if product.weight in graph.copies else product.weight


def inputs_of(graph: Graph) -> dict[str, int]:
    """The node that each matrix multiplies."""
    return {_source(graph, n.operation): n.args[0] for n in graph.nodes if isinstance(n.operation, MatVec)}


def head_of(graph: Graph) -> str:
    return next(_source(graph, n.operation) for n in reversed(graph.nodes) if isinstance(n.operation, MatVec))


def routers(graph: Graph) -> set[str]:
    return {_source(graph, product) for product in _routers(graph)}


def formats(graph: Graph, quantize: str) -> dict[str, Format]:
    """Routers stay as they are, since an error there changes the experts. The head is never below int8."""
    products = [node.operation for node in graph.nodes if isinstance(node.operation, MatVec)]
    wide = {_source(graph, p) for p in products if min(graph.parameters[p.weight].shape[-2:]) >= _LEAST_SIDE}
    head = {head_of(graph): rounding.INT8} if quantize == "int4" else {}
    wide -= routers(graph)
    return {name: head.get(name, FORMATS[quantize]) for name in uses(graph) if name in wide}


def left_plain(model: PreTrainedModel, graph: Graph, quantize: str) -> dict[str, Format]:
    """The formats of the matrices that are not quantised yet."""
    return {name: f for name, f in formats(graph, quantize).items() if not isinstance(model.get_parameter(name), Coded)}


def _routers(graph: Graph) -> Iterator[MatVec]:
    """The last products before each choice of experts."""
    scoring: set[int] = set()
    for place, node in reversed(list(enumerate(graph.nodes))):
        if isinstance(node.operation, MatVec) and place in scoring:
            yield node.operation
        elif isinstance(node.operation, Top) or place in scoring:
            scoring.update(node.args)


def with_parameters(
    model: PreTrainedModel,
    make: Callable[[str, torch.Tensor], torch.Tensor],
    coded: Mapping[str, object],
    device: torch.device,
) -> PreTrainedModel:
    """A copy whose parameters are made one by one. A quantised head is no longer tied to the embedding."""
    result = twin(model, lambda parameter: parameter, lambda buffer: buffer.to(device))
    made: dict[tuple[int, bool], torch.nn.Parameter] = {}
    for name, parameter in list(result.named_parameters(remove_duplicate=False)):
        key, (path, _, own) = (id(parameter), name in coded), name.rpartition(".")
        if key not in made:
            made[key] = torch.nn.Parameter(make(name, parameter), requires_grad=False)
        setattr(result.get_submodule(path), own, made[key])
    if len(made) > len({identity for identity, _ in made}):
        result.config.tie_word_embeddings = False
    return result


def quantised_model(
    model: PreTrainedModel, graph: Graph, quantize: str, dtype: torch.dtype | None, device: torch.device
) -> PreTrainedModel:
    """`graph` is the model's own. Its weights may lie anywhere, and go to the device tensor by tensor.

    Matrices that are quantised already keep their codes.
    """
    chosen, ways = left_plain(model, graph, quantize), uses(graph)
    if not chosen and is_quantised(model):
        raise InputError(
            "This model is quantised already, and has no other matrix to quantise. "
            "Leave `quantize` out, or start from the original."
        )

    def place(parameter: torch.Tensor) -> torch.device:
        return parameter.device if parameter.is_meta else device

    packed: dict[str, Coded] = {}
    if quantize == "lossless":  # Only the values tell which matrices pay, and a head that does not must stay tied.
        weights = {name: model.get_parameter(name) for name in _in_bf16(model, chosen, dtype)}
        packed = {name: made for name, w in weights.items() if (made := lossless(w, ways[name], place(w))).pays()}
        chosen = dict.fromkeys(packed, LOSSLESS)

    def make(name: str, parameter: torch.Tensor) -> torch.Tensor:
        if name in packed:
            return packed[name]
        if name in chosen:
            wanted = dtype or parameter.dtype
            return rounding.quantised(name, parameter, chosen[name], ways[name], wanted, place(parameter))
        return parameter.detach().to(place(parameter), dtype)

    return with_parameters(model, make, chosen, device)


def _in_bf16(model: PreTrainedModel, chosen: dict[str, Format], dtype: torch.dtype | None) -> dict[str, Format]:
    """A bf16 model may keep a few matrices in fp32, such as its adapters."""
    if (dtype or model.dtype) != torch.bfloat16:
        raise InputError(
            f'quantize="lossless" packs bf16 weights, and these are {dtype or model.dtype}. '
            'Leave `quantize` out; or add dtype="bfloat16", which rounds them first.'
        )
    return {name: f for name, f in chosen.items() if (dtype or model.get_parameter(name).dtype) == torch.bfloat16}
