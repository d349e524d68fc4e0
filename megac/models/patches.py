"""Code that users and their tools put into a model: hooks, and replacements for its methods."""

import inspect
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from megac.models.closures import values_of_hook, values_of_method

STOCK = ("torch.", "transformers.")

# The decorators from these modules change how a function runs, and not what it computes in fp32 on one device.
_TRANSPARENT = {
    "torch._dynamo.eval_frame",  # torch.compile
    "torch._dynamo.external_utils",
    "torch.amp.autocast_mode",
    "torch.utils._contextlib",  # no_grad and inference_mode
    "accelerate.utils.operations",  # mixed precision, which a Trainer leaves on the model
}


def _home(function: Any) -> str:
    """The module that defines it. `__module__` would not do, since functools.wraps copies that."""
    return getattr(function, "__globals__", {}).get("__name__") or type(function).__module__


def _undecorated(function: Any) -> tuple[Any, Any]:
    """The function under any transparent decorators, and the object that it is bound to, or None."""
    owner = None
    while True:
        if inspect.ismethod(function):
            function, owner = function.__func__, function.__self__
        elif _home(function) in _TRANSPARENT and hasattr(function, "__wrapped__"):
            function = function.__wrapped__
        else:
            return function, owner


def is_stock(method: Any) -> bool:
    """Whether torch or transformers wrote it, and every decorator around it."""
    method = method.func if isinstance(method, partial) else method
    return not _is_foreign(inspect.unwrap(method, stop=_is_foreign))


def _is_foreign(function: Any) -> bool:
    return not _home(function).startswith(STOCK)


def is_own(module: torch.nn.Module, name: str) -> bool:
    """Whether the module's method of that name does what its class's does."""
    if name not in vars(module):
        return True
    method, hook = vars(module)[name], vars(module).get("_hf_hook")
    if isinstance(method, partial) and type(hook).__name__ == "AlignDevicesHook":  # it only moves the inputs
        method = getattr(method, "__wrapped__", method)
    function, owner = _undecorated(method)
    # A compiled model and its original are two objects over one set of submodules.
    same_module = getattr(owner, "_modules", None) is module._modules
    return same_module and function is _undecorated(getattr(type(owner), name, None))[0]


def forward_of(module: torch.nn.Module, outermost: bool) -> object:
    """What decides the module's forward, or None if a trace cannot stand in for it.

    The outermost forward is given the cache and the whole call's arguments, which a trace does not show it.
    """
    if is_own(module, "forward") or _is_compiled_module(module):
        return type(module).forward
    function, owner = _undecorated(vars(module)["forward"])
    if isinstance(function, partial) and len(function.args) == 1 and not function.keywords and owner is None:
        owner, function = function.args[0], function.func
    values = values_of_method(function) if owner is module and not outermost else None
    return values and (function, values)


def _is_compiled_module(module: torch.nn.Module) -> bool:
    """What torch.compile makes of a module."""
    return "_orig_mod" in module._modules


def hooks_of(module: torch.nn.Module) -> list[object]:
    """Each hook with the values that it reads, or None in place of one that only transformers can run."""
    return [_hook(module, key, held[key]) for held, key in _users_hooks(module)]


def _hook(module: torch.nn.Module, key: int, hook: Any) -> object:
    with_kwargs = key in module._forward_pre_hooks_with_kwargs or key in module._forward_hooks_with_kwargs
    values = None if with_kwargs else values_of_hook(hook)
    return None if values is None else (hook, values)


def _users_hooks(module: torch.nn.Module) -> Iterator[tuple[dict, int]]:
    """transformers adds hooks of its own, to collect outputs and gradients. They change no value."""
    for held in (module._forward_pre_hooks, module._forward_hooks):
        for key, hook in held.items():
            if not _home(hook).startswith("transformers."):
                yield held, key


def has_global_hooks() -> bool:
    return bool(torch.nn.modules.module._global_forward_hooks or torch.nn.modules.module._global_forward_pre_hooks)


def undecorate(original: torch.nn.Module, copy: torch.nn.Module) -> None:
    """Give a deep copy its own methods. A decorated one is a closure, which would still run the original."""
    for module, copied in zip(original.modules(), copy.modules(), strict=True):
        if _is_compiled_module(module):
            vars(copied)["forward"] = copied._orig_mod
        for name in ("forward", "generate"):
            if name in vars(module) and is_own(module, name):
                del vars(copied)[name]


def remove_untraceable(shell: torch.nn.Module) -> None:
    """While a model has any of these, its calls go to transformers. The trace serves once they are gone."""
    for module in shell.modules():
        if forward_of(module, module is shell) is None:
            del module.forward
        for held, key in list(_users_hooks(module)):
            if _hook(module, key, held[key]) is None:
                del held[key]
