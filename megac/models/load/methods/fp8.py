"""`quant_method: "fp8"`: e4m3 weights under their own names, with a scale for each block, or one for the tensor.

A scale multiplies, even where it is named `weight_scale_inv`.
"""

import torch

from megac.models.load.matrix import FLOATS, Files, Matrix, beside
from megac.models.load.methods.base import Fields, Method, Module, Scheme

_SCALES = (*FLOATS, torch.uint8, torch.float8_e8m0fnu)  # A scale of one byte is a biased exponent.
_ACTIVATIONS = ("input_scale", "activation_scale")  # megac does not quantise activations.


class Fp8(Method):
    title = "FP8"

    def read_settings(self) -> None:
        if (codes := self.setting("fmt", str, "e4m3")) not in ("e4m3", "float8_e4m3fn"):
            raise self.refusal(f"{codes:.40} codes")
        if self.settings.get("kv_cache_scheme"):
            raise self.refusal("a KV cache scheme")
        rows, columns = sides = self.setting("weight_block_size", list, [1, 0])
        if any(type(side) is not int for side in sides):
            raise TypeError(f"weight_block_size must be two integers, not {sides!r:.60}")
        self._scheme = self.grouped("fp8", False, rows, columns)
        self._skipped = self.names("modules_to_not_convert", "ignored_layers")

    def scheme(self, module: Module) -> Scheme:
        return self._scheme

    def expects(self, module: Module) -> bool:
        return not module.head and module not in self._skipped

    def holds(self, files: Files, key: str) -> bool:
        tensor = None if key.endswith(("_scale", "_scale_inv")) else files.tensors.get(key)
        return tensor is not None and tensor.itemsize == 1 and tensor.dim() > 1

    def shape(self, files: Files, key: str, scheme: Scheme) -> tuple[int, ...]:
        return tuple(files.read(key).shape)

    def read(self, matrix: Matrix, scheme: Scheme) -> Fields:
        key, files, way = matrix.key, matrix.files, -1 if matrix.transposed else 1
        if matrix.transposed and scheme.columns and scheme.rows != scheme.columns:
            raise self.refusal(f"blocks that are not square in {key}, which is stored as [in, out]")
        codes = matrix.read(key, (matrix.rows, matrix.columns)[::way], torch.float8_e4m3fn).view(torch.uint8)
        name, grid = f"{key}_scale" if f"{key}_scale" in files else f"{key}_scale_inv", scheme.grid(matrix)
        scales = matrix.read(name, None, *_SCALES)
        if not scheme.columns and (scales.numel() == 1 or scales.shape == grid[:1]):
            scales = scales.reshape(-1, 1).expand(grid)
        else:
            scales = matrix.read(name, grid[::way], *_SCALES).permute((0, 1)[::way])
        scales = scales.view(torch.float8_e8m0fnu) if scales.dtype is torch.uint8 else scales
        files.unused -= {spare for own in _ACTIVATIONS for spare in (beside(key, own), f"{key}_{own}")}
        return Fields(codes.T if matrix.transposed else codes, scales.float())
