"""Load a checkpoint in the compressed-tensors format, keeping its codes and scales as they are."""

from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from megac.errors import InputError, UnsupportedModelError
from megac.ir.graph import Graph
from megac.models.load.layout import Layout, warn_unused
from megac.models.load.quantised import uses, with_parameters
from megac.models.load.schemes import Scheme, Targets
from megac.models.load.shards import read_tensors
from megac.models.load.source import Source
from megac.models.load.unpack import Has, Read, unpacked
from megac.quantise.coded import Coded, Use

# megac does not quantise the activations that an FP8 checkpoint has these for.
_ACTIVATIONS = ("input_scale", "input_zero_point", "output_scale", "output_zero_point")


def compressed_shell(shell: PreTrainedModel, graph: Graph, settings: dict[str, Any]) -> PreTrainedModel:
    """The model that the settings describe, without weights. `graph` is the unquantised shell's."""
    ways = uses(graph)
    schemes = _schemes(shell, ways, settings)

    def make(name: str, like: torch.Tensor) -> torch.Tensor:
        if name not in schemes:
            return like
        return Coded.empty(schemes[name].format, ways[name], tuple(like.shape), like.dtype, like.device)

    return with_parameters(shell, make, schemes, torch.device("cpu"))


def compressed_model(
    shell: PreTrainedModel, graph: Graph, settings: dict[str, Any], source: Source, device: torch.device
) -> PreTrainedModel:
    ways, tensors = uses(graph), read_tensors(source, shell.config)
    schemes, unused = _schemes(shell, ways, settings), set(tensors)
    layout = Layout(shell, {key.removesuffix("_packed") for key in tensors}, source)

    def read(key: str) -> torch.Tensor:
        if key not in tensors:
            raise layout.lacks(key)
        unused.discard(key)
        return tensors[key].to(device)

    def plain(name: str, like: torch.Tensor) -> torch.Tensor:
        experts = layout.keys(name)
        for key in (key for keys in experts for key in keys):
            if f"{key}_scale" in tensors:
                raise UnsupportedModelError(
                    f"{source} has {key}_scale, and megac takes only unquantised what the quantization_config does "
                    "not target, and embeddings and routers. Correct its `targets` and `ignore`, or quantise anew."
                )
            layout.check_weight(key, tensors[key] if key in tensors else read(key), name)
        if name in layout.whole:
            return read(layout.whole[name]).to(like.dtype)
        return torch.stack([torch.cat([read(key) for key in keys]) for keys in experts]).to(like.dtype)

    def make(name: str, like: torch.Tensor) -> torch.Tensor:
        if not (scheme := schemes.get(name)):
            return plain(name, like)
        if like.dim() == 3 and name in layout.whole:
            raise UnsupportedModelError(f"{source} stores {name} whole. Quantised experts must be stored one by one.")
        result = Coded.empty(scheme.format, ways[name], tuple(like.shape), like.dtype, device)
        for expert, keys in enumerate(layout.keys(name)):
            modules = [key.removesuffix(".weight") for key in keys]
            found = [unpacked(read, tensors.__contains__, module, scheme, layout.shape(name)) for module in modules]
            codes, scales, zeros = (torch.cat(part) for part in zip(*found, strict=True))
            result.write(expert, 0, codes, scales, zeros if scheme.format.zeros else None)
            spare = ("weight_shape", *(_ACTIVATIONS if scheme.format.codes == "fp8" else ()))
            unused.difference_update(f"{module}.{own}" for module in modules for own in spare)
        return result

    _check_ties(layout, read, tensors.__contains__)
    model = with_parameters(shell, make, schemes, device)
    buffers = {name: buffer for name, buffer in model.named_buffers() if name in layout.wanted}
    for name in layout.needed(buffers) | set(filter(layout.holds, buffers)):
        path, _, own = name.rpartition(".")
        setattr(model.get_submodule(path), own, plain(name, buffers[name]))
    warn_unused(source, layout.check_scales(unused))
    return model


def _schemes(shell: PreTrainedModel, ways: dict[str, Use], settings: dict[str, Any]) -> dict[str, Scheme]:
    """The settings may name a module as the model does, or as transformers saves it. One expert stands for all."""
    name, schemes = shell.config.name_or_path, dict[str, Scheme]()
    samples = {key: shell.get_parameter(key).detach()[: 1 if use.stack else None] for key, use in ways.items()}
    saved, targets = Layout(shell, revert_weight_conversion(shell, samples), name), Targets(settings, name)
    for parameter in ways:
        path = parameter.rpartition(".")[0]
        module, keys = shell.get_submodule(path), saved.keys(parameter, 1)[0] if saved.holds(parameter) else [parameter]
        apart = saved.holds(parameter) and parameter not in saved.whole
        kind = "Linear" if apart or isinstance(module, torch.nn.Linear) else type(module).__name__
        spellings = [{each.rpartition(".")[0] for each in (key, saved.renamed(key))} for key in keys]
        scheme, *others = {targets.scheme_for(sorted(paths), kind) for paths in spellings}
        if others:
            raise UnsupportedModelError(f"{name} quantises {' and '.join(keys)} differently, and megac fuses them.")
        if scheme:
            schemes[parameter] = scheme
    return schemes


def _check_ties(layout: Layout, read: Read, has: Has) -> None:
    firsts: dict[int, str] = {}
    for name, parameter in layout.model.named_parameters(remove_duplicate=False):
        first = firsts.setdefault(id(parameter), name)
        if first == name or not has(layout.whole.get(name, "")):
            continue
        own, shared = read(layout.whole[name]), read(layout.whole.get(first, first))
        if own.itemsize > 1 and not own.to(shared.dtype).equal(shared):
            raise InputError(
                f"The config ties {name} to {first}, and the checkpoint's differ. Set tie_word_embeddings to false."
            )
