"""What a request asks of the worker, and what is refused. The worker is a puppet."""

import base64
import copy
import io
import json

import pytest

from megac.runtime.request import Sampling
from tests.serve.servers import HELLO, NAME, smollm2_tokenizer, with_a_puppet

WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
    },
}
CALL = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}


@pytest.fixture(scope="module")
def client():
    with with_a_puppet(max_body=1 << 20) as client:
        yield client


@pytest.fixture(autouse=True)
def script(client):
    client.worker.says("Hi there")


def order_of(client, **fields):
    response = client.post(**fields)
    assert response.status_code == 200, response.text
    return client.worker.tickets[-1].order


def prompt_of(client, **fields):
    return smollm2_tokenizer().decode(order_of(client, **fields).prompt)


def refusal(response, status=400):
    assert response.status_code == status, response.text
    (error,) = response.json().values()
    assert error.keys() == {"message", "type", "param", "code"} and len(error["message"]) < 600
    return error


def test_every_setting_reaches_the_worker(client):
    settings = dict(temperature=0.5, top_k=7, top_p=0.9, min_p=0.1, seed=3, repetition_penalty=1.5, min_tokens=2)
    settings |= dict(frequency_penalty=0.25, presence_penalty=-1, logit_bias={"5": -100}, max_completion_tokens=9)
    order = order_of(client, **settings, logprobs=True, top_logprobs=4)
    rules, s = order.rules, order.rules.sampling
    assert (s.temperature, s.top_k, s.top_p, s.min_p) == (0.5, 7, 0.9, 0.1)
    assert order_of(client, seed=3).rules.sampling.seed == s.seed != order_of(client, seed=4).rules.sampling.seed
    assert (s.penalty, s.banned_steps, s.frequency, s.presence) == (1.5, 2, 0.25, -1)
    assert (rules.new_tokens, rules.bias, rules.top_logprobs, rules.seen) == (9, {5: -100}, 4, order.prompt)
    assert rules.banned == rules.stops == (2,) and order_of(client, ignore_eos=True).rules.stops == ()


def test_what_is_unset_has_openais_default(client):
    order = order_of(client)
    assert (order.rules.sampling.temperature, order.rules.sampling.top_k, order.rules.sampling.top_p) == (1, 0, 1)
    assert len(order.prompt) + order.rules.new_tokens == client.worker.context
    assert order.rules.sampling.seed != order_of(client).rules.sampling.seed
    assert order_of(client, prompt="a").rules.new_tokens == 16


def test_the_checkpoints_sampling_lies_under_the_requests():
    with with_a_puppet(config=dict(do_sample=True, temperature=0.6, top_k=20, eos_token_id=[7, 2])) as client:
        client.worker.says("a")
        rules = order_of(client, top_k=5).rules
        assert (rules.sampling.temperature, rules.sampling.top_k, rules.stops) == (0.6, 5, (7, 2))
    with with_a_puppet(config=dict(do_sample=False)) as client:
        client.worker.says("a")
        assert order_of(client).rules.sampling == Sampling()
        assert order_of(client, temperature=1).rules.sampling.temperature == 1


@pytest.mark.parametrize("fields", [dict(temperature=0), dict(temperature=1e-30), dict(top_p=0)])
def test_greedy(client, fields):
    assert order_of(client, seed=5, **fields).rules.sampling == Sampling()


def test_choices_have_seeds_of_their_own(client):
    order_of(client, n=3, seed=-1, top_k=10**9)
    samplings = [ticket.order.rules.sampling for ticket in client.worker.tickets[-3:]]
    assert len({s.seed for s in samplings}) == 3 and all(0 <= s.seed < 2**63 and s.top_k == 0 for s in samplings)
    assert (samplings[0].seed - 2 * samplings[1].seed + samplings[2].seed) % 2**63


def test_every_field_of_the_openai_client_may_be_null_and_idle_ones_anything(client):
    from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming as Chat
    from openai.types.completion_create_params import CompletionCreateParamsStreaming as Completion

    plain = order_of(client, seed=1)
    assert order_of(client, **dict.fromkeys(Chat.__annotations__) | dict(messages=HELLO, seed=1)) == plain
    idle = dict(user="u", metadata={"a": "b"}, store=False, service_tier="auto", modalities=["text"], tools=[], stop=[])
    assert order_of(client, seed=1, **idle, tool_choice="none", response_format={"type": "text"}) == plain
    assert order_of(client, **dict.fromkeys(Completion.__annotations__) | dict(prompt=[4], echo=False)).prompt == [4]


