"""One reply's tokens to Deltas: decoded, parsed in the model's dialect, and ended at a stop text."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from tokenizers.decoders import DecodeStream

from megac.errors import InputError
from megac.serve.conversation import Tool
from megac.serve.declared import DeclaredParser
from megac.serve.dialects import Dialect, Form, special_tokens
from megac.serve.parsers import Delta, HarmonyParser, Parser, TagParser
from megac.stops import Stops

__all__ = ["Delta", "Reader"]

_MOST_PENDING = 256  # tokens without a whole character at their end. Each new one decodes them all again.
# Special tokens that matter travel as lone surrogates. The dialects have the first few, and stop texts have these.
_STAND_INS = range(0xD900, 0xE000)
_STAND_IN = re.compile("[\ud800-\udfff]")


class Reader:
    def __init__(
        self,
        tokenizer: Any,
        prompt: list[int],
        stops: Sequence[str],
        dialect: Dialect | None = None,
        tools: list[Tool] | None = None,
    ) -> None:
        self.calls = 0
        self._special = special_tokens(tokenizer)
        self._decoder = _Decoder(tokenizer, not dialect and any(token not in self._special for token in prompt))
        self._parser = _parser(dialect, prompt, tools)
        self._controls = dict(dialect.controls) if dialect else {}
        # A stop text that spells a special token matches both that token and its name in ordinary tokens.
        given = spelled = list(stops)
        named = [token for token, name in self._special.items() if any(name in stop for stop in given)] if given else []
        for token, code in zip(named, _STAND_INS, strict=False):
            stand_in = self._controls.setdefault(token, chr(code))
            spelled = [stop.replace(self._special[token], stand_in) for stop in spelled]
        self._stops = Stops([*given, *spelled])

    @property
    def stopped(self) -> bool:
        return self._stops.reached

    def feed(self, token: int, ends: bool = False) -> list[Delta]:
        """A token that `ends` the reply adds no text, even if the tokenizer does not count it as special."""
        if self.stopped or (ends and token not in self._special):
            return []
        if token not in self._special:
            text = self._decoder.step(token)
        else:
            text = self._decoder.flush() + self._controls[token] if token in self._controls else ""
        return self._sifted(self._parser.feed(text)) if text else []

    def end(self) -> list[Delta]:
        """What was held back. A second call gives nothing."""
        if self.stopped:
            return []
        return self._sifted(self._parser.feed(self._decoder.flush(), last=True)) + self._release()

    def _sifted(self, deltas: list[Delta]) -> list[Delta]:
        """Without stand-ins, and without anything from a stop text on."""
        ready = []
        for delta in deltas:
            if delta.name:
                ready += self._release()
                self.calls += 1
            elif delta.content:
                delta = Delta(self._stops.sift(delta.content))
            if _STAND_IN.search(text := delta.content or delta.reasoning or delta.arguments):
                key = "content" if delta.content else "reasoning" if delta.reasoning else "arguments"
                delta = replace(delta, **{key: (text := _STAND_IN.sub("", text))})  # type: ignore[arg-type]
            if text or delta.name:
                ready.append(delta)
            if self.stopped:
                break
        return ready

    def _release(self) -> list[Delta]:
        text = _STAND_IN.sub("", self._stops.release())
        return [Delta(text)] if text else []


def _parser(dialect: Dialect | None, prompt: list[int], tools: list[Tool] | None) -> Parser:
    if not dialect:
        return Parser()
    if dialect.form is Form.HARMONY:
        return HarmonyParser(tools)
    return (DeclaredParser if dialect.form is Form.DECLARED else TagParser)(dialect, prompt, tools)


class _Decoder:
    """tokenizers' DecodeStream, which gives only whole characters, and a way to get the rest from it.

    SentencePiece drops the space that begins a text. Where the tokens continue a text, they are decoded after a letter.
    The prompt's own end would not do, as its last few tokens may begin within a character.
    """

    def __init__(self, tokenizer: Any, continues: bool) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise InputError("The model's tokenizer cannot decode a stream. Add a tokenizer.json to the model.")
        self.backend, self.letter = tokenizer.backend_tokenizer, _letter(tokenizer)
        self.continues = continues
        self._restart()

    def step(self, token: int) -> str:
        self.pending.append(token)
        try:
            text = self.stream.step(self.backend, token)
        except Exception:  # With byte fallback, a stray byte changes the text of the bytes before it, which is sent.
            return self.flush()
        if text is None:
            return self.flush() if len(self.pending) > _MOST_PENDING else ""
        self.pending.clear()
        self.continues = True
        return text

    def flush(self) -> str:
        if not self.pending:
            return ""
        before = self.letter if self.continues else []
        text = self.backend.decode(before + self.pending)[len(self.backend.decode(before)) :]
        self.continues = True
        self._restart()
        return text

    def _restart(self) -> None:
        self.pending: list[int] = []
        self.stream = DecodeStream(skip_special_tokens=True)
        for token in self.letter if self.continues else ():
            self.stream.step(self.backend, token)


@lru_cache(maxsize=8)
def _letter(tokenizer: Any) -> list[int]:
    return tokenizer.encode("a", add_special_tokens=False)
