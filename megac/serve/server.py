"""A server's life: it warms up, serves, and then drains or fails."""

import asyncio
import gc
import socket
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import FrameType
from typing import Any

import uvicorn

from megac.compiler.options import UNLIMITED_CONTEXT, prompt_limit
from megac.serve.app import Service
from megac.serve.orders import Planner
from megac.serve.worker import Worker

DRAIN_SECONDS = 25  # With the next, it is less than the 30 s that Kubernetes allows between SIGTERM and SIGKILL.
_FLUSH_SECONDS = 2  # for the errors of the requests that were cut off to reach their clients
# Clients keep an idle connection for 5 s and proxies for 60. One that the server closes first may lose a request.
_KEEP_ALIVE_SECONDS = 75
# By default a thread that renders a long prompt keeps the GIL for 5 ms, which is several steps, from the worker.
_SWITCH_SECONDS = 2e-4


def serve(
    model: Any,
    tokenizer: Any,
    name: str,
    listener: socket.socket,
    *,
    processor: Any = None,
    api_key: str | None = None,
    max_queue: int = 256,
    max_body: int = 16 << 20,
    stop: threading.Event | None = None,
    on_ready: Callable[[], None] = lambda: None,
) -> None:
    """Serve until `stop` is set or, on the main thread, until SIGTERM or SIGINT; then drain, and close the listener.

    After a fault of the GPU it fails the open requests, and raises that fault.

    Args:
        model: What `megac.compile(..., frozen=True)` returned.
        name: What requests give as `model`.
        listener: What `sockets.listen` returned.
        processor: The model's own, if it is to take images.
        on_ready: Called once the model is warm, on the event loop.
    """
    worker = Worker(model, max_queue)
    trained = prompt_limit(model.config) if worker.context == UNLIMITED_CONTEXT else None
    planner = Planner(model.generation_config, tokenizer, processor, worker.vocabulary, trained or worker.context)

    async def run() -> None:
        service = Service(worker, planner, planning, name, api_key, max_body)
        await _Server(service, worker, running.done, stop or threading.Event(), on_ready).serve([listener])

    interval = sys.getswitchinterval()
    with listener, ThreadPoolExecutor(1, "megac-worker") as working, ThreadPoolExecutor(2, "megac-plan") as planning:
        running = working.submit(worker.run)
        try:
            asyncio.run(run())
        finally:
            worker.stop()
            gc.unfreeze()
            sys.setswitchinterval(interval)
    running.result()


class _Server(uvicorn.Server):
    """uvicorn would close the port as it drains, so /health could not say so, and would then die of the signal."""

    def __init__(
        self,
        service: Service,
        worker: Worker,
        ended: Callable[[], bool],
        stop: threading.Event,
        on_ready: Callable[[], None],
    ) -> None:
        config = uvicorn.Config(
            service.app(),
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_FLUSH_SECONDS,
        )
        super().__init__(config)
        self._service, self._worker, self._ended, self._stop, self._on_ready = service, worker, ended, stop, on_ready
        self._warm, self._deadline = False, float("inf")

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if self._stop.is_set():  # A second signal ends the wait.
            self._deadline = 0
        self._stop.set()

    async def on_tick(self, counter: int) -> bool:
        """uvicorn calls this ten times a second, and shuts down once it returns True."""
        await super().on_tick(counter)
        if not self._warm and self._worker.ready.is_set():
            self._warm = True
            gc.freeze()  # A full collection of torch, transformers and the model would stall every stream for 0.1 s.
            sys.setswitchinterval(_SWITCH_SECONDS)
            self._on_ready()
        if self._stop.is_set():
            self._service.draining = True
            self._deadline = min(self._deadline, time.monotonic() + DRAIN_SECONDS)
        if self._ended() or (self._service.draining and not self._service.open) or time.monotonic() > self._deadline:
            self._service.draining = True
            self._worker.stop()
            return True
        return False