def test_roles_and_parts(client):
    parts = [{"type": "text", "text": "one", "id": "lc_1", "annotations": []}, "two"]  # as LangChain may send them
    text = prompt_of(
        client, messages=[{"role": "developer", "content": "Be brief"}, {"role": "user", "content": parts}]
    )
    assert text.startswith("<|im_start|>system\nBe brief<|im_end|>\n<|im_start|>user\none\ntwo<|im_end|>")


def test_tools_and_their_results_reach_the_prompt(client):
    called = {"role": "assistant", "content": None, "tool_calls": [CALL]}
    messages = [*HELLO, called, {"role": "tool", "tool_call_id": "a", "content": "9 degrees"}]
    text = prompt_of(client, messages=messages, tools=[WEATHER])
    assert '"required"' in text and "Oslo" in text and "9 degrees" in text
    assert "weather" not in prompt_of(client, tools=[WEATHER], tool_choice="none")


@pytest.mark.parametrize("arguments", ['{"city": "', "[1]"])
def test_a_conversation_goes_on_after_a_malformed_call(client, arguments):
    called = {"role": "assistant", "tool_calls": [CALL | {"function": {"name": "weather", "arguments": arguments}}]}
    messages = [*HELLO, called, {"role": "tool", "tool_call_id": "a", "content": "Try again."}]
    assert json.dumps({"invalid_json": arguments}) in prompt_of(client, messages=messages, tools=[WEATHER])


def test_a_misplaced_schema_is_shown_its_place(client):
    for misplaced in {"schema": {}}, {"json_schema": {"type": "object"}}:
        message = refusal(client.post(response_format={"type": "json_schema"} | misplaced))["message"]
        assert '"json_schema": {"name": "any", "schema": SCHEMA}' in message


def test_a_templates_variables():
    tokenizer = copy.deepcopy(smollm2_tokenizer())
    tokenizer.chat_template = "{{ messages[0].content }} {{ reasoning_effort }} {{ enable_thinking }} {{ mood }}."
    tokenizer.chat_template += "{% if false %}{% generation %}{{ '</think>' }}{% endgeneration %}{% endif %}"
    with with_a_puppet(tokenizer) as client:
        client.worker.says("a")
        assert prompt_of(client, reasoning_effort="low", chat_template_kwargs={"mood": "sad"}) == "Hello low  sad."
        assert prompt_of(client, reasoning_effort="none") == "Hello  False ."
        both = client.post(reasoning_effort="none", chat_template_kwargs={"enable_thinking": True})
        assert refusal(both)["param"] == "reasoning_effort"
        for word in "think", "content", "if":
            assert refusal(client.post(chat_template_kwargs={word: False}))["code"] == "unsupported_parameter"


def test_a_model_without_a_template_only_completes():
    tokenizer = copy.deepcopy(smollm2_tokenizer())
    tokenizer.chat_template = None
    with with_a_puppet(tokenizer) as client:
        client.worker.says("a")
        assert "/v1/completions" in refusal(client.post())["message"]
        assert client.complete("b").choices[0].text == "a"


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def image(url, **more):
    return {"type": "image_url", "image_url": {"url": url, **more}}


def schema(definition):
    return {"type": "json_schema", "json_schema": {"name": "a", "schema": definition}}


