"""`quant_method: "mxfp4"`, which quantises experts.

    NAME_blocks uint8 [experts, out, in / 32, 16] | NAME_scales uint8 [experts, out, in / 32]

A byte's low nibble is the even input, and a scale is a biased exponent.
"""

import torch

from megac.errors import InputError
from megac.models.load.matrix import Files, Matrix, unpack_bits
from megac.models.load.methods.base import Fields, Method, Module, Scheme
from megac.quantise.coded import MOST_MXFP4_SCALE, MXFP4


class Mxfp4(Method):
    title = "MXFP4"

    def read_settings(self) -> None:
        self._skipped = self.names("modules_to_not_convert")

    def scheme(self, module: Module) -> Scheme:
        return Scheme(MXFP4, 1, MXFP4.group)

    def expects(self, module: Module) -> bool:
        return module.experts and module not in self._skipped

    def weight_of(self, key: str) -> str:
        return key.removesuffix("_blocks")

    def holds(self, files: Files, key: str) -> bool:
        return f"{key}_blocks" in files

    def shape(self, files: Files, key: str, scheme: Scheme) -> tuple[int, ...]:
        *sides, groups, _ = files.read(f"{key}_blocks").shape
        return *sides, groups * MXFP4.group

    def read(self, matrix: Matrix, scheme: Scheme) -> Fields:
        blocks = matrix.read(f"{matrix.key}_blocks", (*scheme.grid(matrix), MXFP4.group // 2), torch.uint8)
        scales = matrix.read(f"{matrix.key}_scales", scheme.grid(matrix), torch.uint8)
        if (largest := int(scales.max())) > MOST_MXFP4_SCALE:
            found = "NaN" if largest == 255 else f"2^{largest - 127}"
            raise InputError(
                f"The checkpoint's {matrix.key}_scales holds {found}, and megac takes scales up to "
                f"2^{MOST_MXFP4_SCALE - 127}. The file is probably damaged: fetch it again."
            )
        return Fields(unpack_bits(blocks.flatten(1), 4, matrix.columns), scales)
