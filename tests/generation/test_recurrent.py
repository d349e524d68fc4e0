"""A recurrent state through conversations, forks, batches, passed caches, launches that run ahead, and drafts."""

import copy

import pytest
import torch
from transformers import StoppingCriteria

import megac
from megac.engine.drafter import LOOKUP, Drafting
from megac.engine.sequence import Rules
from megac.engine.session import open_session
from megac.generation import past
from megac.generation.adapter import engine_and_weights, engine_of
from megac.generation.past import name_in_forward
from megac.measure.verify import continuation, greedy, random_prompts, verify
from megac.runtime import snapshots
from megac.runtime.cpu import CpuExecutor
from tests import tiny
from tests.marks import slow_but
from tests.speculation.drafters import FIXED
from tests.twin.executor import TwinBackend

pytestmark = pytest.mark.filterwarnings("error::megac.FallbackWarning")

WITH_CACHE = dict(return_dict_in_generate=True, use_cache=True)


@pytest.fixture(params=slow_but(tiny.RECURRENT_CASES, "delta"))
def model(request, pair):
    compiled, _ = pair(request.param)
    engine_of(compiled).pool.kept.clear()
    return compiled


def computed(model, prompt, new_tokens=6):
    """Checks the continuation, and returns it with how many of the prompt's tokens were not cached."""
    tokens = continuation(model, prompt, new_tokens)
    assert tokens == continuation(tiny.reference(model), prompt, new_tokens)
    return tokens, len(prompt) - megac.last_call(model).reused_tokens


def test_a_conversation_that_goes_on_or_forks_pays_for_its_new_tokens(model):
    first, more, other = random_prompts(model, [300, 20, 3])
    answered, paid = computed(model, first)
    assert paid == 300 and computed(model, first)[1] == 0
    assert computed(model, first + other)[1] == 3
    assert computed(model, first + other)[1] == 3  # the same rows again, from the same snapshot
    computed(model, first)
    answered, paid = computed(model, answered + more)
    assert paid == 21 and computed(model, answered + other)[1] == 4
    assert computed(model, first[:295] + more)[1] == 295 - 256 + 20  # from the last chunk before a prompt's end
    assert computed(model, first[:150] + more)[1] == 170
    assert computed(model, first[:150] + more[::-1] * 2)[1] == 150 - 128 + 40  # where the last prompt forked


def test_snapshots_keep_to_their_budget(model):
    (text,) = random_prompts(model, [20])
    for _ in range(2 * snapshots.MOST_SNAPSHOTS):
        text = continuation(model, [*text, 1, 2], 2)
    (cache,) = engine_of(model).pool.kept
    assert len(cache.recurrent.snapshots) == snapshots.MOST_SNAPSHOTS
    assert text == continuation(tiny.reference(model), text[:-2], 2)


def test_a_long_prompt_goes_through_several_passes(model):
    (prompt,) = random_prompts(model, [2200])
    computed(model, prompt, 3)
    assert computed(model, [*prompt[:1100], 1], 3)[1] == 1101 - 1024


def padded(prompts, device):
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=device)
    return dict(
        input_ids=ids, attention_mask=(torch.arange(width) >= width - torch.tensor([[*map(len, prompts)]]).T).to(ids)
    )


def test_each_sequence_of_a_batch_is_as_it_is_alone_and_keeps_its_state_when_it_ends(model):
    prompts = random_prompts(model, [2, 30, 70])
    alone = [continuation(tiny.reference(model), prompt, 8)[len(prompt) :] for prompt in prompts]
    stop, ends = alone[1][2], []
    made = model.generate(**padded(prompts, model.device), max_new_tokens=8, eos_token_id=stop, pad_token_id=0)
    for row, expected in zip(made[:, 70:].tolist(), alone, strict=True):
        ends.append(expected[: expected.index(stop) + 1] if stop in expected else expected)
        assert row[: len(ends[-1])] == ends[-1]
    assert computed(model, prompts[1] + ends[1] + [5])[1] == 2


