"""Copies of a model that leave the original as it was."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel

from megac.errors import UnsupportedModelError
from megac.models.live.patches import undecorate

Convert = Callable[[torch.Tensor], torch.Tensor]


def twin(model: PreTrainedModel, parameter: Convert, buffer: Convert) -> PreTrainedModel:
    """A model with its own modules and config, whose tensors are made from the original's. Ties are kept."""
    memo: dict[int, object] = {id(b): buffer(b) for b in model.buffers()}
    memo |= {id(p): torch.nn.Parameter(parameter(p.detach()), requires_grad=False) for p in model.parameters()}
    try:
        result = copy.deepcopy(model, memo).eval()
    except Exception as error:
        raise UnsupportedModelError(
            f"megac traces a copy of the model, and this one cannot be copied ({error}). "
            "Remove the attribute or hook that holds that object."
        ) from error
    undecorate(model, result)
    return result


def widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.is_floating_point() else tensor


def reference_of(model: PreTrainedModel) -> PreTrainedModel:
    """The same weights in fp32, with eager attention and experts.

    A layer's weights are fp32 only while it runs, so the reference takes little memory of its own.
    """
    reference = twin(model, lambda parameter: parameter, widened)
    reference.set_attn_implementation("eager")
    reference.set_experts_implementation("eager")
    lists = [module for module in reference.modules() if isinstance(module, torch.nn.ModuleList)]
    layers = max(lists, key=lambda found: sum(p.numel() for p in found.parameters()), default=torch.nn.ModuleList())
    narrow = {parameter: parameter.data for parameter in layers.parameters()}

    def convert(wide: bool, parameters: list[torch.nn.Parameter], *_: Any) -> None:
        for parameter in parameters:
            parameter.data = widened(parameter.data) if wide else narrow[parameter]

    convert(True, [parameter for parameter in reference.parameters() if parameter not in narrow])
    for layer in layers:
        layer.register_forward_pre_hook(partial(convert, True, list(layer.parameters())), prepend=True)
        layer.register_forward_hook(partial(convert, False, list(layer.parameters())))
    return reference
