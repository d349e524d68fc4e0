"""What is checked before a request is parsed: its key, and the size of its body."""

import asyncio
import hmac

from starlette.requests import ClientDisconnect, Request

from megac.serve.refusals import ApiError

BODY_SECONDS = 60


def check_key(request: Request, key: str | None) -> None:
    if key is None:
        return
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    if not (hmac.compare_digest(given.strip().encode("latin-1"), key.encode()) and scheme.lower() == "bearer"):
        message = "The API key is missing or wrong. Send the server's in the header `Authorization: Bearer KEY`."
        raise ApiError(message, status=401, code="invalid_api_key")


async def read_body(request: Request, most: int) -> bytes:
    """A body that is too large is refused by its stated length, or else as soon as that much has come."""
    pieces, size = [], 0
    if int(request.headers.get("content-length", 0)) > most:
        raise _too_large(most)
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for piece in request.stream():
                pieces.append(piece)
                if (size := size + len(piece)) > most:
                    raise _too_large(most)
    except TimeoutError:
        raise ApiError(f"The body did not arrive within {BODY_SECONDS} s. Send it again.", status=408) from None
    except ClientDisconnect:
        raise ApiError("The client left.", status=499) from None
    return b"".join(pieces)


def _too_large(most: int) -> ApiError:
    message = f"The body is larger than {most:,} bytes. Send less, or raise the server's --max-body-mib."
    return ApiError(message, status=413, code="request_too_large")
