"""What stands in a model for a weight of which its rank holds only a share."""

from typing import Any, Self

import torch

from megac.errors import InputError

_REFUSAL = (
    "This model is spread over several ranks, and each holds only its share of the weights. So it can generate(), and "
    "cannot be run in another way, changed, copied or saved. Do that with the original."
)


class Absent(torch.Tensor):
    """It has a shape, a dtype and a device. Any use of its values is an error."""

    def __new__(cls, like: torch.Tensor, device: torch.device) -> Self:
        with torch.inference_mode(False):
            made = torch.Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=device)
        vars(made)["format"] = "absent"  # by which a Snapshot tells it from a tensor that has taken its place
        return made

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Absent(shape={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data" and value is not self:
            raise InputError(_REFUSAL)
        super().__setattr__(name, value)

    def __reduce_ex__(self, *_: object) -> Any:
        raise InputError(_REFUSAL)

    __deepcopy__ = untyped_storage = __reduce_ex__
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, _: Any, args: tuple = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            return cls(args[0], args[0].device)
        raise InputError(_REFUSAL)


def is_spread(model: torch.nn.Module) -> bool:
    return any(isinstance(parameter, Absent) for parameter in model.parameters())
