"""How a model writes reasoning and tool calls, found by letting its chat template write a sample of them."""

import json
import re
from dataclasses import dataclass, field
from enum import Enum
from functools import lru_cache
from typing import Any

from megac.errors import InputError
from megac.serve import conversation
from megac.serve.conversation import Message, Tool


class Form(Enum):
    """The syntax of a tool call."""

    TAGGED = '<tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>'  # Qwen2.5, Qwen3
    XML = "<tool_call><function=f><parameter=x>1</parameter></function></tool_call>"  # Qwen3.5, Qwen3-Coder
    BARE = '{"name": "f", "parameters": {"x": 1}}'  # Llama 3
    HARMONY = '<|channel|>commentary to=functions.f<|message|>{"x": 1}<|call|>'  # gpt-oss
    DECLARED = "as the tokenizer's response template says"
    UNKNOWN = "none of these"


# A control token reaches the parser as one lone surrogate. Decoded text never holds one, so a reply that only spells
# the token's name is not taken for it.
START, CHANNEL, MESSAGE, END, PYTHON_TAG = map(chr, range(0xD800, 0xD805))
_CONTROLS = {
    Form.HARMONY: {"<|start|>": START, "<|channel|>": CHANNEL, "<|message|>": MESSAGE, "<|constrain|>": " "}
    | dict.fromkeys(("<|end|>", "<|call|>", "<|return|>"), END),
    Form.BARE: {"<|python_tag|>": PYTHON_TAG},
}
OPEN_CALL, CLOSE_CALL = "<tool_call>", "</tool_call>"
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_THINK = ("<think>", "</think>")
_TAIL = 16  # tokens, which hold any generation prompt

_ASK = {"role": "user", "content": "sample_question"}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "Any."}}, "required": ["key"]}
_TOOLS = [{"type": "function", "function": {"name": "sample_tool", "description": "Any.", "parameters": _PARAMETERS}}]
_SAMPLES = {
    Form.TAGGED: r'<tool_call>\s*\{"name": ?"sample_tool", ?"arguments": ?\{"key": ?"value_0"\}\}\s*</tool_call>',
    Form.XML: r"<tool_call>\s*<function=sample_tool>\s*<parameter=key>\s*value_0\s*</parameter>",
    Form.BARE: r'(\n|<\|python_tag\|>)\{"name": ?"sample_tool", ?"parameters": ?\{"key": ?"value_0"\}\}<\|eo[tm]_id\|>',
    Form.HARMONY: r'to=functions\.sample_tool[^{]*<\|message\|>\{"key": ?"value_0"\}<\|call\|>',
}


@lru_cache(maxsize=8)
def special_tokens(tokenizer: Any) -> dict[int, str]:
    """The tokens that decoding skips, and their names."""
    return {token: added.content for token, added in tokenizer.added_tokens_decoder.items() if added.special}


