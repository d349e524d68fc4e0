"""Save a quantised model. Lossless matrices get their own bits back, and other codes become compressed-tensors."""

import inspect
import os
import re
import warnings
from collections.abc import Iterator
from math import gcd
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch.nn.functional import pad
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from megac.errors import InputError
from megac.ir import block
from megac.ir.graph import Format
from megac.models.live.twin import twin
from megac.models.load.layout import Layout
from megac.quantise.coded import MXFP4, Coded


def save_quantised(model: PreTrainedModel, *args: Any, **kwargs: Any) -> None:
    """As `save_pretrained`. The device holds one unpacked matrix at a time, and the host all that is to be written."""
    adapted = getattr(model, "_hf_peft_config_loaded", False)  # transformers then saves the adapter alone.
    saved = model.get_adapter_state_dict() if adapted else model.state_dict()
    if not any(isinstance(tensor, Coded) for tensor in saved.values()):
        return model.save_pretrained(*args, **kwargs)
    given = inspect.signature(model.save_pretrained).bind(*args, **kwargs)
    coded = {name: tensor for name, tensor in saved.items() if _is_lossy(tensor)}
    if adapted and coded:
        raise _refusal(min(coded), "belongs to an adapter")
    if given.arguments.get("state_dict") is not None or (coded and not given.arguments.get("save_original_format", 1)):
        raise InputError("A quantised model is saved in one way. Leave `state_dict` and `save_original_format` out.")
    if coded:
        layout = _layout(model, coded)
        formats = _formats(layout, coded)
    plain = twin(model, _on_host, lambda buffer: buffer.cpu())
    _tie_again(plain)
    if not coded:
        return _write(plain, given)
    vars(plain).pop("_weight_conversions", None)
    rest = {name: tensor for name, tensor in plain.state_dict().items() if name not in coded}
    tensors = revert_weight_conversion(plain, remove_tied_weights_from_state_dict(rest, plain))
    for name, matrix in coded.items():
        tensors |= _compressed(matrix, formats[name], layout.keys(name))
    plain.config.quantization_config = _settings(layout, formats)
    given.arguments |= {"state_dict": tensors, "save_original_format": False}
    return _write(plain, given)


def _write(model: PreTrainedModel, given: inspect.BoundArguments) -> None:
    """A checkpoint that is in the folder already stays whole until the new one is, and then none of it is left.

    transformers writes the config and deletes old shards before it writes any weight. It also leaves an old
    model.safetensors beside new shards, and that file is the one that loads.
    """
    folder = Path(given.arguments["save_directory"])
    if not folder.is_dir() or given.arguments.get("push_to_hub"):  # It pushes the folder that it wrote to.
        return model.save_pretrained(*given.args, **given.kwargs)
    with TemporaryDirectory(prefix=".megac-", dir=folder) as staging:
        given.arguments["save_directory"] = staging
        model.save_pretrained(*given.args, **given.kwargs)
        new = os.listdir(staging)
        for name in new:
            os.replace(Path(staging, name), folder / name)
    replaced = set(map(_unsharded, new))
    for path in [path for path in folder.iterdir() if path.name not in new and _unsharded(path.name) in replaced]:
        path.unlink()


def _unsharded(file: str) -> str:
    """For a shard or an index of shards, the one file that would hold all their weights."""
    file = re.sub(r"\.safetensors\.index(\.[^.]+)?\.json$", r"\1.safetensors", file)
    return re.sub(r"-\d{5}-of-\d{5}(?=\.safetensors$)", "", file)


def _is_lossy(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, Coded) and not tensor.format.lossless


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    if _is_lossy(tensor):
        return tensor  # It is compressed from where it lies.
    return (tensor.dense() if isinstance(tensor, Coded) else tensor).cpu()


def _tie_again(model: PreTrainedModel) -> None:
    """Quantising untied the head. transformers' record of the tie is still there, and holds if the bits agree."""
    if getattr(model.config, "tie_word_embeddings", True):
        return
    ties, own = model.all_tied_weights_keys, dict(model.named_parameters(remove_duplicate=False))
    pairs = [(own.get(name), own.get(source)) for name, source in ties.items()]
    if ties and all(_same_bits(*pair) for pair in pairs):
        model.config.tie_word_embeddings = True
        model.tie_weights()


def _same_bits(first: torch.Tensor | None, second: torch.Tensor | None) -> bool:
    if first is None or second is None or _is_lossy(first) or _is_lossy(second):
        return False
    return first.dtype == second.dtype and first.flatten().view(torch.uint8).equal(second.flatten().view(torch.uint8))


def _refusal(name: str, cause: str) -> InputError:
    return InputError(
        f"This model cannot be saved: {name} {cause}, and compressed-tensors has no form for that which loads again. "
        "Keep the original, and compile it again to load it."
    )


