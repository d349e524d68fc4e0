"""Ending a text that is still arriving at the first of some stop texts."""

from collections.abc import Iterable


class Stops:
    """It holds back the end of the text for as long as that may be the start of a stop text."""

    def __init__(self, stops: Iterable[str]) -> None:
        self._stops, self._held = {stop for stop in stops if stop}, ""
        self.reached = False

    def sift(self, new: str) -> str:
        """What can be passed on. The stop text that ends first wins, as it would if every token were one character."""
        text = self._held + new
        if found := [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]:
            self.reached, self._held = True, ""
            return text[: min(found)[1]]
        end = len(text)
        for stop in self._stops:
            start = text.find(stop[0], 0, end)
            while start >= 0 and not stop.startswith(text[start:]):
                start = text.find(stop[0], start + 1, end)
            end = end if start < 0 else start
        self._held = text[end:]
        return text[:end]

    def release(self) -> str:
        """What was held back, once no more text can follow it."""
        text, self._held = self._held, ""
        return text