@dataclass(frozen=True, eq=False)
class Dialect:
    tokenizer: Any
    form: Form
    think: tuple[str, str] | None = None  # what opens and closes reasoning at the start of a reply
    stops: tuple[int, ...] = ()  # tokens that end a turn
    controls: dict[int, str] = field(default_factory=dict)  # the text that the parser gets for these special tokens
    # What the chat template can do. `prompt` makes up for the rest.
    lists_tools: bool = False
    takes_brief_tools: bool = False  # those that have only a name
    written_calls: int = 0  # of a message that has two
    writes_system: bool = False
    needs_parts: bool = False

    @staticmethod
    def of(tokenizer: Any) -> "Dialect":
        """A form that megac knows comes before the tokenizer's response template, which gives no grammar."""
        listing = _sample(tokenizer, [_ASK], _TOOLS)
        one, two = (_sample(tokenizer, _round_trip(calls), _TOOLS) for calls in (1, 2))
        lists_tools, written_calls = "sample_tool" in listing, 2 if "value_1" in two else int("value_0" in one)
        declared = getattr(tokenizer, "response_template", None)
        form = next((form for form, sample in _SAMPLES.items() if re.search(sample, one)), None)
        if not lists_tools or (not written_calls and re.search(r'<tool_call>\s*\{"name".*"arguments"', listing)):
            form, written_calls = Form.TAGGED, written_calls if form is Form.TAGGED else 0
        form = form or (Form.DECLARED if declared else Form.UNKNOWN)

        think = _think(tokenizer, declared) if form is not Form.HARMONY else None
        ends = _turn_ends(tokenizer, form, declared)
        markers = " ".join((*(think or ()), OPEN_CALL, CLOSE_CALL))
        if form is Form.DECLARED:
            markers = json.dumps(declared, ensure_ascii=False).replace("\\\\", "").replace('\\"', '"')
        special, named = special_tokens(tokenizer), _CONTROLS.get(form, {})
        return Dialect(
            tokenizer,
            form,
            think,
            stops=tuple(token for token, name in special.items() if any(end.startswith(name) for end in ends)),
            controls={t: named.get(name, name) for t, name in special.items() if name in named or name in markers},
            lists_tools=lists_tools,
            takes_brief_tools=bool(_sample(tokenizer, [_ASK], [{"type": "function", "function": {"name": "f"}}])),
            written_calls=written_calls,
            writes_system="sample_rule" in _sample(tokenizer, [{"role": "system", "content": "sample_rule"}, _ASK]),
            needs_parts=_ASK["content"] not in _sample(tokenizer, [_ASK])
            and _ASK["content"] in _sample(tokenizer, conversation.with_parts([_ASK])),
        )

    def prompt(self, messages: list[Message], tools: list[Tool] | None, /, **template_arguments: Any) -> str:
        """The chat template's text, up to where the reply begins."""
        if tools and self.form is Form.UNKNOWN:
            raise InputError(
                "The model's chat template takes tools, but writes calls in a form that megac cannot parse. "
                "Send no tools, or give the tokenizer a response_template."
            )
        messages = conversation.completed(messages, REASONING_KEYS)
        if not self.written_calls:
            messages = conversation.with_calls_as_text(messages)
        elif self.written_calls == 1:
            messages = conversation.with_single_calls(messages)
        if self.form is Form.HARMONY:
            messages = conversation.with_words_as_thinking(messages)
        if tools and not self.lists_tools:
            messages, tools = conversation.with_tools_as_text(messages, tools, self.writes_system), None
        elif tools and not self.takes_brief_tools:
            tools = conversation.in_full(tools)
        if self.needs_parts:
            messages = conversation.with_parts(messages)
        try:
            return _render(self.tokenizer, messages, tools, add_generation_prompt=True, **template_arguments)
        except Exception as error:  # A template is a program, and may fail in any way.
            raise InputError(f"The model's chat template fails on these messages: {error}") from None

    def tail(self, prompt: list[int]) -> str:
        """The prompt's end, where the chat template may have begun the reply."""
        return self.tokenizer.decode(prompt[-_TAIL:])

    def reasoning(self, prompt: list[int]) -> tuple[str, str] | None:
        """What the reply must write to open reasoning ("" if the prompt did) and to close it. None if it cannot."""
        if not self.think:
            return None
        (opening, closing), tail = self.think, self.tail(prompt).rstrip()
        return None if tail.endswith(closing.strip()) else ("" if tail.endswith(opening.strip()) else opening, closing)


def _render(tokenizer: Any, messages: list[Message], tools: list[Tool] | None, /, **arguments: Any) -> str:
    return tokenizer.apply_chat_template(messages, tools=tools or None, tokenize=False, **arguments)


def _sample(tokenizer: Any, messages: list[Message], tools: list[Tool] | None = None) -> str:
    """What the template writes for these messages, or "" if it refuses them."""
    try:
        return _render(tokenizer, messages, tools)
    except Exception:
        return ""


def _round_trip(count: int) -> list[Message]:
    functions = {f"sample00{k}": {"name": "sample_tool", "arguments": {"key": f"value_{k}"}} for k in range(count)}
    calls = [{"id": key, "type": "function", "function": function} for key, function in functions.items()]
    results = [{"role": "tool", "tool_call_id": key, "name": "sample_tool", "content": "1"} for key in functions]
    return [_ASK, {"role": "assistant", "content": "", "tool_calls": calls}, *results]


def _think(tokenizer: Any, declared: Any) -> tuple[str, str] | None:
    for key in REASONING_KEYS:
        region = declared["fields"].get(key, {}) if declared else {}
        if isinstance(region.get("open"), str) and isinstance(region.get("close"), str):
            return region["open"], region["close"]
    known = any(tag in str(tokenizer.chat_template) for tag in _THINK) or _THINK[1] in tokenizer.get_added_vocab()
    return _THINK if known else None


def _turn_ends(tokenizer: Any, form: Form, declared: Any) -> list[str]:
    """Texts whose first token, if it is a special one, ends a turn."""
    if form is Form.HARMONY:
        return ["<|return|>", "<|call|>"]
    answered = _sample(tokenizer, [_ASK, {"role": "assistant", "content": "sample_answer"}])
    ends = [answered.partition("sample_answer")[2].lstrip()]
    if form is Form.BARE:
        ends.append("<|eom_id|>")
    if form is Form.DECLARED and "open" not in (content := declared["fields"].get("content", {})):
        close = content.get("close", [])
        ends += [close] if isinstance(close, str) else close
    return ends
