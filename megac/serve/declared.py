"""Replies in the form that a tokenizer's response template declares, read by transformers' parser."""

from typing import Any

import regex  # type: ignore[import-untyped]
from transformers.utils.chat_parsing import ResponseParser, parse_response

from megac.serve.conversation import Tool
from megac.serve.dialects import REASONING_KEYS, Dialect
from megac.serve.parsers import Parser
from megac.serve.scanner import Waiting

_BOUNDS = ("open", "open_pattern", "close", "close_pattern")


class DeclaredParser(Parser):
    """transformers' parser raises on a malformed region, and the text is then lost.

    So the stream goes through a template that only finds the regions, and each call is parsed again on its own.
    """

    def __init__(self, dialect: Dialect, prompt: list[int], tools: list[Tool] | None) -> None:
        super().__init__(tools)
        self.offered, self.controls = tools, dialect.controls.values()
        self.template = dialect.tokenizer.response_template
        fields = {name: _as_text(name, field) for name, field in self.template["fields"].items()}
        self.regions = ResponseParser(self.template | {"fields": fields}, prefix=dialect.tail(prompt))
        self.fresh = bool(self.regions.initial_events)  # whether blanks here are only the layout around reasoning

    def parse(self) -> Waiting[None]:
        yield from self.scanner.until((), lambda text: self._handle(self.regions.feed(text)))
        self._handle(self.regions.finalize()[1])
        self.finish()

    def _handle(self, events: list[dict[str, Any]]) -> None:
        for event in events:
            name, kind = event["field"], event["type"]
            if name == "tool_calls":
                if kind == "region_close":
                    self._call("".join(event["value"]))
            elif kind == "region_chunk":
                text = self._plain(event["text"].lstrip() if self.fresh else event["text"])
                self.fresh = self.fresh and not text
                (self.reasoning if name in REASONING_KEYS else self.content)(text)
            elif name in REASONING_KEYS:
                self.fresh, self.blanks = True, ""

    def _call(self, text: str) -> None:
        field = self.template["fields"]["tool_calls"]
        alone = self.template | {"fields": {"tool_calls": field | {"repeats": True}}}
        try:
            found = parse_response(text, alone, prefix="", tools=self.offered)["tool_calls"][0]
            functions = [each.get("function", each) for each in (found if isinstance(found, list) else [found])]
        except (AttributeError, LookupError, ValueError, RecursionError):
            functions = []
        if not self.whole_calls(functions):
            close = field.get("close")
            self.content(self._plain(text + (close if isinstance(close, str) and not self.scanner.ended else "")))

    def _plain(self, text: str) -> str:
        for control in self.controls:
            text = text.replace(control, "")
        return text


def _as_text(name: str, field: dict[str, Any]) -> dict[str, Any]:
    """The same region, unparsed. A call's value is its opening and its body."""
    region = {key: field[key] for key in _BOUNDS if key in field}
    region |= {"content_args": {"strip": False}, "transform": ["{content}"]}
    if name == "tool_calls" and region.keys() & {"open", "open_pattern"}:
        literals = region.pop("open", [])
        literals = [literals] if isinstance(literals, str) else sorted(literals, key=len, reverse=True)
        opening = region.get("open_pattern") or "|".join(map(regex.escape, literals))
        region |= {"open_pattern": f"(?P<megac_opening>{opening})", "transform": ["{megac_opening}", "{content}"]}
    return region
