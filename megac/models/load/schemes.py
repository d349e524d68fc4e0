"""Read a config's `quantization_config`: the compressed-tensors schemes that megac runs, and a refusal of the rest."""

from dataclasses import dataclass
from math import gcd
from typing import Any

from megac.errors import InputError, UnsupportedModelError
from megac.ir import block
from megac.ir.graph import Codes, Format
from megac.models.load.patterns import Patterns

_CODES: dict[tuple[str, int], Codes] = {("int", 8): "int8", ("int", 4): "int4", ("float", 8): "fp8"}
_FILES = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
_MOST_GROUPS = 4096


@dataclass(frozen=True)
class Scheme:
    format: Format
    packed: bool  # into int32 words
    rows: int  # that share a scale in the checkpoint; 0 for all
    columns: int


def check_settings(settings: Any, name: str) -> None:
    def refuse(what: str) -> UnsupportedModelError:
        return UnsupportedModelError(
            f"{name} is quantised with {what}. megac loads compressed-tensors' W8A16, W4A16 and FP8 weights, "
            "and quantises an unquantised model itself with `quantize`."
        )

    if not isinstance(settings, dict):
        method = getattr(settings, "quant_method", type(settings).__name__)
        raise refuse(f"{getattr(method, 'value', method)}, and loaded by transformers (pass its hub id or folder)")
    if (method := settings.get("quant_method", "bitsandbytes")) != "compressed-tensors":
        raise refuse(str(method))
    try:
        sparse = (settings.get("sparsity_config") or {}).get("format", "dense") != "dense"
        for what, present in (
            ("a KV cache scheme", settings.get("kv_cache_scheme")),
            ("sparsity", sparse),
            ("transforms", settings.get("transform_config")),
        ):
            if present:
                raise refuse(f"compressed-tensors and {what}")
        if len(_groups(settings)) > _MOST_GROUPS:
            raise refuse(f"more than {_MOST_GROUPS} config groups")
        for group in _groups(settings):
            if isinstance(found := _scheme(settings, group), str):
                raise refuse(f"compressed-tensors' {found}")
        Targets(settings, name).scheme_for([""], "")
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"The quantization_config of {name} is damaged ({type(error).__name__}: {error}).") from None


def _groups(settings: dict[str, Any]) -> list[dict[str, Any]]:
    return list((settings.get("config_groups") or {}).values())


def _scheme(settings: dict[str, Any], group: dict[str, Any]) -> Scheme | str:
    """Or else the name of what megac lacks."""
    weights, file = group["weights"], group.get("format") or settings["format"]
    if not weights:
        return "activations alone"
    codes, strategy = _CODES.get((weights.get("type", "int"), weights["num_bits"])), weights["strategy"]
    inputs = group.get("input_activations") or group.get("output_activations")
    if file not in _FILES:
        return f"format {file}"
    if not codes or (inputs and codes != "fp8"):
        return f"W{weights['num_bits']}A{inputs['num_bits'] if inputs else 16} ({weights.get('type', 'int')})"
    if weights.get("actorder") in ("group", "dynamic", True):
        return "activation order by group"
    blocks = {
        "tensor": (0, 0),
        "channel": (1, 0),
        "group": (1, weights.get("group_size")),
        "block": weights.get("block_structure"),
    }
    rows, columns = blocks.get(strategy) or (-1, 0)
    if rows < 0 or columns < 0 or columns % min(block.GROUPS[1:]):
        return f"strategy {strategy}" + f" of {columns} columns" * bool(columns)
    format = Format(
        codes, columns and gcd(columns, block.STRIP_BYTES), codes != "fp8" and not weights.get("symmetric", True)
    )
    return Scheme(format, file == "pack-quantized", rows, columns)


class Targets:
    """Which scheme the settings give to each module."""

    def __init__(self, settings: dict[str, Any], name: str) -> None:
        self._patterns = Patterns(f"the quantization_config of {name}")
        self._ignored = _split(settings.get("ignore") or [])
        self._groups = [(_split(group["targets"]), _scheme(settings, group)) for group in _groups(settings)]

    def scheme_for(self, paths: list[str], kind: str) -> Scheme | None:
        """For a module with one of these paths. A name comes before a pattern, and that before a class."""

        def rank(names: set[str], patterns: list[str]) -> int:
            if not names.isdisjoint(paths):
                return 3
            return 2 if any(self._patterns.matches(p, path) for p in patterns for path in paths) else kind in names

        ranked = [(rank(*targets), scheme) for targets, scheme in self._groups]
        best, found = max(ranked, key=lambda pair: pair[0], default=(0, None))
        return found if not rank(*self._ignored) and best and isinstance(found, Scheme) else None


def _split(targets: list[str]) -> tuple[set[str], list[str]]:
    """The names, and the patterns."""
    if isinstance(targets, str):
        raise TypeError(f"{targets!r:.80} must be in a list")
    return set(targets), [target[3:] for target in targets if target.startswith("re:")]
