"""One reply: tokens to text as they come, up to a stop text."""

import time
from collections.abc import Callable, Sequence
from typing import Any, Literal

from megac.stops import Stops


class Stopped(Exception):
    """The reply has reached a stop text. An exception from a streamer ends `generate()`, and its launch, at once."""


class Reply:
    """A streamer. It passes text on as soon as that is whole characters which cannot be the start of a stop text."""

    def __init__(self, tokenizer: Any, stops: Sequence[str], write: Callable[[str], object]) -> None:
        self.tokenizer, self.stops, self.write = tokenizer, Stops(stops), write
        self.text = ""
        self.tokens: list[int] = []
        self.times: list[float] = []  # of the prompt, then of each token
        self.context = self.decoded = 0  # A token's text depends on those before it, so some are decoded again.
        self.finish_reason: Literal["eos", "stop", "length", "context"] | None = None
        # Decoding drops special tokens. Those that a stop text spells take part in the match, and are dropped later.
        self.spelled = {
            token: added.content
            for token, added in (tokenizer.added_tokens_decoder if stops else {}).items()
            if added.special and any(added.content in stop for stop in stops)
        }

    def put(self, ids: Any) -> None:
        self.times.append(time.perf_counter())
        if len(self.times) > 1:
            self.tokens += ids.tolist()
            special = self.spelled.get(self.tokens[-1], "")
            if self._take(self._decode(whole=bool(special)) + special):
                raise Stopped

    def end(self) -> None:
        """Passes on what was held back. A second call does nothing."""
        if self.finish_reason != "stop":
            self._take(self._decode(whole=True), last=True)

    def _decode(self, whole: bool) -> str:
        old, new = (
            self.tokenizer.decode(self.tokens[self.context : stop], skip_special_tokens=True)
            for stop in (self.decoded, None)
        )
        if not whole and (len(new) <= len(old) or new.endswith("\ufffd")):
            return ""
        self.context, self.decoded = self.decoded, len(self.tokens)
        return new[len(old) :]

    def _take(self, new: str, last: bool = False) -> bool:
        """Returns whether the text has reached a stop."""
        ready = self.stops.sift(new) + (self.stops.release() if last else "")
        if self.stops.reached:
            self.finish_reason = "stop"
        for special in self.spelled.values():
            ready = ready.replace(special, "")
        self.text += ready
        self.write(ready)
        return self.finish_reason == "stop"

    def speed(self) -> tuple[float, float]:
        """Tokens a second, and the seconds to the first token."""
        start, first, last = self.times[0], self.times[1], self.times[-1]
        return (len(self.tokens) - 1) / (last - first) if last > first else 1 / (first - start), first - start

    def summary(self) -> str:
        rate, wait = self.speed()
        return f"{rate:.1f} tokens/s ({len(self.tokens)} new tokens, the first after {wait:.3f} s)"
