"""What a request may hold. A field that is not declared here is refused by name, so none is ever dropped."""

import codecs
from contextlib import suppress
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from megac.serve.refusals import ApiError

MOST_CHOICES = 128
MOST_MESSAGES = 4096
MOST_STOPS, LONGEST_STOP = 16, 1024
MOST_BIASES = 1024
MOST_LOGPROBS = 20

_SCHEMA_FORM = 'Give a schema as {"type": "json_schema", "json_schema": {"name": "any", "schema": SCHEMA}}.'

T = TypeVar("T")
# Without `fail_fast`, a list of a million wrong items would cost a million errors.
Items = Annotated[list[T], Field(fail_fast=True)]
# Fields of this type cannot change the answer, so any value will do.
Idle = Any


class _Object(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_unset(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError("it must be a JSON object")
        return {name: value for name, value in given.items() if value is not None}


class ImageUrl(_Object):
    url: str
    detail: Literal["auto", "low", "high", "original"] = "auto"


class Part(_Object):
    type: Literal["text", "image_url", "refusal"]
    text: str | None = None
    image_url: ImageUrl | None = None
    refusal: str | None = None
    prompt_cache_breakpoint: Idle = None
    cache_control: Idle = None
    id: Idle = None  # LangChain adds this and the next two to its blocks.
    index: Idle = None
    annotations: Idle = None

    @model_validator(mode="after")
    def _has_its_own_field(self) -> Self:
        if self.model_fields_set & {"text", "image_url", "refusal"} != {self.type}:
            raise ValueError(f"a part of type {self.type} must have the field {self.type}, and no other content")
        return self


def _as_parts(content: Any) -> Any:
    if not isinstance(content, str | list):
        return content
    parts = [content] if isinstance(content, str) else content
    return [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]


def _as_arguments(text: Any) -> Any:
    """A model's call may be malformed or cut short, and the conversation goes on. Templates take only objects."""
    if not isinstance(text, str):
        return text
    with suppress(ValueError):
        if isinstance(arguments := from_json(text.strip() or "{}", allow_inf_nan=False), dict):
            return arguments
    return {"invalid_json": text}


class Called(_Object):
    name: str
    arguments: Annotated[dict[str, Any], BeforeValidator(_as_arguments)] = Field(default_factory=dict)
    parsed_arguments: Idle = None  # The `openai` client adds this, `index` and `parsed` to the replies that it keeps.


class ToolCall(_Object):
    type: Literal["function"] = "function"
    id: str
    function: Called
    index: Idle = None


class Message(_Object):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[Items[Part], BeforeValidator(_as_parts)] = Field(default_factory=list)
    name: str | None = None
    tool_calls: Items[ToolCall] = Field(default_factory=list)
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    refusal: str | None = None
    annotations: Idle = None
    parsed: Idle = None

    @model_validator(mode="after")
    def _suits_its_role(self) -> Self:
        if self.role != "assistant" and (self.tool_calls or self.reasoning_content or self.refusal):
            raise ValueError("only an assistant's message may have tool_calls, reasoning_content or a refusal")
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError(f"a message of role {self.role} must have content")
        if (self.role == "tool") != (self.tool_call_id is not None):
            raise ValueError("a message of role tool must have a tool_call_id, and no other may")
        return self


class Function(_Object):
    name: Annotated[str, Field(pattern=r"^[\w.:-]{1,128}$")]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(_Object):
    type: Literal["function"]
    function: Function


class JsonSchema(_Object):
    name: Idle = None
    description: Idle = None
    definition: dict[str, Any] = Field(alias="schema")
    strict: bool | None = None  # The schema is enforced either way.

    @model_validator(mode="after")
    def _is_wrapped_once(self) -> Self:
        if isinstance(self.definition.get("schema"), dict):  # JSON Schema has no such keyword, and would ignore it.
            raise ValueError("its schema holds another under the key schema, and only that inner one belongs there")
        return self


class ResponseFormat(_Object):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("the type json_schema must have the field json_schema, and no other may")
        return self

    def enforced(self) -> dict[str, Any] | None:
        if self.json_schema:
            return self.json_schema.definition
        return {"type": "object"} if self.type == "json_object" else None


class ToolChoice(_Object):
    type: Literal["none", "auto", "required", "function"]
    function: Function | None = None

    @model_validator(mode="after")
    def _has_its_function(self) -> Self:
        if (self.type == "function") != (self.function is not None):
            raise ValueError("the type function must have the field function, and no other may")
        return self


class StreamOptions(_Object):
    include_usage: bool = False
    include_obfuscation: Idle = None


class Asked(_Object):
    """What both kinds of request share. Sampling that is None is left to the checkpoint's generation config."""

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] = 1
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    min_tokens: Annotated[int, Field(ge=0)] = 0
    ignore_eos: bool = False
    stop: Annotated[
        Items[Annotated[str, Field(min_length=1, max_length=LONGEST_STOP)]],
        Field(max_length=MOST_STOPS),
        BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop),
    ] = Field(default_factory=list)
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] = 0.0
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] = 0.0
    logit_bias: Annotated[dict[str, Annotated[float, Field(ge=-100, le=100)]], Field(max_length=MOST_BIASES)] = Field(
        default_factory=dict
    )
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    response_format: ResponseFormat = Field(default_factory=lambda: ResponseFormat(type="text"))
    user: Idle = None


