"""Reuse of earlier prompts, growth of the cache, and calls that fail."""

import copy
import gc
import pickle
import random
from contextlib import suppress

import pytest
import torch

import megac
from megac.engine import session
from megac.generation.adapter import engine_of
from megac.ir import block
from megac.measure.verify import continuation, greedy, random_prompts
from tests import tiny
from tests.marks import slow


@pytest.fixture
def model(device):
    return megac.compile(tiny.model("llama").to(device), precision="exact")


def computed(model, prompt):
    """Checks the continuation, and returns it with how many of the prompt's tokens were not cached."""
    tokens = continuation(model, prompt, 8)
    assert tokens == continuation(tiny.reference(model), prompt, 8)
    return tokens, len(prompt) - megac.last_call(model).reused_tokens


def test_a_prompt_pays_only_for_its_new_tokens(model):
    first, other, more = random_prompts(model, [300, 50, 20])
    answered, paid = computed(model, first)
    assert paid == 300 and computed(model, first[:1] + other)[1] == 51
    assert computed(model, first[:100] + more)[1] == 20
    assert computed(model, answered + more)[1] == 21
    assert computed(model, first)[1] == 1


def test_every_row_of_a_batch_forks_the_cached_prompt(model):
    first, *endings = random_prompts(model, [300, 20, 20, 20])
    computed(model, first)
    prefill, counts = engine_of(model).prefill, []
    prefill.run = lambda *args: counts.extend(len(t) for _, t in args[2]) or type(prefill).run(prefill, *args)
    prompts = [first + ending for ending in endings]
    assert torch.equal(greedy(model, prompts, 4), greedy(tiny.reference(model), prompts, 4)) and counts == [20] * 3
    greedy(model, [endings[0]] * 11, 2)
    assert counts == [20] * 4


@pytest.mark.parametrize("lengths", [[1], [5], [30], [2, 2], [30, 30, 30]], ids=str)
def test_repeating_a_call_repeats_its_bits(lengths, device):
    """Rows, the prefill and the one-row kernel round differently, so a prompt's end must go the same way again."""
    model = megac.compile(tiny.model("llama").to(device))
    prompts, settings = random_prompts(model, lengths), dict(output_logits=True, return_dict_in_generate=True)
    first, again = (torch.stack(greedy(model, prompts, 3, **settings).logits) for _ in range(2))
    assert torch.equal(first, again) and (megac.last_call(model).reused_tokens > 0) == (lengths[0] == 30)


def test_a_conversation_may_leave_inference_mode(model):
    with torch.inference_mode():
        rows = greedy(model, [[1, 2], [3, 4]], 8).tolist()
    assert torch.equal(greedy(model, rows, 4), greedy(tiny.reference(model), rows, 4))


def test_a_hook_added_later_is_followed_and_a_copy_generates(model):
    before, _ = computed(model, [1, 2])
    for other in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert type(other) is type(model) and continuation(other, [1, 2], 8) == before
    model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: -output)
    assert computed(model, [1, 2])[0] != before


def test_a_pad_outside_the_vocabulary_never_reaches_the_cache(model):
    stop = greedy(model, [[1, 2]], 1)[0, -1].item()
    with pytest.raises(megac.InputError, match="Token id 999"):
        greedy(model, [[1, 2], [3, 4]], 4, eos_token_id=stop, pad_token_id=999, return_dict_in_generate=True)


@pytest.mark.parametrize("change", ["add", "swap", "replace"])
def test_changed_weights_reuse_no_prefix(model, change):
    (prompt,), weight = random_prompts(model, [40]), model.model.layers[0].self_attn.v_proj.weight
    computed(model, prompt)
    if change == "add":
        weight.data[3, 5] += 0.01
    elif change == "swap":
        weight.data[[0, 1]] = weight.data[[1, 0]]
    else:
        weight.data = -weight.data
    assert computed(model, prompt)[1] == 40


@pytest.mark.parametrize(
    "settings",
    [
        {},
        slow(dict(repetition_penalty=1.2, min_new_tokens=280, eos_token_id=list(range(64)))),
        dict(no_repeat_ngram_size=3),
    ],
    ids=["greedy", "penalty", "by token"],
)
def test_the_cache_grows_during_a_call(model, monkeypatch, settings):
    monkeypatch.setattr(session, "_RESERVED", 16)
    monkeypatch.setattr(block, "MAX_STEPS", 100)
    ids = torch.tensor(random_prompts(model, [3, 3]), device=model.device)
    ours, theirs = (
        m.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=300, **settings)
        for m in (model, tiny.reference(model))
    )
    assert torch.equal(ours, theirs) and ours.shape[1] > 280


def test_a_prompt_of_several_chunks(model, monkeypatch):
    monkeypatch.setattr("megac.runtime.prefill._CHUNK", {"cpu": 500, "cuda": 500})
    assert computed(model, *random_prompts(model, [1100]))[1] == 1100


class Failing:
    def __init__(self, error, after):
        self.error, self.after, self.ended = error, after, False

    def put(self, tokens):
        self.after -= 1
        if self.after < 0:
            raise self.error

    def end(self):
        self.ended = True


def test_a_streamer_that_calls_generate_is_refused_and_ended(model):
    streamer = Failing(None, 0)
    streamer.put = lambda tokens: tokens.dim() == 1 and continuation(model, [1], 1)
    with pytest.raises(megac.InputError, match="from inside its own streamer"):
        greedy(model, [[1, 2]], 4, streamer=streamer)
    assert streamer.ended


@pytest.mark.slow
def test_a_thousand_mixed_calls_leak_nothing_and_change_no_result(device):
    model, chance = megac.compile(tiny.build("llama", torch.float32, num_hidden_layers=1).to(device)), random.Random(0)
    prompts = random_prompts(model, [1, 4, 12, 30])
    prompts += [prompt + prompts[1] for prompt in prompts]
    expected = [continuation(tiny.reference(model), prompt, 4) for prompt in prompts]
    disturbances = [
        lambda p: greedy(model, [p] * 3, 3),
        lambda p: greedy(model, [p], 3, do_sample=True, top_p=0.9, repetition_penalty=1.2),
        lambda p: greedy(model, [p], 3, output_scores=True, return_dict_in_generate=True),
        lambda p: greedy(model, [p], 2000, streamer=Failing(KeyboardInterrupt, 2)),
        lambda p: greedy(model, [p], 2000, streamer=Failing(ZeroDivisionError, 3), do_sample=True),
        lambda p: greedy(
            model, [p], 9, logits_processor=[lambda ids, scores: scores / (1 // (len(p) + 2 - ids.shape[1]) + 1)]
        ),
        lambda p: greedy(model, [[*p, 999]], 3),
        lambda p: greedy(model, [[chance.randrange(256), *p]], 2),
    ]

    def live():
        """The tensors and GPU bytes that are held, apart from the earlier sequences and the graphs, both bounded."""
        assert len(engine_of(model).pool.kept) <= 16
        engine_of(model).pool.kept.clear()
        engine_of(model).prefill.forget_graphs()
        gc.collect()
        return sum(
            type(o) is torch.Tensor for o in gc.get_objects()
        ), torch.cuda.memory_allocated() if device == "cuda" else 0

    for call in range(500):
        if call == 4 * len(disturbances):
            before = live()
        with suppress(KeyboardInterrupt, ZeroDivisionError, megac.InputError):
            disturbances[call % len(disturbances)](chance.choice(prompts))
        which = chance.randrange(len(prompts))
        assert continuation(model, prompts[which], 4) == expected[which]
    assert live() == before
