"""Text from a file or standard input, however an editor or a shell saved it."""

import codecs
import io
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megac.errors import InputError

_MARKS = (
    *((mark, "utf-32") for mark in (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)),
    *((mark, "utf-16") for mark in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)),
)


def lines(stream: Any, origin: str) -> Iterator[str]:
    """UTF-8, or what a byte order mark says. Line ends are dropped, whichever they are."""
    start = stream.peek(4)
    encoding = next((name for mark, name in _MARKS if start.startswith(mark)), "utf-8-sig")
    try:
        for line in io.TextIOWrapper(stream, encoding):
            if "\0" in line:
                raise UnicodeError
            yield line.removesuffix("\n")
    except UnicodeError:
        raise InputError(
            f"{origin} is not UTF-8 text, and has no byte order mark that fits it. Save it as UTF-8."
        ) from None


def read_file(file: Path) -> str:
    if str(file) == "-":
        return "\n".join(lines(sys.stdin.buffer, "Standard input"))
    try:
        with file.open("rb") as stream:
            return "\n".join(lines(stream, str(file)))
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from None


def read_prompt(text: str | None, file: Path | None) -> str:
    if text is not None and file is not None:
        raise InputError("Give the prompt with -p or with -f, not both.")
    if text is not None and text != text.encode(errors="replace").decode():
        raise InputError("The prompt is not valid UTF-8.")
    if file is not None or (text is None and not sys.stdin.isatty()):
        text = read_file(file or Path("-"))
    if not text:
        raise InputError("The prompt is empty. Give some text with -p, with -f or on standard input.")
    return text