class Chat(Asked):
    messages: Annotated[Items[Message], Field(min_length=1, max_length=MOST_MESSAGES)]
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=MOST_LOGPROBS)] = 0
    tools: Items[Tool] = Field(default_factory=list)
    tool_choice: Annotated[
        ToolChoice, BeforeValidator(lambda choice: {"type": choice} if isinstance(choice, str) else choice)
    ] = Field(default_factory=lambda: ToolChoice(type="auto"))
    parallel_tool_calls: bool = True
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    # These are taken only at their defaults.
    store: Literal[False] = False
    modalities: Items[Literal["text"]] = Field(default_factory=list)
    verbosity: Literal["medium"] = "medium"
    metadata: Idle = None
    prediction: Idle = None
    prompt_cache_key: Idle = None
    prompt_cache_options: Idle = None
    prompt_cache_retention: Idle = None
    safety_identifier: Idle = None
    service_tier: Idle = None

    @model_validator(mode="after")
    def _agrees_with_itself(self) -> Self:
        if self.max_completion_tokens and self.max_tokens not in (None, self.max_completion_tokens):
            raise ApiError("max_tokens and max_completion_tokens differ. Give only one of the two.", "max_tokens")
        self.max_tokens = self.max_tokens or self.max_completion_tokens
        if self.top_logprobs and not self.logprobs:
            raise ApiError("top_logprobs needs logprobs. Set logprobs to true.", "top_logprobs")
        names, choice = [tool.function.name for tool in self.tools], self.tool_choice
        if len(set(names)) < len(names):
            raise ApiError("Two of the tools have the same name. Rename one.", "tools")
        if choice.type == "required" and not names:
            raise ApiError("tool_choice asks for a call, and there are no tools. Give some.", "tool_choice")
        if choice.function and choice.function.name not in names:
            raise ApiError(f"tool_choice names {choice.function.name}, which is not in tools. Add it.", "tool_choice")
        return self


def _as_prompts(given: Any) -> Any:
    several = isinstance(given, list) and given and isinstance(given[0], str | list)
    prompts = given if several else [given]
    if not all(isinstance(p, str) or (isinstance(p, list) and set(map(type, p)) <= {int}) for p in prompts):
        raise ValueError("it must be a text, a list of token ids, or a list of either")
    return prompts


class Completion(Asked):
    prompt: Annotated[list[Any], BeforeValidator(_as_prompts)]
    logprobs: Annotated[int, Field(ge=0, le=MOST_LOGPROBS)] | None = None
    # These are taken only at their defaults.
    best_of: int = 1
    echo: Literal[False] = False
    suffix: Literal[""] = ""

    @model_validator(mode="after")
    def _agrees_with_itself(self) -> Self:
        if self.best_of not in (1, self.n):
            raise ApiError("best_of is not supported. Ask for n choices with logprobs, and pick one.", "best_of")
        if (count := len(self.prompt) * self.n) > MOST_CHOICES:
            raise ApiError(f"The prompts and n make {count} choices, of at most {MOST_CHOICES}. Send fewer.", "prompt")
        return self


Kind = TypeVar("Kind", bound=Asked)


def parse(kind: type[Kind], body: bytes) -> Kind:
    """pydantic's parser refuses what Python's lets in: NaN, lone surrogates, and nesting more than 200 deep."""
    try:
        data = from_json(body.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(f"The body is not valid JSON in UTF-8: {error}. Correct it.", code="invalid_json") from None
    try:
        return kind.model_validate(data)
    except ValidationError as errors:
        first = errors.errors(include_url=False, include_context=False, include_input=False)[0]
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step:.64}" for step in first["loc"])[1:]
    form = _SCHEMA_FORM if path.startswith("response_format") else None  # where a field is more likely misplaced
    if first["type"] == "extra_forbidden":
        raise ApiError(f"{path} is not supported. {form or 'Leave it out.'}", path, code="unsupported_parameter")
    if first["type"] == "missing":
        raise ApiError(f"{path} is missing. {form or 'Add it.'}", path, code="missing_required_parameter")
    cause = first["msg"].removeprefix("Value error, ").replace("Input should", "it must")
    cause = cause.partition(" after validation")[0]
    message = f"{path or 'The body'} is not valid: {cause[0].lower()}{cause[1:]}."
    raise ApiError(message, path or None, code="invalid_value")
