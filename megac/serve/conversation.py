"""Rewriting messages so that a chat template loses nothing of them. No function changes its arguments."""

import json
from collections.abc import Sequence
from typing import Any

Message = dict[str, Any]
Tool = dict[str, Any]
Content = str | list[dict[str, Any]]

_INSTRUCTIONS = """You can use these functions, each described by one line of JSON:
{tools}

To use one, write this, and its result will come back to you between <tool_response> tags:
<tool_call>
{{"name": "the function's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>
If none of them helps, answer in words."""


def completed(messages: list[Message], reasoning_keys: Sequence[str]) -> list[Message]:
    """With reasoning under every key that templates read, and with its function's name on each result.

    Templates test for a key's presence, so the keys that hold nothing are left out.
    """
    names, done = {}, []
    for given in messages:
        message: Message = {"content": ""} | {key: value for key, value in given.items() if value}
        if "reasoning_content" in message:
            message |= dict.fromkeys(reasoning_keys, message["reasoning_content"])
        for call in message.get("tool_calls", ()):
            names[call.get("id")] = call["function"]["name"]
        if message["role"] == "tool" and message.get("tool_call_id") in names:
            message.setdefault("name", names[message.get("tool_call_id")])
        done.append(message)
    return done


def with_single_calls(messages: list[Message]) -> list[Message]:
    """For a template that writes one call a message: each call in a message of its own, followed by its result."""
    done: list[Message] = []
    waiting: dict[str, list[Message]] = {}  # the last message's calls by id, each with its results
    for message in messages:
        if message["role"] == "tool" and message.get("tool_call_id") in waiting:
            waiting[message["tool_call_id"]].append(message)
            continue
        done += [each for group in waiting.values() for each in group]
        waiting = {}
        for call in message.get("tool_calls", ()):
            carrier = {"role": "assistant", "content": ""} if waiting else message
            waiting.setdefault(call.get("id"), []).append(carrier | {"tool_calls": [call]})
        if not waiting:
            done.append(message)
    return done + [each for group in waiting.values() for each in group]


def with_calls_as_text(messages: list[Message]) -> list[Message]:
    """For a template that writes no calls. Results become the user's words, and turns still alternate."""
    done: list[Message] = []
    after_result = False
    for message in messages:
        is_result = message["role"] == "tool"
        if "tool_calls" in message:
            functions = [
                {key: call["function"][key] for key in ("name", "arguments")} for call in message["tool_calls"]
            ]
            calls = [f"<tool_call>\n{json.dumps(each, ensure_ascii=False)}\n</tool_call>" for each in functions]
            message = message | {"content": _joined(message["content"], *calls)}
            del message["tool_calls"]
        elif is_result:
            message = {"role": "user", "content": _joined("<tool_response>", message["content"], "</tool_response>")}
        if after_result and message["role"] == "user":
            message = message | {"content": _joined(done.pop()["content"], message["content"])}
        done.append(message)
        after_result = is_result
    return done


def with_tools_as_text(messages: list[Message], tools: list[Tool], writes_system: bool) -> list[Message]:
    """For a template that ignores tools. They go into the system message, or else before the first message's words."""
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    instructions = _INSTRUCTIONS.format(tools=listed)
    if messages and messages[0]["role"] == "system":
        content = _joined(messages[0]["content"], instructions, by="\n\n")
    elif messages and not writes_system:
        content = _joined(instructions, messages[0]["content"], by="\n\n")
    else:
        return [{"role": "system", "content": instructions}, *messages]
    return [messages[0] | {"content": content}, *messages[1:]]


def with_words_as_thinking(messages: list[Message]) -> list[Message]:
    """gpt-oss's template takes either words or reasoning before a call, and writes both as reasoning."""
    return [
        message | {"thinking": _joined(message["thinking"], message["content"]), "content": ""}
        if "tool_calls" in message and "thinking" in message
        else message
        for message in messages
    ]


def with_parts(messages: list[Message]) -> list[Message]:
    """For a vision model's template that reads content only as a list of parts."""
    return [message | {"content": _parts(message["content"])} for message in messages]


def in_full(tools: list[Tool]) -> list[Tool]:
    """For a template that fails on a tool without a description or parameters."""
    usual = {"description": "", "parameters": {"type": "object", "properties": {}}}
    return [tool | {"function": tool["function"] | usual | tool["function"]} for tool in tools]


def _parts(content: Content) -> list[dict[str, Any]]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _joined(*contents: Content, by: str = "\n") -> Content:
    texts = [content for content in contents if content]
    if all(isinstance(text, str) for text in texts):
        return by.join(map(str, texts))
    return [part for text in texts for part in _parts(by) + _parts(text)][1:]