def _layout(model: PreTrainedModel, coded: dict[str, Coded]) -> Layout:
    """Under transformers' usual names, with experts apart, however the model's own checkpoint had them."""
    shell = twin(model, lambda p: torch.empty(p.shape, dtype=p.dtype, device="meta"), lambda buffer: buffer)
    vars(shell).pop("_weight_conversions", None)
    return Layout(shell, revert_weight_conversion(shell, {name: shell.get_parameter(name) for name in coded}), "")


def _formats(layout: Layout, coded: dict[str, Coded]) -> dict[str, Format]:
    """Groups must divide a row in compressed-tensors, so they are cut into smaller ones that repeat their scale.

    transformers reads all experts by one scheme, so those are cut alike.
    """
    formats, experts = {}, gcd(*(matrix.shape[-1] for matrix in coded.values() if matrix.dim() == 3))
    for name, matrix in coded.items():
        format, stacked, columns = matrix.format, matrix.dim() == 3, matrix.shape[-1]
        one_group = not stacked and format.group > columns
        group = format.group and not one_group and gcd(format.group, experts if stacked else columns)
        linear = isinstance(layout.model.get_submodule(name.rpartition(".")[0]), torch.nn.Linear)
        for cause, present in {
            "is in MXFP4": format == MXFP4,
            "is in activation order": format.ordered,
            "is stored as [in, out]": matrix.use.transposed,
            "is cut or rearranged when transformers saves it": not layout.holds(name),
            "is not the weight of a Linear module, or of one for each expert": name in layout.whole and not linear,
            f"has groups that do not divide its {columns} columns": group not in block.GROUPS,
        }.items():
            if present:
                raise _refusal(name, cause)
        formats[name] = Format(format.codes, int(group), format.zeros)
    if any(format.zeros for name, format in formats.items() if coded[name].dim() == 3):
        warnings.warn(
            "This model's experts have zero points. megac loads them again, but transformers 5.17 does not: "
            'its loader of compressed-tensors leaves out those of experts. Experts in "int8" have none.',
            stacklevel=4,
        )
    return formats


def _compressed(matrix: Coded, format: Format, experts: list[list[str]]) -> Iterator[tuple[str, torch.Tensor]]:
    columns, bits = matrix.shape[-1], 8 // format.depth
    groups = torch.arange(0, columns, format.group or columns) // (matrix.format.group or columns)
    for expert, keys in enumerate(experts):
        codes, scales, zeros = matrix.read(expert)
        rows = len(codes) // len(keys)
        for key, first in zip(keys, range(0, len(codes), rows), strict=True):
            own = slice(first, first + rows)
            yield f"{key}_scale", scales[own].cpu()[:, groups]
            if zeros is not None:
                yield f"{key}_zero_point", _packed(zeros[own].cpu()[:, groups].T.byte(), bits).T.contiguous()
            if format.codes == "fp8":
                yield key, codes[own].to("cpu", copy=True).view(torch.float8_e4m3fn)
            else:
                yield f"{key}_packed", _packed(codes[own], bits).cpu()
                yield f"{key}_shape", torch.tensor([rows, columns])


def _packed(numbers: torch.Tensor, bits: int) -> torch.Tensor:
    """From uint8 to int32 words along the last side, the lowest bits first."""
    numbers = pad(numbers, (0, -numbers.shape[1] % (32 // bits)))
    octets = numbers[:, 0::2] | numbers[:, 1::2] << 4 if bits == 4 else numbers
    return octets.flatten().view(torch.int32).view(len(numbers), -1)


def _settings(layout: Layout, formats: dict[str, Format]) -> dict[str, Any]:
    """Modules are named as the model does. transformers finds the scheme of experts by a pattern that names them."""
    targets: dict[Format, list[str]] = {}
    for name, format in formats.items():
        if name in layout.whole:
            targets.setdefault(format, []).append(name.rpartition(".")[0])
            continue
        for key in layout.keys(name, 1)[0]:
            parent, _, leaf = layout.renamed(key).removesuffix(".weight").rpartition(".0.")
            targets.setdefault(format, []).append(rf"re:{re.escape(parent)}\.\d+\.{re.escape(leaf)}$")
    groups = [_group(format, names) for format, names in targets.items()]
    file, *others = {group["format"] for group in groups}
    linear = (path for path, module in layout.model.named_modules() if isinstance(module, torch.nn.Linear))
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": "mixed-precision" if others else file,
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
        "ignore": [path for path in linear if f"{path}.weight" not in formats],
    }


def _group(format: Format, targets: list[str]) -> dict[str, Any]:
    floats = format.codes == "fp8"
    weights = {
        "type": "float" if floats else "int",
        "num_bits": 8 // format.depth,
        "symmetric": not format.zeros,
        "strategy": "group" if format.group else "channel",
        "group_size": format.group or None,
    }
    return {"targets": targets, "format": "naive-quantized" if floats else "pack-quantized", "weights": weights}
