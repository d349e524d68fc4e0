"""What a trace takes for granted about a live model. Each call looks again, so it follows whatever has changed."""

import weakref
from typing import Any

import torch

from megac.models.live import adapters, patches
from megac.models.live.adapters import Slots
from megac.models.live.values import Values

BOOKKEEPING = frozenset(vars(torch.nn.Module())) | {"forward"}
_NOT_READ: tuple[str, ...] = ("config", "generation_config", "peft_config", "name_or_path", "gradient_checkpointing")
_NOT_READ += ("rope_deltas",)  # what a model that sees notes of each call's images, for the position ids of the next


class Snapshot:
    """A model as it is now.

    A tensor's *role* is its name, with an adapter's slot for the adapter's name and without idle adapter layers.
    Whatever this reads, a reading in watch.py must cover too.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        self.structure: list[object] = []  # equal wherever one trace serves
        self.weights: dict[str, torch.Tensor] = {}  # by role
        self.roles: dict[str, str] = {}  # by name
        self.obstacle: str | None = "a global forward hook" if patches.has_global_hooks() else None
        self._outermost, self._values = type(model).__name__, Values()
        self._forwards: dict[type, object] = {}
        self._visit(model, "", "", in_adapter=False)

    def _visit(self, module: torch.nn.Module, name: str, role: str, in_adapter: bool) -> None:
        """`name` and `role` are empty or end with a dot. This runs for each module, so it is brief."""
        kind, slots = type(module), adapters.slots_in(module)
        added = self._added_code(module, name) if not name or patches.is_patched(module) else None
        if slots is not None:
            if adapters.will_unmerge(module):
                self.obstacle = self.obstacle or "an adapter that is both merged and disabled"
            if not added and (inner := adapters.wrapped_if_idle(module, slots)):
                return self._visit(module.get_submodule(inner), f"{name}{inner}.", role, in_adapter)
        if in_adapter and not added and kind in (torch.nn.Dropout, torch.nn.Identity):  # dropout is never applied
            return None

        if kind not in self._forwards:
            self._forwards[kind] = class_code(kind, self._values)
        # An adapter's modules count by what they are, and all others by their identity.
        identity = kind if in_adapter or not name else weakref.ref(module)
        self.structure += role, identity, self._forwards[kind], added
        if slots is None:
            self.structure.append(attributes(module, self._values))
        else:
            self._add_adapters(module, name, role, slots)
        self._add_contents(module, name, role, in_adapter, slots)
        return None

    def _added_code(self, module: torch.nn.Module, name: str) -> object:
        if obstacle := patches.obstacle_in(module, outermost=not name):
            self.obstacle = self.obstacle or f"{obstacle} {name[:-1] or self._outermost}"
        return [self._values(function) for function in patches.traced_code(module, outermost=not name)]

    def _add_contents(self, module: Any, name: str, role: str, in_adapter: bool, slots: Slots | None) -> None:
        for key, parameter in module._parameters.items():
            self._add_tensor(name + key, role + key, parameter)
        for key, buffer in module._buffers.items():
            self.structure += key, self._values(buffer)
        for key, child in module._modules.items():
            if slots is not None and hasattr(child, "keys"):
                self._add_holder(child, f"{name}{key}.", f"{role}{key}.", slots)
            elif child is not None:
                self._visit(child, f"{name}{key}.", f"{role}{key}.", in_adapter)

    def _add_adapters(self, layer: torch.nn.Module, name: str, role: str, slots: Slots) -> None:
        scales = adapters.scales_of(layer)
        for key, slot, scale in adapters.by_slot(scales, slots):
            self._add_tensor(f"{name}scaling.{key}", f"{role}scaling.{slot}", scale)
        settings = adapters.settings_of(layer, vars(layer).keys() - BOOKKEEPING, slots, bool(scales))
        self.structure.append({key: self._values(value) for key, value in settings.items()})

    def _add_holder(self, holder: Any, name: str, role: str, slots: Slots) -> None:
        """One of a peft layer's dicts of parameters, buffers or modules."""
        for key, slot, parameter in adapters.by_slot(holder._parameters, slots):
            self._add_tensor(name + key, role + slot, parameter)
        for _, slot, buffer in adapters.by_slot(holder._buffers, slots):
            self.structure += role + slot, self._values(buffer)
        for key, slot, child in adapters.by_slot(holder._modules, slots):
            self._visit(child, f"{name}{key}.", f"{role}{slot}.", in_adapter=True)

    def _add_tensor(self, name: str, role: str, tensor: torch.Tensor | None) -> None:
        if tensor is not None:
            self.roles[name], self.weights[role] = role, tensor
            self.structure += role, tensor.shape, tensor.dtype, tensor.device, tensor.__dict__.get("format")


def sees(model: Any) -> bool:
    """Whether it wraps its text model together with a tower for images or sound."""
    return model.config.get_text_config(decoder=True) is not model.config


def class_code(kind: Any, values: Values) -> object:
    return values(kind.forward), values.patches_under(kind.forward)


def is_read(module: torch.nn.Module, name: str) -> bool:
    """Whether a Snapshot may look at the value of this attribute."""
    return adapters.is_layer(module) or _is_setting(module, name)


def attributes(module: torch.nn.Module, values: Values) -> dict[str, object]:
    held = vars(module)
    return {name: values(held[name]) for name in held.keys() - BOOKKEEPING if _is_setting(module, name)}


def _is_setting(module: torch.nn.Module, name: str) -> bool:
    """Any attribute may be one. torch and transformers keep their own notes under private names."""
    if name in _NOT_READ or name == "_megac":
        return False
    return name[0] != "_" or not type(module).__module__.startswith(patches.STOCK)
