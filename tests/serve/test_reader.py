"""Tokens to content, reasoning and calls, whatever the tokens' boundaries and wherever the reply is cut."""

import json
import random
import re

import pytest

from megac.serve.reader import Delta, Reader
from tests.serve.templates import TOOLS, dialect_of, encode, gathered, parsed, prompt_of, read, sentencepiece, tool

OSLO = '{"city": "Oslo"}'
TRICKY = r'{"city": "}</tool_call> \"😀\\", "more": {"a": [{}]}}'
CALL = f'<tool_call>\n{{"name": "weather", "arguments": {OSLO}}}\n</tool_call>'
XML_CALL = "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>"
BARE_CALL = f'{{"name": "weather", "parameters": {OSLO}}}'
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
WEATHER, DAYS = [("weather", OSLO)], [("weather", '{"days": 2}')]

REPLIES = [
    *(
        (
            model,
            f"<think>\nHm.\n\nSo.\n</think>\n\nWait.\n{CALL}\n{CALL}\n<|im_end|>",
            "Wait.",
            "Hm.\n\nSo.",
            WEATHER * 2,
        )
        for model in ("tagged", "tagged-special", "tagged-spelled")
    ),
    ("tagged", " Say <think> or 1 < 2. \n", " Say <think> or 1 < 2. \n", "", []),
    ("tagged", f"<think>{CALL}</think>No.", "No.", CALL, []),
    ("tagged", CALL.replace(OSLO, TRICKY), "", "", [("weather", TRICKY)]),
    ("tagged", f'<tool_call>{{"arguments": {OSLO}, "name": "weather"}}</tool_call>', "", "", WEATHER),
    ("tagged", CALL.replace(OSLO, json.dumps(OSLO)), "", "", WEATHER),
    ("tagged", '<tool_call>{"name": "now"}</tool_call>Done.', "Done.", "", [("now", "{}")]),
    ("tagged", CALL.replace("}}", "\n") + CALL, "", "", [("weather", OSLO[:-1] + "\n\n"), *WEATHER]),
    ("smollm2", CALL + "<|im_end|>", "", "", WEATHER),
    ("xml", f"Hm.\n</think>\n\nWait.\n\n{XML_CALL}\n{XML_CALL}", "Wait.", "Hm.", WEATHER * 2),
    ("xml", "</think><tool_call>\n<function=now>\n</function>\n</tool_call>", "", "", [("now", "{}")]),
    ("xml", "</think>" + XML_CALL.replace("Oslo", ' "a"\n<b>\n'), "", "", [("weather", r'{"city": " \"a\"\n<b>\n"}')]),
    ("xml", "</think><tool_call><function=weather><parameter=days>2</parameter></function>", "", "", DAYS),
    ("bare", BARE_CALL + "<|eot_id|>", "", "", WEATHER),
    ("bare", f"<|python_tag|>{BARE_CALL}; {BARE_CALL}<|eom_id|>", "", "", WEATHER * 2),
    ("bare", f'Wait. <|python_tag|>{{"type": "function", {BARE_CALL[1:]}', "Wait.", "", WEATHER),
    ("bare", "<|python_tag|>print(1)<|eom_id|>", "print(1)", "", []),
    ("harmony", f"{ANALYSIS}<|channel|>final<|message|>Yes. <|return|>", "Yes. ", "Hm.", []),
    (
        "harmony",
        f"{ANALYSIS}<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
        f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{OSLO}<|call|>",
        *("Wait.", "Hm.", WEATHER),
    ),
    ("harmony", f" to=functions.weather<|channel|>commentary json<|message|>{OSLO}<|call|>", "", "", WEATHER),
    ("harmony", "<|channel|>commentary to=functions.now<|message|><|call|>", "", "", [("now", "{}")]),
    ("harmony", "<|channel|>analysis to=python code<|message|>1+1<|call|>", "to=python 1+1", "", []),
    ("harmony", f"{ANALYSIS}{ANALYSIS}Yes.", "Yes.", "Hm.\n\nHm.", []),
    ("harmony", " to be sure<|return|>", " to be sure", "", []),
    ("declared", f"<think>\nHm.\n</think>\n\nWait.\n<|use|>weather:{OSLO}<|used|><|wait|>", "Wait.", "Hm.", WEATHER),
    ("declared", "A <|use|>weather:{oops<|used|> b<|im_end|>", "A weather:{oops b", "", []),
    ("declared", "<|use|>other:{}<|used|>", "other:{}", "", []),
]
NO_CALLS = [
    ("tagged", "A\n" + CALL.replace("weather", "other") + "\n"),
    ("tagged", "Write <tool_call> and then </tool_call>."),
    ("tagged", '<tool_call>{"name": "weather", "arguments": 5}</tool_call>'),
    ("tagged", '<tool_call>{"name": "weather" oops</tool_call> then'),
    ("tagged", '<tool_call>{"arguments": {}, "name": ["weather"]}</tool_call>'),
    ("tagged", '<tool_call>\n{"name": "wea'),
    ("xml", XML_CALL.replace("weather", "other")),
    ("xml", CALL),
    ("bare", '{"name": "Ada", "parameters": {}}'),
    ("bare", '{"name": "weather", "kind": "noun"}'),
    ("bare", f"For example: {BARE_CALL}"),
]


