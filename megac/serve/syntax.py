"""What a request allows its reply to be, as a grammar in llguidance's Lark syntax.

llguidance's lexer takes the longest lexeme and never goes back. So wherever two lexemes can begin at one place, the
shorter must not be needed once the longer has gone past it.
"""

import json
import re
from typing import Any

from megac.errors import InputError
from megac.serve import schemas
from megac.serve.conversation import Tool
from megac.serve.dialects import CLOSE_CALL, OPEN_CALL, Dialect, Form

Schema = dict[str, Any]

# Between two of JSON's lexemes there may be one space, or one line break and its indentation.
_JSON_OPTIONS = {"whitespace_pattern": r" |\n( {0,40}|\t{0,10})"}
_BLANKS = r"/[ \n]{1,4}/"
_ANY = "/(?s:.*)/"
_ANY_OBJECT = {"type": "object"}
_MOST_COPIES = 8  # times the limit on schemas that a grammar may hold, as some forms repeat them
_OBJECT_KEYS = {"type", "properties", "required", "additionalProperties", "$defs", "definitions", "$id"}
_COMPOSING = {"$ref", "allOf", "anyOf", "oneOf", "enum", "const"}  # Under these, an object may have further properties.


class Syntax:
    """Writes one grammar. Its methods return Lark expressions, and add the rules that those name."""

    def __init__(self, dialect: Dialect | None, special: dict[str, int]) -> None:
        self.dialect, self.form = dialect, dialect.form if dialect else Form.UNKNOWN
        self.special = special  # Text in a grammar never matches these tokens, so a marker must give their ids.
        self.lines: list[str] = []
        self.owners: dict[int, str] = {}  # by line number: whose schema the line holds
        self.given = self.written = 0  # bytes of schemas
        self.spells_special = False  # whether a schema has the name of a special token in it

    def reply(
        self, prompt: list[int], schema: Schema | None, tools: list[Tool], choice: str | dict[str, Any], parallel: bool
    ) -> str | None:
        offered = {tool["function"]["name"]: tool["function"] for tool in tools}
        functions, forced = _chosen(offered, choice)
        # Llama's template takes one call a turn, and in gpt-oss a call ends the turn. A model whose template has no
        # tools never learnt when to stop calling, and would repeat a forced call up to max_tokens.
        several = parallel and not isinstance(choice, dict) and self.form in (Form.TAGGED, Form.XML)
        several = several and (not forced or bool(self.dialect and self.dialect.lists_tools))
        demands = {
            "a forced tool_choice": forced,
            "a strict function": any(function.get("strict") for function in functions.values()),
            "parallel_tool_calls=false": functions and not parallel and self.form is not Form.HARMONY,
            "tools beside a response_format": functions and schema is not None,
        }
        demand = next((name for name, made in demands.items() if made), None)
        known = self.form not in (Form.DECLARED, Form.UNKNOWN)
        if demand and not known:
            raise InputError(
                f"megac has no grammar for this model's tool calls, so it cannot enforce {demand}. Omit it."
            )
        if not demand and schema is None and not (known and offered and not functions):
            return None

        calls = {
            name: self._parameters(name, function) if forced or function.get("strict") else None
            for name, function in functions.items()
        }
        answer = None if forced or schema is None else self._checked(schema, "response_format")
        free = not forced and answer is None
        if self.form is Form.HARMONY:
            start = self._harmony(calls, answer, free)
        else:
            body = self._bare(calls, answer, free, list(offered)) if self.form is Form.BARE else None
            start = self._reasoned(prompt, self._rule(body or self._tagged(calls, answer, free, several)), free)
        return "\n".join((*self.lines, f"start: {start}"))

    def owner(self, error: str) -> str:
        """Whose schema llguidance's error is about."""
        line = re.match(r"at (\d+)\(", error)
        return self.owners.get(int(line[1]) if line else 0, "this request")

    def _reasoned(self, prompt: list[int], body: str, free: bool) -> str:
        think = self.dialect.reasoning(prompt) if self.dialect else None
        if not think:
            return body
        opening, closing = think
        thought = f"{self._marker(opening)} {self._up_to(closing)} {'' if free else f'{_BLANKS}?'}"
        return f"({thought})? {body}" if opening else f"{thought} {body}"

    def _tagged(self, calls: dict[str, Schema | None], answer: Schema | None, free: bool, several: bool) -> str:
        if not calls:
            return self._without(OPEN_CALL) if answer is None else self._json(answer, "response_format")
        write = self._xml_call if self.form is Form.XML else self._json_call
        call = self._rule(f"({' | '.join(write(*each) for each in calls.items())}) {self._marker(CLOSE_CALL)}")
        if free:
            call, text = f"{self._up_to(OPEN_CALL)} {call}", self._without(OPEN_CALL)
            return f"({call})* {text}" if several else f'{call} "\\n"? | {text}'
        call = f"{self._marker(OPEN_CALL)} {call}"
        body = f'{call} ("\\n" {call})* "\\n"?' if several else f'{call} "\\n"?'
        return body if answer is None else f"{body} | {self._json(answer, 'response_format')}"

    def _json_call(self, name: str, parameters: Schema | None) -> str:
        head = _literal(f'\n{{"name": {_literal(name)}, "arguments": ')
        return f'{head} {self._json(parameters or _ANY_OBJECT, _function(name))} "}}\\n"'

    def _xml_call(self, name: str, parameters: Schema | None) -> str:
        if parameters is None or _takes_anything(parameters):
            inside = f"(/<parameter=[^>\\n]{{1,256}}>\\n/ {self._raw_value()})*"
        else:
            inside = self._xml_parameters(_function(name), parameters)
        head = _literal(f"\n<function={name}>\n")
        return f'{head} {inside} "</function>\\n"'

    def _xml_parameters(self, owner: str, root: Schema) -> str:
        properties, required = root.get("properties", {}), root.get("required", [])
        if not isinstance(properties, dict) or not isinstance(required, list):
            raise InputError(f'The schema of {owner} needs an object as "properties" and a list as "required".')
        extra = [key for key in root if key not in _OBJECT_KEYS | schemas.ANNOTATIONS and not key.startswith("x-")]
        extra += [f"required: {key}" for key in required if not isinstance(key, str) or key not in properties]
        extra += [f"properties: {key}" for key in properties if not re.fullmatch(r"[^>\n]{1,256}", key)]
        if extra:
            raise InputError(
                f"The schema of {owner} has {extra[0]!r} at its top, which cannot be enforced in this model's "
                "<parameter=...> form. Remove it, or move it into a property."
            )
        parts = []
        for key, schema in properties.items():
            parameter = schemas.Parameter.of(root, key)
            if parameter.choices:
                choices = (*parameter.choices, *(["null"] if "null" in parameter.types else []))
                value = "(" + " | ".join(_literal(f"{choice}\n</parameter>\n") for choice in choices) + ")"
            elif parameter.raw:
                value = self._raw_value()
            else:
                if '"$ref"' in json.dumps(schema):
                    place = "#/$defs/root"
                    schema = {"$defs": {"root": schemas.moved(root, place)}, "allOf": [schemas.moved(schema, place)]}
                value = (
                    self._json(schema if isinstance(schema, dict) else {"allOf": [schema]}, owner)
                    + ' "\\n</parameter>\\n"'
                )
            head = _literal(f"<parameter={key}>\n")
            parts.append(f"({head} {value}){'' if key in required else '?'}")
        return " ".join(parts)

    def _raw_value(self) -> str:
        return self._up_to("</parameter>") + ' "\\n"'

    def _bare(self, calls: dict[str, Schema | None], answer: Schema | None, free: bool, offered: list[str]) -> str:
        tag = self._marker("<|python_tag|>") if calls and "<|python_tag|>" in self.special else ""
        if answer is not None:
            # The call and the answer both begin with a brace, so they must share their lexemes in one schema.
            shapes = []
            for index, (name, parameters) in enumerate(calls.items()):
                parameters = schemas.moved(parameters or _ANY_OBJECT, f"#/anyOf/{index}/properties/parameters")
                properties = {"name": {"const": name}, "parameters": parameters}
                shapes.append(_closed({"type": "object", "properties": properties, "required": list(properties)}))
            answer = {"anyOf": [*shapes, schemas.moved(answer, f"#/anyOf/{len(shapes)}")]} if shapes else answer
            either = self._json(answer, "response_format or a function" if shapes else "response_format")
            return f"{either} | {tag} {self._json({'anyOf': shapes}, 'a function')}" if tag else either
        options = []
        for name, parameters in calls.items():
            head = rf'\{{ ("type": "function", )?"name": "{_escaped(name)}", "parameters":'.replace(" ", r"\s{0,8}")
            options.append(f"/{head} ?/ {self._json(parameters or _ANY_OBJECT, _function(name))} /\\n?\\}}/")
        bodies = [f"{tag and f'{tag}?'} ({' | '.join(options)})"] if calls else []
        if free:  # Text ends, as a choice, at the quote after a tool's name. A call's head is still going on there.
            names = "|".join(map(_escaped, offered))
            bodies.append(self._lexeme(rf'{_ANY} & ~/(?s:\s*\{{.*"name"\s*:\s*"({names})".*)/'))
        return " | ".join(bodies)

    def _harmony(self, calls: dict[str, Schema | None], answer: Schema | None, free: bool) -> str:
        channel, message, constrain = map(self._marker, ("<|channel|>", "<|message|>", "<|constrain|>"))
        text, again = self._lexeme(_ANY), self._marker("<|end|><|start|>assistant")
        typed = f'(" " {constrain} "json" | " json")? {message}'
        bodies = []
        for name, parameters in calls.items():
            to = _literal(f" to=functions.{name}")
            header = f'({channel} "commentary" {to} | {to} {channel} "commentary")'
            bodies.append(f"{header} {typed} {self._json(parameters or _ANY_OBJECT, _function(name))}")
        if answer is not None:
            bodies.append(f'{channel} "final" {typed} {self._json(answer, "response_format")}')
        if free:
            bodies.append(f'{channel} "final" {message} {text}')
        preamble = f'({channel} "commentary" {message} {text} {again})?' if free and calls else ""
        return f'({channel} "analysis" {message} {text} {again})? {preamble} ({" | ".join(bodies)})'

    def _parameters(self, name: str, function: dict[str, Any]) -> Schema:
        given = function.get("parameters")
        schema = self._checked({} if given is None else given, _function(name))
        if schema.setdefault("type", "object") != "object":
            raise InputError(f'The parameters of {_function(name)} are not an object. Give them "type": "object".')
        return _closed(schema)

    def _checked(self, schema: Any, owner: str) -> Schema:
        schema = schemas.checked(schema, owner)
        self.given += len(json.dumps(schema))
        schemas.refuse_large(self.given, owner)
        return schema

    def _json(self, schema: Schema, owner: str) -> str:
        text = json.dumps(schema | {"x-guidance": _JSON_OPTIONS}, ensure_ascii=False)
        self.written += len(text)
        schemas.refuse_large(self.written // _MOST_COPIES, f"a copy of its definitions for each parameter of {owner}")
        self.spells_special |= not self.special.keys().isdisjoint(re.findall(r"<[^<>]+>|\[[^\[\]]+\]", text))
        name = self._rule(f"%json {text}")
        self.owners[len(self.lines)] = owner
        return name

    def _marker(self, text: str) -> str:
        pieces = [piece for piece in re.split("(<[^<>]+>)", text) if piece]
        return " ".join(f"<[{self.special[piece]}]>" if piece in self.special else _literal(piece) for piece in pieces)

    def _up_to(self, marker: str) -> str:
        """Any text, and then the marker."""
        if (ending := self._marker(marker)).startswith("<["):
            return f"{self._without(marker)} {ending}"
        return self._rule(f"{_ANY} {_literal(marker)}", "[lazy]")

    def _without(self, marker: str) -> str:
        return self._lexeme(f"{_ANY} & ~({_ANY} {_literal(marker)} {_ANY})")

    def _rule(self, body: str, options: str = "") -> str:
        self.lines.append(f"rule{len(self.lines)}{options}: {body}")
        return f"rule{len(self.lines) - 1}"

    def _lexeme(self, body: str) -> str:
        self.lines.append(f"TEXT{len(self.lines)}: {body}")
        return f"TEXT{len(self.lines) - 1}"


def _chosen(offered: dict[str, Any], choice: str | dict[str, Any]) -> tuple[dict[str, Any], bool]:
    """The functions that may be called, and whether one must be."""
    if isinstance(choice, dict):
        name = choice["function"]["name"]
        return {name: offered[name]}, True
    return {} if choice == "none" else offered, choice == "required"


def _closed(schema: Schema) -> Schema:
    """A function takes no arguments but those that it lists, unless its schema says that it does."""
    properties, required = schema.get("properties", {}), schema.get("required", [])
    listed = isinstance(properties, dict) and isinstance(required, list) and all(str(k) in properties for k in required)
    return {"additionalProperties": False} | schema if listed and _COMPOSING.isdisjoint(schema) else schema


def _takes_anything(schema: Schema) -> bool:
    rules = {key: value for key, value in schema.items() if key not in schemas.ANNOTATIONS}
    return not rules.pop("properties", None) and rules == _ANY_OBJECT | {"additionalProperties": True}


def _function(name: str) -> str:
    return f"the function {name!r}"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _escaped(text: str) -> str:
    return "".join(each if each.isalnum() else f"\\x{{{ord(each):x}}}" for each in text)
