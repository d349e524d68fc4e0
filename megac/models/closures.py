"""The values that a user's function or attribute holds, so that a change to one can be noticed."""

import dis
import inspect
import math
import numbers
from functools import partial
from types import CodeType
from typing import Any

import torch

_DEPTH = 6  # of containers and functions
_MOST_ITEMS = 1 << 20  # of a tensor whose contents are followed

# What the code of a plain hook may name, besides its variables. None of it has a side effect, or tells a
# prompt from a new token.
_LIBRARIES = (torch, torch.nn.functional, math)
_NAMES = {name for space in (torch.Tensor, *_LIBRARIES) for name in dir(space) if not name.endswith("_")}
_NAMES |= {"isinstance", "tuple", "list"}
_NAMES -= {"shape", "size", "numel", "nelement", "stride", "data", "item", "tolist", "numpy", "save", "load"}
_EFFECTS = {"STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "STORE_GLOBAL", "STORE_DEREF", "IMPORT_NAME"}


class _Opaque(Exception):
    """Something whose changes megac cannot follow."""


def values_of(thing: Any) -> object:
    """All the values that a thing holds or can read, or None if it is opaque."""
    try:
        return _values(thing, _DEPTH)
    except (_Opaque, ValueError):  # a closure may have an empty cell
        return None


def values_of_hook(hook: Any) -> object:
    """None unless the hook is plain: a function that computes from tensors and numbers, and does not use its module."""
    function, bound = (hook.func, len(hook.args)) if isinstance(hook, partial) else (hook, 0)
    if not inspect.isfunction(function):
        return None
    code = function.__code__
    module = code.co_varnames[min(bound, code.co_argcount)]
    used = (step.argval if isinstance(step.argval, tuple) else (step.argval,) for step in dis.get_instructions(code))
    return None if any(module in names for names in used) else values_of(hook)


def values_of_method(function: Any) -> object:
    """What a replacement for a module's `forward` closes over, or None if it can keep state or reach another module.

    A copy of the model shares the function's closure with the original. So anything mutable in there would be changed
    by the trace and not by each token, and a module in there would be traced with the original's tensors.
    """
    if not inspect.isfunction(function):
        return None
    if any(step.opname in ("STORE_GLOBAL", "STORE_DEREF") for step in dis.get_instructions(function)):
        return None
    values: list[object] = []
    for held in (*inspect.getclosurevars(function).nonlocals.values(), *(function.__defaults__ or ())):
        if inspect.isfunction(held) or inspect.isclass(held) or inspect.ismodule(held):
            values.append(held)
        elif isinstance(held, list | dict | set) or (value := values_of(held)) is None:
            return None
        else:
            values.append(value)
    used = [function.__globals__.get(name) for name in function.__code__.co_names]
    if any(isinstance(held, torch.nn.Module | list | dict | set) or inspect.ismethod(held) for held in used):
        return None
    return values, [values_of(held) for held in used if isinstance(held, numbers.Number | torch.Tensor)]


def _values(thing: Any, depth: int) -> object:
    if thing is None or isinstance(thing, numbers.Number | str | torch.dtype | torch.device):
        return repr(thing)
    if any(thing is library for library in _LIBRARIES):
        return thing.__name__
    if isinstance(thing, torch.Tensor):
        if thing.layout != torch.strided or thing.is_meta or thing.numel() > _MOST_ITEMS:
            raise _Opaque
        return thing.shape, thing.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes()
    if isinstance(thing, dict):
        parts = [*thing, *thing.values()]
    elif isinstance(thing, list | tuple | set):
        parts = list(thing)
    elif isinstance(thing, partial):
        parts = [thing.func, *thing.args, *thing.keywords.values()]
    elif inspect.isfunction(thing):
        names = _names(thing.__code__)
        if names - _NAMES - thing.__globals__.keys():
            raise _Opaque
        parts = [thing.__globals__[name] for name in sorted(names & thing.__globals__.keys())]
        parts += [cell.cell_contents for cell in thing.__closure__ or ()]
        parts += [*(thing.__defaults__ or ()), *(thing.__kwdefaults__ or {}).values()]
    else:
        raise _Opaque
    if not depth:
        raise _Opaque
    return [_values(part, depth - 1) for part in parts]


def _names(code: CodeType) -> set[str]:
    if any(step.opname in _EFFECTS for step in dis.get_instructions(code)):
        raise _Opaque
    return set(code.co_names).union(*(_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)))
