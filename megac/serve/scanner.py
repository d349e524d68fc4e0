"""Scanning text that is still arriving.

Each method is a generator that yields while it needs more text. A parser calls them with `yield from`, and so reads
like a parser of a whole text. None decides before the text has, so no result depends on how the text was cut up.
"""

from collections.abc import Callable, Generator
from functools import cache
from typing import Any, TypeVar

import regex  # type: ignore[import-untyped]

T = TypeVar("T")
Waiting = Generator[None, None, T]
Write = Callable[[str], object]

_STRING_BODY = regex.compile(r'(?s)(?:[^"\\]+|\\.)*+')


@cache
def _any_of(markers: tuple[str, ...]) -> Any:
    return regex.compile("|".join(map(regex.escape, markers)) or "(?!)")


class Scanner:
    def __init__(self) -> None:
        self.text = ""  # what has arrived and is not yet consumed
        self.ended = False

    def pop(self, length: int) -> str:
        popped, self.text = self.text[:length], self.text[length:]
        return popped

    def more(self) -> Waiting[bool]:
        """Whether any text is left."""
        while not self.text and not self.ended:
            yield
        return bool(self.text)

    def peek(self, pattern: Any) -> Waiting[Any]:
        """The pattern's match at the start, or None. More text must not be able to lengthen a match."""
        while (match := pattern.match(self.text, partial=True)) and match.partial and not self.ended:
            yield
        return match if match and not match.partial else None

    def take(self, pattern: Any) -> Waiting[Any]:
        """Like `peek`, and consumes the match."""
        if match := (yield from self.peek(pattern)):
            self.pop(match.end())
        return match

    def expect(self, pattern: Any) -> Waiting[Any]:
        """Like `take`, and also consumes a match that the end of the text cut short."""
        match = yield from self.take(pattern)
        if not match and pattern.match(self.text, partial=True):
            self.text = ""
        return match

    def skip_blanks(self) -> Waiting[None]:
        while (yield from self.more()):
            self.text = self.text.lstrip()
            if self.text:
                return

    def until(self, markers: tuple[str, ...], write: Write) -> Waiting[str]:
        """Writes the text before the first marker, and consumes both. Returns the marker, or "" at the end."""
        pattern = _any_of(markers)
        while True:
            match = pattern.search(self.text, partial=not self.ended)
            if before := self.pop(match.start() if match else len(self.text)):
                write(before)
            if match and not match.partial:
                return self.pop(len(match[0]))
            if self.ended:
                return ""
            yield

    def json_object(self, write: Write, fence: str) -> Waiting[None]:
        """Writes the text from an opening brace to its partner, valid JSON or not.

        Outside of strings it stops before `fence`, so that a missing brace does not swallow what follows.
        """
        depth = 0
        while marker := (yield from self.until(("{", "}", '"', fence) if fence else ("{", "}", '"'), write)):
            if marker == fence:
                self.text = fence + self.text
                return
            write(marker)
            if marker == '"':
                yield from self._string(write)
            elif not (depth := depth + (1 if marker == "{" else -1)):
                return

    def _string(self, write: Write) -> Waiting[None]:
        while True:
            write(self.pop(_STRING_BODY.match(self.text).end()))
            if self.text.startswith('"') or self.ended:  # Otherwise nothing is left, or one backslash.
                write(self.pop(1))
                return
            yield
