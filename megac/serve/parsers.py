"""A reply's text to content, reasoning and tool calls, as it arrives.

A call is announced once it names an offered tool and its arguments begin. Until then its text is kept, and it
becomes content if it turns out to be no call.
"""

import json
from dataclasses import dataclass
from functools import partial
from typing import Any

import regex  # type: ignore[import-untyped]

from megac.serve.conversation import Tool
from megac.serve.dialects import CHANNEL, CLOSE_CALL, END, MESSAGE, OPEN_CALL, PYTHON_TAG, START, Dialect, Form
from megac.serve.scanner import Scanner, Waiting
from megac.serve.schemas import Parameter


@dataclass(frozen=True)
class Delta:
    """A piece of a reply. A call's first Delta has its name, and the later ones have pieces of its JSON arguments."""

    content: str = ""
    reasoning: str = ""
    call: int | None = None
    name: str = ""
    arguments: str = ""


def _pattern(source: str) -> Any:
    """A space stands for any blanks. They are bounded, because a match starts again with each token."""
    return regex.compile(source.replace(" ", r"\s{0,256}"))


_NAMED = r' \{ (?:"type" : "function" , )?"name" : "(?P<name>[^"]{1,256})"'
_NAME, _HEAD = _pattern(_NAMED), _pattern(_NAMED + r' , "(?:arguments|parameters)" : \{')
_UNORDERED = _pattern(r' \{ "(?:arguments|parameters)"')
_BRACE, _CLOSE, _SEMICOLON = _pattern(r" \}"), _pattern(f" {CLOSE_CALL}"), _pattern(" ;")
_FUNCTION, _CLOSE_FUNCTION = _pattern(r" <function=(?P<name>[^>\n]{1,256})>"), _pattern(" </function>")
_PARAMETER, _NEWLINE = _pattern(r" <parameter=(?P<key>[^>\n]{1,256})>"), _pattern(r"\n")
_ROLE = _pattern(f"{START}assistant")
_HEADER = _pattern(f"(?P<fields>(?: to=|{CHANNEL})[^{START}{MESSAGE}{END}]{{0,512}})?{MESSAGE}")
_RECIPIENT = regex.compile(rf"to=([^\s{CHANNEL}]+)")
_OPEN_STRING = regex.compile(r'(?s)\s*(?=["\[{])(?:[^"]|"(?:[^"\\]|\\.)*+")*+"')  # JSON that ends within a string

_quoted = partial(json.dumps, ensure_ascii=False)


class Parser:
    """The base of the parsers, and the one for text that has neither reasoning nor calls."""

    def __init__(self, tools: list[Tool] | None = None) -> None:
        self.tools = {tool["function"]["name"]: tool["function"].get("parameters") for tool in tools or ()}
        self.scanner = Scanner()
        self.deltas: list[Delta] = []
        self.calls = 0
        self.blanks = ""  # They are held back, because before a call or after reasoning they are only layout.
        self.after_call = False
        self.steps = self.parse()

    def feed(self, text: str, last: bool = False) -> list[Delta]:
        self.scanner.text += text
        self.scanner.ended = last
        next(self.steps, None)
        deltas, self.deltas = self.deltas, []
        return deltas

    def parse(self) -> Waiting[None]:
        yield from self.scanner.until((), self.content)

    def content(self, text: str) -> None:
        if text := self._trimmed(text) if self.tools else text:
            self.deltas.append(Delta(text))
            self.after_call = False

    def reasoning(self, text: str) -> None:
        if text := self._trimmed(text):
            self.deltas.append(Delta(reasoning=text))

    def call(self, name: str) -> None:
        self.deltas.append(Delta(call=self.calls, name=name))
        self.calls, self.blanks, self.after_call = self.calls + 1, "", True

    def arguments(self, text: str) -> None:
        if text:
            self.deltas.append(Delta(call=self.calls - 1, arguments=text))

    def whole_calls(self, functions: list[Any]) -> bool:
        """Sends calls that were parsed in one piece, if every one of them is sound."""
        try:
            given = [each.get("arguments", each.get("parameters", {})) for each in functions]
            arguments = [json.loads(each) if isinstance(each, str) else each for each in given]
            texts = [_quoted(each, allow_nan=False) for each in arguments if isinstance(each, dict)]
            calls = list(zip((each["name"] for each in functions if each["name"] in self.tools), texts, strict=True))
        except (AttributeError, KeyError, TypeError, ValueError, RecursionError):
            return False
        if len(calls) < len(functions):
            return False
        for name, text in calls:
            self.call(name)
            self.arguments(text)
        return bool(calls)

    def finish(self) -> None:
        if self.blanks and not self.after_call:
            self.deltas.append(Delta(self.blanks))
        self.blanks = ""

    def _trimmed(self, text: str) -> str:
        if not (kept := text.rstrip()):
            self.blanks += text
            return ""
        ready, self.blanks = self.blanks + kept, text[len(kept) :]
        return ready


