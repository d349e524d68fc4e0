"""peft's layers and wrappers, known by their attributes so that megac need not import peft.

A layer keeps each of its adapters' parts in dicts, under the adapter's name. One trace serves all adapters of the same
shapes, since megac describes a layer by its active adapters' *slots*, numbered from 0, in place of their names,
and since it reads a LoRA's scale at run time, as it reads a weight.
"""

import copy
from collections.abc import Iterable
from functools import lru_cache
from operator import attrgetter, itemgetter
from typing import Any

import torch
from transformers import PreTrainedModel

from megac.errors import InputError

Slots = dict[str, str | None]  # for each of a layer's adapters: its slot among the active ones, or None

_SCALE_SETTINGS = ("scaling", "lora_alpha", "use_rslora")  # of a LoRA layer: its scale, and what that was made from


def is_layer(module: Any) -> bool:
    return hasattr(type(module), "adapter_layer_names")


def slots_in(layer: Any) -> Slots | None:
    """None unless it is a layer of peft's."""
    if not is_layer(layer):
        return None
    slots: Slots = {name: None for holder in layer.adapter_layer_names for name in _keys(layer, holder)}
    return slots | {name: f"#{k}" for k, name in enumerate(layer.active_adapters) if name in slots}


def _keys(layer: torch.nn.Module, holder: str) -> Any:
    found = attrgetter(holder)(layer)
    return found.keys() if hasattr(found, "keys") else ()


def wrapped_if_idle(layer: torch.nn.Module, slots: Slots) -> str | None:
    """Where none of a layer's adapters acts, the name of the child that does all its work."""
    if any(slots.values()) or getattr(layer, "merged", False):
        return None
    return next((name for name in ("base_layer", "original_module") if name in layer._modules), None)


def by_slot(held: Any, slots: Slots) -> list[tuple[str, str, Any]]:
    """The key, the slot and the value of each entry of a dict that is not an inactive adapter's."""
    if not held:
        return []
    entries = ((key, slots.get(key, key), value) for key, value in held.items())
    return sorted(((key, str(slot), value) for key, slot, value in entries if slot is not None), key=itemgetter(1))


def settings_of(layer: Any, names: Iterable[str], slots: Slots, scaled: bool) -> dict[str, Any]:
    """Those attributes of a layer, with slots for names. `scaled` leaves out what the scales' tensors stand for."""
    settings = {name: vars(layer)[name] for name in names if not (scaled and name in _SCALE_SETTINGS)}
    for name, value in settings.items():
        if value and isinstance(value, dict | set):
            entries = by_slot(value if isinstance(value, dict) else dict.fromkeys(value), slots)
            settings[name] = [entry[1:] for entry in entries]
    return settings | {"_active_adapter": [slots.get(name) for name in layer.active_adapters]}


def will_unmerge(layer: Any) -> bool:
    """Its next forward takes the adapter out of the weights."""
    return bool(getattr(layer, "merged", False) and layer.disable_adapters)


def scales_of(layer: Any) -> dict[str, torch.Tensor]:
    """A LoRA layer's scale for each adapter, as a tensor. A layer that adapts a bare parameter needs a number."""
    scales = vars(layer).get("scaling") if "lora_A" in layer._modules else None
    if not isinstance(scales, dict) or "parameter_name" in vars(layer):
        return {}
    device = next(layer.parameters()).device
    return {name: _scalar(float(scale), device) for name, scale in scales.items()}


@lru_cache(4096)
@torch.inference_mode(False)
def _scalar(number: float, device: torch.device) -> torch.Tensor:
    return torch.full((1,), number, dtype=torch.float32, device=device)


def named_scales(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    layers = model.named_modules(remove_duplicate=False)
    return {f"{path}.scaling.{name}": scale for path, layer in layers for name, scale in scales_of(layer).items()}


def make_scales_parameters(shell: torch.nn.Module) -> None:
    """In the copy that is traced. They get the names that `named_scales` gives."""
    for layer in list(shell.modules()):
        if scales := scales_of(layer):
            layer.scaling = torch.nn.ParameterDict(scales).requires_grad_(False)


def unwrapped(model: Any) -> Any:
    """The transformers model inside a peft model, or inside what torch.compile returned. Anything else as it is."""
    wraps = isinstance(model, torch.nn.Module) and ("_orig_mod" in model._modules or hasattr(model, "peft_config"))
    return next((inner for inner in model.modules() if isinstance(inner, PreTrainedModel)), model) if wraps else model


def rewrapped(wrapper: Any, inner: PreTrainedModel, compiled: PreTrainedModel) -> Any:
    """A copy of the wrapper around `compiled`. The wrapper itself still holds `inner`."""
    if wrapper is inner:
        return compiled
    if "_orig_mod" in wrapper._modules:
        return rewrapped(wrapper._orig_mod, inner, compiled)
    if compiled._modules is not inner._modules:  # the weights were moved or converted
        if "prompt_encoder" in wrapper._modules:
            raise InputError("A peft model with a learned prompt cannot be moved, converted or quantised by megac.")
        return copy.deepcopy(wrapper, {id(inner): compiled})
    result = object.__new__(type(wrapper))
    vars(result).update(vars(wrapper))
    vars(result)["_modules"] = {
        name: rewrapped(child, inner, compiled) if child is not None and inner in child.modules() else child
        for name, child in wrapper._modules.items()
    }
    return result
