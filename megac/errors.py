"""The errors that megac raises. Each message names the thing, the cause and the way out."""


class MegacError(Exception):
    """The base of every error that megac raises."""


class UnsupportedModelError(MegacError):
    """The model does something that megac cannot compile correctly."""


class UnsafeScheduleError(MegacError):
    """The validator refused a schedule."""


class InputError(MegacError, ValueError):
    """A model name, file, prompt or option is wrong or not supported."""


class DeviceError(MegacError, RuntimeError):
    """The GPU or its toolchain is missing, too small, or failed."""
