"""What a trace takes for granted about a model besides its tensors: its modules, hooks and adapters' switches."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

_DEPTH = 3  # of containers and objects
_MOST_ITEMS = 1 << 16  # of a tensor whose contents are followed
_STOCK = ("torch.", "transformers.")
_BOOKKEEPING = frozenset(vars(torch.nn.Module()))


def structure(model: torch.nn.Module) -> object:
    """Equal for as long as a trace of the model holds."""
    modules = list(model.modules())
    foreign = [module for module in modules[1:] if not type(module).__module__.startswith(_STOCK)]
    functions = [hook for m in modules for hooks in (m._forward_pre_hooks, m._forward_hooks) for hook in hooks.values()]
    functions += [vars(module)["forward"] for module in modules if "forward" in vars(module)]
    own = list(filter(_is_users, functions))
    switches = [_settings({k: v for k, v in vars(module).items() if k not in _BOOKKEEPING}) for module in foreign]
    return modules[1:], own, [_settings(hook) for hook in own], switches


def watch_hooks(model: torch.nn.Module) -> list[str]:
    """The result gets the path of each module whose hook, when it runs, does more than compute a new value."""
    observed: list[str] = []

    def run(path: str, hook: Callable[..., Any], *args: Any) -> Any:
        before, result = _settings(hook, contents=False), hook(*args)
        if result is None or _settings(hook, contents=False) != before:
            observed.append(path or type(model).__name__)
        return result

    for path, module in model.named_modules():
        for hooks in (module._forward_pre_hooks, module._forward_hooks):
            hooks.update({key: partial(run, path, hook) for key, hook in hooks.items() if _is_users(hook)})
    return observed


def has_global_hooks() -> bool:
    return bool(torch.nn.modules.module._global_forward_hooks or torch.nn.modules.module._global_forward_pre_hooks)


def _is_users(hook: object) -> bool:
    """transformers adds hooks of its own to collect outputs. They change nothing."""
    return not str(getattr(hook, "__module__", "")).startswith("transformers.")


def _settings(thing: Any, contents: bool = True, depth: int = _DEPTH) -> object:
    """The plain values that a thing holds or, for a function, can read."""
    if thing is None or isinstance(thing, bool | int | float | str):
        return repr(thing)
    if isinstance(thing, torch.Tensor):
        if contents and type(thing) in (torch.Tensor, torch.nn.Parameter) and thing.numel() <= _MOST_ITEMS:
            return thing.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes()
        return id(thing)
    if not depth or isinstance(thing, type | torch.nn.Module) or inspect.ismodule(thing):
        return None
    if isinstance(thing, dict):
        parts = list(thing.values())
    elif isinstance(thing, list | tuple | set):
        parts = list(thing)
    elif isinstance(thing, partial):
        parts = [thing.func, *thing.args, *thing.keywords.values()]
    elif inspect.ismethod(thing):
        parts = [thing.__self__, thing.__func__]
    elif inspect.isfunction(thing):
        named = inspect.getclosurevars(thing)
        parts = [*named.nonlocals.values(), *named.globals.values(), *(thing.__defaults__ or ())]
    else:
        parts = list(getattr(thing, "__dict__", {}).values())
    return [_settings(part, contents, depth - 1) for part in parts]
