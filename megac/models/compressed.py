"""Load a checkpoint in the compressed-tensors format, keeping its codes and scales as they are."""

import re
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedModel

from megac.errors import InputError, UnsupportedModelError
from megac.ir.graph import Format, Graph
from megac.models.quantised import uses, with_parameters
from megac.models.schemes import Scheme, scheme_for
from megac.models.shards import open_shards
from megac.models.source import Source
from megac.quantise.coded import Coded

Read = Callable[[str], torch.Tensor]
Has = Callable[[str], bool]

# transformers fuses the experts that a checkpoint holds one by one, under either set of names.
_EXPERT_PARTS = {"gate_up_proj": (("gate_proj", "up_proj"), ("w1", "w3")), "down_proj": (("down_proj",), ("w2",))}
_OLDER_NAMES = ((r"\.mlp\.", ".block_sparse_moe."), (r"^lm_head\.", "embed_out."))


def compressed_model(
    shell: PreTrainedModel, graph: Graph, settings: dict[str, Any], name: Source | None, device: torch.device
) -> PreTrainedModel:
    """`graph` is the unquantised shell's. Without a `name` to read from, the result has no weights either."""
    ways, schemes = uses(graph), dict[str, Scheme]()
    for parameter, use in ways.items():
        path, _, own = parameter.rpartition(".")
        if use.stack:
            kind, path = "Linear", f"{path}.0.{_EXPERT_PARTS.get(own, ((own,),))[0][0]}"
        else:
            module = shell.get_submodule(path)
            kind = "Linear" if isinstance(module, torch.nn.Linear) else type(module).__name__
        if scheme := scheme_for(settings, _spellings(path), kind):
            schemes[parameter] = scheme
    with ExitStack() as stack:
        files = open_shards(name, stack) if name else {}

        def read(key: str) -> torch.Tensor:
            known = next((k for k in _spellings(key) if k in files), None)
            if known is None:
                raise InputError(f"The checkpoint {name} lacks the weight {key}.")
            return files[known].get_tensor(known).to(device)

        def has(key: str) -> bool:
            return any(k in files for k in _spellings(key))

        def make(parameter: str, like: torch.Tensor) -> torch.Tensor:
            scheme, shape = schemes.get(parameter), tuple(like.shape)
            where = device if name else torch.device("meta")
            result = Coded.empty(scheme.format, ways[parameter], shape, like.dtype, where) if scheme else None
            if not name:
                return like if result is None else result
            experts = _modules(parameter, like, has)
            if scheme and result is not None:
                for expert, modules in enumerate(experts):
                    sides = shape[-2] // len(modules), shape[-1]
                    found = [_unpacked(read, has, module, scheme, sides) for module in modules]
                    codes, scales, zeros = (torch.cat(part) for part in zip(*found, strict=True))
                    result.write(expert, 0, codes, scales, zeros if scheme.format.zeros else None)
                return result
            if has(parameter) or like.dim() != 3:
                if has(f"{experts[0][0]}.weight_scale") and parameter.endswith(".weight"):
                    raise UnsupportedModelError(f"{name} quantises {parameter}, which megac takes only unquantised.")
                return _sized(parameter, read(parameter), shape).to(like.dtype)
            stacked = torch.stack([torch.cat([read(f"{module}.weight") for module in modules]) for modules in experts])
            return _sized(parameter, stacked, shape).to(like.dtype)

        _check_ties(shell, read, has)
        model = with_parameters(shell, make, schemes, device)
    with suppress(OSError):
        if name:
            model.generation_config = GenerationConfig.from_pretrained(name.name, **name.options)
    return model


def _spellings(key: str) -> list[str]:
    return [key, *(re.sub(old, new, key) for old, new in _OLDER_NAMES)]


def _check_ties(shell: PreTrainedModel, read: Read, has: Has) -> None:
    firsts: dict[int, str] = {}
    for name, parameter in shell.named_parameters(remove_duplicate=False):
        first = firsts.setdefault(id(parameter), name)
        if first == name or not has(name):
            continue
        own, shared = read(name), read(first)
        if own.dtype == shared.dtype and not own.equal(shared):
            raise InputError(
                f"The config ties {name} to {first}, and the checkpoint's differ. Set tie_word_embeddings to false."
            )


