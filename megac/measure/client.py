"""A small client of the server, for timing it. It imports nothing heavy, since it runs in a process of its own."""

import http.client
import json
import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from megac.errors import MegacError

Json = dict[str, Any]

_PATIENCE_SECONDS = 120


@dataclass(frozen=True)
class Client:
    url: str  # of the API's root
    model: str

    @contextmanager
    def _response(self, method: str, path: str, body: bytes | None) -> Iterator[http.client.HTTPResponse]:
        connection = http.client.HTTPConnection(urlsplit(self.url).netloc, timeout=_PATIENCE_SECONDS)
        try:
            connection.request(method, path, body, {"content-type": "application/json"})
            with connection.getresponse() as response:
                yield response
        finally:
            connection.close()

    def _route(self, body: Json) -> tuple[str, bytes]:
        path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        return path, json.dumps({"model": self.model} | body).encode()

    def post(self, path: str, body: bytes) -> tuple[int, Json]:
        with self._response("POST", path, body) as response:
            return response.status, json.load(response)

    def whole(self, body: Json) -> Json:
        return _checked(self.post(*self._route(body))[1])

    def stream(self, body: Json) -> Generator[tuple[float, Json], None, None]:
        """Each chunk's choice, with the seconds since the request was sent. Closing it drops the connection."""
        path, data = self._route(body | {"stream": True})
        start = time.perf_counter()
        with self._response("POST", path, data) as response:
            if response.status != 200:
                _checked(json.load(response))
            for line in response:
                if line.startswith(b"data: [DONE]"):
                    return
                if line.startswith(b"data: "):
                    yield time.perf_counter() - start, _checked(json.loads(line[6:]))["choices"][0]
        raise MegacError("A stream ended before its last event.")

    def metric(self, name: str) -> float | None:
        with self._response("GET", "/metrics", None) as response:
            lines = (line.split() for line in response.read().decode().splitlines())
            return next((float(words[1]) for words in lines if words[0] == name), None)


def text_of(choice: Json) -> str:
    """Of a chunk's or a whole reply's choice."""
    message = choice.get("delta") or choice.get("message") or {}
    return choice.get("text") or message.get("content") or message.get("reasoning_content") or ""


def _checked(body: Json) -> Json:
    if "error" in body:
        raise MegacError(f"The server answered: {body['error']['message']}")
    return body
