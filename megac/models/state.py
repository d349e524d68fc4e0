"""What a trace takes for granted about a live model. Each call looks again, so it follows whatever has changed."""

import weakref
from typing import Any

import torch

from megac.models import adapters, patches
from megac.models.adapters import Places
from megac.models.closures import values_of

_BOOKKEEPING = frozenset(vars(torch.nn.Module())) | {"forward"}
_SCALARS = (bool, int, float)
_MOST_READ = 4096  # numbers of a buffer that are compared; a larger one counts by its identity


class Snapshot:
    """A model as it is now.

    A tensor's *role* is its name, with an adapter's place for the adapter's name and without idle adapter layers.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        self.structure: list[object] = []  # equal wherever one trace serves
        self.weights: dict[str, torch.Tensor] = {}  # by role
        self.roles: dict[str, str] = {}  # by name
        self.obstacle: str | None = "a global forward hook" if patches.has_global_hooks() else None
        self._outermost = type(model).__name__
        self._visit(model, "", "", in_adapter=False)

    def _visit(self, module: torch.nn.Module, name: str, role: str, in_adapter: bool) -> None:
        """`name` and `role` are empty or end with a dot."""
        places, forward, hooks = (
            adapters.places_in(module),
            patches.forward_of(module, not name),
            patches.hooks_of(module),
        )
        if forward is None or None in hooks:
            what = "the replaced forward of" if forward is None else "the forward hook on"
            self.obstacle = self.obstacle or f"{what} {name[:-1] or self._outermost}"
        if places is not None and adapters.will_unmerge(module):
            self.obstacle = self.obstacle or "an adapter that is both merged and disabled"
        plain = forward is type(module).forward and not hooks
        if places is not None and plain and (inner := adapters.wrapped_if_idle(module, places)):
            return self._visit(module.get_submodule(inner), f"{name}{inner}.", role, in_adapter)
        if in_adapter and plain and type(module) in (torch.nn.Dropout, torch.nn.Identity):  # dropout is never applied
            return None

        # An adapter's modules count by what they are. Others count by identity, and by their numeric settings.
        self.structure += [role, type(module) if in_adapter or not name else weakref.ref(module), forward, hooks]
        if in_adapter or (name and not type(module).__module__.startswith(patches.STOCK)):
            self.structure.append(_attributes(module, places))
        else:
            self.structure += [
                v for k, v in vars(module).items() if type(v) in _SCALARS and k[0] != "_" and k != "training"
            ]
        self._take(module, name, role, {}, in_adapter, places)
        for own, place, scale in adapters.by_place(adapters.scales_of(module), places) if places else ():
            self._add(f"{name}scaling.{own}", f"{role}scaling.{place}", scale)
        return None

    def _take(
        self, module: torch.nn.Module, name: str, role: str, keys: Places, in_adapter: bool, places: Places | None
    ) -> None:
        """A module's tensors and children. `keys` are the places of its own keys, and `places` of its children's."""
        for own, place, parameter in _entries(module._parameters, keys):
            self._add(name + own, role + place, parameter)
        for _, place, buffer in _entries(module._buffers, keys):
            self.structure += [place, _value(buffer) if buffer.numel() <= _MOST_READ else id(buffer)]
        for own, place, child in _entries(module._modules, keys):
            if places is not None and hasattr(child, "keys"):
                self._take(child, f"{name}{own}.", f"{role}{place}.", places, True, None)
            else:
                self._visit(child, f"{name}{own}.", f"{role}{place}.", in_adapter)

    def _add(self, name: str, role: str, tensor: torch.Tensor) -> None:
        self.roles[name], self.weights[role] = role, tensor
        self.structure += [role, tensor.shape, tensor.dtype, tensor.device, getattr(tensor, "format", None)]


def _entries(held: dict, keys: Places) -> list[tuple[str, str, Any]]:
    entries = adapters.by_place(held, keys) if keys else ((key, key, value) for key, value in held.items())
    return [entry for entry in entries if entry[2] is not None]


def _attributes(module: torch.nn.Module, places: Places | None) -> dict[str, object]:
    """Of a module that is not torch's or transformers' own. Any of them may be a switch."""
    found = {name: value for name, value in vars(module).items() if name not in _BOOKKEEPING}
    if places is None:
        return {name: _value(value) for name, value in found.items()}
    for name in adapters.SCALE_SETTINGS if adapters.scales_of(module) else ():
        found.pop(name, None)
    found["_active_adapter"] = [places.get(name) for name in module.active_adapters]  # type: ignore[union-attr]
    described: dict[str, object] = {}
    for name, value in found.items():
        if isinstance(value, dict | set):
            held = value if isinstance(value, dict) else dict.fromkeys(value)
            described[name] = [(place, _value(item)) for _, place, item in adapters.by_place(held, places)]
        else:
            described[name] = _value(value)
    return described


def _value(thing: Any) -> object:
    """Its contents, or failing that its identity. An object with no attributes is as good as any of its class."""
    if (values := values_of(thing)) is not None:
        return values
    return type(thing) if getattr(thing, "__dict__", None) == {} and not callable(thing) else id(thing)