def tokenisations(dialect, text):
    """The tokenizer's own, then with a cut after every character, then with random cuts. Special tokens stay whole."""
    yield encode(dialect, text)
    units, chance = re.findall(r"(?s)<\|\w+\|>|.", text), random.Random(0)
    for share in (1, 0.5, 0.2, 0.2):
        pieces = "".join(unit + "\0" * (chance.random() < share) for unit in units).split("\0")
        yield [token for piece in pieces for token in encode(dialect, piece)]


@pytest.mark.parametrize(("model", "text", "content", "reasoning", "calls"), REPLIES)
def test_a_reply_reads_the_same_in_any_tokens(model, text, content, reasoning, calls):
    dialect = dialect_of(model)
    for tokens in tokenisations(dialect, text):
        assert read(dialect, tokens) == (content, reasoning, calls)


@pytest.mark.parametrize(("model", "text"), NO_CALLS)
def test_what_is_no_call_stays_content(model, text):
    dialect = dialect_of(model)
    for tokens in tokenisations(dialect, text):
        assert read(dialect, tokens, enable_thinking=False) == (text, "", [])


@pytest.mark.parametrize(("model", "text", "content", "reasoning", "calls"), REPLIES)
def test_a_reply_may_be_cut_anywhere(model, text, content, reasoning, calls):
    dialect = dialect_of(model)
    tokens = encode(dialect, text)
    for end in range(len(tokens)):
        _, _, cut = read(dialect, tokens[:end])
        assert [name for name, _ in cut] == [name for name, _ in calls[: len(cut)]]
        for (_, some), (_, whole) in zip(cut, calls, strict=False):
            assert whole.startswith(re.sub(r"(\\n)?<?/?[a-z_]*$|\ufffd+$", "", some))


@pytest.mark.parametrize(
    ("model", "text"),
    [
        ("tagged", CALL),
        ("xml", XML_CALL),
        ("bare", BARE_CALL),
        ("harmony", f"<|channel|>commentary to=functions.weather<|message|>{OSLO}"),
    ],
)
def test_arguments_are_sent_as_they_come(model, text):
    dialect = dialect_of(model)
    reader = Reader(dialect.tokenizer, prompt_of(dialect, enable_thinking=False), [], dialect, TOOLS)
    deltas = [delta for token in encode(dialect, text[: text.index("Oslo") + 2]) for delta in reader.feed(token)]
    assert deltas[0] == Delta(call=0, name="weather")
    assert gathered(deltas) == ("", "", [("weather", '{"city": "Os')])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, '"a"', '"a"'),
        ({"type": "string", "maxLength": 3}, "12", "12"),
        ({"type": "string", "maxLength": 3}, '"12"', "12"),
        ({"type": "array"}, '["</parameter>"]', ["</parameter>"]),
        ({"type": "integer"}, "7", 7),
        ({"type": "integer"}, "seven", "seven"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, '[1, "a"]', [1, "a"]),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"type": ["string", "null"]}, "5", "5"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/code"}, "1", "1"),
        ({"$ref": "#/properties/x"}, "1", 1),
        ("malformed", "{}", {}),
    ],
)
def test_the_schema_types_a_value_in_the_xml_form(schema, text, value):
    dialect = dialect_of("xml")
    tools = [tool("weather", {"properties": {"x": schema}, "$defs": {"code": {"type": "string"}}})]
    tokens = encode(dialect, "</think>" + XML_CALL.replace("city", "x").replace("Oslo", text))
    assert parsed(read(dialect, tokens, tools)[2]) == [("weather", {"x": value})]


