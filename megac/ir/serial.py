"""schedule.json: a versioned, strictly typed JSON form of the schedule."""

import json
import os
from dataclasses import MISSING, fields, is_dataclass
from functools import cache, reduce
from math import inf
from operator import or_
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, BinaryIO, Literal, Union, get_args, get_origin, get_type_hints

from megac.errors import InputError
from megac.ir.expr import Expr
from megac.ir.ops import STORED_AS, Op
from megac.ir.schedule import Schedule

FORMAT, VERSION = "megac-schedule", 4  # each version only adds kinds, and fields with defaults
FILE_NAME = "schedule.json"
MAX_FILE_BYTES = 16 << 20
MAX_DEPTH = 200
MAX_ITEMS = 1 << 16  # of one list
MAX_TEXT = 4096  # characters of a name or a label
MAX_INT = 1 << 40
MAX_FLOAT = 3.4028235e38  # fp32's largest. An infinite constant is an fp32 too, as in a clamp with one side open.

_TAGGED = frozenset(get_args(Expr) + get_args(Op))  # these carry their class as "kind"


def dumps(schedule: Schedule) -> str:
    return json.dumps({"format": FORMAT, "version": VERSION, **_encode(schedule)}, separators=(",", ":")) + "\n"


def loads(text: str | bytes, origin: str = "The schedule") -> Schedule:
    try:
        data = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{origin} is not valid JSON ({error}). Write it again with `megac compile`.") from None
    if not isinstance(data, dict) or data.pop("format", None) != FORMAT:
        raise InputError(f'{origin} is not a megac schedule: it lacks "format": "{FORMAT}".')
    version = data.pop("version", None)
    if type(version) is not int or not 1 <= version <= VERSION:
        raise InputError(
            f"{origin} has format version {version!r:.40}, and this megac reads versions 1 to {VERSION}. "
            "Upgrade megac, or write the file again with `megac compile`."
        )
    try:
        schedule: Schedule = _decode(Schedule, data, "schedule", 0)
    except ValueError as error:
        raise InputError(f"{origin} is damaged: {error}. Write it again with `megac compile`.") from None
    return schedule


def load(path: str | Path) -> Schedule:
    """Read a schedule from its file, or from the folder that `megac compile` wrote."""
    return loads(read(path), str(_file(path)))


def _file(path: str | Path) -> Path:
    return Path(path, FILE_NAME) if os.path.isdir(path) else Path(path)


def read(path: str | Path) -> bytes:
    path = _file(path)
    try:
        with path.open("rb") as file:
            return read_stream(file, str(path))
    except OSError as error:
        raise InputError(f"Cannot read the schedule {path}: {error.strerror}.") from None


def read_stream(stream: BinaryIO, origin: str) -> bytes:
    text = stream.read(MAX_FILE_BYTES + 1)
    if len(text) > MAX_FILE_BYTES:
        raise InputError(f"{origin} is larger than the {MAX_FILE_BYTES >> 20} MiB that a schedule may take.")
    return text


def _stored(name: str) -> str:
    return STORED_AS.get(name, name)


def _kind_name(kind: type) -> str:
    return _stored(kind.__name__).lower()


def _encode(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_encode(item) for item in value]
    if not is_dataclass(value):
        return value
    tag = {"kind": _kind_name(type(value))} if type(value) in _TAGGED else {}
    return tag | {_stored(field.name): _encode(getattr(value, field.name)) for field in fields(value)}


@cache
def _layout(kind: type) -> tuple[dict[str, tuple[str, Any]], set[str]]:
    """By their stored names: each field's own name and its type, and the fields that have no default."""
    hints = {_stored(name): (name, hint) for name, hint in get_type_hints(kind).items()}
    return hints, {_stored(field.name) for field in fields(kind) if field.default is MISSING}


def _scalar(kind: type, data: Any, where: str) -> Any:
    if type(data) is not kind and (kind, type(data)) != (float, int):
        raise ValueError(f"{where} is {data!r:.40}, not a valid {kind.__name__}")
    if kind is int and abs(data) >= MAX_INT:
        raise ValueError(f"{where} is {data!r:.40}, and an int must be below {MAX_INT} in size")
    if kind is float and MAX_FLOAT < abs(data) < inf:
        raise ValueError(f"{where} is {data!r:.40}, which is outside fp32's range")
    if kind is str and (len(data) > MAX_TEXT or data != data.encode(errors="replace").decode()):
        raise ValueError(f"{where} is {data!r:.40}, not Unicode text of at most {MAX_TEXT} characters")
    return kind(data)


def _decode(kind: Any, data: Any, where: str, depth: int) -> Any:
    if depth > MAX_DEPTH:
        raise ValueError(f"{where[:80]}... is nested more than {MAX_DEPTH} deep")
    if kind in (int, str, bool, float):
        return _scalar(kind, data, where)
    origin, options = get_origin(kind), get_args(kind)
    if origin is Literal:
        if data not in options:
            raise ValueError(f"{where} is {data!r:.40}, not one of {', '.join(options)}")
        return data
    if origin is tuple:
        if not isinstance(data, list) or (options[-1] is not ... and len(data) != len(options)):
            raise ValueError(f"{where} is not a list of the right length")
        if len(data) > MAX_ITEMS:
            raise ValueError(f"{where} has {len(data)} entries, and a list may have {MAX_ITEMS}")
        return tuple(_decode(options[0], item, f"{where}[{i}]", depth + 1) for i, item in enumerate(data))
    if origin in (UnionType, Union) and NoneType in options:
        given = reduce(or_, (option for option in options if option is not NoneType))
        return None if data is None else _decode(given, data, where, depth)
    if not isinstance(data, dict):
        raise ValueError(f"{where} is not an object")
    if origin is UnionType:
        name = data.pop("kind", None)
        kind = next((option for option in options if _kind_name(option) == name), None)
        if kind is None:
            raise ValueError(f"{where} has the unknown kind {name!r:.40}")
    hints, required = _layout(kind)
    if unknown := data.keys() - hints.keys():
        raise ValueError(f"{where} has the unknown field {min(unknown)!r:.40}")
    if missing := required - data.keys():
        raise ValueError(f"{where} lacks the field {min(missing)!r}")
    return kind(
        **{hints[name][0]: _decode(hints[name][1], item, f"{where}.{name}", depth + 1) for name, item in data.items()}
    )