REFUSED = [
    ("temperature", dict(temperature=2.5)),
    ("temperature", dict(temperature="1")),
    ("max_tokens", dict(max_tokens=0)),
    ("max_tokens", dict(max_tokens=True)),
    ("max_tokens", dict(max_tokens=500)),
    ("max_tokens", dict(max_tokens=10**30)),
    ("max_tokens", dict(max_tokens=3, max_completion_tokens=4)),
    ("max_completion_tokens", dict(max_completion_tokens=500)),
    ("min_tokens", dict(min_tokens=5, max_tokens=4)),
    ("n", dict(n=129)),
    ("seed", dict(seed=2**64)),
    ("stop[0]", dict(stop="")),
    ("stop", dict(stop=["a"] * 17)),
    ("logit_bias", dict(logit_bias={"49152": 1})),
    ("logit_bias", dict(logit_bias={"cat": 1})),
    ("logit_bias.5", dict(logit_bias={"5": 101})),
    ("top_logprobs", dict(top_logprobs=2)),
    ("top_logprobs", dict(logprobs=True, top_logprobs=21)),
    ("store", dict(store=True)),
    ("audio", dict(audio={"voice": "alloy", "format": "wav"})),
    ("modalities[0]", dict(modalities=["audio"])),
    ("functions", dict(functions=[WEATHER["function"]])),
    ("web_search_options", dict(web_search_options={})),
    ("verbosity", dict(verbosity="low")),
    ("temprature", dict(temprature=0)),
    ("reasoning_effort", dict(reasoning_effort="high")),
    ("chat_template_kwargs.chat_template", dict(chat_template_kwargs={"chat_template": "{{ 1 }}"})),
    ("chat_template_kwargs.messages", dict(chat_template_kwargs={"messages": []})),
    ("messages", dict(messages=None)),
    ("messages", dict(messages=[])),
    ("messages", dict(messages="Hello")),
    ("messages[0]", dict(messages=["Hello"])),
    ("messages[0]", dict(messages=[{"role": "user"}])),
    ("messages[0]", dict(messages=[{"role": "tool", "content": "a"}])),
    ("messages[0].role", dict(messages=[{"role": "robot", "content": "a"}])),
    ("messages[0].content[0].type", dict(messages=user({"type": "input_audio"}))),
    ("messages[0].content[0]", dict(messages=user({"type": "text"}))),
    ("messages[0].content[0].image_url", dict(messages=user(image("data:image/png;base64,AAAA")))),
    ("messages", dict(messages=user({"type": "text", "text": "word " * 600}))),
    ("messages", dict(messages=user({"type": "text", "text": "word " * 200_000}))),
    (
        "messages[0].tool_calls[0].function.arguments",
        dict(messages=[{"role": "assistant", "tool_calls": [CALL | {"function": {"name": "a", "arguments": 5}}]}]),
    ),
    ("tools", dict(tools=[WEATHER, WEATHER])),
    ("tools[0].type", dict(tools=[{"type": "custom"}])),
    ("tool_choice", dict(tool_choice="required")),
    ("tool_choice.type", dict(tools=[WEATHER], tool_choice="any")),
    ("tool_choice", dict(tools=[WEATHER], tool_choice={"type": "function", "function": {"name": "other"}})),
    ("response_format", dict(response_format={"type": "json_schema"})),
    ("response_format.json_schema.schema", dict(response_format={"type": "json_schema", "json_schema": {"name": "a"}})),
    ("response_format.json_schema", dict(response_format=schema({"name": "a", "schema": {"type": "boolean"}}))),
    ("ignore_eos", dict(response_format={"type": "json_object"}, ignore_eos=True)),
    (None, dict(response_format=schema({"type": "no such type"}))),
    ("prompt", dict(prompt="")),
    ("prompt", dict(prompt=[])),
    ("prompt", dict(prompt=[49152])),
    ("prompt", dict(prompt=[[1], [-1]])),
    ("prompt", dict(prompt=[2**70])),
    ("prompt", dict(prompt=[1, "a"])),
    ("prompt", dict(prompt=[1.5])),
    ("prompt", dict(prompt=[1] * 512)),
    ("prompt", dict(prompt=["a"] * 65, n=2)),
    ("echo", dict(prompt="a", echo=True)),
    ("suffix", dict(prompt="a", suffix="b")),
    ("best_of", dict(prompt="a", best_of=2)),
]


@pytest.mark.parametrize(("param", "fields"), REFUSED, ids=[f"{k}-{param}" for k, (param, _) in enumerate(REFUSED)])
def test_refused_by_name(client, param, fields):
    before = len(client.worker.tickets)
    assert refusal(client.post(**fields))["param"] == param and len(client.worker.tickets) == before


