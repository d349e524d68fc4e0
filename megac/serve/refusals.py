"""Errors in OpenAI's form."""

import logging
from typing import Any

from megac.errors import DeviceError, InputError, MegacError
from megac.serve.worker import BusyError

log = logging.getLogger("megac")

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}


class ApiError(MegacError):
    """`param` is the path of the request's field that is at fault, and `code` is OpenAI's name for the cause."""

    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def api_error(error: Exception) -> ApiError:
    """Any error but megac's own is a bug. Its details go to the log, and not to the client."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, BusyError):
        return ApiError(str(error), status=429, code="queue_full")
    if isinstance(error, MegacError):
        status = 400 if isinstance(error, InputError) else 503 if isinstance(error, DeviceError) else 500
        return ApiError(str(error), status=status)
    log.error("megac: a request failed", exc_info=error)
    return ApiError(f"The server failed with {type(error).__name__}. Its log has the details.", status=500)