def states_in(cache):
    held = ([getattr(layer, "keys", None), getattr(layer, "values", None)] for layer in cache.layers)
    recurrent = (
        getattr(layer, kind, {}).values() for layer in cache.layers for kind in ("conv_states", "recurrent_states")
    )
    return [tensor for tensors in (*held, *recurrent) for tensor in tensors if tensor is not None]


@pytest.mark.parametrize("name", slow_but(tiny.NEWER_CASES, "delta", "state-space", "latent-groups"))
def test_a_cache_goes_to_transformers_and_back(name, pair):
    model, reference = pair(name)
    prompts, argument = random_prompts(model, [9, 9]), name_in_forward(model)
    ours, theirs = (greedy(side, prompts, 5, **WITH_CACHE) for side in (model, reference))
    assert torch.equal(ours.sequences, theirs.sequences)
    for own, expected in zip(states_in(ours.past_key_values), states_in(theirs.past_key_values), strict=True):
        torch.testing.assert_close(own, expected, atol=1e-4, rtol=1e-4)
    longer = torch.cat([theirs.sequences, theirs.sequences[:, :3]], 1)
    given = longer if past.counts_positions(theirs.past_key_values) else longer[:, -4:]
    for cache in ours.past_key_values, theirs.past_key_values:
        ours, theirs = (
            greedy(side, given, 4, **{argument: copy.deepcopy(cache)}, **WITH_CACHE) for side in (model, reference)
        )
        assert torch.equal(ours.sequences, theirs.sequences)
        assert torch.equal(ours.sequences[:, -4:], greedy(reference, longer, 4)[:, -4:])
        for own, expected in zip(states_in(ours.past_key_values), states_in(theirs.past_key_values), strict=True):
            torch.testing.assert_close(own, expected, atol=1e-4, rtol=1e-4)


class After(StoppingCriteria):
    def __init__(self, length):
        self.length = length

    def __call__(self, ids, scores, **_):
        return torch.full((len(ids),), ids.shape[1] >= self.length)


def on_twin(name, monkeypatch, **options):
    """The twin ends a whole launch before the host takes a token, as a GPU may."""
    monkeypatch.setattr("megac.api.CpuBackend", TwinBackend)
    return megac.compile(tiny.model(name), precision="exact", **options)


@pytest.mark.slow
def test_a_launch_that_ran_ahead_of_a_stop_is_taken_back(monkeypatch):
    model = on_twin("delta", monkeypatch)
    (prompt,) = random_prompts(model, [20])
    settings = dict(stopping_criteria=[After(25)], **WITH_CACHE)
    ours, theirs = (greedy(side, [prompt], 12, **settings) for side in (model, tiny.reference(model)))
    for own, expected in zip(states_in(ours.past_key_values), states_in(theirs.past_key_values), strict=True):
        torch.testing.assert_close(own, expected, atol=1e-4, rtol=1e-4)
    (stopped,) = greedy(model, [prompt], 12, stopping_criteria=[After(25)]).tolist()
    assert computed(model, [*stopped, 7])[1] == 6


def test_a_stop_on_the_host_and_an_error_leave_no_wrong_state(model):
    (prompt,) = random_prompts(model, [20])
    (stopped,) = greedy(model, [prompt], 40, stopping_criteria=[After(25)]).tolist()
    text, _ = computed(model, [*stopped, 7])

    def failing(ids, scores):
        if ids.shape[1] > len(text) + 2:
            raise ZeroDivisionError
        return scores

    with pytest.raises(ZeroDivisionError):
        greedy(model, [text], 9, logits_processor=[failing])
    computed(model, [*continuation(tiny.reference(model), text, 3), 7])


def test_a_step_that_was_queued_behind_a_host_processor_is_taken_back(model):
    check_dropped_step(model)


@pytest.mark.slow
def test_a_queued_step_on_the_twin(monkeypatch):
    check_dropped_step(on_twin("state-space", monkeypatch))


