"""The JSON schemas of requests: their limits, and what the XML form needs to know of a parameter."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from megac.errors import InputError

MOST_SCHEMA_BYTES = 1 << 19  # of all the schemas that one request has enforced
MOST_SCHEMA_DEPTH = 64  # JSON objects and arrays inside each other. One level of properties takes two.
MOST_PROPERTIES = 5000  # in one schema. The time to compile optional ones grows with their square.

_HOLD_SCHEMAS = {"items", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf", "prefixItems"}
_HOLD_NAMED = {"properties", "patternProperties", "$defs", "definitions"}
# llguidance refuses these, although they rule nothing out.
_IDLE = {"uniqueItems": False, "propertyNames": {"type": "string"}}
ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "$comment"}
_MOST_ALTERNATIVES = 64  # that are followed to find a parameter's types
_NUMBERS = {"integer", "number"}
# Chat templates write earlier calls' scalars as Python does, and models follow them.
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


def checked(schema: Any, name: str) -> dict[str, Any]:
    """A copy for llguidance, without the keys that would make it ignore keywords: its options, and an old draft."""
    if not isinstance(schema, dict):
        raise InputError(f'The schema of {name} is not a JSON object. Give one, such as {{"type": "object"}}.')
    level: list[Any] = [schema]
    count = properties = 0
    for _ in range(MOST_SCHEMA_DEPTH):
        listed = [node.get("properties") for node in level if isinstance(node, dict)]
        properties += sum(len(each) for each in listed if isinstance(each, dict))
        values = [value for node in level for value in (node.values() if isinstance(node, dict) else node)]
        refuse_large(count := count + len(values), name)
        level = [value for value in values if isinstance(value, dict | list)]
    if level:
        raise InputError(f"The schema of {name} nests deeper than {MOST_SCHEMA_DEPTH} levels. Flatten it with $defs.")
    if properties > MOST_PROPERTIES:
        raise InputError(f"The schema of {name} has more than {MOST_PROPERTIES} properties. Send a smaller one.")
    return _mapped(schema, lambda inner: _cleaned(inner, name))


def refuse_large(size: int, name: str) -> None:
    if size > MOST_SCHEMA_BYTES:
        raise InputError(f"With {name}, the request's schemas exceed {MOST_SCHEMA_BYTES} bytes. Send smaller ones.")


def moved(schema: Any, place: str) -> Any:
    """With the references that it needs once its root lies at `place`, a JSON pointer into another schema."""

    def move(inner: dict[str, Any]) -> dict[str, Any]:
        target = str(inner.get("$ref"))
        inner = inner | {"$ref": place + target[1:]} if target == "#" or target.startswith("#/") else inner
        return {key: value for key, value in inner.items() if key != "$id"}

    return _mapped(schema, move)


def _cleaned(schema: dict[str, Any], name: str) -> dict[str, Any]:
    if not str(target := schema.get("$ref", "#")).startswith("#"):
        raise InputError(
            f"The schema of {name} has a $ref to {target!r:.200}, and the server fetches nothing. Put it under $defs."
        )
    return {k: v for k, v in schema.items() if k not in ("$schema", "x-guidance") and (k, v) not in _IDLE.items()}


def _mapped(schema: Any, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Any:
    """Changes a schema and each schema within it. A constant or a property's name may look like one, and stays."""
    if isinstance(schema, list):
        return [_mapped(each, change) for each in schema]
    if not isinstance(schema, dict):
        return schema
    changed = {}
    for key, value in change(schema).items():
        if key in _HOLD_NAMED and isinstance(value, dict):
            changed[key] = {name: _mapped(each, change) for name, each in value.items()}
        else:
            changed[key] = _mapped(value, change) if key in _HOLD_SCHEMAS else value
    return changed


@dataclass(frozen=True)
class Parameter:
    """In the XML form a string has no quotes, so only the schema tells the text 5 from the number.

    A parameter is `raw` if it takes any string or one of `choices`, and at most null besides. A grammar has every
    other parameter written as JSON, where llguidance enforces all of its schema. `as_json` reads both.
    """

    types: frozenset[str]  # empty if the schema names none
    raw: bool
    choices: tuple[str, ...] | None

    @staticmethod
    def of(root: Any, key: str) -> "Parameter":
        """The schema may be malformed: under tool_choice "auto" nothing has checked it."""
        types: set[str] = set()
        choices: list[str] = []
        raw, free, waiting = True, False, [_at(root, ["properties", key])]
        for _ in range(_MOST_ALTERNATIVES):
            if not waiting:
                break
            schema = waiting.pop()
            schema = {k: v for k, v in schema.items() if k not in ANNOTATIONS} if isinstance(schema, dict) else {}
            inner = [each for key in ("anyOf", "oneOf", "allOf") for each in _listed(schema.get(key, []))]
            if isinstance(target := schema.get("$ref"), str):
                inner.append(_at(root, target.split("/")[1:]))
            declared = set(map(str, _listed(schema.get("type", []))))
            listed = [schema["const"]] if "const" in schema else _listed(schema.get("enum", []))
            kinds = set(map(_type_of, listed))
            waiting += inner
            types |= (declared & kinds) or declared or kinds
            choices += [each for each in listed if isinstance(each, str)]
            free |= "string" in declared and not listed
            alone = schema.keys() in ({"anyOf"}, {"$ref"}, {"type"}, {"enum"}, {"const"})
            raw &= alone or (schema.keys() in ({"type", "enum"}, {"type", "const"}) and "string" in declared & kinds)
        raw = raw and not waiting and types - {"null"} == {"string"}
        return Parameter(frozenset(types), raw, tuple(choices) if raw and not free else None)

    def as_json(self, text: str) -> str:
        word = _PYTHON_WORDS.get(text.strip(), text.strip())
        if self.raw:
            fits = word == "null" and "null" in self.types and text not in (self.choices or ())
        else:
            try:
                kind = _type_of(json.loads(word, parse_constant=int))  # int() refuses NaN and Infinity.
                fits = "string" not in self.types or bool(self.types & (_NUMBERS if kind in _NUMBERS else {kind}))
            except (ValueError, RecursionError):
                fits = False
        return word if fits else json.dumps(text, ensure_ascii=False)


def _at(node: Any, path: list[str]) -> Any:
    for key in path:
        node = node.get(key) if isinstance(node, dict) else None
    return node


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _type_of(value: Any) -> str:
    names = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
    return names.get(type(value), "null")
