"""The forms of replies, and what happens when a client or the worker fails. The worker is a puppet."""

import copy
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import product
from types import SimpleNamespace

import pytest

from megac.engine.batcher import Logprobs
from megac.errors import DeviceError, InputError
from tests.serve.servers import HELLO, NAME, Token, openai, server, smollm2_tokenizer, with_a_puppet
from tests.serve.test_requests import WEATHER, refusal
from tests.waiting import until

WORD = Token(smollm2_tokenizer().encode(" word")[0], None, 0, None)
END = Token(2, "stop", 0, None)


@pytest.fixture(scope="module")
def shared():
    with with_a_puppet() as client:
        yield client


@pytest.fixture
def client(shared):
    shared.worker.script, shared.worker.refusal, shared.worker.tickets = None, None, []
    return shared


def tickets(client, count=1):
    until(lambda: len(client.worker.tickets) >= count)
    return client.worker.tickets


def test_a_streams_events(client):
    client.worker.says("Grüße 🦜")
    response = client.post(stream=True, stream_options={"include_usage": True})
    assert response.headers["content-type"] == "text/event-stream"
    *events, done, rest = response.text.split("\n\n")
    *chunks, end, usage = (json.loads(event.removeprefix("data: ")) for event in events)
    assert (done, rest) == ("data: [DONE]", "")
    for chunk in (*chunks, end, usage):
        assert openai.types.chat.ChatCompletionChunk.model_validate(chunk, strict=True).id == usage["id"]
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    assert [delta.get("role") for delta in deltas] == ["assistant"] + [None] * (len(deltas) - 1)
    assert "".join(delta["content"] for delta in deltas) == "Grüße 🦜"
    assert end["choices"] == [{"index": 0, "delta": {}, "logprobs": None, "finish_reason": "stop"}]
    assert end["usage"] is None and usage["choices"] == []
    assert usage["usage"]["completion_tokens"] == len(client.worker.script)


def test_whole_replies_have_openais_types(client):
    client.worker.says("One two three")
    chat = openai.types.chat.ChatCompletion.model_validate(client.post(max_tokens=2).json(), strict=True)
    assert (chat.choices[0].message.content, chat.choices[0].finish_reason, chat.model) == ("One two", "length", NAME)
    text = openai.types.Completion.model_validate(client.post(prompt=[[5, 6], "a"], n=2).json(), strict=True)
    assert [(choice.index, choice.text) for choice in text.choices] == [(k, "One two three") for k in range(4)]
    assert [len(ticket.order.prompt) for ticket in client.worker.tickets[1:]] == [2, 2, 1, 1]
    assert (text.usage.prompt_tokens, text.usage.completion_tokens, text.usage.total_tokens) == (3, 16, 19)


def test_the_clients_own_sum_of_a_stream_has_each_logprob_once(client):
    with client.openai.chat.completions.stream(model=NAME, messages=HELLO, n=2, logprobs=True) as stream:
        for ticket, token in product(tickets(client, 2), (WORD, WORD, END)):
            ticket.give(replace(token, logprobs=Logprobs(-1.0, [])))
        choices = stream.get_final_completion().choices
    assert [[entry.token for entry in choice.logprobs.content] for choice in choices] == [[" word"] * 2] * 2


@pytest.fixture
def thinker():
    tokenizer = copy.deepcopy(smollm2_tokenizer())
    tokenizer.chat_template += "{% if enable_thinking is false %}<think></think>{% endif %}"
    with with_a_puppet(tokenizer) as client:
        yield client


def test_reasoning_and_calls_whole_and_streamed(thinker):
    client = thinker
    calls = (
        f'<tool_call>\n{{"name": "weather", "arguments": {{"city": "{c}"}}}}\n</tool_call>' for c in ("Oslo", "Rom")
    )
    client.worker.says("<think>\nTwo cities.\n</think>\n\n" + "\n".join(calls))
    whole = client.chat(tools=[WEATHER])
    with client.openai.chat.completions.stream(model=NAME, messages=HELLO, tools=[WEATHER]) as stream:
        streamed = stream.get_final_completion()
    for (choice,) in (whole.choices, streamed.choices):
        message = choice.message
        assert choice.finish_reason == "tool_calls" and not message.content
        assert message.reasoning_content.strip() == "Two cities."
        assert [json.loads(call.function.arguments) for call in message.tool_calls] == [
            {"city": "Oslo"},
            {"city": "Rom"},
        ]
        assert len({call.id for call in message.tool_calls}) == 2
        results = [{"role": "tool", "tool_call_id": call.id, "content": "9"} for call in message.tool_calls]
        assert client.post(messages=[*HELLO, message.model_dump(), *results], tools=[WEATHER]).status_code == 200


