"""The search's processes. CUDA cannot recover from a fault, so the one that uses the GPU can be replaced."""

import multiprocessing
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import TypeVar

from megac.errors import DeviceError, MegacError

T = TypeVar("T")

_EXIT_SECONDS = 10  # for a process that has had its Ctrl-C, or has answered, to tidy up


def end_with_parent() -> None:
    """Make this process exit as soon as its parent has ended, even if the parent was killed."""

    def wait() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=wait, daemon=True).start()


def in_own_process(work: Callable[[], T]) -> T:
    """The result of `work`, or its MegacError. The process has ended by then, and so has freed the GPU's memory."""
    context = multiprocessing.get_context("spawn")
    answers, answer = context.Pipe(duplex=False)
    process = context.Process(target=_answer, args=(work, answer))
    process.start()
    answer.close()
    try:
        with answers, suppress(EOFError):
            outcome = answers.recv()
            if isinstance(outcome, MegacError):
                raise outcome
            return outcome
    finally:
        process.join(_EXIT_SECONDS)
        process.kill()
        process.join()
    raise DeviceError(f"The search's process ended with status {process.exitcode}. Run the same command to go on.")


def _answer(work: Callable[[], object], answer: Connection) -> None:
    end_with_parent()
    with suppress(KeyboardInterrupt):  # A terminal sends it to the parent too.
        try:
            answer.send(work())
        except MegacError as error:
            answer.send(error)
        finally:
            for child in multiprocessing.active_children():  # The exit would wait for a compiler that still runs.
                child.kill()
