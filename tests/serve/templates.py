"""SmolLM2's tokenizer, dressed as other models'. The chat templates are written for these tests, in the real shapes."""

import json
from functools import cache

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from megac.serve.dialects import Dialect
from megac.serve.reader import Reader
from tests.real import CUT_VOCABULARY, SMOLLM2


def _chat_ml(call, opening=""):
    return (
        "{% if tools %}<|im_start|>system\nTools: {{ tools | tojson }}<|im_end|>\n{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}{{ m.content }}"
        "{% for c in m.tool_calls or [] %}" + call + "{% endfor %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n"
        "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% else %}" + opening + "{% endif %}{% endif %}"
    )


_TAGGED = _chat_ml(
    "<tool_call>\n{{ {'name': c.function.name, 'arguments': c.function.arguments} | tojson }}\n</tool_call>"
)
_XML = _chat_ml(
    "<tool_call>\n<function={{ c.function.name }}>\n{% for key, value in c.function.arguments.items() %}"
    "<parameter={{ key }}>\n{{ value }}\n</parameter>\n{% endfor %}</function>\n</tool_call>",
    opening="<think>\n",
)
_BARE = (
    "{% if tools %}Tools: {{ tools | tojson }}{% endif %}"
    "{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n{% if 'tool_calls' in m %}"
    "{% if m.tool_calls | length != 1 %}{{ raise_exception('One call, please.') }}{% endif %}"
    "{% set f = m.tool_calls[0].function %}{{ {'name': f.name, 'parameters': f.arguments} | tojson }}"
    "{% else %}{{ m.content }}{% endif %}<|eot_id|>{% endfor %}"
    "{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}"
)
_HARMONY = (
    "{% for t in tools or [] %}{{ t.function.name + ': ' + t.function.description }}{% endfor %}"
    "{% for m in messages %}{% if 'tool_calls' in m %}{% set f = m.tool_calls[0].function %}"
    "{% if m.content and m.thinking %}{{ raise_exception('Not both.') }}{% endif %}"
    "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "<|start|>assistant to=functions.{{ f.name }}<|channel|>commentary json"
    "<|message|>{{ f.arguments | tojson }}<|call|>"
    "{% else %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
_OTHER = _chat_ml("<|use|>{{ c.function.name }}:{{ c.function.arguments | tojson }}<|used|>")
_RESPONSE = {
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "thinking": {"open": "<think>", "close": "</think>"},
        "tool_calls": {
            "open_pattern": r"<\|use\|>(?P<name>\w+):",
            "close": "<|used|>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {"close": ["<|im_end|>", "<|wait|>"]},
    },
}
_NO_SYSTEM = (
    "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
    "{{ raise_exception('Take turns.') }}{% endif %}[{{ m.role }}]{{ m.content }}<|im_end|>{% endfor %}"
)
_PARTS = "{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %}<|im_end|>{% endfor %}"

_TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
_LLAMA = ("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<|eom_id|>", "<|python_tag|>")
_GPT_OSS = ("<|start|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|end|>", "<|call|>", "<|return|>")
# Each has a chat template, added tokens that are special, and added tokens that are not.
_MODELS = {
    "smollm2": (None, (), ()),
    "tagged": (_TAGGED, (), _TAGS),
    "tagged-special": (_TAGGED, _TAGS, ()),
    "tagged-spelled": (_TAGGED, (), ()),
    "xml": (_XML, (), _TAGS),
    "bare": (_BARE, _LLAMA, ()),
    "harmony": (_HARMONY, _GPT_OSS, ()),
    "declared": (_OTHER, ("<|use|>", "<|used|>", "<|wait|>"), _TAGS[:2]),
    "unknown": (_OTHER, (), ()),
    "parts": (_PARTS, (), ()),
    "no-system": (_NO_SYSTEM, (), ()),
}

WEATHER = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer", "minimum": 1}},
    "required": ["city"],
}
QUESTION = [{"role": "user", "content": "Is it warm in Oslo?"}]


def tool(name, parameters=None, **more):
    return {
        "type": "function",
        "function": {"name": name, **({"parameters": parameters} if parameters else {}), **more},
    }


TOOLS = [tool("weather", WEATHER), tool("now")]


@cache
def _smollm2():
    return AutoTokenizer.from_pretrained(SMOLLM2)


@cache
def _cut():
    """The first tokens of its vocabulary, from which a tokenizer is built many times faster."""
    source = json.loads(_smollm2().backend_tokenizer.to_str())
    model = source["model"]
    model["vocab"] = {name: token for name, token in model["vocab"].items() if token < CUT_VOCABULARY}
    model["merges"] = [pair for pair in model["merges"] if {*pair, "".join(pair)} <= model["vocab"].keys()]
    return json.dumps(source)


@cache
def dialect_of(model):
    template, special, ordinary = _MODELS[model]
    tokenizer = _smollm2()
    if template:
        backend = Tokenizer.from_str(_cut())
        backend.add_special_tokens(list(special))
        backend.add_tokens([AddedToken(text, special=False) for text in ordinary])
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, eos_token="<|im_end|>")
        tokenizer.response_template = _RESPONSE if model == "declared" else None
    return Dialect.of(tokenizer)


@cache
def sentencepiece():
    """A tokenizer like Llama 2's: it drops a text's first space, and spells what it lacks in bytes."""
    names = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "▁b"]
    model = models.BPE({name: k for k, name in enumerate(names)}, [("▁", "a"), ("▁", "b")], byte_fallback=True)
    backend = Tokenizer(model)
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    return PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>", bos_token="<s>", eos_token="</s>")


def encode(dialect, text):
    return dialect.tokenizer.encode(text, add_special_tokens=False)


def prompt_of(dialect, **arguments):
    return encode(dialect, dialect.prompt(QUESTION, None, **arguments))


def gathered(deltas):
    """A whole reply: its content, its reasoning, and each call's name and the text of its arguments."""
    calls = []
    for delta in deltas:
        if delta.name:
            calls.append([delta.name, ""])
        if delta.call is not None:
            assert delta.call == len(calls) - 1
            calls[-1][1] += delta.arguments
    return "".join(d.content for d in deltas), "".join(d.reasoning for d in deltas), list(map(tuple, calls))


def read(dialect, tokens, tools=TOOLS, stops=(), **arguments):
    reader = Reader(dialect.tokenizer, prompt_of(dialect, **arguments), stops, dialect, tools)
    whole = gathered([delta for token in tokens for delta in reader.feed(token)] + reader.end())
    assert reader.calls == len(whole[2])
    return whole


def parsed(calls):
    return [(name, json.loads(arguments)) for name, arguments in calls]
