"""The errors that megac raises. Each message names the thing, the cause and the way out."""


class MegacError(Exception):
    """The base of every error that megac raises."""


class UnsupportedModelError(MegacError):
    """The model does something that megac cannot compile correctly."""


class UnsafeScheduleError(MegacError):
    """The validator refused a schedule."""


class InputError(MegacError, ValueError):
    """A model name, file, prompt or option is wrong or not supported."""


class FallbackWarning(UserWarning):
    """The kernel cannot serve a call, so transformers runs it. A warnings filter can make that an error."""


class SamplingError(MegacError, RuntimeError):
    """The logits give no distribution. transformers raises a RuntimeError for that."""

    def __str__(self) -> str:
        return (
            "No token can be sampled: the logits hold NaN or infinity, or every token is ruled out. "
            "Check the weights and the processors. A model that overflows in float16 may run in bfloat16."
        )


class DeviceError(MegacError, RuntimeError):
    """The GPU or its toolchain is missing, too small, or failed."""
