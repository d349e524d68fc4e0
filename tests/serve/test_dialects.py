"""Finding a model's dialect, and getting a whole conversation through its chat template."""

import copy

import pytest

from megac.errors import InputError
from megac.serve.dialects import Form
from tests.serve.templates import QUESTION, TOOLS, dialect_of, prompt_of


def call(key, city):
    return {"id": key, "type": "function", "function": {"name": "weather", "arguments": {"city": city}}}


ROUND_TRIP = [
    *QUESTION,
    {"role": "assistant", "content": None, "reasoning_content": "Ask.", "tool_calls": [call("a", "Å"), call("b", "Ö")]},
    {"role": "tool", "tool_call_id": "b", "content": "snow"},
    {"role": "tool", "tool_call_id": "a", "content": "rain"},
]


@pytest.mark.parametrize(
    ("model", "form", "thinks", "stops"),
    [
        ("smollm2", Form.TAGGED, False, {"<|im_end|>"}),
        ("tagged", Form.TAGGED, True, {"<|im_end|>"}),
        ("xml", Form.XML, True, {"<|im_end|>"}),
        ("bare", Form.BARE, False, {"<|eot_id|>", "<|eom_id|>"}),
        ("harmony", Form.HARMONY, False, {"<|return|>", "<|call|>"}),
        ("declared", Form.DECLARED, True, {"<|im_end|>", "<|wait|>"}),
        ("unknown", Form.UNKNOWN, True, {"<|im_end|>"}),
    ],
)
def test_the_dialect_is_found_from_what_the_template_writes(model, form, thinks, stops):
    dialect = dialect_of(model)
    assert (dialect.form, bool(dialect.think)) == (form, thinks)
    assert set(dialect.tokenizer.convert_ids_to_tokens(list(dialect.stops))) == stops


@pytest.mark.parametrize(("model", "tools"), [("smollm2", None), ("tagged", TOOLS), ("xml", TOOLS), ("bare", TOOLS)])
def test_the_prompt_is_transformers_own(model, tools):
    dialect, arguments = dialect_of(model), {"enable_thinking": False}
    apply = dialect.tokenizer.apply_chat_template
    expected = apply(QUESTION, tools=tools, tokenize=False, add_generation_prompt=True, **arguments)
    assert dialect.prompt(QUESTION, tools, **arguments) == expected


@pytest.mark.parametrize("model", ["smollm2", "tagged", "xml", "bare", "harmony", "declared", "no-system", "parts"])
def test_tools_calls_and_results_all_reach_the_prompt(model):
    messages, tools = copy.deepcopy((ROUND_TRIP, TOOLS))
    text = dialect_of(model).prompt(messages, tools)
    assert all(word in text for word in ("now", "Oslo", "Å", "Ö", "rain", "snow"))
    assert ("Ask." in text) == (model in ("tagged", "xml", "harmony", "declared"))
    assert (messages, tools) == (ROUND_TRIP, TOOLS)


@pytest.mark.parametrize("model", ["bare", "harmony"])
def test_a_template_for_single_calls_gets_each_result_after_its_call(model):
    text = dialect_of(model).prompt(ROUND_TRIP, TOOLS)
    assert text.index("Å") < text.index("rain") < text.index("Ö") < text.index("snow")


def test_harmony_takes_words_and_reasoning_before_one_call():
    messages = [ROUND_TRIP[0], ROUND_TRIP[1] | {"content": "Wait."}, *ROUND_TRIP[2:]]
    assert "analysis<|message|>Ask.\nWait.<|end|>" in dialect_of("harmony").prompt(messages, TOOLS)


def test_tools_that_the_template_ignores_join_the_system_message():
    text = dialect_of("smollm2").prompt([{"role": "system", "content": "Be brief."}, *ROUND_TRIP], TOOLS)
    system, _, calls, results, _ = text.split("<|im_end|>")
    assert system.startswith("<|im_start|>system\nBe brief.\n\n") and '{"name": "now"}' in system
    assert '<tool_call>\n{"name": "weather", "arguments": {"city": "Å"}}\n</tool_call>' in calls
    assert results.startswith("\n<|im_start|>user\n<tool_response>\nsnow\n</tool_response>\n<tool_response>")


def test_images_stay_parts_when_tools_join_their_message():
    text = dialect_of("no-system").prompt([{"role": "user", "content": [{"type": "image"}]}], TOOLS)
    assert text.startswith("[user][{'type': 'text'") and text.endswith("{'type': 'image'}]<|im_end|>")


def test_the_prompt_may_open_or_close_the_reasoning():
    tagged, xml = dialect_of("tagged"), dialect_of("xml")
    assert tagged.reasoning(prompt_of(tagged)) == ("<think>", "</think>")
    assert xml.reasoning(prompt_of(xml)) == ("", "</think>")
    assert xml.reasoning(prompt_of(xml, enable_thinking=False)) is None


@pytest.mark.parametrize(
    ("model", "messages", "tools", "cause"),
    [
        ("unknown", QUESTION, TOOLS, "cannot parse"),
        ("no-system", QUESTION * 2, None, "Take turns"),
        ("smollm2", [], None, "empty"),
    ],
)
def test_what_cannot_be_written_is_refused(model, messages, tools, cause):
    with pytest.raises(InputError, match=cause):
        dialect_of(model).prompt(messages, tools)
