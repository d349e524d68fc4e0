"""Compile a HuggingFace causal language model into one persistent CUDA kernel.

The names below are the public interface. Every submodule is internal.
"""

from typing import TYPE_CHECKING, Any

from megac.errors import (
    DeviceError,
    FallbackWarning,
    InputError,
    MegacError,
    UnsafeScheduleError,
    UnsupportedModelError,
)

if TYPE_CHECKING:
    from megac.api import compile, last_call, warm_up

__version__ = "0.1.0"
__all__ = [
    "DeviceError",
    "FallbackWarning",
    "InputError",
    "MegacError",
    "UnsafeScheduleError",
    "UnsupportedModelError",
    "compile",
    "last_call",
    "warm_up",
]


def __getattr__(name: str) -> Any:
    if name in __all__:  # the functions are imported on first use, since torch and transformers take seconds
        from megac import api

        return getattr(api, name)
    raise AttributeError(f"module 'megac' has no attribute {name!r}")
