"""Servers for tests, on a thread or as a process. Each binds a free port of 127.0.0.1."""

import json
import re
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace
from unittest import mock

import pytest

for package in ("fastapi", "uvicorn", "llguidance", "prometheus_client", "PIL", "openai", "httpx"):
    pytest.importorskip(package)

import httpx  # noqa: E402
import openai  # noqa: E402
import torch  # noqa: E402
from transformers import AutoTokenizer, GenerationConfig  # noqa: E402

from megac.errors import DeviceError  # noqa: E402
from megac.serve import server, sockets  # noqa: E402
from megac.serve.worker import Token  # noqa: E402
from tests import real  # noqa: E402
from tests.waiting import until  # noqa: E402

NAME = "tiny"
HELLO = [{"role": "user", "content": "Hello"}]


@cache
def smollm2_tokenizer():
    return AutoTokenizer.from_pretrained(real.smollm2_cut())


class Client:
    def __init__(self, url, key=None):
        self.url, self.port = url, httpx.URL(url).port
        self.http = httpx.Client(base_url=url.removesuffix("/v1"), trust_env=False, timeout=120)
        own = openai.DefaultHttpxClient(trust_env=False)
        self.openai = openai.OpenAI(base_url=url, api_key=key or "none", max_retries=0, http_client=own)

    def chat(self, messages=HELLO, **options):
        return self.openai.chat.completions.create(model=NAME, messages=messages, **options)

    def complete(self, prompt, **options):
        return self.openai.completions.create(model=NAME, prompt=prompt, **options)

    def post(self, **fields):
        route = "/v1/completions" if "prompt" in fields else "/v1/chat/completions"
        return self.http.post(route, json=({} if "prompt" in fields else {"messages": HELLO}) | fields)

    def sent(self, **fields):
        """A socket on which a request has been sent, and nothing has been read."""
        body = json.dumps({"messages": HELLO} | fields).encode()
        connection = socket.create_connection(("127.0.0.1", self.port))
        head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: test\r\nContent-Length: {len(body)}\r\n\r\n"
        connection.sendall(head.encode() + body)
        return connection

    def metric(self, name):
        found = re.search(rf"^{re.escape(name)} (.*)$", self.http.get("/metrics").text, re.MULTILINE)
        return float(found[1]) if found else 0.0


@contextmanager
def on_a_thread(model, tokenizer, warm=True, **options):
    """The client also has `stop`, the event that drains the server, and `ended`, the future of `serve`."""
    listener, stop, ready = sockets.listen("127.0.0.1", 0), threading.Event(), threading.Event()
    client = Client(sockets.url_of(listener), options.get("api_key"))
    with ThreadPoolExecutor(1) as thread:
        ended = thread.submit(server.serve, model, tokenizer, NAME, listener, stop=stop, on_ready=ready.set, **options)
        client.stop, client.ended = stop, ended
        try:
            until(lambda: not warm or ready.is_set() or (ended.done() and ended.result()), 300)
            yield client
        finally:
            stop.set()


@contextmanager
def as_a_process(model, *flags, env=None):
    """The client also has the `process`, and the `notices` that it printed until it was ready."""
    command = [sys.executable, "-m", "megac", "serve", str(model), "--port", "0", "--name", NAME, *map(str, flags)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, cwd=real.ROOT, env=env) as process:
        try:
            notices = ""
            while not (line := process.stderr.readline()).startswith("serving"):
                assert line, notices
                notices += line
            client = Client(line.split()[-1], (env or {}).get("MEGAC_API_KEY"))
            client.process, client.notices = process, notices
            yield client
        finally:
            process.kill()


class Puppet:
    """A worker that says `script` to every order at once. With no script, a test gives the orders their tokens."""

    vocabulary, context, running, waiting = 49152, 512, 0, 0
    device = torch.device("cpu")

    def __init__(self):
        self.ready, self._stopped = threading.Event(), threading.Event()
        self.script, self.tickets, self.refusal, self.fault = None, [], None, None

    def says(self, text):
        tokenizer = smollm2_tokenizer()
        self.script = [*tokenizer.encode(text), tokenizer.eos_token_id]

    def run(self):
        self._stopped.wait()
        for ticket in self.tickets:
            ticket.give(self.fault or DeviceError("The worker has stopped."))
        if self.fault:
            raise self.fault

    def stop(self):
        self._stopped.set()

    def submit(self, orders, deliver):
        if self.refusal:
            raise self.refusal
        tickets = [_Ticket(order, index, deliver) for index, order in enumerate(orders)]
        self.tickets += tickets
        for ticket in tickets:
            tokens = (self.script or [])[: ticket.order.rules.new_tokens]
            for count, token in enumerate(tokens, 1):
                finish = "stop" if token in ticket.order.rules.stops else "length" if count == len(tokens) else None
                ticket.give(Token(token, finish, 0, None))
        return tickets


class _Ticket:
    def __init__(self, order, index, deliver):
        self.order, self.cancelled, self.give = order, False, lambda event: deliver(index, event)

    def cancel(self):
        self.cancelled = True


@contextmanager
def with_a_puppet(tokenizer=None, config=None, warm=True, **options):
    """The client also has the `worker`."""
    worker, model = Puppet(), SimpleNamespace(generation_config=GenerationConfig(**config or {}))
    if warm:
        worker.ready.set()
    with (
        mock.patch.object(server, "Worker", lambda *_: worker),
        on_a_thread(model, tokenizer or smollm2_tokenizer(), warm, **options) as client,
    ):
        client.worker = worker
        yield client
