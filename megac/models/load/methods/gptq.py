"""GPTQ, with P codes in a word, the lowest bits first.

qweight int32 [in / P, out] | qzeros int32 [groups, out / P] | scales [groups, out] | g_idx int32 [in]
"""

from typing import Any

import torch

from megac.errors import InputError
from megac.models.load.matrix import Files, Matrix, beside, unpack_bits
from megac.models.load.methods.base import MOST_GROUPS, Fields, Module, QweightMethod, Scheme, checked_order

# The first format stores zero points less one. That is subtracted from the whole word, so a zero point of 0 borrows
# from its neighbour, and only adding it to the whole word again gives both back.
_ONES = {4: 0x11111111, 8: 0x01010101}


class Gptq(QweightMethod):
    title = "GPTQ"

    def read_settings(self) -> None:
        layouts = {self.setting(key, str, "").lower() for key in ("checkpoint_format", "format")} - {""} or {"gptq"}
        if unknown := layouts - {"gptq", "gptq_v2"} | ({"marlin"} if self.setting("is_marlin_format", bool) else set()):
            raise self.refusal(f'the format "{min(unknown):.40}"')
        if len(layouts) > 1:
            raise InputError(
                f"The format and checkpoint_format of {self.name} differ, so its zero points are in doubt. "
                "Make both that of the tensors."
            )
        if (word := self.setting("pack_dtype", str, "int32").removeprefix("torch.")) != "int32":
            raise self.refusal(f"words of {word:.40}")
        for key in filter(self.settings.get, ("rotation", "adapter")):
            raise self.refusal(f"the setting {key}")
        dynamic = self.setting("dynamic", dict, {})
        if len(dynamic) > MOST_GROUPS:
            raise self.refusal(f"more than {MOST_GROUPS} patterns in dynamic")
        self._less_one, self._head = layouts == {"gptq"}, self.setting("lm_head", bool, False)
        self._default = self._scheme(self.settings)
        self._negative = [pattern[2:] for pattern in dynamic if pattern.startswith("-:")]
        self._overrides = [
            (pattern.removeprefix("+:"), self._scheme(self.settings | self.setting(pattern, dict, {}, dynamic)))
            for pattern in dynamic
            if not pattern.startswith("-:")
        ]
        self._listed, self._skipped = self.names("modules_in_block_to_quantize"), self.names("modules_to_not_convert")

    def _scheme(self, settings: dict[str, Any]) -> Scheme:
        if (bits := self.setting("bits", int, None, settings)) not in (4, 8):
            raise self.refusal(f"{bits} bits" if bits else "no `bits` in its config")
        size = self.setting("group_size", int, 128, settings)
        # With static groups only the calibration went in activation order, and the groups lie one after another.
        sym, ordered, static = (
            self.setting(key, bool, False, settings) for key in ("sym", "desc_act", "static_groups")
        )
        return self.grouped("int4" if bits == 4 else "int8", not sym, 1, 0 if size == -1 else size, ordered > static)

    def _matches(self, pattern: str, module: Module) -> bool:
        return any(self.patterns.matches(pattern, path) for path in module.paths)

    def scheme(self, module: Module) -> Scheme:
        return next((scheme for pattern, scheme in self._overrides if self._matches(pattern, module)), self._default)

    def expects(self, module: Module) -> bool:
        if module in self._skipped or any(self._matches(pattern, module) for pattern in self._negative):
            return False
        return self._head if module.head else not self._listed or module in self._listed

    def shape(self, files: Files, key: str, scheme: Scheme) -> tuple[int, ...]:
        words, rows = files.read(beside(key, "qweight")).shape
        return rows, words * 32 // scheme.bits

    def order(self, matrix: Matrix, scheme: Scheme) -> torch.Tensor | None:
        key = beside(matrix.key, "g_idx")
        return checked_order(matrix, key, scheme) if key in matrix.files or scheme.format.ordered else None

    def read(self, matrix: Matrix, scheme: Scheme) -> Fields:
        (rows, groups), bits = scheme.grid(matrix), scheme.bits
        weight, zero, scale, bias = (beside(matrix.key, own) for own in ("qweight", "qzeros", "scales", "bias"))
        codes = matrix.read(weight, (-(-matrix.columns * bits // 32), rows), torch.int32)
        scales = matrix.read(scale, (groups, rows)).T
        words = matrix.read(zero, (groups, -(-rows * bits // 32)), torch.int32)
        zeros = unpack_bits((words.long() + _ONES[bits] * self._less_one).int(), bits, rows).T
        if not scheme.format.zeros and (zeros != 1 << bits - 1).any():
            raise InputError(
                f"The checkpoint's {zero} are not all {1 << bits - 1}, and its config says symmetric. "
                "Correct its `sym`, or its `checkpoint_format`."
            )
        if bias in matrix.files and not matrix.files.tensors[bias].any():  # AutoGPTQ gave every module a bias.
            matrix.files.unused.discard(bias)
        return Fields(unpack_bits(codes.T, bits, matrix.columns), scales, zeros if scheme.format.zeros else None)
