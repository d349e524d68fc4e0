"""The JSON of replies, whole and in chunks. They are plain dicts, since one is made for every token."""

import secrets
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from megac.serve.reader import Delta, Reader
from megac.serve.worker import Token

Json = dict[str, Any]
_IMPOSSIBLE = -9999.0  # OpenAI's logprob for minus infinity, which JSON lacks


@dataclass
class Choice:
    """`deltas` and `scored` hold what has not been sent yet."""

    index: int
    reader: Reader
    deltas: list[Delta] = field(default_factory=list)
    scored: list[Token] | None = None  # None unless logprobs were asked for
    tokens: int = 0
    cached: int = 0
    finish: str | None = None
    opened: bool = False  # whether a chat's first chunk has been sent
    offset: int = 0  # characters of the tokens whose logprobs have been sent


class Form:
    prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, model: str, token_bytes: Callable[[int], bytes]) -> None:
        self.head = {"id": f"{self.prefix}-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}
        self._bytes = token_bytes

    def whole(self, choice: Choice) -> Json:
        raise NotImplementedError

    def chunks(self, choice: Choice) -> Iterator[Json]:
        """What the choice holds, and then its end in a chunk of its own, as OpenAI sends it."""
        if choice.deltas or choice.scored:
            for delta in choice.deltas or [Delta()]:
                yield self._chunk(choice, delta, None)
            choice.deltas = []
        if choice.finish:
            yield self._chunk(choice, Delta(), choice.finish)

    def _chunk(self, choice: Choice, delta: Delta, finish: str | None) -> Json:
        raise NotImplementedError

    def _text(self, token: int) -> str:
        return self._bytes(token).decode(errors="backslashreplace")


class ChatForm(Form):
    prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def whole(self, choice: Choice) -> Json:
        calls: dict[int, list[Delta]] = {}
        for delta in choice.deltas:
            if delta.call is not None:
                calls.setdefault(delta.call, []).append(delta)
        content = "".join(delta.content for delta in choice.deltas)
        message: Json = {"role": "assistant", "content": content or (None if calls else ""), "refusal": None}
        if reasoning := "".join(delta.reasoning for delta in choice.deltas):
            message["reasoning_content"] = reasoning
        if calls:
            message["tool_calls"] = [_call(d[0].name, "".join(each.arguments for each in d)) for d in calls.values()]
        logprobs = None if choice.scored is None else self._logprobs(choice)
        return {"index": choice.index, "message": message, "logprobs": logprobs, "finish_reason": choice.finish}

    def chunks(self, choice: Choice) -> Iterator[Json]:
        """The role comes alone, since the `openai` client counts the logprobs of a choice's first chunk twice."""
        if not choice.opened:
            choice.opened, role = True, {"role": "assistant", "content": ""}
            yield {"index": choice.index, "delta": role, "logprobs": None, "finish_reason": None}
        yield from super().chunks(choice)

    def _chunk(self, choice: Choice, delta: Delta, finish: str | None) -> Json:
        added: Json = {}
        if delta.content:
            added["content"] = delta.content
        if delta.reasoning:
            added["reasoning_content"] = delta.reasoning
        if delta.call is not None:
            call = _call(delta.name, delta.arguments) if delta.name else {"function": {"arguments": delta.arguments}}
            added["tool_calls"] = [{"index": delta.call} | call]
        logprobs = self._logprobs(choice) if choice.scored else None
        return {"index": choice.index, "delta": added, "logprobs": logprobs, "finish_reason": finish}

    def _logprobs(self, choice: Choice) -> Json:
        content = [
            self._entry(token, chosen) | {"top_logprobs": [self._entry(*other) for other in top]}
            for token, chosen, top in _taken(choice)
        ]
        return {"content": content, "refusal": None}

    def _entry(self, token: int, logprob: float) -> Json:
        return {"token": self._text(token), "logprob": _finite(logprob), "bytes": list(self._bytes(token))}


class TextForm(Form):
    prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def whole(self, choice: Choice) -> Json:
        logprobs = None if choice.scored is None else self._logprobs(choice)
        text = "".join(delta.content for delta in choice.deltas)
        return {"index": choice.index, "text": text, "logprobs": logprobs, "finish_reason": choice.finish}

    def _chunk(self, choice: Choice, delta: Delta, finish: str | None) -> Json:
        logprobs = self._logprobs(choice) if choice.scored else None
        return {"index": choice.index, "text": delta.content, "logprobs": logprobs, "finish_reason": finish}

    def _logprobs(self, choice: Choice) -> Json:
        """In this form the chosen token is always among the top ones."""
        found: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token, chosen, top in _taken(choice):
            found["tokens"].append(self._text(token))
            found["token_logprobs"].append(_finite(chosen))
            found["top_logprobs"].append({self._text(t): _finite(logprob) for t, logprob in (*top, (token, chosen))})
            found["text_offset"].append(choice.offset)
            choice.offset += sum(byte & 0xC0 != 0x80 for byte in self._bytes(token))  # those that begin a character
        return found


def _taken(choice: Choice) -> list[tuple[int, float, list[tuple[int, float]]]]:
    scored, choice.scored = choice.scored or [], []
    return [(token.id, token.logprobs.chosen, token.logprobs.top) for token in scored if token.logprobs]


def _finite(logprob: float) -> float:
    return logprob if logprob > _IMPOSSIBLE else _IMPOSSIBLE


def _call(name: str, arguments: str) -> Json:
    return {
        "id": f"call_{secrets.token_hex(12)}",
        "type": "function",
        "function": {"name": name, "arguments": arguments},
    }
