"""Stand-ins, in a trace, for functions of transformers that have no hook.

Most are those behind which it puts the fused kernels of recurrent layers. Each makes one opaque op, as the attention
hook does. They replace the forms for a whole sequence, so a trace needs no cache, and a token's logits are those of a
forward of the whole sequence.
"""

from inspect import getclosurevars
from math import inf
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from transformers.activations import ACT2FN
from transformers.masking_utils import create_masks_for_generate

from megac.errors import UnsupportedModelError
from megac.models.live.patches import is_stock
from megac.models.trace.hooks import op_that_made
from megac.models.trace.rules import op_name


@torch.library.custom_op("megac::conv", mutates_args=())
def conv(x: torch.Tensor, taps: torch.Tensor) -> torch.Tensor:
    """Of [batch, length, channels] and [channels, taps]."""
    raise NotImplementedError("megac::conv exists only in traces")


conv.register_fake(lambda x, _: x.new_empty(x.shape))


@torch.library.custom_op("megac::delta", mutates_args=())
def delta(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, decay: torch.Tensor, rate: torch.Tensor, corrects: bool
) -> torch.Tensor:
    """As `Delta` in megac/ir/graph.py. Each is [batch, length, heads or groups], and a vector has a size too."""
    raise NotImplementedError("megac::delta exists only in traces")


delta.register_fake(lambda query, key, value, *_: value.new_empty(value.shape))


def _convolution(
    hidden_states: torch.Tensor,
    weight: torch.Tensor,
    bias: Any = None,
    activation: str | None = None,
    dilation: int = 1,
    **_: Any,
) -> torch.Tensor:
    if dilation != 1:
        raise UnsupportedModelError("This model has a dilated convolution. Run it with transformers instead.")
    y = conv(hidden_states.mT, weight) if weight.shape[1] > 1 else hidden_states.mT * weight[:, 0]
    y = y if bias is None else y + bias
    return (y if activation is None else ACT2FN[activation](y)).mT


def _gated_delta_rule(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    if use_qk_l2norm_in_kernel:
        query, key = (x * ((x * x).sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (query, key))
    return delta(query * query.shape[-1] ** -0.5, key, value, g, beta, True), None


def _state_space(
    hidden_states: torch.Tensor,
    dt: torch.Tensor,
    A: torch.Tensor,
    B: torch.Tensor,
    C: torch.Tensor,
    D: torch.Tensor | None = None,
    dt_bias: torch.Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, inf),
    **_: Any,
) -> torch.Tensor:
    dt = dt if dt_bias is None else dt + dt_bias
    dt = dt.relu() + (-dt.abs()).exp().log1p() if dt_softplus else dt  # a small dt keeps all its digits
    y = delta(C, B, hidden_states, (dt := dt.clamp(*dt_limit)) * A, dt, False)
    return y if D is None else y + hidden_states * D[..., None]


def _masks(*args: Any, block_sequence_ids: torch.Tensor | None = None, **kwargs: Any) -> Any:
    """The tokens of one image attend to one another. Where all are marked as text, by -1, the marks change nothing."""
    made_by = op_that_made(block_sequence_ids)
    if not (made_by and op_name(made_by) == "full" and made_by.args[1] == -1):
        kwargs["block_sequence_ids"] = block_sequence_ids
    return create_masks_for_generate(*args, **kwargs)


STAND_INS = {
    "create_masks_for_generate": _masks,
    "causal_conv1d_fn": _convolution,
    "torch_chunk_gated_delta_rule": _gated_delta_rule,
    "mamba2_chunk_scan": _state_space,
    "apply_mask_to_padding_states": lambda hidden_states, _: hidden_states,  # megac never runs padding
}
_HELPERS = "causal_conv1d_forward", "mamba2_scan_forward"  # through which later releases of transformers call those


def install(shell: torch.nn.Module) -> None:
    """The shell's modules get forwards that see the stand-ins. transformers' own globals stay as they are."""
    for module in shell.modules():
        if "forward" not in vars(module) and (forward := _with_stand_ins(type(module).forward)):
            module.forward = MethodType(forward, module)


def _with_stand_ins(function: Any) -> FunctionType | None:
    """A copy of the function, and of the decorators around it; or None if it calls none of those."""
    if not isinstance(function, FunctionType):
        return None
    names, cells = function.__globals__, function.__closure__
    if inner := getattr(function, "__wrapped__", None):
        if not (changed := _with_stand_ins(inner)):
            return None
        cells = tuple(CellType(changed) if cell.cell_contents is inner else cell for cell in cells or ())
    elif called := {name: own for name in function.__code__.co_names if (own := _stand_in(name, names.get(name)))}:
        names = names | called
    else:
        return None
    copy = FunctionType(function.__code__, names, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__, copy.__module__ = function.__kwdefaults__, function.__module__
    return copy


def _stand_in(name: str, function: Any) -> Any:
    if name in _HELPERS and isinstance(function, torch.nn.Module):  # the kernels package wraps it in one
        function = getclosurevars(type(function).forward).nonlocals.get("func")
    if function is None or (name not in STAND_INS and name not in _HELPERS) or not is_stock(function):
        return None
    return STAND_INS.get(name) or _with_stand_ins(function)
