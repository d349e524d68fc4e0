"""The load generator, against a real server of a tiny model."""

import pytest

import megac
from tests import tiny

serving = pytest.importorskip("megac.measure.serving")
from megac.measure import load, soak  # noqa: E402

SIZE = 512


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def served(request):
    model = tiny.build("llama", vocab_size=SIZE, num_hidden_layers=1, max_position_embeddings=2048)
    model, tokenizer = (
        megac.compile(model, device=request.param, precision="exact", frozen=True),
        serving.made_up_tokenizer(SIZE),
    )
    with serving.serving(model, tokenizer) as client:
        yield client, serving.words_of(tokenizer, SIZE)


def test_every_request_of_a_soak_is_answered_rightly(served, monkeypatch):
    client, words = served
    monkeypatch.setattr(soak, "_KNOWN", 6), monkeypatch.setattr(soak, "_PARTS", 2)
    result = soak.soak(client, 100, words, 0.002)
    assert not result.wrong and result.requests == dict(dropped=10, malformed=10, schema=10, known=40, signed=30)
    assert client.metric("megac_running_sequences") == client.metric("megac_waiting_sequences") == 0


def test_a_soak_notices_another_requests_tokens(served, monkeypatch):
    client, words = served
    monkeypatch.setattr(soak, "_KNOWN", 1)
    wrong = soak.soak(client, 10, dict(zip(words, [*words.values()][::-1], strict=True)), 0.002).wrong
    assert [why.split(":")[0] for why in wrong] == ["signed"] * 3


def test_each_case_is_timed(served, monkeypatch):
    monkeypatch.setattr(load, "_REPEATS", 1), monkeypatch.setattr(load, "_SETTLED", 2)
    monkeypatch.setattr(load, "LONG_PROMPT", 1500)
    found = load.timings(served[0], SIZE, 8, 12, 2048)
    assert len(found) == 7 and all(0 < seconds < 60 for seconds in found.values())
