"""Code that users and their tools put into a model: hooks, and replacements for its methods."""

import inspect
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from megac.models.live.closures import is_plain_hook, is_plain_method
from megac.models.live.values import LIBRARIES, home, names_in

STOCK = ("torch.", "transformers.")

# The decorators from these modules change how a function runs, and not what it computes in fp32 on one device.
_TRANSPARENT = {
    "torch._dynamo.eval_frame",  # torch.compile
    "torch._dynamo.external_utils",
    "torch.amp.autocast_mode",
    "torch.utils._contextlib",  # no_grad and inference_mode
    "accelerate.utils.operations",  # mixed precision, which a Trainer leaves on the model
}


def _undecorated(function: Any) -> tuple[Any, Any]:
    """The function under any transparent decorators, and the object that it is bound to, or None."""
    owner = None
    while True:
        if inspect.ismethod(function):
            function, owner = function.__func__, function.__self__
        elif home(function) in _TRANSPARENT and hasattr(function, "__wrapped__"):
            function = function.__wrapped__
        else:
            return function, owner


def is_stock(method: Any) -> bool:
    """Whether torch or transformers wrote it, and every decorator around it."""
    method = method.func if isinstance(method, partial) else method
    if not hasattr(method, "__wrapped__"):
        return not _is_foreign(method)
    return not _is_foreign(inspect.unwrap(method, stop=_is_foreign))


def _is_foreign(function: Any) -> bool:
    return not home(function).startswith(STOCK)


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


def is_patched(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks) or "forward" in vars(module)


def obstacle_in(module: torch.nn.Module, outermost: bool) -> str | None:
    """What only transformers can run, in words that the module's name ends."""
    if _forward(module, outermost) is None:
        return "the replaced forward of"
    plain = (_is_traceable(module, key, held[key]) for held, key in _users_hooks(module))
    return None if all(plain) else "the forward hook on"


def traced_code(module: torch.nn.Module, outermost: bool) -> list[Any]:
    """The hooks, and the replacement for its class's forward, that a trace takes in."""
    hooks = [held[key] for held, key in _users_hooks(module) if _is_traceable(module, key, held[key])]
    forward = _forward(module, outermost)
    return hooks if forward in (None, type(module).forward) else [forward, *hooks]


def has_users_code(model: torch.nn.Module) -> bool:
    """Whether a trace of it takes in any but the libraries' code."""
    return any(
        traced_code(module, module is model) or not home(type(module).forward).startswith(LIBRARIES)
        for module in model.modules()
    )


def _forward(module: torch.nn.Module, outermost: bool) -> Any:
    """The function that is the module's forward, or None if a trace cannot stand in for it."""
    if is_own(module, "forward") or _is_compiled_module(module):
        return None if outermost and _overrides_with_cache(type(module)) else type(module).forward
    function, owner = _undecorated(vars(module)["forward"])
    if isinstance(function, partial) and len(function.args) == 1 and not function.keywords and owner is None:
        owner, function = function.args[0], function.func
    # The outermost forward is given the cache and the whole call's arguments, which a trace does not show it.
    return function if owner is module and not outermost and is_plain_method(function) else None


def _overrides_with_cache(kind: Any) -> bool:
    """Whether a user's subclass of a transformers model has a forward of its own that names the cache."""
    forwards = [vars(base)["forward"] for base in kind.__mro__ if "forward" in vars(base)]
    code = getattr(inspect.unwrap(kind.forward, stop=_is_foreign), "__code__", None)
    if not code or is_stock(kind.forward) or not any(home(each).startswith("transformers.") for each in forwards):
        return False
    words = *names_in(code), *code.co_varnames, *code.co_consts
    return any(isinstance(word, str) and word.isidentifier() and ("past_" in word or "cache" in word) for word in words)


def _is_compiled_module(module: torch.nn.Module) -> bool:
    """What torch.compile makes of a module."""
    return "_orig_mod" in module._modules


def _is_traceable(module: torch.nn.Module, key: int, hook: Any) -> bool:
    with_kwargs = key in module._forward_pre_hooks_with_kwargs or key in module._forward_hooks_with_kwargs
    return not with_kwargs and is_plain_hook(hook)


def _users_hooks(module: torch.nn.Module) -> Iterator[tuple[dict, int]]:
    """transformers adds hooks of its own, to collect outputs and gradients. They change no value."""
    for held in (module._forward_pre_hooks, module._forward_hooks):
        for key, hook in held.items():
            if not home(hook).startswith("transformers."):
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
        if _forward(module, module is shell) is None:
            vars(module).pop("forward", None)
        for held, key in list(_users_hooks(module)):
            if not _is_traceable(module, key, held[key]):
                del held[key]
