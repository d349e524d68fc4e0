"""The model's tensors as the kernel reads them: checked, and copied only where they must be."""

from collections.abc import Mapping

import torch

from megac.errors import InputError
from megac.ir import block
from megac.ir.graph import Graph, Parameter
from megac.ir.ops import Product
from megac.ir.schedule import Schedule, Weight
from megac.quantise.coded import Coded, check_one_order, tensors_of
from megac.runtime.memory import room_for

Tensors = Mapping[str, torch.Tensor]


def check_tensor(
    name: str, tensor: torch.Tensor | None, known: Parameter | Weight, device: torch.device, transposed: bool = False
) -> None:
    """It must be as it was compiled. One that is read `transposed` may be stored so."""
    if tensor is None or (tensor.shape, tensor.dtype, tensor.device) != (
        known.shape,
        getattr(torch, known.dtype),
        device,
    ):
        now = "gone" if tensor is None else f"{tuple(tensor.shape)}, {tensor.dtype}, on {tensor.device}"
        raise InputError(
            f"{name} was compiled as {known.shape}, {known.dtype}, on {device}, and is now {now}. "
            "Compile the model again."
        )
    coded = isinstance(tensor, Coded)
    if getattr(tensor, "format", None) != known.format or (
        coded and {p.device for p in tensors_of(tensor)} != {device}
    ):
        raise InputError(f"{name} is not quantised as it was when it was compiled. Compile the model again.")
    if device.type == "cuda" and any(
        t.data_ptr() % block.ROW_ALIGNMENT or not (t.is_contiguous() or (transposed and t.mT.is_contiguous()))
        for t in tensors_of(tensor)
    ):
        raise InputError(
            f"{name} is not contiguous and aligned to {block.ROW_ALIGNMENT} bytes. "
            "Replace its data with `.clone(memory_format=torch.contiguous_format)`."
        )


def bound_weights(schedule: Schedule, weights: Tensors, device: torch.device) -> dict[str, list[torch.Tensor]]:
    """The tensors of each of the schedule's weights, pass by pass."""
    for weight in schedule.weights:
        for name in weight.tensors:
            check_tensor(name, weights.get(name), weight, device)
    bound = {weight.name: [weights[name] for name in weight.tensors] for weight in schedule.weights}
    for op in (op for _, op in schedule.ops() if isinstance(op, Product) and len(set(op.matrices)) == 2):
        for pair in zip(*(bound[name] for name in op.matrices), strict=False):
            first, last = (getattr(matrix, "order", None) for matrix in pair)
            check_one_order(first, last, f"The two matrices of {op.label}")
    return bound


@torch.inference_mode(False)  # they outlive the call
def copy_weights(graph: Graph, weights: Tensors) -> dict[str, torch.Tensor]:
    """The matrices that the kernel cannot read where they lie, or the views of those that `transposed_views` has."""
    copies = transposed_views(graph, weights)
    for name, copy in graph.copies.items():
        if name not in copies:
            matrix, shape = weights[copy.tensor].detach(), graph.parameters[name].shape
            if copy.part:
                matrix = matrix.unflatten(0, (copy.part[0], -1))[:, slice(*copy.part[1:])]
            matrix = matrix.mT if copy.transposed else matrix
            with room_for(f"a copy of {copy.tensor}", matrix.nbytes, matrix.device, "Free some."):
                copies[name] = matrix.new_zeros(shape)
            copies[name].view(*matrix.shape[:-2], -1, shape[-1])[..., : matrix.shape[-2], : matrix.shape[-1]] = matrix
    return copies


def transposed_views(graph: Graph, weights: Tensors) -> dict[str, torch.Tensor]:
    """The copies that need no memory, since the model's own tensor is a transposed view of what they hold."""
    flipped = {
        name: weights[c.tensor].mT
        for name, c in graph.copies.items()
        if c.transposed and not isinstance(weights.get(c.tensor), Coded | None)
    }
    return {
        name: t.detach() for name, t in flipped.items() if t.is_contiguous() and t.shape == graph.parameters[name].shape
    }


def stored_forms(graph: Graph, weights: Tensors) -> dict[str, torch.Tensor]:
    """The quantised matrices as the graph knows them. Nothing is copied."""
    return {name: matrix.stored() for name in graph.parameters if isinstance(matrix := weights.get(name), Coded)}


def packed_name(tensor: str) -> str:
    return f"{tensor}:packed"


@torch.inference_mode(False)
def pack_weights(schedule: Schedule, weights: Tensors) -> dict[str, torch.Tensor]:
    """Those of the schedule's packed copies that `weights` lacks, as [units, strips, rows, columns]."""
    copies = {}
    for name in (name for weight in schedule.weights if weight.packed for name in weight.tensors):
        if packed_name(name) not in weights:
            matrix = weights[name].detach()
            units = matrix.unflatten(1, (-1, block.STRIP_BYTES // matrix.element_size())).unflatten(
                0, (-1, block.UNIT_ROWS)
            )
            with room_for(f"a packed copy of {name}", matrix.nbytes, matrix.device, "Free some, or do not pack."):
                copies[packed_name(name)] = units.transpose(1, 2).clone(memory_format=torch.contiguous_format)
    return copies
