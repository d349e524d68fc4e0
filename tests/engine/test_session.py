"""The engine by itself: sequences that join, leave and differ in their rules."""

from functools import cache

import pytest
import torch

import megac
from megac.engine.sequence import Rules
from megac.engine.session import open_session
from megac.errors import UnsupportedModelError
from megac.generation.adapter import engine_and_weights
from megac.measure.verify import continuation, greedy, random_prompts
from megac.runtime.request import Sampling
from megac.schedule.knobs import Variant
from tests import tiny
from tests.marks import slow
from tests.twin.executor import TwinBackend


@cache
def compiled_on(where):
    with pytest.MonkeyPatch.context() as patch:
        if where == "twin":
            patch.setattr("megac.api.CpuBackend", TwinBackend)
        model = tiny.build("llama", num_key_value_heads=2, num_hidden_layers=1).to("cuda" if where == "cuda" else "cpu")
        return megac.compile(model, precision="exact")


@pytest.fixture(params=["cpu", slow("twin"), pytest.param("cuda", marks=pytest.mark.gpu)])
def model(request):
    engine_and_weights(compiled := compiled_on(request.param))[0].release()
    return compiled


def test_sequences_join_and_leave_between_steps(model):
    reference, prompts = tiny.reference(model), random_prompts(model, [3, 4, 40])
    with open_session(*engine_and_weights(model)) as session:
        first = session.add(prompts[0], Rules(9))
        assert [session.step() for _ in range(3)] == [[first]] * 3
        second = session.add(prompts[1], Rules(9))  # its prompt and the first's next token share a step
        assert [session.step() for _ in range(2)] == [[first, second]] * 2
        third = session.add(prompts[2], Rules(2))  # the others wait for its prefill
        assert [session.step() for _ in range(2)] == [[third], [first, second, third]]
        session.cancel(second)
        assert list(iter(session.step, [])) == [[first]] * 3
    for sequence, prompt, count in zip((first, second, third), prompts, (9, 3, 2), strict=True):
        assert sequence.finished and sequence.tokens == continuation(reference, prompt, count)


def test_each_sequence_has_its_own_stops_and_sampling(model):
    reference, (prompt,) = tiny.reference(model), random_prompts(model, [2])
    plain, drawn = continuation(reference, prompt, 6), Rules(6, sampling=Sampling(temperature=1.5, seed=7))
    penalised = greedy(reference, [prompt], 6, repetition_penalty=0.3)[0].tolist()
    with open_session(*engine_and_weights(model)) as session:
        stopped = session.add(prompt, Rules(6, stops=(plain[4],)))
        others = [session.add(prompt, Rules(6, sampling=Sampling(0.3), seen=prompt)), session.add(prompt, drawn)]
        while session.step():
            session.pause()  # the marks and the noise go on from what the host has taken
        alone = session.add(prompt, drawn)
        while session.step():
            pass
    assert stopped.tokens == plain[: plain.index(plain[4], 2) + 1]
    assert others[0].tokens == penalised != plain != others[1].tokens == alone.tokens


def test_a_ninth_sequence_takes_the_place_of_the_first_that_ends():
    model = compiled_on("cpu")
    prompts = random_prompts(model, [2] * 9)
    with open_session(*engine_and_weights(model)) as session:
        sequences = [session.add(prompt, Rules(2 if k == 3 else 4)) for k, prompt in enumerate(prompts)]
        assert [sequences[8] in stepped for stepped in iter(session.step, [])] == [False] * 2 + [True] * 4
    assert all(s.tokens == continuation(tiny.reference(model), s.tokens[:2], s.made) for s in sequences)


@pytest.mark.parametrize("fits", [True, False])
def test_a_short_turn_is_one_step_of_rows_and_a_long_one_a_prefill(fits, monkeypatch):
    model = megac.compile(tiny.model("llama"), precision="exact")
    (engine, _), used = engine_and_weights(model), []
    planner, executor = engine.planner, engine.executor

    def plan(variant, length):
        if variant.batch == 8 and not fits:
            raise UnsupportedModelError("no room")
        return planner(variant, length)

    monkeypatch.setattr(engine, "planner", plan)
    monkeypatch.setattr(engine, "executor", lambda variant, length: used.append(variant) or executor(variant, length))
    text, turn = random_prompts(model, [30, 7])
    for prompt in text, continuation(tiny.reference(model), text, 3) + turn:
        assert continuation(model, prompt, 3) == continuation(tiny.reference(model), prompt, 3)
    head = Variant(head_alone=True)
    assert used == [head, Variant(), Variant(8) if fits else head, Variant()]


@pytest.mark.parametrize("frozen", [False, True])
def test_the_checksum_comes_before_the_first_token_only_if_a_cache_is_reused(frozen, monkeypatch):
    model, events = megac.compile(tiny.model("llama"), precision="exact", frozen=frozen), []
    engine, weights = engine_and_weights(model)
    checksum, prefill = engine.backend.checksum, engine.prefill.run
    monkeypatch.setattr(engine.backend, "checksum", lambda parts: events.append("checksum") or checksum(parts))
    monkeypatch.setattr(engine.prefill, "run", lambda *args: events.append("prefill") or prefill(*args))
    first, other, more = random_prompts(model, [30, 30, 30])
    for prompt in first, first[:1] + other, first + more:
        continuation(model, prompt, 2)
    expected = ["prefill", "checksum", "prefill", "checksum", "checksum", "prefill"]
    assert events == [event for event in expected if event == "prefill" or not frozen]

    weight = weights["model.layers.0.self_attn.v_proj.weight"]
    weight.data = -weight.data  # another tensor, which even a frozen model sees
    assert continuation(model, first + more, 4) == continuation(tiny.reference(model), first + more, 4)
    assert megac.last_call(model).reused_tokens == 0


def test_a_frozen_model_sees_another_tensor_at_the_same_address():
    """Allocators give a freed weight's memory to the next tensor of its size."""
    model = megac.compile(tiny.build("llama", torch.float32), precision="exact", frozen=True)
    weight, (prompt,) = model.model.layers[0].self_attn.v_proj.weight, random_prompts(model, [40])
    memory, replies = weight.detach().numpy().copy(), []
    for _ in range(2):
        memory *= -1
        weight.data = torch.from_numpy(memory)
        replies += [continuation(model, prompt, 4), continuation(model, prompt, 4)]
        assert megac.last_call(model).reused_tokens > 0
        assert replies[-2] == continuation(tiny.reference(model), prompt, 4)
    assert replies[0] != replies[2]


def test_a_batch_may_have_more_sequences_than_the_context_has_positions():
    model = megac.compile(tiny.model("llama"), precision="exact", max_context=6)
    prompts = random_prompts(model, [2] * 8)
    assert greedy(model, prompts, 3).equal(greedy(tiny.reference(model), prompts, 3))
