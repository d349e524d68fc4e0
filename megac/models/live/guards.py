"""Two of the guards that torch.compile is built on. They are private to torch, so they are tried before use."""

from contextlib import suppress
from typing import Any

import torch

_GUARDS: Any = getattr(torch._C._dynamo, "guards", None)

# A number that changes with any write to a dict, and that no other dict has.
dict_version: Any = getattr(_GUARDS, "dict_version", None)


def tensor_guard(tensors: list[torch.Tensor]) -> Any:
    """Its `check(*tensors)` compares types, shapes, strides, dtypes and devices. It keeps no tensor.

    The tensors must be strided and distinct. The check also fails under another autocast or inference mode.
    """
    return _GUARDS.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)


def _work() -> bool:
    """Python 3.13.0, for one, does not report a write to an object's attribute."""
    with suppress(AttributeError, TypeError, RuntimeError):
        module, tensor = torch.nn.Module(), torch.empty(1, device="cpu")
        versions = {dict_version(vars(module))}
        for value in (1, 2):
            module.setting = value  # type: ignore[assignment]
            versions.add(dict_version(vars(module)))
        del module.setting
        versions.add(dict_version(vars(module)))
        guard = tensor_guard([tensor])
        return len(versions) == 4 and guard.check(tensor) and not guard.check(tensor.new_empty(2))
    return False


USABLE = _work()
