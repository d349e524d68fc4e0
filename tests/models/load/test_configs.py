"""A checkpoint's JSON files as editors save them, and the limits on what they may ask for."""

import json
import time
from contextlib import suppress

import pytest
import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import megac
from megac.models import load
from megac.models.load import limits, patterns
from megac.models.load.prepare import Checkpoint
from tests import tiny
from tests.models.load.folders import edit_json, fp8_settings, save_tokenizer, saved, to_fp8

CPU = torch.device("cpu")


@pytest.fixture
def folder(tmp_path):
    saved(tmp_path)
    return tmp_path


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_changes_nothing(folder, encoding):
    save_tokenizer(folder, "é", "b")
    (folder / "generation_config.json").write_text('{"repetition_penalty": 1.5}')
    prompt = torch.tensor([[1, 2, 3]])
    expected = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).generate(prompt, max_new_tokens=12)
    for path in (*folder.glob("*.json"), folder / "chat_template.jinja"):
        path.write_text(path.read_text("utf-8"), encoding if path.suffix == ".json" else "utf-8-sig")
    compiled = megac.compile(folder, precision="exact", device="cpu")
    assert torch.equal(compiled.generate(prompt, max_new_tokens=12), expected)
    for model in (compiled, load.load_random(load.load_config(folder), None, CPU)):
        assert model.generation_config.repetition_penalty == 1.5 and "megac" not in model.config.to_json_string()
    tokenizer = load.load_tokenizer(folder)
    assert tokenizer("b é").input_ids == [2, 1]
    assert tokenizer.apply_chat_template([{"role": "user", "content": "b"}], tokenize=False) == "b"


@pytest.mark.parametrize("name", ["wide-shared", "delta"])
def test_random_weights_give_attention_scores_of_about_one(name):
    model = load.load_random(tiny.model(name).config, None, CPU)
    for attention in (layer.self_attn for layer in model.model.layers if hasattr(layer, "self_attn")):
        query = attention.q_norm(torch.ones(attention.head_dim))
        assert (attention.scaling * query.norm()).item() == pytest.approx(1, rel=0.01)


def test_a_quantised_checkpoint_has_its_generation_config(folder):
    to_fp8(folder, ".*_proj$")
    (folder / "generation_config.json").write_text('{"repetition_penalty": 1.5}', "utf-8-sig")
    assert Checkpoint(folder, None, None).load(CPU).generation_config.repetition_penalty == 1.5


def test_without_a_generation_config_the_config_has_the_settings(folder):
    (folder / "generation_config.json").unlink()
    edit_json(folder / "config.json", repetition_penalty=1.25, eos_token_id=7)
    own = load.load_pretrained(folder, None).generation_config
    assert own == AutoModelForCausalLM.from_pretrained(folder).generation_config and own.repetition_penalty == 1.25


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{\n"top_k": 1,\n}', r" is not valid JSON \(line 2.*comma.*Correct it, or delete the file"),
        ("{\n'top_k': 1}", r" is not valid JSON \(line 2, column 1"),
        ("", r" is not valid JSON \(line 1"),
        ('{"a": "\xe9"}', " is not valid JSON.*utf-8"),
        ("[1]", " is not a JSON object"),
        ('{"max_new_tokens": -1}', ".*max_new_tokens"),
        ('{"cache_implementation": "x"}', ".*cache_implementation"),
        ('{"do_sample": "false"}', ".*do_sample='false'"),
        ('{"eos_token_id": [1, "2"]}', ".*eos_token_id='2'"),
        ('{"repetition_penalty": NaN}', ".*repetition_penalty=nan"),
        ('{"temperature": "0.7"}', ".*temperature='0.7'"),
        ('{"do_sample": true, "min_p": "0.1"}', ".*min_p='0.1'"),
        ('{"eos_token_id": []}', ".*Give at least one id"),
        ('{"a": ' + "[" * 40 + "]" * 40 + "}", " is nested more than 32"),
        pytest.param("[" * 100_000, " is nested more than 32", id="deep"),
        pytest.param("{}" + " " * (32 << 20), " is larger than 32 MiB", id="large"),
    ],
)
def test_a_damaged_generation_config_is_named(folder, text, message):
    (folder / "generation_config.json").write_text(text, "latin-1")
    for way in (megac.compile, load.load_config):
        with pytest.raises(megac.InputError, match=rf"generation_config\.json{message}"):
            way(folder)


