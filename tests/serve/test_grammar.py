"""What a guide allows, and that whatever it allows is read back as what the request asked for."""

import json
from functools import cache

import numpy as np
import pytest
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from megac.errors import InputError
from megac.serve.schemas import MOST_PROPERTIES, MOST_SCHEMA_BYTES, MOST_SCHEMA_DEPTH
from tests.serve.templates import TOOLS, WEATHER, dialect_of, encode, parsed, prompt_of, read, sentencepiece, tool

jsonschema = pytest.importorskip("jsonschema")
Grammars = pytest.importorskip("megac.serve.grammar").Grammars

WIDTH = 49200
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
# Each model's reasoning, its call with "NAME" and "CITY" to fill in, and what comes before its answer.
_TAGGED = '<tool_call>\n{"name": "NAME", "arguments": {"CITY": "Oslo"}}\n</tool_call>'
FORMS = {
    "smollm2": ("", _TAGGED, ""),
    "tagged": ("<think>\nHm.\n</think>\n\n", _TAGGED, ""),
    "tagged-spelled": ("<think>\nHm.\n</think>\n\n", _TAGGED, ""),
    "xml": (
        "Hm.\n</think>\n\n",
        "<tool_call>\n<function=NAME>\n<parameter=CITY>\nOslo\n</parameter>\n</function>\n</tool_call>",
        "",
    ),
    "bare": ("", '{"name": "NAME", "parameters": {"CITY": "Oslo"}}', ""),
    "harmony": (
        ANALYSIS,
        '<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>{"CITY": "Oslo"}',
        "<|channel|>final<|message|>",
    ),
}
RICH = {
    "type": "object",
    "properties": {
        "text": {"type": "string"},
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "unit": {"$ref": "#/$defs/unit"},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}], "description": "Any."},
        "size": {"type": ["string", "integer"], "minimum": 10, "maximum": 99},
        "units": {"type": "array", "items": {"$ref": "#/properties/unit"}, "maxItems": 2},
        "rare": {"type": "boolean"},
    },
    "required": ["text", "code", "unit", "note", "size", "units"],
    "additionalProperties": False,
    "$defs": {"unit": {"type": "string", "enum": ["1", "°C"]}},
}
NAMED = {"type": "function", "function": {"name": "weather"}}


@cache
def grammars_of(model, width=WIDTH):
    dialect = dialect_of(model)
    return Grammars(dialect.tokenizer, width, dialect.stops, dialect)


def guide_of(model, schema=None, tools=None, choice="auto", parallel=True, **arguments):
    return grammars_of(model).guide(prompt_of(dialect_of(model), **arguments), schema, tools, choice, parallel)


def allowed(guide):
    return np.flatnonzero(np.unpackbits(guide.allowed().view(np.uint8), bitorder="little"))