def test_the_name_of_a_control_token_is_only_text():
    dialect = dialect_of("harmony")
    tokens = encode(dialect, "<|channel|>final<|message|>Use <|") + encode(dialect, "end|> here.")
    assert read(dialect, tokens) == ("Use <|end|> here.", "", [])


@pytest.mark.parametrize("model", ["smollm2", "tagged", "bare", "declared"])
def test_without_tools_content_is_the_decoded_text(model):
    dialect, chance = dialect_of(model), random.Random(1)
    tokenizer = dialect.tokenizer
    ordinary = [[chance.randrange(chance.choice((300, tokenizer.vocab_size))) for _ in range(40)] for _ in range(30)]
    for tokens in (*ordinary, encode(dialect, f"\n {BARE_CALL} {CALL} 日本😀 \n"), [2], [10**6]):
        assert read(dialect, tokens, tools=None) == (tokenizer.decode(tokens, skip_special_tokens=True), "", [])


def plain(tokenizer, prompt, tokens, stops=()):
    reader = Reader(tokenizer, prompt, stops)
    return [gathered(deltas)[0] for deltas in (*map(reader.feed, tokens), reader.end(), reader.end())], reader.stopped


@pytest.mark.parametrize(("prompt", "text"), [("a", " b 日"), ("a 日本語", " b 日"), ("<s>", "b 日")])
def test_a_completion_has_the_space_that_its_prompt_implies(prompt, text):
    tokenizer = sentencepiece()
    assert "".join(plain(tokenizer, tokenizer.encode(prompt), tokenizer.encode("b 日"))[0]) == text


def test_stray_bytes_cost_only_themselves():
    tokenizer = sentencepiece()
    tokens = [*tokenizer.encode("日"), *tokenizer.convert_tokens_to_ids(["<0xFF>", "▁a", "▁b", "<0xE6>"])]
    assert "".join(plain(tokenizer, [], tokens)[0]) == "日\ufffd a b\ufffd"
    pieces, _ = plain(tokenizer, [], tokenizer.convert_tokens_to_ids(["<0xFF>"]) * 600)
    assert "".join(pieces) == "\ufffd" * 600 and any(pieces[:300])


def test_a_possible_stop_text_is_held_until_it_is_decided():
    tokenizer = dialect_of("smollm2").tokenizer
    tokens = tokenizer.encode("one two three two")
    assert plain(tokenizer, [], tokens, ["two four"]) == (["one", " ", "two three", " ", "two", ""], False)
    assert plain(tokenizer, [], tokens, ["wo th", ""]) == (["one", " t", "", "", "", ""], True)


@pytest.mark.parametrize(
    ("text", "stops", "whole"),
    [
        ("abcd", ["abcd", "bc"], ("a", "", [])),
        ("aaab", ["aab"], ("a", "", [])),
        (f"<think>Oslo</think>Os{CALL}. Oslo{CALL}", ["Oslo"], ("Os. ", "Oslo", WEATHER)),
        ("a<|endoftext|>b.<|endoftext|>c", [".<|endoftext|>"], ("ab", "", [])),
        ("<think>a<|endoftext|></think>b.", [".<|endoftext|>"], ("b.", "a", [])),
    ],
)
def test_stop_texts_end_the_content_alone(text, stops, whole):
    dialect = dialect_of("tagged")
    for tokens in tokenisations(dialect, text):
        assert read(dialect, tokens, stops=stops) == whole
