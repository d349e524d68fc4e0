"""A request's messages or text, as tokens that fit the context."""

import inspect
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from jinja2 import Environment, TemplateError
from jinja2.meta import find_undeclared_variables

from megac.serve.dialects import Dialect
from megac.serve.images import Eyes
from megac.serve.lengths import surely_more
from megac.serve.protocol import Chat, ImageUrl, Message
from megac.serve.refusals import ApiError


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    media: dict[str, Any] | None = None  # the processor's output, if there are images


class Prompts:
    def __init__(self, tokenizer: Any, processor: Any, vocabulary: int, context: int) -> None:
        self._tokenizer, self._vocabulary, self._context = tokenizer, vocabulary, context
        self._eyes = Eyes(processor) if processor else None
        self.dialect = Dialect.of(tokenizer) if tokenizer.chat_template else None
        # The names that a request may set. Those of transformers' own arguments would let it replace the template.
        taken = {*inspect.signature(tokenizer.apply_chat_template).parameters, *tokenizer.special_tokens_map}
        self._variables = _variables_of(tokenizer.chat_template) - taken - {"self", "messages"}

    def plain(self, given: str | list[int]) -> Prompt:
        if isinstance(given, str):
            self._refuse_long(given, "prompt")
            given = self._tokenizer(given).input_ids
        return Prompt(self._checked(given, "prompt"))

    def chat(self, asked: Chat, tools: list[dict[str, Any]] | None) -> Prompt:
        if self.dialect is None:
            raise ApiError("This model has no chat template. Use /v1/completions.", "messages")
        images = images_of(asked)
        if images and self._eyes is None:
            raise ApiError("This model takes no images. Leave them out.", next(iter(images)))
        text = self.dialect.prompt([_in_template_form(m) for m in asked.messages], tools, **self._arguments(asked))
        self._refuse_long(text, "messages")
        if images and self._eyes:
            media = self._eyes.inputs(text, images)
            return Prompt(self._checked(media["input_ids"][0].tolist(), "messages"), media)
        return Prompt(self._checked(self._tokenizer(text, add_special_tokens=False).input_ids, "messages"))

    def _arguments(self, asked: Chat) -> dict[str, Any]:
        for name in sorted(asked.chat_template_kwargs.keys() - self._variables):
            message = f"The model's chat template has no variable {name:.64} that a request may set. Leave it out."
            raise ApiError(message, f"chat_template_kwargs.{name:.64}", code="unsupported_parameter")
        effort: dict[str, Any] = {}
        if asked.reasoning_effort == "none" and "enable_thinking" in self._variables:
            effort = {"enable_thinking": False}
        elif asked.reasoning_effort and "reasoning_effort" in self._variables:
            effort = {"reasoning_effort": asked.reasoning_effort}
        elif asked.reasoning_effort:
            message = f"The model's chat template has no reasoning_effort {asked.reasoning_effort}. Leave it out."
            raise ApiError(message, "reasoning_effort", code="unsupported_parameter")
        if any(asked.chat_template_kwargs.get(name, value) != value for name, value in effort.items()):
            raise ApiError("reasoning_effort contradicts chat_template_kwargs. Give only one.", "reasoning_effort")
        return asked.chat_template_kwargs | effort

    def _refuse_long(self, text: str, param: str) -> None:
        if surely_more(self._tokenizer, text, self._context):
            raise self._too_long(f"more than {self._context}", param)

    def _checked(self, tokens: list[int], param: str) -> list[int]:
        if not tokens:
            raise ApiError("The prompt is empty. Give at least one token.", param)
        if len(tokens) >= self._context:
            raise self._too_long(str(len(tokens)), param)
        if min(tokens) < 0 or max(tokens) >= self._vocabulary:
            raise ApiError(f"The prompt has a token id outside the model's 0 to {self._vocabulary - 1}.", param)
        return tokens

    def _too_long(self, count: str, param: str) -> ApiError:
        message = f"The prompt has {count} tokens, and the context of {self._context} must hold the reply too."
        return ApiError(f"{message} Shorten it.", param, code="context_length_exceeded")


def _variables_of(templates: str | dict[str, str] | None) -> set[str]:
    """The names that a chat template reads and has not set itself. `generation` is a tag of transformers' own."""
    jinja, names = Environment(extensions=["jinja2.ext.loopcontrols"]), set[str]()
    for template in templates.values() if isinstance(templates, dict) else [templates or ""]:
        with suppress(TemplateError):  # Rendering it will say so.
            names |= find_undeclared_variables(
                jinja.parse(re.sub(r"\{%[-+]?\s*(end)?generation\s*[-+]?%}", "", template))
            )
    return names


def images_of(asked: Chat) -> dict[str, ImageUrl]:
    """In their order, each under its place in the request."""
    return {
        f"messages[{m}].content[{p}].image_url": part.image_url
        for m, message in enumerate(asked.messages)
        for p, part in enumerate(message.content)
        if part.image_url
    }


def _in_template_form(message: Message) -> dict[str, Any]:
    """Templates for text alone take no parts, and few know the developer's role."""
    texts = [part.text or part.refusal or "" for part in message.content]
    content: Any = "\n".join(texts) or message.refusal or ""
    if any(part.image_url for part in message.content):
        pairs = zip(message.content, texts, strict=True)
        content = [{"type": "image"} if part.image_url else {"type": "text", "text": text} for part, text in pairs]
    calls = [
        {"type": "function", "id": c.id, "function": {"name": c.function.name, "arguments": c.function.arguments}}
        for c in message.tool_calls
    ]
    others = {
        "name": message.name,
        "reasoning_content": message.reasoning_content,
        "tool_call_id": message.tool_call_id,
        "tool_calls": calls or None,
    }
    role = "system" if message.role == "developer" else message.role
    return {"role": role, "content": content} | {name: value for name, value in others.items() if value is not None}
