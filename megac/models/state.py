"""What a trace takes for granted about a model besides its tensors: its modules, hooks and adapters' switches."""

import dis
import inspect
import math
import numbers
from collections.abc import Iterator
from functools import partial
from types import CodeType
from typing import Any

import torch

_DEPTH = 6  # of containers and functions
_MOST_ITEMS = 1 << 20  # of a tensor whose contents are followed
_STOCK = ("torch.", "transformers.")
_BOOKKEEPING = frozenset(vars(torch.nn.Module()))

# What the code of a plain hook may name, besides its variables. None of it has a side effect, or tells a
# prompt from a new token.
_LIBRARIES = (torch, torch.nn.functional, math)
_NAMES = {name for space in (torch.Tensor, *_LIBRARIES) for name in dir(space) if not name.endswith("_")}
_NAMES |= {"isinstance", "tuple", "list"}
_NAMES -= {"shape", "size", "numel", "nelement", "stride", "data", "item", "tolist", "numpy", "save", "load"}
_EFFECTS = {"STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "STORE_GLOBAL", "STORE_DEREF", "IMPORT_NAME"}


class _Opaque(Exception):
    """Something whose changes megac cannot follow."""


def structure(model: torch.nn.Module) -> object:
    """Equal for as long as a trace of the model holds."""
    modules = list(model.modules())
    forwards = [vars(module).get("forward") or type(module).forward for module in modules]
    foreign = [module for module in modules[1:] if not type(module).__module__.startswith(_STOCK)]
    switches = [_read(value) for module in foreign for name, value in vars(module).items() if name not in _BOOKKEEPING]
    hooks = [(held[key], _read(held[key], hook=True)) for module in modules for held, key in _users_hooks(module)]
    return modules[1:], forwards, switches, hooks


def remove_opaque_hooks(model: torch.nn.Module) -> list[str]:
    """Remove each hook but the plain ones, which only compute from tensors and numbers. Returns their modules."""
    paths = []
    for path, module in model.named_modules():
        with_kwargs = module._forward_pre_hooks_with_kwargs | module._forward_hooks_with_kwargs
        for held, key in list(_users_hooks(module)):
            if key in with_kwargs or _read(held[key], hook=True) is None:
                del held[key]
                paths.append(path or type(model).__name__)
    return paths


def has_global_hooks() -> bool:
    return bool(torch.nn.modules.module._global_forward_hooks or torch.nn.modules.module._global_forward_pre_hooks)


def _users_hooks(module: torch.nn.Module) -> Iterator[tuple[dict, int]]:
    """transformers adds hooks of its own to collect outputs. They change nothing."""
    for held in (module._forward_pre_hooks, module._forward_hooks):
        for key, hook in held.items():
            if not getattr(hook, "__globals__", {}).get("__name__", "").startswith("transformers."):
                yield held, key


def _read(thing: Any, hook: bool = False) -> object:
    """All the values that a thing holds or can read, or None if it is opaque. A hook may not use its module."""
    function, bound = (thing.func, len(thing.args)) if isinstance(thing, partial) else (thing, 0)
    try:
        values = _values(thing, _DEPTH)
    except (_Opaque, ValueError):  # a closure may have an empty cell
        return None
    if hook and inspect.isfunction(function):
        code = function.__code__
        module = code.co_varnames[min(bound, code.co_argcount)]
        used = (
            step.argval if isinstance(step.argval, tuple) else (step.argval,) for step in dis.get_instructions(code)
        )
        return None if any(module in names for names in used) else values
    return None if hook else values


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
