"""Text from a file, standard input or an argument. No more is read than the longest prompt could need."""

import io
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from megac.errors import InputError

MAX_CHARACTERS = 1 << 25  # That is 16 for each token of the longest context that megac compiles for.
STDIN = "Standard input"


def stdin() -> Any:
    if sys.stdin is None:
        raise InputError("Standard input is closed, so there is nothing to read. Leave it open, or give a file.")
    return sys.stdin.buffer


def typed() -> bool:
    """Whether standard input is a terminal."""
    return bool(stdin().isatty())


def checked(text: str, origin: str) -> str:
    if len(text) > MAX_CHARACTERS:
        raise InputError(
            f"{origin} has more than {MAX_CHARACTERS:,} characters, the most that megac reads. Shorten it."
        )
    if "\0" in text or text != text.encode(errors="replace").decode():
        raise _not_text(origin)
    return text


def _not_text(origin: str) -> InputError:
    return InputError(f"{origin} is not UTF-8 text, and has no byte order mark that fits it. Give it as UTF-8.")


@contextmanager
def _decoded(stream: Any, origin: str) -> Iterator[TextIO]:
    """UTF-8, or what a byte order mark says. Every kind of line end becomes a newline."""
    encoding = json.detect_encoding(stream.peek(4))
    if encoding.endswith(("-le", "-be")):  # These are guesses from a NUL, which binary files have too.
        raise _not_text(origin)
    try:
        yield io.TextIOWrapper(stream, encoding)
    except UnicodeError:
        raise _not_text(origin) from None


def _whole(stream: Any, origin: str) -> str:
    with _decoded(stream, origin) as text:
        return checked(text.read(MAX_CHARACTERS + 2).removesuffix("\n"), origin)


def piped_lines() -> Iterator[str]:
    with _decoded(stdin(), STDIN) as text:
        while line := text.readline(MAX_CHARACTERS + 1):
            yield checked(line.removesuffix("\n"), "A line of standard input")


def read_file(file: Path) -> str:
    try:
        if str(file) == "-":
            return _whole(stdin(), STDIN)
        with file.open("rb") as stream:
            return _whole(stream, str(file))
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from None


def read_prompt(text: str | None, file: Path | None) -> str:
    if text is not None and file is not None:
        raise InputError("Give the prompt with -p or with -f, not both.")
    if text is not None:
        checked(text, "The prompt")
    elif file is not None or not typed():
        text = read_file(file or Path("-"))
    if not text:
        raise InputError("The prompt is empty. Give some text with -p, with -f or on standard input.")
    return text
