"""`generate`'s flags, stop texts, and the checkpoint's generation config."""

import json
from contextlib import suppress

import pytest
import torch
from transformers import AutoModelForCausalLM

from megac.cli.reply import Reply, Stopped


@pytest.fixture
def generate(megac, talker, device):
    def run(*flags):
        status, printed = megac("generate", talker, "-p", "Hi", "--max-new-tokens", 24, "--device", device, *flags)
        assert status == 0
        return json.loads(printed) if "--json" in flags else printed

    return run


@pytest.fixture
def expected(talker, tokenizer):
    """transformers' own 24 tokens after a text."""
    model = AutoModelForCausalLM.from_pretrained(talker)

    def run(text="user: Hi\nassistant:", **settings):
        ids = tokenizer(text, return_tensors="pt").input_ids
        return model.generate(ids, max_new_tokens=24, **settings)[0, ids.shape[1] :].tolist()

    return run


def configure(folder, **settings):
    (folder / "generation_config.json").write_text(json.dumps(settings))


def test_the_three_outputs_agree_with_transformers(generate, expected, tokenizer, megac):
    text = tokenizer.decode(expected(), skip_special_tokens=True)
    assert generate("--quiet") == text + "\n" and "cut at 24 tokens" in megac.notices
    assert generate().startswith(text + "\n\n")
    found = generate("--json")
    assert found.pop("tokens_per_second") > 0 and found.pop("seconds_to_first_token") > 0 and found.pop("model")
    assert found == {"version": 1, "text": text, "finish_reason": "length", "prompt_tokens": 19, "new_tokens": 24}


def test_a_system_message(generate, expected, tokenizer, megac, talker):
    tokens = expected("system: Be brief.\nuser: Hi\nassistant:")
    assert generate("--json", "--system", "Be brief.")["text"] == tokenizer.decode(tokens, skip_special_tokens=True)
    assert "--raw leaves out" in megac("generate", talker, "-p", "Hi", "--system", "a", "--raw")[0]
    (talker / "chat_template.jinja").unlink()
    assert "takes no --system" in megac("generate", talker, "-p", "Hi", "--system", "a")[0]


def test_each_reason_to_finish(generate, expected, talker, megac):
    tokens = expected()
    assert generate("--json", "--max-context", 22)["finish_reason"] == "context" and "max_context=22" in megac.notices
    configure(talker, eos_token_id=[tokens[2]])
    found = generate("--json", "--max-new-tokens", tokens.index(tokens[2]) + 1)
    assert found["finish_reason"] == "eos" and "cut" not in megac.notices


@pytest.mark.parametrize("origin", ["flag", "list", "string"])
def test_a_stop_text_ends_the_reply_early(generate, expected, tokenizer, talker, megac, origin):
    text = tokenizer.decode(expected(), skip_special_tokens=True)
    stop = next(text[k : k + 2] for k in range(2, 16) if text[k : k + 2].isascii() and "\0" not in text[k : k + 2])
    if origin != "flag":
        configure(talker, stop_strings=stop if origin == "string" else [stop])
    found = generate("--json", "--stop", "never", *["--stop", stop] * (origin == "flag"))
    assert (found["text"], found["finish_reason"]) == (text[: text.index(stop)], "stop")
    assert found["new_tokens"] < 24 and "cut" not in megac.notices


@pytest.mark.filterwarnings("error:megac")
@pytest.mark.parametrize(
    "settings",
    [
        dict(num_beams=3, num_return_sequences=2, length_penalty=2.0, early_stopping=True),
        dict(do_sample=True, top_k=1, num_return_sequences=3),
        dict(return_dict_in_generate=True, output_scores=True, output_attentions=True, output_hidden_states=True),
        dict(max_length=4, max_new_tokens=2, max_time=1e-9),
        dict(penalty_alpha=0.6, top_k=4),
        dict(dola_layers="high", token_healing=True, force_words_ids=[[5]]),
        dict(prompt_lookup_num_tokens=3, prefill_chunk_size=2, use_cache=False, own_setting=1),
        dict(cache_implementation="quantized"),
        dict(do_sample=True, temperature=0.0),
    ],
    ids=lambda settings: "+".join(settings),
)
def test_no_generation_config_breaks_the_command(generate, expected, tokenizer, talker, megac, settings):
    configure(talker, **settings)
    assert generate("--quiet") == tokenizer.decode(expected(), skip_special_tokens=True) + "\n"
    assert ("except for num_beams" in megac.notices) == ("num_beams" in settings)


def test_the_settings_that_choose_a_token_are_followed(generate, expected, tokenizer, talker):
    settings = dict(repetition_penalty=1.5, suppress_tokens=expected()[:1])
    configure(talker, **settings)
    assert generate("--json")["text"] == tokenizer.decode(expected(**settings), skip_special_tokens=True)


@pytest.mark.parametrize(
    ("flags", "message"),
    [(("--stop", ""), "--stop is empty"), (("--temperature", "inf"), "finite"), (("--system", "\udcff"), "not UTF-8")],
)
def test_a_bad_flag(megac, talker, flags, message):
    assert message in megac("generate", talker, "-p", "Hi", *flags)[0]


@pytest.mark.parametrize(
    ("made", "stops", "text", "tokens"),
    [
        ("one END two", ["END"], "one ", 7),
        ("one EN EEND", ["END"], "one EN E", 11),
        ("aaab", ["aab"], "a", 4),
        ("a\n\nb", ["b", "\n\n"], "a", 3),
        ("xabc", ["bc", "abc"], "x", 4),
        ("世界。後", ["。"], "世界", 9),
        ("END", ["END"], "", 3),
        ("one<|end|>two", ["<|end|>"], "one", 4),
        ("a<|start|>us<|start|>user:", ["<|start|>user"], "aus", 9),
        ("ends in EN", ["END"], "ends in EN", None),
        ("a<|end|>b<|start|>", ["<|start|>user", "end"], "ab", None),
    ],
)
def test_no_part_of_a_stop_text_is_passed_on(tokenizer, made, stops, text, tokens):
    written = []
    reply, ids = Reply(tokenizer, stops, written.append), tokenizer(made).input_ids
    with suppress(Stopped):
        for step in [[0], *([token] for token in ids)]:
            reply.put(torch.tensor(step))
    reply.end()
    assert "".join(written) == reply.text == text
    assert (len(reply.tokens), reply.finish_reason) == ((tokens, "stop") if tokens else (len(ids), None))
