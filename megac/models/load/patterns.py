"""Regular expressions that come from a checkpoint, matched within a bounded time."""

import re
import time
from re import _parser  # type: ignore[attr-defined]
from typing import Any

import regex  # type: ignore[import-untyped]

from megac.errors import InputError

MOST_CHARACTERS = 50_000  # in one pattern
MOST_ITEMS = 500_000  # in all of a file's patterns, with their repeats written out
MATCH_SECONDS = 1.0
TOTAL_SECONDS = 5.0

# Verbose mode and POSIX classes are read differently by `regex` and by `re`, whose parser measures the pattern.
_AMBIGUOUS = re.compile(r"\(\?[a-zA-Z]*x|\[:")


class Patterns:
    """One file's patterns. They share a budget, since many slow matches add up to a hang as one endless match does."""

    def __init__(self, owner: str) -> None:
        self._owner, self._seconds, self._items = owner, 0.0, 0
        self._compiled: dict[str, regex.Pattern[str]] = {}

    def matches(self, pattern: str, text: str, whole: bool = False) -> bool:
        start = time.thread_time()
        compiled = self._compiled.get(pattern) or self._compile(pattern)
        try:
            found = (compiled.fullmatch if whole else compiled.match)(text, timeout=MATCH_SECONDS)
        except (TimeoutError, MemoryError):
            raise self._refusal(pattern, f"takes over {MATCH_SECONDS:g} s to match one name") from None
        self._seconds += time.thread_time() - start
        if self._seconds > TOTAL_SECONDS:
            raise self._refusal(pattern, f"takes, with the other patterns, over {TOTAL_SECONDS:g} s to match")
        return found is not None

    def _compile(self, pattern: str) -> "regex.Pattern[str]":
        if len(pattern) > MOST_CHARACTERS:
            raise self._refusal(pattern, f"is longer than {MOST_CHARACTERS} characters")
        if _AMBIGUOUS.search(pattern):
            raise self._refusal(pattern, "uses verbose mode or a POSIX class")
        try:
            self._items += _items(_parser.parse(pattern))
            if self._items > MOST_ITEMS:
                raise self._refusal(pattern, f"makes the patterns over {MOST_ITEMS} items long, with their repeats")
            return self._compiled.setdefault(pattern, regex.compile(pattern, cache_pattern=False))
        except (re.error, regex.error, OverflowError, RecursionError) as error:
            raise self._refusal(pattern, f"is not a valid regular expression ({error})") from None

    def _refusal(self, pattern: str, cause: str) -> InputError:
        return InputError(f"The pattern {pattern[:80]!r} in {self._owner} {cause}. Simplify it, or list the modules.")


def _items(node: Any) -> int:
    """The size of a parsed pattern once `regex` has unrolled each repeat to its least count, which has no timeout."""
    match node:
        case (operation, (least, _, body)) if str(operation).endswith("_REPEAT"):
            return (least + 1) * max(_items(body), 1)
        case _parser.SubPattern():
            return sum(1 + _items(item) for item in node)
        case [*parts]:
            return sum(map(_items, parts))
    return 0
