"""Printing. Paths, labels and replies are other people's text, and a terminal would obey the escape codes in them."""

import json
import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

JSON_VERSION = 1

# The C0 and C1 controls and DEL, but for tab and newline; and the surrogates that stand for a path's undecodable bytes.
_ESCAPES = {
    code: ascii(chr(code))[1:-1] for code in (*range(9), *range(11, 32), *range(127, 160), *range(0xD800, 0xE000))
}


def visible(text: object) -> str:
    """The text with each control character spelled out, as in a Python string."""
    return str(text).translate(_ESCAPES)


def show(*lines: object) -> None:
    print("\n".join(map(visible, lines)))


def show_reply(text: str) -> None:
    """A reply is data, so a file or a pipe gets it unchanged."""
    print(visible(text) if sys.stdout.isatty() else text, end="", flush=True)


def show_json(result: dict[str, Any]) -> None:
    print(json.dumps({"version": JSON_VERSION, **result}, indent=2))


def progress(text: str) -> None:
    print(f"megac: {visible(text)}", file=sys.stderr)


@contextmanager
def visible_warnings() -> Iterator[None]:
    """Log records and warnings quote paths and labels too, whichever library makes them."""
    make_record, format_warning = logging.getLogRecordFactory(), warnings.formatwarning

    def record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        made = make_record(*args, **kwargs)
        message = made.getMessage
        vars(made)["getMessage"] = lambda: visible(message())
        return made

    logging.setLogRecordFactory(record)
    warnings.formatwarning = lambda *args, **kwargs: visible(format_warning(*args, **kwargs))
    try:
        yield
    finally:
        logging.setLogRecordFactory(make_record)
        warnings.formatwarning = format_warning