def _modules(parameter: str, like: torch.Tensor, has: Has) -> list[list[str]]:
    """For each expert, or for the one matrix: the checkpoint's modules whose rows make it up."""
    path, _, own = parameter.rpartition(".")
    if like.dim() != 3:
        return [[path]]
    options = _EXPERT_PARTS.get(own, ((own,),))
    parts = next(
        (p for p in options if any(has(f"{path}.0.{p[0]}.{k}") for k in ("weight", "weight_packed"))), options[0]
    )
    return [[f"{path}.{expert}.{part}" for part in parts] for expert in range(len(like))]


def _sized(name: str, tensor: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    if tensor.shape != shape:
        raise InputError(f"The checkpoint's {name} is {tuple(tensor.shape)}, and its config says {shape}.")
    return tensor


def _fields(words: torch.Tensor, bits: int, count: int) -> torch.Tensor:
    """The unsigned numbers that are packed along the last side of int32 words, the lowest bits first."""
    octets = words.contiguous().view(torch.uint8)
    return (torch.stack([octets & 15, octets >> 4], -1).flatten(-2) if bits == 4 else octets)[..., :count]


def _check_extras(read: Read, has: Has, module: str, scheme: Scheme) -> None:
    """What the files hold and the config does not announce would change the weights."""
    if scheme.packed and has(f"{module}.weight") and not has(f"{module}.weight_packed"):
        raise InputError(f"The checkpoint's {module} was saved without compressing, and its config says packed.")
    zeros, order = f"{module}.weight_zero_point", f"{module}.weight_g_idx"
    if has(zeros) and not scheme.format.zeros and read(zeros).float().any():
        raise InputError(f"The checkpoint has {zeros}, and its config says symmetric.")
    if has(order) and (read(order).diff() < 0).any():
        raise UnsupportedModelError(f"The checkpoint has {order}. megac does not take activation order by group.")


def _unpacked(read: Read, has: Has, module: str, scheme: Scheme, shape: tuple[int, int]) -> tuple[torch.Tensor, ...]:
    """Unsigned codes; and for each row and group, the scale and the zero point."""
    format: Format = scheme.format
    (rows, columns), bits = shape, 8 // format.depth
    _check_extras(read, has, module, scheme)
    if scheme.packed:
        words = _sized(f"{module}.weight_packed", read(f"{module}.weight_packed"), (rows, -(-columns * bits // 32)))
        codes = _fields(words, bits, columns)
    elif (codes := read(f"{module}.weight")).dtype != (torch.float8_e4m3fn if format.codes == "fp8" else torch.int8):
        raise InputError(f"The checkpoint's {module}.weight is {codes.dtype}, and its config says {format.codes}.")
    else:
        codes = codes.view(torch.uint8) + (0 if format.codes == "fp8" else 1 << bits - 1)
    groups = -(-columns // scheme.columns) if scheme.columns else 1
    sides = -(-rows // scheme.rows) if scheme.rows else 1, groups
    scales = read(f"{module}.weight_scale").float()
    scales = _sized(f"{module}.weight_scale", scales.view(1, 1) if scales.numel() == 1 else scales, sides)
    zeros = torch.zeros_like(scales)
    if format.zeros:
        zeros = read(f"{module}.weight_zero_point")
        zeros = _fields(zeros.T, bits, rows).T if zeros.dtype == torch.int32 else zeros.int() + (1 << bits - 1)
        if (scales.view(torch.int32) & 255).any():
            raise UnsupportedModelError(
                f"{module} has zero points beside fp32 scales. megac takes those with 16-bit scales."
            )
    if not scales.isfinite().all() or (format.codes == "fp8" and (codes & 127 == 127).any()):
        raise InputError(f"The checkpoint's {module} holds NaN or infinity.")

    def spread(values: torch.Tensor) -> torch.Tensor:
        values = values.reshape(sides).repeat_interleave(scheme.rows or rows, 0)[:rows]
        if format.group:
            values = values.repeat_interleave(scheme.columns // format.group, 1)[:, : -(-columns // format.group)]
        return values

    return _sized(f"{module}.weight", codes, shape), spread(scales), spread(zeros)
