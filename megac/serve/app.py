"""The routes."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from megac.serve import guards
from megac.serve.forms import ChatForm, Form, Json, TextForm
from megac.serve.mailbox import Mailbox
from megac.serve.metrics import Metrics
from megac.serve.orders import Plan, Planner
from megac.serve.prompts import images_of
from megac.serve.protocol import Asked, Chat, Completion, parse
from megac.serve.refusals import ApiError, api_error
from megac.serve.replies import Reply, error_response, json_response
from megac.serve.worker import Worker

_SMALL_BODY = 4096  # bytes. Such a body is parsed and tokenised in about a millisecond, so the loop does that itself.
_MOST_PLANNING = 64  # requests that wait for a thread, each with its body in memory


class Service:
    """It is made on the event loop, and all its methods but `_plan` run there."""

    def __init__(
        self, worker: Worker, planner: Planner, threads: Executor, name: str, api_key: str | None, max_body: int
    ) -> None:
        self._worker, self._planner, self._threads = worker, planner, threads
        self._name, self._api_key, self._max_body = name, api_key, max_body
        self._mailbox, self._metrics, self._started = Mailbox(), Metrics(worker), int(time.time())
        self._planning = 0
        self.open = 0  # requests for a completion that have not been answered in full
        self.draining = False

    def app(self) -> FastAPI:
        handlers: dict[Any, Any] = {HTTPException: _no_route, ApiError: _refused}
        app = FastAPI(openapi_url=None, redirect_slashes=False, exception_handlers=handlers)
        for path, kind, form in (("/v1/chat/completions", Chat, ChatForm), ("/v1/completions", Completion, TextForm)):
            app.router.add_route(path, _Asgi(partial(self._complete, kind, form)), ["POST"])  # type: ignore[arg-type]
        app.router.add_route("/v1/models", self._models, ["GET"])
        app.router.add_route("/v1/models/{name:path}", self._models, ["GET"])
        app.router.add_route("/health", self._health, ["GET"])
        app.router.add_route("/metrics", self._report, ["GET"])
        return app

    async def _complete(self, kind: type[Asked], form: type[Form], scope: Scope, receive: Receive, send: Send) -> None:
        arrived, request = time.perf_counter(), Request(scope, receive)
        self.open += 1
        try:
            try:
                guards.check_key(request, self._api_key)
                self._check_ready()
                plan = await self._planned(kind, await guards.read_body(request, self._max_body))
                reply = Reply(plan, form(self._name, self._planner.token_bytes), self._worker, self._mailbox, arrived)
            except Exception as error:
                refusal = api_error(error)
                status = refusal.status
                await error_response(refusal)(scope, receive, send)
            else:
                status = await reply.send(scope, receive, send)
                reply.record(self._metrics)
            self._metrics.requests.labels(status).inc()
        except asyncio.CancelledError:
            pass  # At shutdown uvicorn cancels the requests of clients that have stalled, and would log a traceback.
        finally:
            self.open -= 1

    async def _planned(self, kind: type[Asked], body: bytes) -> Plan:
        asked = parse(kind, body) if len(body) <= _SMALL_BODY else None
        if asked and _is_quick(asked):
            return self._plan(asked)
        if self._planning >= _MOST_PLANNING:
            message = f"{_MOST_PLANNING} requests are waiting to be tokenised. Try again shortly."
            raise ApiError(message, status=429, code="queue_full")
        self._planning += 1
        try:
            return await asyncio.wrap_future(self._threads.submit(lambda: self._plan(asked or parse(kind, body))))
        finally:
            self._planning -= 1

    def _plan(self, asked: Asked) -> Plan:
        self._check_name(asked.model)
        return self._planner.plan(asked)

    async def _models(self, request: Request) -> Response:
        guards.check_key(request, self._api_key)
        self._check_name(name := request.path_params.get("name"))
        model: Json = {"id": self._name, "object": "model", "created": self._started, "owned_by": "megac"}
        model["max_model_len"] = self._planner.context  # Clients that look for the context know it by vLLM's name.
        return json_response(model if name else {"object": "list", "data": [model]})

    async def _health(self, _: Request) -> Response:
        self._check_ready()
        return json_response({"status": "ok"})

    async def _report(self, request: Request) -> Response:
        guards.check_key(request, self._api_key)
        return Response(generate_latest(self._metrics.registry), headers={"content-type": CONTENT_TYPE_LATEST})

    def _check_ready(self) -> None:
        if self.draining:
            raise ApiError("The server is shutting down. Try another.", status=503, code="draining")
        if not self._worker.ready.is_set():
            raise ApiError("The server is warming up. Try again shortly.", status=503, code="warming_up")

    def _check_name(self, name: str | None) -> None:
        if name and name != self._name:
            message = f"There is no model {name!r:.100} here. This server has only {self._name!r}."
            raise ApiError(message, "model", 404, "model_not_found")


class _Asgi:
    """Starlette gives a function the request, and any other callable the connection, which a reply must watch."""

    def __init__(self, handle: Callable[[Scope, Receive, Send], Awaitable[None]]) -> None:
        self._handle = handle

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        return self._handle(scope, receive, send)


def _is_quick(asked: Asked) -> bool:
    """A few bytes may stand for a large image, a grammar that is slow to compile, or many choices."""
    if isinstance(asked, Chat):
        slow = bool(asked.tools or images_of(asked))
    else:
        slow = isinstance(asked, Completion) and len(asked.prompt) > 1
    return not slow and asked.n == 1 and asked.response_format.type == "text"


async def _refused(_: Request, error: Any) -> Response:
    return error_response(error)


async def _no_route(request: Request, error: Any) -> Response:
    routes = "POST /v1/chat/completions and /v1/completions, and GET /v1/models, /health and /metrics"
    message = f"There is no {request.method} {request.scope['path']:.100}. The routes are {routes}."
    refusal = ApiError(message, status=error.status_code, code="unknown_url")
    return json_response(refusal.body(), refusal.status, error.headers)
