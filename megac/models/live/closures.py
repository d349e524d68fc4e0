"""Tell from its code and closure whether a trace can stand in for a user's hook, or for a replaced forward."""

import dis
import inspect
import math
import numbers
from functools import partial
from types import CodeType
from typing import Any

import torch

from megac.models.live.values import held_by, names_in

_DEPTH = 6  # of containers and functions
_MOST_ITEMS = 1 << 20  # of a tensor whose contents are followed

# What the code of a plain hook may name, besides its variables. None of it has a side effect, or tells a
# prompt from a new token.
_LIBRARIES = (torch, torch.nn.functional, math)
_NAMES = {name for space in (torch.Tensor, *_LIBRARIES) for name in dir(space) if not name.endswith("_")}
_NAMES |= {"isinstance", "tuple", "list"}
_NAMES -= {"shape", "size", "numel", "nelement", "stride", "data", "item", "tolist", "numpy", "save", "load"}
_REBINDING = {"STORE_GLOBAL", "STORE_DEREF"}
_EFFECTS = _REBINDING | {"STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "IMPORT_NAME"}


def is_plain_hook(hook: Any) -> bool:
    """Whether it is a function that computes from tensors and numbers, by torch alone, and does not use its module."""
    function, bound = (hook.func, len(hook.args)) if isinstance(hook, partial) else (hook, 0)
    if not inspect.isfunction(function):
        return False
    code = function.__code__
    module = code.co_varnames[min(bound, code.co_argcount)]
    used = (step.argval if isinstance(step.argval, tuple) else (step.argval,) for step in dis.get_instructions(code))
    return not any(module in names for names in used) and _is_plain(hook, _DEPTH)


def is_plain_method(function: Any) -> bool:
    """Whether a replacement for a module's `forward` can neither collect things nor reach another module.

    A copy of the model shares the function's closure with the original. So a list in there would be changed by the
    trace and not by each token, and a module in there would be traced with the original's tensors.
    """
    if not inspect.isfunction(function) or _steps(function.__code__) & _REBINDING:
        return False
    shared = torch.nn.Module | list | dict | set
    return not any(isinstance(thing, shared) or inspect.ismethod(thing) for thing in held_by(function))


def _is_plain(thing: Any, depth: int) -> bool:
    if thing is None or isinstance(thing, numbers.Number | str | torch.dtype | torch.device):
        return True
    if isinstance(thing, torch.Tensor):
        return thing.layout == torch.strided and not thing.is_meta and thing.numel() <= _MOST_ITEMS
    if isinstance(thing, dict):
        parts = [*thing, *thing.values()]
    elif isinstance(thing, list | tuple | set):
        parts = list(thing)
    elif isinstance(thing, partial):
        parts = [thing.func, *thing.args, *thing.keywords.values()]
    elif inspect.isfunction(thing):
        if _steps(thing.__code__) & _EFFECTS or names_in(thing.__code__) - _NAMES - thing.__globals__.keys():
            return False
        parts = held_by(thing)
    else:
        return any(thing is library for library in _LIBRARIES)
    return depth > 0 and all(_is_plain(part, depth - 1) for part in parts)


def _steps(code: CodeType) -> set[str]:
    inner = (_steps(each) for each in code.co_consts if isinstance(each, CodeType))
    return {step.opname for step in dis.get_instructions(code)}.union(*inner)
