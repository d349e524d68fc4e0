"""The way from the worker's thread to the event loop."""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any


class Mailbox:
    """Waking the loop takes a system call, so the tokens of one step, for all requests, share one."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._letters: deque[tuple[Callable[..., None], tuple[Any, ...]]] = deque()
        self._woken = False

    def post(self, take: Callable[..., None], *arguments: Any) -> None:
        """Have the loop call `take`, which must not raise. This never blocks."""
        self._letters.append((take, arguments))
        if not self._woken:
            self._woken = True
            with suppress(RuntimeError):  # Once the loop has closed, nobody waits for the letter.
                self._loop.call_soon_threadsafe(self._empty)

    def _empty(self) -> None:
        # The flag is cleared before the letters are counted, so a letter is either counted or wakes the loop again.
        self._woken = False
        for _ in range(len(self._letters)):
            take, arguments = self._letters.popleft()
            take(*arguments)
