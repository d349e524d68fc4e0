"""A quantised model's shape with random codes, which never exists unquantised."""

import torch
from transformers import PreTrainedModel

from megac.ir.graph import Format
from megac.models.load.forecast import forecast
from megac.models.load.methods.base import Method
from megac.models.load.quantised import inputs_of, uses, with_parameters
from megac.models.trace import trace
from megac.quantise.coded import MXFP4, Coded

_DEVIATION = 0.02  # of the weights, as in transformers' initial ones
_MXFP4_SCALES = (119, 121)  # Random e2m1 codes have a deviation of 2.9, which these exponents bring to 0.018.
_FP8_DEVIATION = 64.0


def random_model(shell: PreTrainedModel, method: Method, device: torch.device) -> PreTrainedModel:
    """It draws from torch's generator for the device, which the caller seeds."""
    graph = trace(shell).graph
    schemes, ways, inputs = forecast(shell, graph, method), uses(graph), inputs_of(graph)

    # transformers initialises the other parameters, while those that will have codes are still on the meta device.
    def blank(name: str, like: torch.Tensor) -> torch.Tensor:
        return like if name in schemes else torch.zeros_like(like, device=device)

    model = with_parameters(shell, blank, schemes, device)
    for module in model.modules():
        vars(module).pop("_is_hf_initialized", None)
    with device:
        model.initialize_weights()

    # A calibration gives one order to all the matrices that share an input, and to each expert its own.
    orders: dict[int, torch.Tensor] = {}

    def make(name: str, like: torch.Tensor) -> torch.Tensor:
        if not (scheme := schemes.get(name)):
            return like
        coded = Coded.empty(scheme.format, ways[name], tuple(like.shape), like.dtype, device)
        rows, columns = like.shape[:-3:-1] if ways[name].transposed else like.shape[-2:]
        for expert in range(len(like) if like.dim() == 3 else 1):
            if scheme.format.ordered:
                order = torch.randperm(columns, device=device)
                order = order if like.dim() == 3 else orders.setdefault(inputs[name], order)
                coded.sort_by(order // scheme.columns, expert)
            coded.write(expert, 0, *_fields(scheme.format, rows, columns, device))
        return coded

    return with_parameters(model, make, schemes, device)


def _fields(
    format: Format, rows: int, columns: int, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """The weights have a mean of 0. With any other, every output would follow the sum of the inputs."""

    def between(low: int, stop: int, *shape: int) -> torch.Tensor:
        return torch.randint(low, stop, shape, dtype=torch.uint8, device=device)

    groups, levels = -(-columns // (format.group or columns)), 256 if format.depth == 1 else 16
    if format == MXFP4:
        return between(0, levels, rows, columns), between(*_MXFP4_SCALES, rows, groups), None
    if format.codes == "fp8":
        numbers = torch.randn(rows, columns, device=device).clamp_(-6, 6).mul_(_FP8_DEVIATION)
        codes, deviation = numbers.to(torch.float8_e4m3fn).view(torch.uint8), _FP8_DEVIATION
    else:
        codes, deviation = between(0 if format.zeros else 1, levels, rows, columns), levels / 12**0.5
    scales = torch.empty(rows, groups, device=device).uniform_(0.75, 1.25).mul_(_DEVIATION / deviation).bfloat16()
    return codes, scales, between(levels // 2 - 1, levels // 2 + 1, rows, groups) if format.zeros else None