def test_a_stop_text_cancels_its_choice_alone(client):
    stream = client.chat(stream=True, n=2, stop="d wo")
    first, second = tickets(client, 2)
    for _ in range(4):
        first.give(WORD)
    until(lambda: first.cancelled)
    assert not second.cancelled
    second.give(END)
    choices = [chunk.choices[0] for chunk in stream]
    assert "".join(choice.delta.content or "" for choice in choices if choice.index == 0).strip() == "wor"
    assert [(choice.index, choice.finish_reason) for choice in choices if choice.finish_reason] == [
        (0, "stop"),
        (1, "stop"),
    ]


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_cancels_its_tickets(client, stream):
    left = client.metric('megac_requests_total{status="499"}')
    with client.sent(stream=stream, n=2):
        assert not any(ticket.cancelled for ticket in tickets(client, 2))
    until(lambda: all(ticket.cancelled for ticket in client.worker.tickets))
    until(lambda: client.metric('megac_requests_total{status="499"}') == left + 1)


def scored(count):
    return Token(WORD.id, None, 0, SimpleNamespace(chosen=-1.0, top=[(k, -float("inf")) for k in range(count)]))


def test_a_client_that_does_not_read_is_cut_off_and_holds_up_no_other(client):
    with client.sent(stream=True, logprobs=True, top_logprobs=20) as stalled:
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        (ticket,) = tickets(client)
        client.worker.says("Still here")
        for _ in range(100):
            for _ in range(500):
                ticket.give(scored(20))
            assert client.chat().choices[0].message.content == "Still here"
            if ticket.cancelled:
                break
        assert ticket.cancelled
        received = bytearray()
        while b"[DONE]" not in received[-100:]:
            received += stalled.recv(1 << 20)
        assert b"behind the stream" in received[-400:] and b'"logprob":-9999.0' in received[:2000]


def test_a_whole_reply_holds_only_so_many_logprobs(client):
    with ThreadPoolExecutor(1) as thread:
        response = thread.submit(client.post, logprobs=True, top_logprobs=20)
        (ticket,) = tickets(client)
        for _ in range(7000):
            ticket.give(scored(20))
        assert refusal(response.result())["param"] == "logprobs" and ticket.cancelled


def test_an_error_ends_its_request_alone(client):
    failing, other = client.chat(stream=True, n=2), client.chat(stream=True)
    first, sibling, third = tickets(client, 3)
    first.give(WORD)
    first.give(InputError("It does not fit."))
    assert "word" in "".join(next(failing).choices[0].delta.content for _ in range(2))
    with pytest.raises(openai.APIError, match="It does not fit"):
        next(failing)
    assert sibling.cancelled and not third.cancelled
    third.give(END)
    assert [chunk.choices[0].finish_reason for chunk in other] == [None, "stop"]


def test_a_full_queue(client):
    from megac.serve.worker import BusyError

    client.worker.refusal = BusyError("The queue is full.")
    response = client.post(stream=True)
    assert refusal(response, 429)["code"] == "queue_full" and response.headers["retry-after"] == "1"


def test_a_bug_shows_the_client_no_details(client, caplog):
    client.worker.refusal = KeyError("private")
    assert "private" not in refusal(client.post(), 500)["message"] and "private" in caplog.text


def test_metrics(client):
    client.worker.says("One two")
    names = "megac_completion_tokens_total", "megac_prompt_tokens_total", "megac_first_token_seconds_count"
    before = [client.metric(name) for name in names]
    client.complete([5, 6, 7, 8])
    assert [client.metric(name) - was for name, was in zip(names, before, strict=True)] == [3, 4, 1]
    client.worker.waiting = 5
    assert client.metric("megac_waiting_sequences") == 5


def test_it_is_healthy_only_between_warming_and_draining():
    with with_a_puppet(warm=False) as client:
        assert refusal(client.http.get("/health"), 503)["code"] == refusal(client.post(), 503)["code"] == "warming_up"
        client.worker.ready.set()
        assert client.http.get("/health").status_code == 200
        stream = client.chat(stream=True)
        client.stop.set()
        until(lambda: client.http.get("/health").status_code == 503)
        assert refusal(client.post(), 503)["code"] == "draining" and not client.ended.done()
        tickets(client)[0].give(END)
        assert [chunk.choices[0].finish_reason for chunk in stream] == [None, "stop"]
        assert client.ended.result(10) is None


def test_draining_has_a_bound(monkeypatch, caplog):
    monkeypatch.setattr(server, "DRAIN_SECONDS", 0.2)
    monkeypatch.setattr(server, "_FLUSH_SECONDS", 0.5)
    with with_a_puppet() as client, socket.create_connection(("127.0.0.1", client.port)) as stalled:
        stalled.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: test\r\nContent-Length: 9\r\n\r\n{")
        stream = client.chat(stream=True)
        client.stop.set()
        with pytest.raises(openai.APIError, match="stopped"):
            next(stream)
        assert client.ended.result(10) is None and "Traceback" not in caplog.text


def test_a_fault_fails_the_open_requests_and_is_raised():
    with with_a_puppet() as client, ThreadPoolExecutor(1) as thread:
        stream, whole = client.chat(stream=True), thread.submit(client.post)
        tickets(client, 2)
        client.worker.fault = DeviceError("The GPU failed.")
        client.worker.stop()
        with pytest.raises(openai.APIError, match="The GPU failed"):
            next(stream)
        assert refusal(whole.result(), 503)["message"] == "The GPU failed."
        assert client.ended.exception(10) is client.worker.fault
