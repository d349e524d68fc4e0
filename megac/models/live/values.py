"""The values that a user's code can read, in a form that compares equal for as long as none of them changes."""

import inspect
import logging
import numbers
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor

LIBRARIES = ("torch.", "transformers.", "peft.")  # whose functions are taken to read only their arguments

_DEPTH = 6  # of containers, objects and functions
_MOST_ITEMS, _MOST_NUMBERS = 4096, 1 << 20  # of a container and of a tensor; a larger one counts by its identity
_PLAIN = frozenset({type(None), bool, int, float, str})
SIMPLE = _PLAIN | {torch.dtype, torch.device}


def home(function: Any) -> str:
    """The module that defines it. `__module__` would not do, since functools.wraps copies that."""
    return getattr(function, "__globals__", {}).get("__name__") or type(function).__module__


def names_in(code: CodeType) -> set[str]:
    """The globals and attributes that it names."""
    return set(code.co_names).union(*(names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def held_by(function: Any) -> list[Any]:
    """The globals that it names, its defaults, and what it closes over."""
    own = function.__globals__
    held = [own[name] for name in sorted(names_in(function.__code__) & own.keys())]
    held += *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # the cell is empty
            held.append(cell.cell_contents)
    return held


def is_plain_data(thing: Any, depth: int = _DEPTH) -> bool:
    """Whether it is made of Python's own numbers, strings and containers, which marshal writes out exactly."""
    if type(thing) in (dict, list, tuple, set):
        items = thing.items() if type(thing) is dict else thing
        return depth > 0 and len(thing) <= _MOST_ITEMS and all(is_plain_data(item, depth - 1) for item in items)
    return type(thing) in _PLAIN


class Values:
    """Call it on a thing. It reads each object and function once, so it serves one moment only."""

    def __init__(self) -> None:
        self._read: dict[int, tuple[object, object]] = {}  # with the thing, so that its id is not used again

    def __call__(self, thing: Any, depth: int = _DEPTH) -> object:
        if type(thing) is FunctionType and home(thing).startswith(LIBRARIES):
            return thing
        if type(thing) in SIMPLE or isinstance(thing, numbers.Number | str):
            return thing
        if isinstance(thing, torch.Tensor):
            return _contents(thing)
        if isinstance(thing, dict | list | tuple | set):
            if not depth or len(thing) > _MOST_ITEMS:
                return id(thing), len(thing)
            return [self(item, depth - 1) for item in (thing.items() if isinstance(thing, dict) else thing)]
        if id(thing) not in self._read:
            self._read[id(thing)] = thing, id(thing)  # what a cycle finds
            self._read[id(thing)] = thing, self._object(thing, depth - 1) if depth else id(thing)
        return self._read[id(thing)][1]

    def _object(self, thing: Any, depth: int) -> object:
        if isinstance(thing, partial):
            return self((thing.func, thing.args, thing.keywords), depth)
        if inspect.ismethod(thing):
            return self((thing.__func__, thing.__self__), depth)
        if inspect.isfunction(thing):
            return thing.__code__, self._reads(thing, depth)
        if inspect.isclass(thing) or inspect.ismodule(thing) or isinstance(thing, torch.nn.Module | logging.Logger):
            return id(thing)
        return (type(thing), self(vars(thing), depth)) if hasattr(thing, "__dict__") else id(thing)

    def _reads(self, function: Callable, depth: int) -> object:
        """Its closure, defaults and globals; and of a class or a Python module among those, the attributes it names."""
        names, held = sorted(names_in(function.__code__)), held_by(function)
        spaces = [vars(thing) for thing in held if inspect.isclass(thing) or inspect.ismodule(thing)]
        return self(held + [space[name] for space in spaces for name in names if name in space], depth + 1)

    def patches_under(self, function: Callable) -> object:
        """The functions that this one calls by name. A user may have put others in their place."""
        function = inspect.unwrap(function)
        if not inspect.isfunction(function):
            return None
        named = map(function.__globals__.get, function.__code__.co_names)
        return [self(each) for each in named if each is not None and isinstance(each, (FunctionType, partial))]


def _contents(tensor: torch.Tensor) -> object:
    if isinstance(tensor, FakeTensor) or tensor.is_meta or tensor.layout != torch.strided:
        return id(tensor)
    if tensor.numel() > _MOST_NUMBERS:
        return id(tensor), tensor.data_ptr()
    if tensor.dtype is torch.float32 and type(tensor) is torch.Tensor:  # as RoPE's frequencies are: one op, not six
        return tensor.shape, tensor.dtype, tensor.numpy(force=True).tobytes()
    return tensor.shape, tensor.dtype, tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes()