def body_with(text):
    return b'{"messages": [{"role": "user", "content": "a"}], ' + text + b"}"


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{",
        b"[]",
        b"null",
        b"\xff\xfe{\x00}\x00",
        b"[" * 100_000,
        body_with(b'"metadata": ' + b"[" * 5000 + b"]" * 5000),
        body_with(b'"stop": "\\ud800"'),
        body_with(b'"\\udc00": 1'),
        body_with(b'"stop": "\xe9"'),
        body_with(b'"temperature": NaN'),
        body_with(b'"presence_penalty": 1e999'),
        body_with(b'"top_p": 1' + b"0" * 400),
        body_with(b'"seed": ' + b"9" * 5000),
        body_with(b'"' + b"x" * 5000 + b'": 1'),
        body_with(b'"response_format": ' + json.dumps(schema({"maximum": 7})).replace("7", "1e999").encode()),
    ],
    ids=lambda body: ascii(body[-24:]),
)
def test_bad_json(client, body):
    assert refusal(client.http.post("/v1/chat/completions", content=body))["type"] == "invalid_request_error"


def test_a_byte_order_mark_is_skipped(client):
    assert client.http.post("/v1/chat/completions", content=b"\xef\xbb\xbf" + body_with(b'"n": 1')).status_code == 200


def test_a_large_body_is_refused_whether_or_not_it_states_its_length(client):
    for content in (b" " * (2 << 20), iter([b" " * (1 << 16)] * 32)):
        assert refusal(client.http.post("/v1/completions", content=content), 413)["code"] == "request_too_large"


def test_models_and_routes(client):
    assert [model.id for model in client.openai.models.list()] == [client.openai.models.retrieve(NAME).id] == [NAME]
    for response in (client.post(model="gpt-4o"), client.http.get("/v1/models/a/b")):
        error = refusal(response, 404)
        assert error["code"] == "model_not_found" and NAME in error["message"]
    assert "/v1/chat/completions" in refusal(client.http.post("/v1/responses"), 404)["message"]
    assert refusal(client.http.post("/v1/chat/completions/"), 404)
    assert refusal(client.http.get("/v1/chat/completions"), 405) and refusal(client.http.get("/%ff%00"), 404)


def test_the_key():
    with with_a_puppet(api_key="sesame") as client:
        client.worker.says("a")
        assert client.chat().choices[0].message.content == "a" and client.http.get("/health").status_code == 200
        for given in (b"", b"Bearer sesam", b"Basic sesame", b"Bearer s\xe9same"):
            for method, route in (("POST", "/v1/completions"), ("GET", "/v1/models"), ("GET", "/metrics")):
                response = client.http.request(method, route, headers={b"authorization": given})
                assert refusal(response, 401)["code"] == "invalid_api_key"


def data_url(size, colour="white", kind="PNG", mode="RGB"):
    from PIL import Image

    Image.new(mode, size, colour).save(file := io.BytesIO(), kind)
    return f"data:image/{kind.lower()};base64,{base64.b64encode(file.getvalue()).decode()}"


def test_images_and_their_limits():
    import torch

    seen = []

    def processor(text, images, **_):
        seen.append([(each.size, each.mode) for each in images[0]])
        return {"input_ids": torch.tensor([[1, 2, 3]])}

    tokenizer = copy.deepcopy(smollm2_tokenizer())
    tokenizer.chat_template = "{{ messages[0].content }}"
    with with_a_puppet(tokenizer, processor=processor) as client:
        client.worker.says("a")
        parts = image(data_url((9, 5), kind="GIF")), image(data_url((1024, 64), kind="JPEG"), detail="low")
        order = order_of(client, messages=user(*parts))
        assert order.prompt == order.media["input_ids"][0].tolist() == [1, 2, 3]
        assert seen == [[((9, 5), "RGB"), ((512, 32), "RGB")]]
        for code, urls in (
            ("invalid_image_url", [f"http://127.0.0.1:{client.port}/health"]),
            ("invalid_image", ["data:image/png;base64,é"]),
            ("invalid_image", [data_url((64, 64))[:100]]),
            ("invalid_image", [data_url((4, 4), kind="TIFF")]),
            ("image_too_large", [data_url((5000, 5000), mode="1")] * 2),
            ("image_too_large", [data_url((15000, 15000), mode="1")]),
            (None, [data_url((1, 1))] * 17),
        ):
            assert refusal(client.post(messages=user(*map(image, urls))))["code"] == code
        assert len(seen) == 1
