"""A request from its submission to its last byte. All of this runs on the event loop."""

import asyncio
import time
from functools import partial
from typing import Any

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from megac.serve.forms import Choice, Form, Json
from megac.serve.mailbox import Mailbox
from megac.serve.metrics import Metrics
from megac.serve.orders import Plan
from megac.serve.refusals import ApiError, api_error
from megac.serve.worker import Token, Worker

MOST_UNREAD = 4 << 20  # bytes of a stream that wait for its client, beyond what the socket holds
MOST_LOGPROBS = 1 << 17  # that a whole reply holds, the top ones included
_CLIENT_LEFT = 499  # nginx's status for that. It is only counted.
_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


def json_response(body: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(to_json(body), status, headers, "application/json")


def error_response(error: ApiError) -> Response:
    return json_response(error.body(), error.status, {"retry-after": "1"} if error.status in (429, 503) else None)


class Reply:
    """Tokens are read as they come, whether or not the client reads, so the worker never waits for a client."""

    def __init__(self, plan: Plan, form: Form, worker: Worker, mailbox: Mailbox, arrived: float) -> None:
        """This submits the orders. `send` must follow, since it is what cancels them."""
        self._plan, self._form, self._arrived = plan, form, arrived
        scored = plan.orders[0].rules.top_logprobs is not None
        self._choices = [Choice(k, reader, scored=[] if scored else None) for k, reader in enumerate(plan.readers)]
        self._unfinished = len(self._choices)
        self._error: ApiError | None = None
        self._first = self._last = 0.0  # when tokens came
        self._news = asyncio.Event()
        self._logprobs = 0
        self._unsent = bytearray()
        self._chunk = form.head | {"object": form.chunk_object}
        if plan.asked.stream_options.include_usage:
            self._chunk["usage"] = None
        self._tickets = worker.submit(plan.orders, partial(mailbox.post, self._take))

    async def send(self, scope: Scope, receive: Receive, send: Send) -> int:
        """Returns the status to count, which for a stream that failed is not the one that was sent."""
        watcher = asyncio.create_task(self._watch(receive))
        try:
            await (self._stream(send) if self._plan.asked.stream else self._whole(scope, receive, send))
        finally:
            watcher.cancel()
            self._fail(ApiError("The reply was abandoned.", status=_CLIENT_LEFT))
        return self._error.status if self._error else 200

    def record(self, metrics: Metrics) -> None:
        if not self._first:
            return
        usage, steps = self._usage(), max(choice.tokens for choice in self._choices) - 1
        metrics.prompt_tokens.inc(usage["prompt_tokens"])
        metrics.cached_tokens.inc(usage["prompt_tokens_details"]["cached_tokens"])
        metrics.completion_tokens.inc(usage["completion_tokens"])
        metrics.first_token.observe(self._first - self._arrived)
        if steps:
            metrics.between_tokens.observe((self._last - self._first) / steps)

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._fail(ApiError("The client left.", status=_CLIENT_LEFT))

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._news.wait()
        if self._error:
            response = error_response(self._error)
        else:
            form = self._form
            choices = [form.whole(choice) for choice in self._choices]
            response = json_response(
                form.head | {"object": form.whole_object, "choices": choices, "usage": self._usage()}
            )
        await response(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        while True:
            await self._news.wait()
            self._news.clear()
            if not self._unfinished:
                break
            body = bytes(self._unsent)
            self._unsent.clear()
            await send({"type": "http.response.body", "body": body, "more_body": True})
        if self._error:
            self._unsent += _event(self._error.body())
        elif self._plan.asked.stream_options.include_usage:
            self._unsent += _event(self._chunk | {"choices": [], "usage": self._usage()})
        await send({"type": "http.response.body", "body": bytes(self._unsent) + b"data: [DONE]\n\n"})

    def _take(self, index: int, event: Token | Exception) -> None:
        choice = self._choices[index]
        if choice.finish or self._error:  # The worker runs on for a little after a ticket is cancelled.
            return
        if isinstance(event, Exception):
            self._fail(api_error(event))
            return
        try:
            self._read(choice, event)
            if self._plan.asked.stream:
                self._queue(choice)
            elif self._logprobs > MOST_LOGPROBS:
                raise ApiError(f"A whole reply holds at most {MOST_LOGPROBS:,} logprobs. Stream it.", "logprobs")
        except Exception as error:
            self._fail(api_error(error))
            return
        if choice.finish:
            self._unfinished -= 1
            if not self._unfinished:
                self._news.set()

    def _read(self, choice: Choice, token: Token) -> None:
        self._last = time.perf_counter()
        self._first = self._first or self._last
        choice.tokens, choice.cached, reader = choice.tokens + 1, token.cached, choice.reader
        choice.deltas += reader.feed(token.id, ends=token.finish == "stop")
        if choice.scored is not None and token.logprobs and token.finish != "stop":
            choice.scored.append(token)
            self._logprobs += 1 + len(token.logprobs.top)
        if token.finish or reader.stopped:
            self._tickets[choice.index].cancel()
            choice.deltas += reader.end()
            cut = token.finish == "length" and not reader.stopped
            choice.finish = "length" if cut else "tool_calls" if reader.calls else "stop"

    def _queue(self, choice: Choice) -> None:
        if len(self._unsent) > MOST_UNREAD:
            raise ApiError(f"The client fell {MOST_UNREAD >> 20} MiB behind the stream. Read it sooner.", status=408)
        for chunk in self._form.chunks(choice):
            self._chunk["choices"] = (chunk,)
            self._unsent += _event(self._chunk)
            self._news.set()

    def _fail(self, error: ApiError) -> None:
        """End every choice. A reply that has ended stays as it is."""
        if self._unfinished:
            self._unfinished, self._error = 0, error
            for ticket in self._tickets:
                ticket.cancel()
            self._news.set()

    def _usage(self) -> dict[str, Any]:
        """A prompt counts once, however many choices it has, and is as cached as it was for the first to run."""
        n = self._plan.asked.n
        prompt = sum(len(order.prompt) for order in self._plan.orders[::n])
        cached = sum(min(c.cached for c in self._choices[k : k + n]) for k in range(0, len(self._choices), n))
        made = sum(choice.tokens for choice in self._choices)
        counts = {"prompt_tokens": prompt, "completion_tokens": made, "total_tokens": prompt + made}
        return counts | {"prompt_tokens_details": {"cached_tokens": cached}}


def _event(body: Json) -> bytes:
    return b"data: %b\n\n" % to_json(body)