class TagParser(Parser):
    """Reasoning between tags at the start, then text with calls in Qwen's or Llama's forms."""

    def __init__(self, dialect: Dialect, prompt: list[int], tools: list[Tool] | None) -> None:
        super().__init__(tools)
        self.form, self.think = dialect.form, dialect.reasoning(prompt)

    def parse(self) -> Waiting[None]:
        scanner = self.scanner
        if self.think:
            opening, closing = self.think
            if not opening or (yield from scanner.take(_pattern(" " + regex.escape(opening, literal_spaces=True)))):
                yield from scanner.skip_blanks()
                yield from scanner.until((closing,), self.reasoning)
                self.blanks = ""
                yield from scanner.skip_blanks()
        if not self.tools:
            yield from scanner.until((), self.content)
        elif self.form is Form.BARE:
            yield from self._bare_calls()
            while (yield from scanner.until((PYTHON_TAG,), self.content)):
                yield from self._bare_calls()
        else:
            while (yield from scanner.until((OPEN_CALL,), self.content)):
                if (yield from self._xml_call() if self.form is Form.XML else self._json_call(OPEN_CALL, CLOSE_CALL)):
                    yield from scanner.expect(_CLOSE)
        self.finish()

    def _bare_calls(self) -> Waiting[None]:
        while (yield from self._json_call("", "")):
            yield from self.scanner.take(_SEMICOLON)

    def _json_call(self, opening: str, closing: str) -> Waiting[bool]:
        scanner = self.scanner
        named = yield from scanner.peek(_NAME)
        offered = named and named["name"] in self.tools
        if offered and (head := (yield from scanner.peek(_HEAD))):
            scanner.pop(head.end() - 1)
            self.call(head["name"])
            yield from scanner.json_object(self.arguments, closing)
            yield from scanner.expect(_BRACE)
            return True
        pieces: list[str] = []
        if offered or (yield from scanner.peek(_UNORDERED)):
            yield from scanner.json_object(pieces.append, closing)
            try:
                function = json.loads("".join(pieces))
            except (ValueError, RecursionError):
                function = {}
            # An object with other keys is an answer that happens to have a tool's name in it.
            if function.keys() <= {"type", "id", "name", "arguments", "parameters"} and self.whole_calls([function]):
                return True
        self.content(opening + "".join(pieces))
        return False

    def _xml_call(self) -> Waiting[bool]:
        scanner = self.scanner
        function = yield from scanner.peek(_FUNCTION)
        if not function or function["name"] not in self.tools:
            self.content(OPEN_CALL)
            return False
        scanner.pop(function.end())
        self.call(function["name"])
        self.arguments("{")
        separator = ""
        while found := (yield from scanner.expect(_PARAMETER)):
            self.arguments(f"{separator}{_quoted(found['key'])}: ")
            separator = ", "
            yield from scanner.take(_NEWLINE)
            yield from self._xml_value(Parameter.of(self.tools[function["name"]], found["key"]))
        if (yield from scanner.expect(_CLOSE_FUNCTION)) or scanner.text:  # Arguments that were cut stay unfinished.
            self.arguments("}")
        return True

    def _xml_value(self, parameter: Parameter) -> Waiting[None]:
        ends = ("\n</parameter>", "</parameter>")
        if parameter.raw and "null" not in parameter.types:
            self.arguments('"')
            if (yield from self.scanner.until(ends, lambda text: self.arguments(_quoted(text)[1:-1]))):
                self.arguments('"')
        else:
            pieces: list[str] = []
            while (end := (yield from self.scanner.until(ends, pieces.append))) == ends[1]:
                if parameter.raw or not _OPEN_STRING.match("".join(pieces)):
                    break
                pieces.append(end)
            text = "".join(pieces)
            self.arguments(parameter.as_json(text) if end else _quoted(text)[:-1] if parameter.raw else text)


class HarmonyParser(Parser):
    """gpt-oss's messages. Each has a header with a channel, and a call's header also has a recipient."""

    def parse(self) -> Waiting[None]:
        scanner, begun = self.scanner, set()
        while (yield from scanner.more()):
            yield from scanner.expect(_ROLE)
            header = yield from scanner.expect(_HEADER)
            fields = (header["fields"] or "") if header else ""
            recipient = _RECIPIENT.search(fields)
            if not header:
                write = self.content
                write(scanner.pop(1))
            elif recipient and (name := recipient[1].removeprefix("functions.")) in self.tools:
                write = self.arguments
                self.call(name)
                yield from scanner.skip_blanks()
                write("{}" if scanner.text.startswith(END) else "")
            else:
                write = self.reasoning if f"{CHANNEL}analysis" in fields and not recipient else self.content
                write(("\n\n" if write in begun else "") + (f"{recipient[0]} " if recipient else ""))
                begun.add(write)
            marker = yield from scanner.until((END, START, CHANNEL), write)
            if marker != END:
                scanner.text = marker + scanner.text
            if write == self.reasoning:
                self.blanks = ""
            self.finish()
