"""AWQ's "gemm" layout.

    qweight int32 [in, out / 8] | qzeros int32 [groups, out / 8] | scales [groups, out]

The nibbles of a word, from the lowest, hold its outputs 0, 2, 4, 6, 1, 3, 5, 7.
"""

import torch

from megac.errors import UnsupportedModelError
from megac.models.load.matrix import Files, Matrix, beside, unpack_bits
from megac.models.load.methods.base import Fields, Module, QweightMethod, Scheme


class Awq(QweightMethod):
    title = "AWQ"

    def read_settings(self) -> None:
        for key in ("version", "format", "checkpoint_format"):
            if (version := self.setting(key, str, "gemm")).lower() != "gemm":
                raise self.refusal(f'{key} "{version:.40}", not "gemm"')
        if self.setting("backend", str) == "llm-awq":
            raise self.refusal("the packing of llm-awq")
        if (bits := self.setting("bits", int, self.setting("w_bit", int, 4))) != 4:
            raise self.refusal(f"{bits} bits")
        if not self.setting("zero_point", bool, True):
            raise self.refusal("no zero points")
        size = self.setting("group_size", int, self.setting("q_group_size", int, 128))
        self._scheme = self.grouped("int4", True, 1, 0 if size == -1 else size)
        self._skipped = self.names("modules_to_not_convert")

    def scheme(self, module: Module) -> Scheme:
        return self._scheme

    def expects(self, module: Module) -> bool:
        return not module.head and module not in self._skipped

    def shape(self, files: Files, key: str, scheme: Scheme) -> tuple[int, ...]:
        columns, words = files.read(beside(key, "qweight")).shape
        return 8 * words, columns

    def check(self, files: Files) -> None:
        """A scale for each column of the next matrix cannot be folded into the scales of its groups."""
        for key in (key for key, tensor in files.tensors.items() if key.endswith(".scales") and tensor.dim() == 1):
            raise UnsupportedModelError(
                f"{files.name} has {key}, by which AWQ divides the output of an activation function. megac does not "
                "do that. Take a GPTQ checkpoint of this model, or give the unquantised one with `quantize`."
            )

    def read(self, matrix: Matrix, scheme: Scheme) -> Fields:
        def outputs(own: str, lines: int) -> torch.Tensor:
            words = matrix.read(beside(matrix.key, own), (lines, -(-matrix.rows // 8)), torch.int32)
            nibbles = unpack_bits(words, 4, 8 * words.shape[1])
            return nibbles.view(lines, -1, 2, 4).permute(1, 3, 2, 0).reshape(-1, lines)[: matrix.rows]

        rows, groups = scheme.grid(matrix)
        scales = matrix.read(beside(matrix.key, "scales"), (groups, rows)).T
        return Fields(outputs("qweight", matrix.columns), scales, outputs("qzeros", groups))
