"""The `openai` client and LangChain drive a server process on the real SmolLM2."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests import real
from tests.serve.servers import NAME, as_a_process, openai, smollm2_tokenizer

jsonschema = pytest.importorskip("jsonschema")
langchain_openai = pytest.importorskip("langchain_openai")
pydantic = pytest.importorskip("pydantic")

pytestmark = pytest.mark.slow

# SmolLM2's own system message would be most of each prompt.
BRIEF = {"role": "system", "content": "Be brief."}
QUESTIONS = ["What is the capital of France?", "Écris « bonjour » en russe."]


def asking(question):
    return [BRIEF, {"role": "user", "content": question}]


@pytest.fixture(scope="module")
def client():
    with as_a_process(real.SMOLLM2, "--precision", "exact") as client:
        yield client


@pytest.fixture(scope="module")
def chat_model(client):
    own = openai.DefaultHttpxClient(trust_env=False)
    options = dict(model=NAME, temperature=0, max_retries=0, http_client=own)
    return langchain_openai.ChatOpenAI(base_url=client.url, api_key="none", max_tokens=40, **options)


def together(calls):
    with ThreadPoolExecutor(8) as threads:
        return [future.result() for future in [threads.submit(call) for call in calls]]


def test_both_clients_get_transformers_text_whole_and_streamed(client, chat_model):
    tokenizer, reference = smollm2_tokenizer(), AutoModelForCausalLM.from_pretrained(real.SMOLLM2, dtype=torch.float32)
    options = dict(temperature=0, max_tokens=8)
    for question in QUESTIONS:
        messages = asking(question)
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        tokens = reference.generate(**inputs, max_new_tokens=8, do_sample=False)[0, inputs.input_ids.shape[1] :]
        text = tokenizer.decode(inputs.input_ids[0])
        texts = together(
            [
                lambda m=messages: client.chat(m, **options).choices[0].message.content,
                lambda m=messages: "".join(
                    chunk.choices[0].delta.content or "" for chunk in client.chat(m, **options, stream=True)
                ),
                lambda t=text: client.complete(t, **options).choices[0].text,
                lambda t=text: "".join(chunk.choices[0].text for chunk in client.complete(t, **options, stream=True)),
                lambda m=messages: chat_model.invoke(m, max_tokens=8).content,
                lambda m=messages: "".join(chunk.content for chunk in chat_model.stream(m, max_tokens=8)),
            ]
        )
        assert texts == [tokenizer.decode(tokens, skip_special_tokens=True)] * 6


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


DIGIT = {"type": "integer", "minimum": 1, "maximum": 9}
SCHEMAS = [
    record(ok={"type": "boolean"}),
    record(age={"type": "integer", "minimum": 18, "maximum": 99}),
    record(colour={"enum": ["red", "green", "blue"]}),
    record(code={"type": "string", "pattern": "^[A-Z]{2}[0-9]$"}),
    record(name={"type": "string", "minLength": 1, "maxLength": 5}),
    {"type": "array", "items": DIGIT, "minItems": 2, "maxItems": 3},
    record(x={"anyOf": [DIGIT, {"type": "null"}]}),
    record(a={"$ref": "#/$defs/inner"}) | {"$defs": {"inner": record(b=DIGIT)}},
    {"type": "array", "prefixItems": [{"const": "n"}, {"type": "boolean"}], "minItems": 2, "items": False},
    record(n=DIGIT, odd={"type": "boolean"}),
]


def test_fifty_sampled_replies_are_valid_under_their_schemas(client):
    """The example keeps most replies on one line, and so short. `max_tokens` has room for the most indented one."""
    ask = {"role": "user", "content": "Give JSON."}
    messages = [BRIEF, ask, {"role": "assistant", "content": '{"a":1}'}, ask]

    def reply(seed):
        schema = SCHEMAS[seed % len(SCHEMAS)]
        asked = {"type": "json_schema", "json_schema": {"name": "reply", "strict": True, "schema": schema}}
        (choice,) = client.chat(messages, response_format=asked, seed=seed, max_tokens=300).choices
        assert choice.finish_reason == "stop"
        jsonschema.validate(value := json.loads(choice.message.content), schema)
        return json.dumps(value)

    replies = together([lambda seed=seed: reply(seed) for seed in range(50)])
    assert len(replies) == 50 and len(set(replies)) > 2 * len(SCHEMAS)


class Weather(pydantic.BaseModel):
    city: Literal["Paris", "Oslo"]


def test_both_clients_parse_structured_output(client, chat_model):
    messages, parse = asking("Name the capital of France."), client.openai.chat.completions.parse
    parsed = together(
        [
            lambda: (
                parse(model=NAME, messages=messages, response_format=Weather, temperature=0).choices[0].message.parsed
            ),
            lambda: chat_model.with_structured_output(Weather).invoke(messages),
        ]
    )
    assert parsed == [Weather(city="Paris")] * 2


def test_a_tool_round_trip_with_each_client(client, chat_model):
    """The model is too small to call a tool by itself, so the call is forced."""
    messages, tools, result = asking("What is the weather in Paris?"), [openai.pydantic_function_tool(Weather)], "Sunny"

    def by_openai():
        options = dict(tools=tools, temperature=0, parallel_tool_calls=False)
        (choice,) = client.chat(messages, tool_choice="required", max_tokens=40, **options).choices
        (call,) = choice.message.tool_calls
        assert choice.finish_reason == "tool_calls"
        said = [*messages, choice.message, {"role": "tool", "tool_call_id": call.id, "content": result}]
        reply = client.chat(said, max_tokens=12, **options)
        assert reply.usage.prompt_tokens_details.cached_tokens > 0
        return call.function.name, json.loads(call.function.arguments), reply.choices[0].message.content

    def by_langchain():
        first, *rest = chat_model.bind_tools(tools, tool_choice="Weather").stream(messages)
        (call,) = (called := sum(rest, first)).tool_calls
        said = [*messages, called, {"role": "tool", "tool_call_id": call["id"], "content": result}]
        return call["name"], call["args"], chat_model.bind_tools(tools).invoke(said, max_tokens=12).content

    ours, theirs = together([by_openai, by_langchain])
    assert ours == theirs and ours[:2] == ("Weather", {"city": "Paris"}) and ours[2].strip()