def check_dropped_step(model):
    (prompt,) = random_prompts(model, [20])
    settings = dict(
        stopping_criteria=[lambda ids, scores: ids.shape[1] >= 25], logits_processor=[lambda ids, scores: scores]
    )
    (stopped,) = greedy(model, [prompt], 40, **settings).tolist()
    assert stopped == continuation(tiny.reference(model), prompt, len(stopped) - len(prompt))
    assert computed(model, [*stopped[:-1], 255 - stopped[-1], 7])[1] == 2


def check_drafts(model):
    """The lookup is told that the prompt is the reply with every fifth token changed, so it keeps and drops drafts."""
    prompt, more = random_prompts(model, [30, 12])
    expected = continuation(tiny.reference(model), prompt, 30)
    known = [token if k % 5 < 4 else 255 - token for k, token in enumerate(expected[30:])]
    with torch.no_grad(), open_session(*engine_and_weights(model)) as session:
        rules = Rules(30, stops=(expected[-4],), drafting=Drafting(LOOKUP, fixed=True), known=known)
        sequence = session.add(prompt, rules)
        while session.step():
            pass
    assert sequence.tokens == expected[: expected.index(expected[-4], 30) + 1]
    assert 0 < sequence.drafts.kept < sequence.drafts.drafted
    assert computed(model, sequence.tokens + more)[1] == 13
    assert verify(model, [[prompt]], 12).holds


@pytest.mark.parametrize("name", slow_but(tiny.RECURRENT_CASES, "delta"))
def test_dropped_drafts_leave_the_right_state(name, device):
    check_drafts(megac.compile(tiny.model(name).to(device), precision="exact", drafter="ngram"))


@pytest.mark.slow
def test_dropped_drafts_on_the_twin(monkeypatch):
    check_drafts(on_twin("delta", monkeypatch, drafter="ngram"))


def test_transformers_own_arguments_draft_for_a_recurrent_model(pair):
    model, reference = pair("delta")
    prompt = [list(range(256))]  # so that any token has a match
    assert torch.equal(greedy(model, prompt, 8, prompt_lookup_num_tokens=3, **FIXED), greedy(reference, prompt, 8))
    assert megac.last_call(model).drafted_tokens
    unserved = dict(prompt_lookup_num_tokens=3, output_hidden_states=True)
    if getattr(reference, "_is_stateful", False):
        with pytest.raises(megac.InputError, match="output_hidden_states, and transformers cannot draft"):
            greedy(model, prompt, 8, **unserved)
    else:  # later releases can
        with pytest.warns(megac.FallbackWarning, match="output_hidden_states"):
            assert torch.equal(greedy(model, prompt, 8, **unserved), greedy(reference, prompt, 8))


@pytest.mark.parametrize("name", ["delta", "state-space"])
def test_an_exact_cache_serves_a_call_that_is_handed_over(name, pair):
    model, reference = pair(name)
    first = greedy(model, [[1, 2, 3, 4, 5]], 3, return_dict_in_generate=True)
    given = {past.name_in_forward(model): first.past_key_values, "output_hidden_states": True}
    prompt = first.sequences if past.counts_positions(first.past_key_values) else first.sequences[:, -1:]
    with pytest.warns(megac.FallbackWarning, match="output_hidden_states"):
        tokens = greedy(model, prompt, 1, **given)
    assert tokens[0, -1] == greedy(reference, first.sequences, 1)[0, -1]


def test_a_recurrent_drafter_is_refused():
    with pytest.raises(megac.UnsupportedModelError, match="recurrent"):
        megac.compile(tiny.model("llama"), drafter=tiny.model("state-space"))


def test_a_floor_on_the_time_step_holds_for_new_tokens_too():
    """transformers applies it to prompts alone, so there a token depends on whether it was generated or given."""
    settings = dict(num_heads=4, head_dim=32, n_groups=1, state_size=16, time_step_limit=(0.5, 2.0))
    lowered = tiny.lower(tiny.build("mamba2", **settings), sms=2)
    lowered.check(CpuExecutor(lowered.certified), [1, 2, 3], 12)