def accepts(model, guide, text):
    dialect, guide = dialect_of(model), guide.copy()
    for token in (*encode(dialect, text), dialect.stops[0]):
        if not guide.allowed()[token // 32] >> token % 32 & 1:
            return False
        guide.take(token)
    return True


def texts(model):
    """A good call, one with a wrong argument, one of an unknown function, words, and JSON; each after reasoning."""
    thought, call, answer = FORMS[model]
    calls = [call.replace("NAME", name).replace("CITY", key) for name, key in (("weather", "city"), ("weather", "x"))]
    other = call.replace("NAME", "other").replace("CITY", "city")
    return [thought + text for text in (*calls, other, answer + "It is <b>warm</b>.", answer + '{"city": "Oslo"}')]


def wander(model, guide, seed):
    """A reply of random allowed tokens. Tokens that close something are favoured, so that it ends."""
    dialect, chance, guide = dialect_of(model), np.random.default_rng(seed), guide.copy()
    names = ("</think>", "<|end|>", '"', '",', "}", "]")
    closers = [ids[0] for name in names if len(ids := encode(dialect, name)) == 1]
    tokens = []
    while not tokens or tokens[-1] not in dialect.stops:
        options = allowed(guide)
        wanted = np.intersect1d(options, [*closers, *dialect.stops], assume_unique=True)
        picked = [int(chance.choice(wanted if len(wanted) and chance.random() < 0.5 else options))]
        text = dialect.tokenizer.decode(tokens)
        if len(options) > 0.8 * dialect.tokenizer.vocab_size and chance.random() < 0.3:
            for opening, closing in (("<parameter=", "\n</parameter>"), ("<think>", "</think>")):
                inside = text.rfind(opening) > text.rfind(closing.strip()) and not text.endswith("\ufffd")
                if inside and encode(dialect, "\n")[0] in options:
                    picked = encode(dialect, closing)
        for token in picked:
            guide.take(token)
        tokens += picked
        assert len(tokens) < 2000
    return tokens


@pytest.mark.parametrize("model", FORMS)
@pytest.mark.parametrize(
    ("request_", "expected"),
    [
        ({"schema": WEATHER}, "....y"),
        ({"schema": WEATHER, "tools": TOOLS}, "yy..y"),
        ({"schema": WEATHER, "tools": TOOLS, "choice": "none"}, "....y"),
        ({"tools": TOOLS, "choice": "required"}, "y...."),
        ({"tools": TOOLS, "choice": NAMED, "schema": WEATHER}, "y...."),
        ({"tools": [tool("weather", WEATHER, strict=True), tool("now")]}, "y.?yy"),
        ({"tools": [tool("weather", WEATHER), tool("now", strict=True)]}, "yy?yy"),
        ({"tools": TOOLS, "choice": "none"}, "..?yy"),
    ],
)
def test_a_request_allows_what_it_asks_for(model, request_, expected):
    guide = guide_of(model, **request_)
    found = "".join("y" if accepts(model, guide, text) else "." for text in texts(model))
    assert found == expected.replace("?", "y" if model == "bare" else ".")  # There it is no call, only JSON.


@pytest.mark.parametrize("model", ["tagged", "xml"])
@pytest.mark.parametrize(
    ("parameters", "is_open"),
    [
        ({}, False),
        ({"type": "object"}, False),
        ({"properties": {"day": {"type": "string"}}, "x-order": 1}, False),
        ({"type": "object", "additionalProperties": True}, True),
    ],
)
def test_an_enforced_function_gets_only_the_arguments_that_it_lists(model, parameters, is_open):
    guide = guide_of(model, tools=[{"function": {"name": "weather", "parameters": parameters}}], choice="required")
    with_city = texts(model)[0]
    with_none = with_city.replace('"city": "Oslo"', "").replace("<parameter=city>\nOslo\n</parameter>\n", "")
    assert accepts(model, guide, with_none) and accepts(model, guide, with_city) == is_open


@pytest.mark.parametrize("model", ["smollm2", "tagged", "xml", "bare"])
def test_calls_are_counted(model):
    once = texts(model)[0]
    twice = once + "\n" + once.removeprefix(FORMS[model][0])
    for choice in ("auto", "required", NAMED):
        guide = guide_of(model, tools=TOOLS, choice=choice, parallel=choice == NAMED)
        assert accepts(model, guide, once) and not accepts(model, guide, twice)
    assert accepts(model, guide_of(model, tools=TOOLS, choice="required"), twice) == (model in ("tagged", "xml"))


@pytest.mark.parametrize("model", FORMS)
def test_whatever_is_allowed_is_read_as_valid(model):
    dialect, tools = dialect_of(model), [tool("rich", RICH, strict=True)]
    forced, either = guide_of(model, None, tools, "required", False), guide_of(model, RICH, tools, "auto", False)
    for seed in range(6):
        guide = forced if seed < 3 else either
        content, _, calls = read(dialect, wander(model, guide, seed), tools)
        assert len(calls) + bool(content) == 1 and (calls or guide is either)
        jsonschema.validate(parsed(calls)[0][1] if calls else json.loads(content), RICH)


def test_reasoning_is_as_the_prompt_left_it():
    assert accepts("tagged", guide_of("tagged", {"type": "object"}), "{}")
    assert not accepts("xml", guide_of("xml", {"type": "object"}), "{}")
    closed = guide_of("xml", {"type": "object"}, enable_thinking=False)
    assert accepts("xml", closed, "{}") and not accepts("xml", closed, "<think></think>{}")
    assert accepts("declared", guide_of("declared", {"type": "object"}), "<think>Hm.</think>{}")


def test_llama_may_write_its_python_tag():
    for request_ in ({"choice": "required"}, {"schema": WEATHER}, {"parallel": False}):
        assert accepts("bare", guide_of("bare", tools=TOOLS, **request_), "<|python_tag|>" + texts("bare")[0])


def test_a_free_reply_has_no_guide():
    assert guide_of("tagged") is None
    assert guide_of("tagged", tools=TOOLS) is None
    assert guide_of("tagged", choice="none", parallel=False) is None
    assert guide_of("harmony", tools=TOOLS, parallel=False) is None


def test_blanks_are_bounded_and_a_schema_cannot_lift_that():
    guide = guide_of("smollm2", {"type": "object", "x-guidance": {"whitespace_pattern": " +"}})
    assert accepts("smollm2", guide, json.dumps({"a": [{"b": 1}]}, indent=4))
    for text in ("{  }", "{\n\n}", "{\n" + " " * 41 + "}", "{} ", " {}"):
        assert not accepts("smollm2", guide, text)


def test_a_constant_may_spell_a_special_token():
    dialect, schema = dialect_of("tagged"), {"const": "a<|im_end|></think>"}
    tokens = wander("tagged", guide_of("tagged", schema, enable_thinking=False), 0)
    assert json.loads(read(dialect, tokens, None, enable_thinking=False)[0]) == schema["const"]


@pytest.mark.parametrize("width", [6001, WIDTH])
def test_the_mask_is_as_wide_as_the_logits_and_ends_in_the_stops(width):
    tokenizer = dialect_of("smollm2").tokenizer
    guide = Grammars(tokenizer, width, [2, 0], None).guide([], {"const": {"temperature": 1}}, None, "none", True)
    assert guide.allowed().dtype == np.uint32 and guide.allowed().shape == (-(-width // 32),)
    tokens = []
    while (options := list(allowed(guide))) != [0, 2]:
        assert options[-1] < min(width, len(tokenizer))
        tokens.append(int(options[-1]))
        guide.take(tokens[-1])
    assert json.loads(tokenizer.decode(tokens)) == {"temperature": 1}


def test_a_wrong_token_fails_that_guide_alone():
    guide = guide_of("smollm2", WEATHER)
    other = guide.copy()
    guide.take(encode(dialect_of("smollm2"), "x")[0])
    with pytest.raises(InputError, match="cannot go on"):
        guide.allowed()
    assert accepts("smollm2", other, '{"city": "Oslo"}')


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {"type": "null"}


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"not": {}, "x-guidance": {"lenient": True}}, '"not"'),
        ({"$schema": "http://json-schema.org/draft-07/schema#", "dependentRequired": {"a": ["b"]}}, "dependentReq"),
        ({"type": "string", "format": "colour"}, "colour"),
        ({"type": "string", "pattern": "(?=a)"}, "look-ahead"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "Unsatisfiable"),
        ({"items": {"$ref": "other.json#/a"}}, "other.json.*fetches nothing"),
        ({"$ref": "#/$defs/missing"}, "missing"),
        (nested(MOST_SCHEMA_DEPTH), "deeper"),
        ({"const": "a" * MOST_SCHEMA_BYTES}, "exceed"),
        ({"properties": dict.fromkeys(map(str, range(MOST_PROPERTIES + 1)), True)}, "properties"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_schema_that_cannot_be_enforced_is_refused_by_name(schema, cause):
    with pytest.raises(InputError, match=f"response_format.*{cause}"):
        guide_of("smollm2", schema)


def test_a_long_chain_of_references_does_not_overflow_the_stack():
    links = {str(k): {"type": "array", "items": {"$ref": f"#/$defs/{k + 1}"}} for k in range(3000)}
    guide = guide_of("smollm2", {"$ref": "#/$defs/0", "$defs": links | {"3000": {}}})
    assert accepts("smollm2", guide, "[[[]]]") and not accepts("smollm2", guide, "[[[1]]]")


def test_keywords_are_told_from_names_and_from_keywords_that_ask_nothing():
    properties = {"$ref": {"const": {"$ref": "a"}}, "$schema": {"type": "array", "uniqueItems": False}}
    guide = guide_of("smollm2", {"properties": properties, "additionalProperties": False})
    assert accepts("smollm2", guide, '{"$ref": {"$ref": "a"}, "$schema": [1, 1]}')
    assert guide_of("smollm2", nested(MOST_SCHEMA_DEPTH - 1))


@pytest.mark.parametrize(
    ("model", "request_", "cause"),
    [
        ("tagged", {"tools": [*TOOLS, tool("f", {"not": {}}), tool("g")], "choice": "required"}, "function 'f'.*not"),
        ("xml", {"tools": [tool("f", {"minProperties": 1}, strict=True)]}, "function 'f'.*minProperties"),
        ("tagged", {"tools": [tool("f", {"type": "string"})], "choice": "required"}, "not an object"),
        ("declared", {"tools": TOOLS, "choice": "required"}, "forced tool_choice"),
        ("declared", {"tools": [tool("f", strict=True)]}, "strict"),
    ],
)
def test_calls_that_cannot_be_enforced_are_refused(model, request_, cause):
    with pytest.raises(InputError, match=cause):
        guide_of(model, **request_)


def test_token_bytes_are_the_text_in_pieces():
    tokens = encode(dialect_of("tagged"), "<think> 日本😀<|im_end|>")
    assert b"".join(map(grammars_of("tagged").token_bytes, [*tokens, WIDTH - 1])).decode() == "<think> 日本😀<|im_end|>"
    pieces = sentencepiece()
    assert b"".join(map(Grammars(pieces, 300, [2], None).token_bytes, pieces.encode("a é"))).decode() == " a é"


def test_a_tokenizer_that_llguidance_cannot_read_only_loses_grammars():
    words = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel({"a": 0, "b": 1}, "a")))
    grammars = Grammars(words, 2, [0], None)
    assert grammars.guide([], None, None, "auto", True) is None and grammars.token_bytes(1) == b"b"
    with pytest.raises(InputError, match="cannot read its tokenizer"):
        grammars.guide([], {"type": "object"}, None, "auto", True)
