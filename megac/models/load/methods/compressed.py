"""The compressed-tensors format, whose settings give a scheme to each module by its name, a pattern or its class.

    weight_packed int32 [out, in / P], or weight [out, in] | weight_scale | weight_zero_point | weight_g_idx

Its integers are signed, and are packed with half their range added.
"""

from dataclasses import replace
from typing import Any

import torch

from megac.errors import InputError
from megac.ir.graph import Codes
from megac.models.load.layout import check_shape
from megac.models.load.matrix import FLOATS, Files, Matrix, beside, unpack_bits
from megac.models.load.methods.base import MOST_GROUPS, Fields, Method, Module, Scheme, checked_order

_CODES: dict[tuple[str, int], Codes] = {("int", 8): "int8", ("int", 4): "int4", ("float", 8): "fp8"}
_FILES = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
# megac does not quantise the activations that an FP8 checkpoint has these for.
_ACTIVATIONS = ("input_scale", "input_zero_point", "output_scale", "output_zero_point")


class CompressedTensors(Method):
    title = "compressed-tensors"
    binding = True

    def read_settings(self) -> None:
        settings = self.settings
        groups = list((settings.get("config_groups") or {}).values())
        for what, present in (
            ("a KV cache scheme", settings.get("kv_cache_scheme")),
            ("sparsity", (settings.get("sparsity_config") or {}).get("format", "dense") != "dense"),
            ("transforms", settings.get("transform_config")),
            (f"more than {MOST_GROUPS} config groups", len(groups) > MOST_GROUPS),
        ):
            if present:
                raise self.refusal(what)
        self._ignored = _split(settings.get("ignore") or [])
        self._groups = [(self._scheme(group), _split(group["targets"])) for group in groups]
        self.scheme(Module(("",), ""))  # This compiles every pattern.

    def _scheme(self, group: dict[str, Any]) -> Scheme:
        weights, file = group["weights"], group.get("format") or self.settings["format"]
        if not weights:
            raise self.refusal("activations alone")
        codes, strategy = _CODES.get((weights.get("type", "int"), weights["num_bits"])), weights["strategy"]
        inputs = group.get("input_activations") or group.get("output_activations")
        if file not in _FILES:
            raise self.refusal(f"format {file}")
        if not codes or (inputs and codes != "fp8"):
            widths = f"W{weights['num_bits']}A{inputs['num_bits'] if inputs else 16}"
            raise self.refusal(f"{widths} ({weights.get('type', 'int')})")
        blocks = {
            "tensor": (0, 0),
            "channel": (1, 0),
            "group": (1, weights.get("group_size")),
            "block": weights.get("block_structure"),
        }
        if not blocks.get(strategy):
            raise self.refusal(f"strategy {strategy}")
        ordered = weights.get("actorder") in ("group", "dynamic", True)
        if ordered and codes == "fp8":
            raise self.refusal("FP8 in activation order")
        (rows, columns), zeros = blocks[strategy], codes != "fp8" and not weights.get("symmetric", True)
        return replace(self.grouped(codes, zeros, rows, columns, ordered), packed=file == "pack-quantized")

    def scheme(self, module: Module) -> Scheme | None:
        """A name comes before a pattern, and that before a class."""

        def rank(names: set[str], patterns: list[str]) -> int:
            if not names.isdisjoint(module.paths):
                return 3
            matched = any(self.patterns.matches(pattern, path) for pattern in patterns for path in module.paths)
            return 2 if matched else module.kind in names

        ranked = [(rank(*targets), scheme) for scheme, targets in self._groups]
        best, found = max(ranked, key=lambda pair: pair[0], default=(0, None))
        return found if not rank(*self._ignored) and best else None

    def expects(self, module: Module) -> bool:
        return True

    def weight_of(self, key: str) -> str:
        return key.removesuffix("_packed")

    def holds(self, files: Files, key: str) -> bool:
        return f"{key}_scale" in files

    def shape(self, files: Files, key: str, scheme: Scheme) -> tuple[int, ...]:
        return tuple(files.read(f"{key}_shape").tolist() if scheme.packed else files.read(key).shape)

    def order(self, matrix: Matrix, scheme: Scheme) -> torch.Tensor | None:
        key, files = f"{matrix.key}_g_idx", matrix.files
        # The library fills it with -1 until a calibration sets it.
        if (files.read(key) == -1).all() if key in files else not scheme.format.ordered:
            return None
        if (groups := checked_order(matrix, key, scheme)) is not None and not scheme.format.ordered:
            raise InputError(
                f'The checkpoint\'s {key} is in activation order, and its config is not. Set its actorder to "group".'
            )
        return groups

    def read(self, matrix: Matrix, scheme: Scheme) -> Fields:
        key, files, format = matrix.key, matrix.files, scheme.format
        if matrix.experts or matrix.transposed:
            raise self.refusal(f"{key} stored {'whole, not expert by expert' if matrix.experts else 'as [in, out]'}")
        codes, grid = self._codes(matrix, scheme), scheme.grid(matrix)
        scales = _as_grid(f"{key}_scale", matrix.read(f"{key}_scale", None, *FLOATS), grid)
        files.unused -= {f"{key}_shape", *(beside(key, own) for own in _ACTIVATIONS if format.codes == "fp8")}
        name = f"{key}_zero_point"
        if not format.zeros:
            if name in files and files.read(name).float().any():
                raise InputError(f"The checkpoint has {name}, and its config says symmetric.")
            return Fields(codes, scales)
        if (zeros := files.read(name).to(files.device)).dtype is not torch.int32:
            return Fields(codes, scales, _as_grid(name, zeros, grid).int() + (1 << scheme.bits - 1))
        words = _as_grid(name, zeros, (-(-grid[0] * scheme.bits // 32), grid[1]))
        return Fields(codes, scales, unpack_bits(words.T, scheme.bits, grid[0]).T)

    def _codes(self, matrix: Matrix, scheme: Scheme) -> torch.Tensor:
        key, rows, columns, bits = matrix.key, matrix.rows, matrix.columns, scheme.bits
        if scheme.packed:
            if key in matrix.files and f"{key}_packed" not in matrix.files:
                raise InputError(f"The checkpoint's {key} was saved without compressing, and its config says packed.")
            words = matrix.read(f"{key}_packed", (rows, -(-columns * bits // 32)), torch.int32)
            return unpack_bits(words, bits, columns)
        if scheme.format.codes == "fp8":
            return matrix.read(key, (rows, columns), torch.float8_e4m3fn).view(torch.uint8)
        codes = matrix.read(key, (rows, columns), torch.int8).view(torch.uint8) + (1 << bits - 1)
        if bits == 4 and (codes > 15).any():
            raise InputError(f"The checkpoint's {key} has codes of 8 bits, and its config says 4.")
        return codes


def _as_grid(key: str, tensor: torch.Tensor, sides: tuple[int, int]) -> torch.Tensor:
    tensor = tensor.view(1, 1) if tensor.numel() == 1 else tensor
    check_shape(key, tensor.shape, sides)
    return tensor


def _split(targets: list[str]) -> tuple[set[str], list[str]]:
    """The names, and the patterns."""
    if isinstance(targets, str):
        raise TypeError(f"{targets!r:.80} must be in a list")
    return set(targets), [target[3:] for target in targets if target.startswith("re:")]
