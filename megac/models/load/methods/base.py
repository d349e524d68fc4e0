"""What the methods of quantisation share: how a module is quantised, and the checks on settings and on values."""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from math import gcd
from typing import Any, NamedTuple

import torch

from megac.errors import InputError, UnsupportedModelError
from megac.ir import block
from megac.ir.graph import Codes, Format
from megac.models.load.matrix import Files, Matrix, beside
from megac.models.load.patterns import Patterns

MOST_GROUPS = 4096  # of settings, in one quantization_config

_KINDS = {bool: "true or false", int: "an integer", str: "a string", list: "a list", dict: "an object"}


@dataclass(frozen=True)
class Scheme:
    format: Format
    rows: int  # that share a scale in the checkpoint; 0 for all
    columns: int
    packed: bool = True  # into int32 words

    @property
    def bits(self) -> int:
        return 8 // self.format.depth

    def grid(self, matrix: Matrix) -> tuple[int, int]:
        """The sides of the matrix's scales."""
        return -(-matrix.rows // (self.rows or matrix.rows)), -(-matrix.columns // (self.columns or matrix.columns))


class Fields(NamedTuple):
    codes: torch.Tensor  # uint8 [rows, columns]
    scales: torch.Tensor  # on the scheme's grid
    zeros: torch.Tensor | None = None


@dataclass(frozen=True)
class Module:
    paths: tuple[str, ...]  # as the checkpoint spells it, and as the model does
    kind: str = "Linear"  # its class
    head: bool = False
    experts: bool = False


class Method(ABC):
    """One `quant_method`. Making it checks the settings, so what they alone show is refused before any fetch."""

    title: str
    # Whether the settings say exactly which modules are quantised. If not, they give a forecast and the tensors decide.
    binding = False
    dtype = torch.bfloat16  # of the other tensors, as a forecast where the config states none

    def __init__(self, settings: dict[str, Any], name: str) -> None:
        self.settings, self.name = settings, name
        self.patterns = Patterns(f"the quantization_config of {name}")
        self.read_settings()

    @abstractmethod
    def read_settings(self) -> None: ...

    @abstractmethod
    def scheme(self, module: Module) -> Scheme | None:
        """The one that the module has, if it is quantised."""

    @abstractmethod
    def expects(self, module: Module) -> bool:
        """Whether the settings suggest that the module is quantised."""

    @abstractmethod
    def holds(self, files: Files, key: str) -> bool:
        """Whether the weight with this key is stored quantised."""

    @abstractmethod
    def shape(self, files: Files, key: str, scheme: Scheme) -> tuple[int, ...]:
        """That of the weight, by its tensors alone."""

    @abstractmethod
    def read(self, matrix: Matrix, scheme: Scheme) -> Fields: ...

    def weight_of(self, key: str) -> str:
        """For the key of a weight's codes, the weight's own. Other keys stay as they are."""
        return key

    def order(self, matrix: Matrix, scheme: Scheme) -> torch.Tensor | None:
        """The group of each column, or None if the groups lie one after another."""
        return None

    def check(self, files: Files) -> None:
        """Refuses a variant that only the tensors show."""
        return None

    def refusal(self, what: str) -> UnsupportedModelError:
        return refusal(self.name, f"{self.title} and {what}")

    def setting(self, key: str, kind: type, default: Any = None, within: dict[str, Any] | None = None) -> Any:
        """A setting of the wrong type would change the weights unnoticed: "false" counts as true."""
        if (value := (self.settings if within is None else within).get(key)) is None:
            return default
        if type(value) is not kind:
            raise InputError(f"The quantization_config of {self.name} has {key}={value!r:.60}. Make it {_KINDS[kind]}.")
        return value

    def grouped(self, codes: Codes, zeros: bool, rows: int, columns: int, ordered: bool = False) -> Scheme:
        """The kernel's groups divide a strip, so a larger group's scale is repeated."""
        if rows < 0 or columns < 0 or columns % min(block.GROUPS[1:]):
            raise self.refusal(f"groups of {columns} columns" if rows >= 0 else f"blocks of {rows} rows")
        group = columns and gcd(columns, block.STRIP_BYTES)
        return Scheme(Format(codes, group, zeros, ordered and bool(group)), rows, columns)

    def names(self, *keys: str) -> "Names":
        return Names([name for key in keys for name in self.setting(key, list, [])], self.patterns)


class QweightMethod(Method):
    """AWQ and GPTQ, whose modules have `qweight` in place of `weight`."""

    dtype = torch.float16

    def weight_of(self, key: str) -> str:
        return beside(key, "weight") if key.endswith(".qweight") else key

    def holds(self, files: Files, key: str) -> bool:
        return key.endswith(".weight") and beside(key, "qweight") in files


class Names:
    """A list that names modules by any run of the words in their paths, with * for anything."""

    def __init__(self, names: list[Any], patterns: Patterns) -> None:
        flat = {each.strip(".") for name in names for each in (name if isinstance(name, list) else [name])}
        self._plain, self._patterns = flat, patterns
        starred = (".*".join(map(re.escape, re.split(r"\.?\*", name))) for name in sorted(flat) if "*" in name)
        self._starred = [rf"(.*\.)?{pattern}(\.|$)" for pattern in starred]

    def __bool__(self) -> bool:
        return bool(self._plain)

    def __contains__(self, module: Module) -> bool:
        splits = [path.split(".") for path in module.paths]
        runs = (".".join(words[a:b]) for words in splits for b in range(len(words) + 1) for a in range(b))
        return not self._plain.isdisjoint(runs) or any(
            self._patterns.matches(pattern, path) for pattern in self._starred for path in module.paths
        )


def refusal(name: str, what: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"{name} is quantised with {what}. megac loads AWQ, GPTQ, FP8, MXFP4, and compressed-tensors' W8A16, W4A16 "
        "and FP8 weights. Take one of those, or give the unquantised model with `quantize`."
    )


def checked_order(matrix: Matrix, key: str, scheme: Scheme) -> torch.Tensor | None:
    """As `Method.order`. Sorted by their group, the columns must fill each group in turn."""
    groups = matrix.read(key, (matrix.columns,), torch.int32, torch.int64).long()
    size = scheme.columns or matrix.columns
    in_turn = torch.arange(matrix.columns, device=groups.device) // size
    if groups.equal(in_turn):
        return None
    if not groups.sort().values.equal(in_turn):
        raise InputError(
            f"The checkpoint's {key} does not give {size} columns to each of the groups 0 to {int(in_turn[-1])}. "
            "Check that the config is its own, or fetch it again."
        )
    return groups
