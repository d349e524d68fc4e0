"""Load a checkpoint that is quantised already, keeping its codes and scales as they are."""

from dataclasses import replace

import torch
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from megac.errors import InputError, UnsupportedModelError
from megac.ir.graph import Graph
from megac.models.load.forecast import codable, forecast, fused_differently, module_of, one_scheme
from megac.models.load.layout import Layout, check_shape, warn_unused
from megac.models.load.matrix import Files, Matrix
from megac.models.load.methods.base import Method, Scheme
from megac.models.load.quantised import with_parameters
from megac.models.load.unpack import dequantised, fill, is_ordered
from megac.quantise.coded import Coded, Use


def prequantised_model(
    shell: PreTrainedModel, graph: Graph, method: Method, files: Files, rest: torch.device
) -> PreTrainedModel:
    """`graph` is the unquantised shell's. The codes go to the files' device, and the other parameters to `rest`."""
    device = files.device
    method.check(files)
    stored, ways = _Stored(shell, method, files), codable(graph, method)
    schemes = forecast(shell, graph, method) if method.binding else {n: s for n in ways if (s := stored.scheme(n))}
    # Layers roll into one loop only if their formats agree. So one matrix in activation order makes all take that
    # format, and with none the plain format serves, which is quicker.
    grouped = [n for n, s in schemes.items() if s.format.group and s.format.codes.startswith("int")]
    ordered = any(is_ordered(method, schemes[name], stored.matrices(name, ways[name])) for name in grouped)

    def make(name: str, like: torch.Tensor) -> torch.Tensor:
        if not (scheme := schemes.get(name)):
            return stored.plain(name, like, name not in ways).to(rest)
        format = replace(scheme.format, ordered=ordered and name in grouped)
        empty = Coded.empty(format, ways[name], tuple(like.shape), like.dtype, device)
        return fill(empty, method, scheme, stored.matrices(name, ways[name]))

    stored.check_ties()
    model, layout = with_parameters(shell, make, schemes, device), stored.layout
    buffers = {name: buffer for name, buffer in model.named_buffers() if name in layout.wanted}
    for name in layout.needed(buffers) | set(filter(layout.holds, buffers)):
        path, _, own = name.rpartition(".")
        setattr(model.get_submodule(path), own, stored.plain(name, buffers[name], False).to(device))
    warn_unused(files.name, layout.check_scales(stored.unused()))
    return model


class _Stored:
    """How the checkpoint holds each of the model's tensors."""

    def __init__(self, shell: PreTrainedModel, method: Method, files: Files) -> None:
        self.shell, self.method, self.files = shell, method, files
        self.layout = layout = Layout(shell, set(map(method.weight_of, files.tensors)), files.name)
        self._flipped = layout.keep_transposed(files.tensors)
        for target, key in ((target, key) for target, keys in layout.converted.items() for key in keys):
            if method.holds(files, key):
                raise UnsupportedModelError(
                    f"{files.name} quantises {key}, which transformers cuts or rearranges as it loads. megac cannot "
                    "do that to codes. Give the unquantised model with `quantize`."
                )
            layout.check_weight(key, files.read(key), target)
        self._converted = layout.convert(files.tensors)

    def scheme(self, name: str) -> Scheme | None:
        """By the tensors that are there. One expert stands for all, and reading the others checks them."""
        if not self.layout.holds(name):
            return None
        keys = self.layout.keys(name, 1)[0]
        held, *others = {self.method.holds(self.files, key) for key in keys}
        if others:
            raise fused_differently(self.method, keys)
        return one_scheme(self.method, [module_of(self.layout, name, key) for key in keys], keys) if held else None

    def matrices(self, name: str, use: Use) -> list[list[Matrix]]:
        experts, (*stack, rows, columns) = self.layout.keys(name), self.layout.shape(name)
        sides = (columns, rows) if use.transposed else (rows, columns)
        transposed, count = use.transposed != (name in self._flipped), stack[0] if stack else 0
        return [
            [Matrix(self.files, key, *sides, transposed, expert, count) for key in keys]
            for keys in experts
            for expert in range(count or 1)
        ]

    def plain(self, name: str, like: torch.Tensor, dequantise: bool) -> torch.Tensor:
        """The kernel takes no codes for a vision tower, an embedding, or the keys and values of latent attention."""
        files, layout = self.files, self.layout
        if name in self._converted:
            check_shape(name, self._converted[name].shape, like.shape)
            return self._converted[name].to(like.dtype)
        if dequantise and like.dim() in (2, 3) and (scheme := self.scheme(name)):
            module = self.shell.get_submodule(name.rpartition(".")[0])
            transposed = isinstance(module, Conv1D) or getattr(module, "is_transposed", False)
            use = Use(transposed, "rows" if like.dim() == 3 else None)
            return dequantised(self.method, scheme, self.matrices(name, use), use, tuple(like.shape), like.dtype)

        def read(key: str) -> torch.Tensor:
            if self.method.holds(files, key):
                raise UnsupportedModelError(
                    f"{files.name} has {key}_scale, and megac takes only unquantised what the quantization_config "
                    "does not target. Correct its `targets` and `ignore`, or quantise anew."
                    if self.method.binding
                    else f"{files.name} quantises {key} and not all the rest of {name}. Quantise all of it alike."
                )
            tensor = files.read(key).mT if name in self._flipped else files.read(key)
            layout.check_weight(key, tensor, name)
            return tensor

        if name in layout.whole:
            return read(layout.whole[name]).to(like.dtype).contiguous()
        return torch.stack([torch.cat([read(key) for key in keys]) for keys in layout.keys(name)]).to(like.dtype)

    def check_ties(self) -> None:
        firsts, whole, files = dict[int, str](), self.layout.whole, self.files
        for name, parameter in self.shell.named_parameters(remove_duplicate=False):
            first = firsts.setdefault(id(parameter), name)
            if first == name or whole.get(name, "") not in files:
                continue
            own, shared = files.read(whole[name]), files.read(whole.get(first, first))
            if own.itemsize > 1 and not own.to(shared.dtype).equal(shared):
                raise InputError(
                    f"The config ties {name} to {first}, and the checkpoint's differ. Set tie_word_embeddings to false."
                )

    def unused(self) -> set[str]:
        """A quantised module that the model lacks, such as one of a prediction layer, counts as one unused weight."""
        foreign = {key for key in self.layout.unknown if self.method.holds(self.files, key)}
        modules = {key.rpartition(".")[0] for key in foreign}
        return foreign | {key for key in self.files.unused if key.rpartition(".")[0] not in modules}
