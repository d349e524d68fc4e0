"""generate() against transformers' own on the fp32 reference. It also guards the private hook that megac overrides."""

import copy
import threading
import warnings

import numpy as np
import pytest
import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import megac
from megac.generation import by_token, in_kernel
from tests import tiny
from tests.sweep.verdict import MATCHES, judge

pytestmark = pytest.mark.filterwarnings("error:megac", "ignore:Using the model-agnostic", "ignore:You are calling")

ONE = [[5, 6, 7]]
LONG = [[(7 * k) % 251 + 1 for k in range(40)]]
PADDED = dict(input_ids=[[0] * 5 + [5, 6, 7], LONG[0][:8], [0] * 7 + [9]], pad_token_id=0)


@pytest.fixture(scope="module")
def tokenizer():
    """One token for each byte."""
    inner = Tokenizer(models.BPE({c: k for k, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="!", padding_side="left", chat_template=template
    )


@pytest.fixture
def loops(monkeypatch):
    """The decoding loops that have run."""
    ran = []
    for module in (in_kernel, by_token):
        monkeypatch.setattr(
            module, "decode", lambda *args, m=module, real=module.decode: (ran.append(m), real(*args))[1]
        )
    return ran


def both(models, input_ids=ONE, attention_mask="from the pads", **settings):
    ids = torch.tensor(input_ids, device=models[0].device)
    if attention_mask is not None:
        settings["attention_mask"] = (
            (ids != 0).long() if isinstance(attention_mask, str) else ids.new_tensor(attention_mask)
        )
    results = []
    for model in models:
        torch.manual_seed(1)
        results.append(model.generate(ids, **copy.deepcopy(settings)))
    return results


def same(models, **settings):
    ours, theirs = both(models, **settings)
    assert ours.dtype == torch.long and ours.tolist() == theirs.tolist()
    return ours.tolist()


class Recorder:
    def __init__(self):
        self.calls = []

    def put(self, tokens):
        self.calls.append((tokens.device.type, tokens.dtype, tokens.tolist()))

    def end(self):
        self.calls.append("end")


class Favour(hf.LogitsProcessor):
    def __call__(self, input_ids, scores):
        return scores + 3 * (torch.arange(scores.shape[1], device=scores.device) % 7 == input_ids[:, -1:] % 7)


IN_KERNEL = {
    "default length": {},
    "max_length": dict(max_length=9),
    "max_new_tokens beats max_length": dict(max_new_tokens=4, max_length=30),
    "a length that is a float": dict(max_new_tokens=6.0),
    "a length that is no whole number": dict(max_length=7.5),
    "a length from numpy": dict(max_new_tokens=np.int64(6)),
    "no limit but the EOS": dict(max_new_tokens=10**12, eos_token_id=list(range(128))),
    "an infinite length": dict(max_new_tokens=float("inf"), eos_token_id=list(range(128))),
    "a long prompt": dict(input_ids=LONG, max_new_tokens=8),
    "a passed config": dict(generation_config=hf.GenerationConfig(max_new_tokens=5)),
    "kwargs beat a passed config": dict(
        generation_config=hf.GenerationConfig(max_new_tokens=5, repetition_penalty=9.0), repetition_penalty=1.0
    ),
    "repetition": dict(repetition_penalty=1.5, max_new_tokens=40),
    "repetition with padding": dict(PADDED, repetition_penalty=0.3),
    "suppressed tokens": dict(suppress_tokens=[*range(1, 256, 2), 999], begin_suppress_tokens=list(range(0, 250, 2))),
    "biases before a penalty": dict(
        PADDED,
        sequence_bias={(3,): 9.0, (4,): 8.0, (9,): 8.5},
        repetition_penalty=1.8,
        bad_words_ids=[[4], [200]],
        renormalize_logits=True,
    ),
    "left padding": dict(PADDED),
    "holes in an inferred mask": dict(
        input_ids=[[5, 0, 0, 6, 7]], attention_mask=None, pad_token_id=0, eos_token_id=255
    ),
    "two rows": dict(input_ids=[[1, 2], [3, 4]]),
    "a batch in groups": dict(
        input_ids=[[0] * (k % 3) + LONG[0][k : k + 9 - k % 3] for k in range(11)], max_new_tokens=6
    ),
    "no cache": dict(use_cache=False),
    "a static cache": dict(cache_implementation="static", disable_compile=True, max_new_tokens=5),
}


@pytest.mark.parametrize("case", IN_KERNEL)
def test_in_the_kernel(pair, loops, case):
    same(pair(), **IN_KERNEL[case])
    assert loops == [in_kernel]


BY_TOKEN = {
    "seeded sampling, with top_k 50 by default": dict(do_sample=True),
    "every filter": dict(do_sample=True, temperature=0.7, top_k=20, top_p=0.9, min_p=0.02, repetition_penalty=1.1),
    "num_return_sequences": dict(input_ids=LONG, do_sample=True, num_return_sequences=3),
    "sampling a batch in groups": dict(
        PADDED, do_sample=True, num_return_sequences=3, eos_token_id=list(range(200, 230))
    ),
    "processor order": dict(
        do_sample=True,
        no_repeat_ngram_size=2,
        bad_words_ids=[[17]],
        sequence_bias=[[[3], 4.0]],
        typical_p=0.8,
        suppress_tokens=[4],
        forced_eos_token_id=2,
        renormalize_logits=True,
        logits_processor=[Favour()],
    ),
    "a bias on a pair of tokens": dict(sequence_bias={(3,): 9.0, (3, 4): 20.0}),
    "a user's processor in greedy": dict(PADDED, logits_processor=hf.LogitsProcessorList([Favour()])),
    "a user's processor replaces the built-in": dict(
        repetition_penalty=9.0, logits_processor=[hf.RepetitionPenaltyLogitsProcessor(1.3, prompt_ignore_length=2)]
    ),
    "prefix_allowed_tokens_fn": dict(prefix_allowed_tokens_fn=lambda row, ids: [3, 4, 5]),
}


@pytest.mark.parametrize("case", BY_TOKEN)
def test_one_launch_a_token(pair, loops, case):
    same(pair(), **BY_TOKEN[case])
    assert loops == [by_token]


@pytest.mark.parametrize("name", ["neox", "window-softcap", "head-norms", "llama-fp32"])
def test_padded_batches_of_other_architectures(pair, name):
    same(pair(name), input_ids=[[0] * 30 + LONG[0][:10], LONG[0]], max_new_tokens=12)


@pytest.mark.parametrize(
    "settings",
    [
        dict(do_sample=True, temperature=0.0),
        dict(max_length=3),
        dict(max_new_tokens=0),
        dict(max_tokens=3),
        dict(stop_strings=["a"]),
    ],
    ids=str,
)
def test_what_transformers_refuses_is_refused(pair, settings):
    for model, error in zip(pair(), (megac.InputError, ValueError), strict=True):
        with pytest.raises(error):
            both([model], **settings)


def test_the_checkpoints_generation_config_and_the_models_limit(device, tmp_path):
    model = tiny.build("llama", num_key_value_heads=2, max_position_embeddings=10)
    model.generation_config = hf.GenerationConfig(repetition_penalty=1.7, do_sample=True, top_k=5)
    model.save_pretrained(tmp_path)
    models = megac.compile(tmp_path, precision="exact", device=device), tiny.reference(model).to(device)
    assert len(same(models)[0]) == 10
    assert same(models, max_new_tokens=20, do_sample=False) != same(
        models, max_new_tokens=20, do_sample=False, repetition_penalty=1.0
    )
    with pytest.raises(megac.InputError, match="40 tokens, and the model's limit is 10"):
        both(models[:1], LONG, max_new_tokens=1)


def test_eos_pad_and_minimum_length(pair, loops):
    free = same(pair(), **PADDED, max_new_tokens=12)
    stops = [free[0][10], free[1][13], free[2][15], 6]
    ended = same(pair(), **PADDED, eos_token_id=stops)
    assert len(ended[0]) <= 16 and ended[0][-1] == 0
    assert same(pair(), **PADDED | dict(pad_token_id=None), eos_token_id=stops)[0][-1] == stops[0]
    assert same(pair(), eos_token_id=free[0][8]) == [[*ONE[0], free[0][8]]]
    for least in dict(min_new_tokens=3), dict(min_new_tokens=2), dict(min_length=13):
        same(pair(), **PADDED, eos_token_id=stops, **least)
    same(pair(), input_ids=PADDED["input_ids"] * 3 + PADDED["input_ids"][:1], pad_token_id=0, eos_token_id=stops)
    assert set(loops) == {in_kernel}


def test_ties_and_nan_in_the_argmax(device):
    model = tiny.model("llama").to(device)
    compiled = megac.compile(model, precision="exact")
    model.lm_head.weight[:] = 0
    assert same((compiled, tiny.reference(model)), max_new_tokens=1) == [[*ONE[0], 0]]
    model.lm_head.weight[[200, 77]] = torch.nan
    assert same((compiled, tiny.reference(model)), max_new_tokens=1) == [[*ONE[0], 77]]


def test_scores_logits_and_the_returned_cache(pair):
    ours, theirs = both(
        pair(), **PADDED, return_dict_in_generate=True, output_scores=True, output_logits=True, repetition_penalty=1.3
    )
    assert type(ours) is type(theirs) and ours.keys() == theirs.keys()
    for name in "scores", "logits":
        assert type(ours[name]) is tuple
        torch.testing.assert_close(ours[name], theirs[name], atol=1e-4, rtol=0)
    ours, theirs = both(pair(), **PADDED, return_dict_in_generate=True)
    assert ours.keys() == theirs.keys() and len(ours) == 2
    assert ours.past_key_values.get_seq_length() == ours.sequences.shape[1] - 1
    real = (ours.sequences[:, None, :-1, None] != 0) | (torch.arange(27, device=ours.sequences.device) >= 8)[:, None]
    for mine, other in zip(ours.past_key_values.layers, theirs.past_key_values.layers, strict=True):
        torch.testing.assert_close(
            (mine.keys, mine.values), (other.keys * real, other.values * real), atol=1e-4, rtol=0
        )


@pytest.mark.parametrize("name", ["llama", "window-softcap"])
@pytest.mark.parametrize("only_new", [False, True])
def test_a_passed_cache_is_used_and_extended(pair, name, only_new):
    results = []
    for model in pair(name):
        ids = torch.tensor(PADDED["input_ids"], device=model.device)
        mask, cache = (ids != 0).long(), hf.DynamicCache(config=model.config)
        first = model.generate(ids, attention_mask=mask, past_key_values=cache, max_new_tokens=4)
        assert cache.get_seq_length() == 11
        cache = copy.deepcopy(cache)
        cache.layers[1].values.mul_(-1)  # so that only its contents, and no memory of the tokens, give the result
        ids, mask = torch.cat([first, first[:, -3:]], 1), torch.nn.functional.pad(mask, (0, 7), value=1)
        second = model.generate(
            ids[:, 11:] if only_new else ids, attention_mask=mask, past_key_values=cache, max_new_tokens=9
        )
        results.append((second.tolist(), cache.get_seq_length()))
    assert results[0] == results[1]


@pytest.mark.parametrize("given", ["whole", "whole, with a mask", "new"])
def test_an_unpadded_row_goes_on_from_a_filled_cache(pair, loops, given):
    results = []
    for model in pair():
        ids, cache = torch.tensor(LONG, device=model.device), hf.DynamicCache(config=model.config)
        first = model.generate(ids, past_key_values=cache, max_new_tokens=4)
        ids = torch.cat([first, first[:, :3]], 1)
        mask = {} if given == "whole" else dict(attention_mask=torch.ones_like(ids))
        second = model.generate(ids[:, 43:] if given == "new" else ids, past_key_values=cache, max_new_tokens=9, **mask)
        results.append((second.tolist(), cache.get_seq_length()))
    assert results[0] == results[1] and loops == [in_kernel] * 2


def test_stopping_criteria_get_transformers_arguments(pair):
    seen = []

    def criterion(input_ids, scores):
        seen.append((input_ids.tolist(), scores and len(scores)))
        return input_ids[:, -1] % 4 == 0

    for extra in {}, dict(eos_token_id=255), dict(return_dict_in_generate=True, output_scores=True):
        both(pair(), **PADDED, stopping_criteria=[criterion], **extra)
        assert seen and seen[: len(seen) // 2] == seen[len(seen) // 2 :]
        seen.clear()
    assert len(same(pair(), max_time=0.0)[0]) == 4


@pytest.mark.parametrize("extra", [{}, dict(eos_token_id=255)], ids=str)
def test_stop_strings_end_the_one_launch(pair, tokenizer, loops, extra):
    free = same(pair(), **PADDED, max_new_tokens=30)
    strings = [
        next(text for text in map(tokenizer.decode, row[10:]) if text.isascii() and text.isprintable()) for row in free
    ]
    assert len(same(pair(), **PADDED, max_new_tokens=500, stop_strings=strings, tokenizer=tokenizer, **extra)[0]) <= 38
    assert set(loops) == {in_kernel}


@pytest.mark.parametrize(
    "settings", [{}, dict(do_sample=True), dict(eos_token_id=list(range(100, 140)))], ids=["greedy", "by token", "eos"]
)
def test_a_streamer_gets_the_same_calls(pair, settings):
    streamers = Recorder(), Recorder()
    for model, streamer in zip(pair(), streamers, strict=True):
        ids = torch.tensor(PADDED["input_ids"], device=model.device)
        torch.manual_seed(0)
        model.generate(ids, attention_mask=(ids != 0).long(), pad_token_id=0, streamer=streamer, **settings)
    assert streamers[0].calls == streamers[1].calls and streamers[0].calls[-1] == "end"


def test_text_streamers(pair, tokenizer, capsys):
    texts = []
    for model in pair():
        inputs = tokenizer("Hello", return_tensors="pt", return_token_type_ids=False).to(model.device)
        streamer = hf.TextIteratorStreamer(tokenizer, skip_prompt=True, timeout=60)
        threading.Thread(target=model.generate, kwargs=dict(inputs, streamer=streamer, max_new_tokens=30)).start()
        streamed = "".join(streamer)
        model.generate(**inputs, streamer=hf.TextStreamer(tokenizer), max_new_tokens=30)
        texts.append((streamed, capsys.readouterr().out))
    assert texts[0] == texts[1] and all(texts[0])


@pytest.mark.parametrize(
    "settings",
    [
        dict(do_sample=True, temperature=0.0),
        dict(max_tokens=3),
        dict(max_length=2),
        dict(input_ids=torch.tensor([[999]])),
        dict(input_ids="text"),
        dict(num_beams=2),
        dict(forced_eos_token_id=999),
        dict(position_ids=torch.tensor(ONE)),  # the hand-over's warning is an error here
        dict(logits_processor=[lambda ids, scores: 1 / 0]),
    ],
    ids=lambda settings: ", ".join(settings),
)
def test_a_streamer_is_ended_once_after_any_error(pair, settings):
    streamer = Recorder()
    with pytest.raises((megac.InputError, UserWarning, ZeroDivisionError)):
        pair()[0].generate(**dict(input_ids=torch.tensor(ONE), streamer=streamer) | settings)
    assert streamer.calls.count("end") == 1


def test_pipeline(pair, tokenizer, loops):
    results = []
    for model in pair():
        pipe = hf.pipeline("text-generation", model=model, tokenizer=tokenizer, device=model.device)
        torch.manual_seed(0)
        chat = pipe([{"role": "user", "content": "Hi"}])
        results.append(
            (
                chat,
                pipe(["One", "Another"], batch_size=2, do_sample=False, max_new_tokens=8),
                pipe("", max_new_tokens=4, bos_token_id=1),
            )
        )
    assert results[0] == results[1] and loops == [by_token, in_kernel, by_token]


@pytest.mark.parametrize("model_type", ["fuyu", "got_ocr2"])
def test_a_model_that_can_see_takes_text_in_the_kernel(model_type):
    assert judge(model_type).kind == MATCHES


FALLBACKS = {
    "beam search": lambda model, ids: dict(input_ids=ids, num_beams=2),
    "assistant_early_exit": lambda model, ids: dict(input_ids=ids, assistant_early_exit=1),
    "output_hidden_states": lambda model, ids: dict(input_ids=ids, output_hidden_states=True),
    "output_attentions": lambda model, ids: dict(input_ids=ids, output_attentions=True),
    "right padding": lambda model, ids: dict(input_ids=ids, attention_mask=ids.new_tensor([[1, 1, 0]])),
    "position_ids": lambda model, ids: dict(input_ids=ids, position_ids=ids),
}


@pytest.mark.parametrize("reason", FALLBACKS)
def test_the_rest_goes_to_transformers_with_one_warning(pair, reason):
    compiled, reference = pair("llama-fp32")
    ids = torch.tensor(ONE, device=compiled.device)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = compiled.generate(**FALLBACKS[reason](compiled, ids), max_new_tokens=6)
    ours = [str(warning.message) for warning in caught if "megac" in str(warning.message)]
    assert len(ours) == 1 and reason in ours[0]
    assert torch.equal(result, reference.generate(**FALLBACKS[reason](reference, ids), max_new_tokens=6))


@pytest.mark.parametrize("entry", ["generate_batch", "paged"])
def test_continuous_batching_is_handed_over(pair, entry):
    """The warning is an error here, so transformers starts none of its threads."""
    compiled, _ = pair("llama-fp32")
    with pytest.raises(UserWarning, match="cannot serve continuous batching"):
        compiled.generate_batch(ONE) if entry != "paged" else both([compiled], cache_implementation="paged")


def test_forward_config_save_and_moves(device, tmp_path):
    model = tiny.model("llama").to(device)
    compiled, ids = megac.compile(model, precision="exact"), torch.tensor(ONE, device=device)
    assert compiled.config is model.config and torch.equal(compiled(ids).logits, model(ids).logits)
    compiled.save_pretrained(tmp_path)
    saved = hf.AutoModelForCausalLM.from_pretrained(tmp_path).to(device)
    assert saved.config.architectures == ["LlamaForCausalLM"] and torch.equal(saved(ids).logits, model(ids).logits)
    same((compiled.to("cpu", torch.float32), tiny.reference(saved).cpu()))


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        (None, "prompt is empty"),
        (torch.tensor([[]]), "prompt is empty"),
        (torch.tensor([[1, 256]]), "Token id 256 at position 1 is outside"),
        (torch.tensor([[-1]]), "Token id -1"),
        (torch.ones(1, 64, dtype=torch.long), "64 tokens, and max_context=64"),
        (torch.ones(1, 63, dtype=torch.long), "do not fit max_context=64"),
        (torch.ones(3, dtype=torch.long), r"shape \[batch, length\]"),
        ("text", "must be a tensor"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_prompt(prompt, message):
    with pytest.raises(megac.InputError, match=message):
        megac.compile(tiny.model("llama"), max_context=64).generate(prompt, max_new_tokens=2)