@pytest.mark.parametrize("file", ["config.json", "tokenizer_config.json", "tokenizer.json", "adapter_config.json"])
def test_any_other_damaged_file_is_named(folder, file):
    save_tokenizer(folder, "a")
    (folder / file).write_text('{\n"a": 1,\n}')
    with pytest.raises(megac.InputError, match=rf"\b{file} is not valid JSON \(line 2"):
        load.load_tokenizer(folder)


@pytest.mark.parametrize(
    ("model_type", "change", "key"),
    [
        ("qwen2", dict(num_hidden_layers=10**9), "num_hidden_layers"),
        ("gemma3", dict(text_config=dict(num_hidden_layers=10**6)), "text_config.num_hidden_layers"),
        ("gemma3", dict(vision_config=dict(num_hidden_layers=10**6)), "vision_config.num_hidden_layers"),
        ("gpt2", dict(n_layer=10**9), "n_layer"),
        ("gpt2", dict(n_embd=10**9), "n_embd"),
        ("gpt_neo", dict(num_layers=1e9), "num_layers"),
        ("gpt_neo", dict(attention_types=[[["global"], 10**9]]), "attention_types"),
        ("mixtral", dict(num_local_experts=10**9), "num_local_experts"),
        ("bloom", dict(n_head=10**9), "n_head"),
        ("llama", dict(head_dim=10**10), "head_dim"),
        ("llama", dict(num_labels=10**9), "num_labels"),
        ("llama", dict(max_position_embeddings=10**400), "max_position_embeddings"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_huge_number_is_refused_before_a_config_is_built(tmp_path, model_type, change, key):
    (tmp_path / "config.json").write_text(json.dumps(dict(model_type=model_type) | change))
    for way in (megac.compile, load.load_tokenizer):
        with pytest.raises(megac.InputError, match=rf"config\.json has {key}=1\d+.*limit is \d+"):
            way(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(hidden_act="sliu"), "hidden_act='sliu'"),
        (dict(rope_parameters=dict(rope_type="yran")), "rope_type='yran'"),
    ],
)
def test_a_misspelt_name_is_named(folder, change, message):
    edit_json(folder / "config.json", **change)
    with pytest.raises(megac.InputError, match=f"{message} in its config"):
        megac.compile(folder)


def test_the_limits_let_every_family_through():
    configs = []
    for name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        with suppress(Exception):  # A few have no defaults.
            configs.append(json.loads(CONFIG_MAPPING[name]().to_json_string(use_diff=False)))
    assert len(configs) > 100
    limits.check_numbers({"all": configs, "num_train_tokens": 10**13, "label2id": {"layer": 5000}}, "config.json")


@pytest.mark.parametrize("place", ["targets", "ignore"])
@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        (r"(\D|\D|.)+(?<=\0)\1", "over 1 s"),
        ("a{99999999999}", "not a valid regular expression"),
        ("a{999999999}", "with their repeats"),
        ("((a{999}){999}){999}", "with their repeats"),
        pytest.param("(" * 40 + "a" + ")+" * 40, "with their repeats", id="nested"),
        ("(?x)a{999 999 999}", "verbose mode"),
        ("(", "not a valid regular expression"),
        pytest.param("(" * 5000 + ")" * 5000, "not a valid regular expression", id="deep"),
        pytest.param("a" * 50_001, "longer than 50000", id="long"),
    ],
)
def test_a_pattern_cannot_hang(folder, place, pattern, message):
    lists = {"targets": ["Linear"], place: [f"re:{pattern}"]}
    edit_json(folder / "config.json", quantization_config=fp8_settings(**lists))
    start = time.process_time()
    with pytest.raises(megac.InputError, match=f"The pattern .* in the quantization_config .*{message}"):
        megac.compile(folder, device="cpu")
    assert time.process_time() - start < 15


def test_a_pattern_that_backtracks_for_ever_in_re_gets_its_answer(folder):
    values = to_fp8(folder, ".*q_proj$", ["re:(.*.*)*x$", "re:.*q_proj$"])
    ((key, expected),) = values.items()
    assert torch.equal(Checkpoint(folder, None, None).load(CPU).get_parameter(key).dense(), expected)


def test_many_quick_matches_share_one_budget(monkeypatch):
    monkeypatch.setattr(patterns, "TOTAL_SECONDS", 0.05)
    shared = patterns.Patterns("a config")
    with pytest.raises(megac.InputError, match="with the other patterns"):
        for _ in range(10**6):
            assert shared.matches(r".*\.(w\d{1,3})+$", "experts.0.w1")
