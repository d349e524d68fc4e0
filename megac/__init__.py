"""Compile a HuggingFace causal language model into one persistent CUDA kernel.

The names below are the public interface. Every submodule is internal.
"""

from typing import TYPE_CHECKING, Any

from megac.errors import DeviceError, InputError, MegacError, UnsafeScheduleError, UnsupportedModelError

if TYPE_CHECKING:
    from megac.api import compile

__version__ = "0.1.0"
__all__ = ["DeviceError", "InputError", "MegacError", "UnsafeScheduleError", "UnsupportedModelError", "compile"]


def __getattr__(name: str) -> Any:
    if name == "compile":  # imported on first use, since torch and transformers take seconds
        from megac.api import compile

        return compile
    raise AttributeError(f"module 'megac' has no attribute {name!r}")
