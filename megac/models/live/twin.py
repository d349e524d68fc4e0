"""Copies of a model that leave the original as it was."""

import copy
from collections.abc import Callable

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
