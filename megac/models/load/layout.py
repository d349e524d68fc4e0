"""Which of a checkpoint's tensors make up each of a model's, by transformers' conversion mapping; and what is left."""

import copy
import re
import warnings
from collections.abc import Iterable, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers import core_model_loading as core
from transformers.conversion_mapping import get_model_conversion_mapping

from megac.errors import InputError

# The last word of the names that compressed-tensors, FP8, GPTQ, AWQ, MXFP4 and bitsandbytes give their tensors.
_QUANTISATION = re.compile(
    r"(?<!logit_)(?<!layer_)scale|zero_?point|zeros$|g_idx|packed|qweight|_blocks$|^SCB$|absmax|quant_(map|state)"
)


class Layout:
    def __init__(self, model: PreTrainedModel, keys: Iterable[str], name: object) -> None:
        self.model, self.name, self.wanted = model, name, model.state_dict()
        transforms = get_model_conversion_mapping(model)
        self._renamings = [each for each in transforms if isinstance(each, core.WeightRenaming)]
        self._converters = [each for each in transforms if isinstance(each, core.WeightConverter)]
        self._by_pattern = {pattern: each for each in self._converters for pattern in each.source_patterns}
        self.whole: dict[str, str] = {}  # the key of each tensor that is stored as the model holds it
        self.converted: dict[str, list[str]] = {}  # the keys of each one that only transformers can put together
        self.unknown: list[str] = []
        self._experts: dict[str, tuple[list[str], dict[tuple[int, str], str]]] = {}
        for key in sorted(keys, key=core.dot_natural_key):  # Some renamings depend on this order.
            target, pattern = self._target(key)
            if target not in self.wanted:
                self.unknown.append(key)
            elif pattern is None:
                self.whole[target] = key if key == target else self.whole.get(target, key)
            elif _stacks(converter := self._by_pattern[pattern]) and (numbers := re.findall(r"\.(\d+)(?=\.)", key)):
                _, found = self._experts.setdefault(target, (converter.source_patterns, {}))
                found.setdefault((int(numbers[-1]), pattern), key)
            else:
                self.converted.setdefault(target, []).append(key)

    def _target(self, key: str) -> tuple[str, str | None]:
        prefix = self.model.base_model_prefix
        target, pattern = core.rename_source_key(key, self._renamings, self._converters, prefix, self.wanted)
        return (key, None) if target not in self.wanted and key in self.wanted else (target, pattern)

    def renamed(self, key: str) -> str:
        """The key in the model's spelling, with experts still apart."""
        return core.rename_source_key(key, self._renamings, [])[0]

    def holds(self, target: str) -> bool:
        return target in self.whole or target in self._experts

    def keys(self, target: str, experts: int | None = None) -> list[list[str]]:
        """For each expert that is stored apart, or for the one tensor: the keys whose rows make it up."""
        if target in self.whole:
            return [[self.whole[target]]]
        if target not in self._experts:
            raise self.lacks(target)
        patterns, found = self._experts[target]
        numbers = range(experts or len(self.wanted[target]))
        for expert, pattern in ((e, p) for e in numbers for p in patterns if (e, p) not in found):
            raise self.lacks(f"{expert}{pattern.rpartition('*')[2]} of {target.rpartition('.')[0]}")
        return [[found[expert, pattern] for pattern in patterns] for expert in numbers]

    def shape(self, target: str) -> tuple[int, ...]:
        """That of each tensor among `keys(target)`."""
        shape = tuple(self.wanted[target].shape)
        return shape if target in self.whole else (shape[1] // len(self._experts[target][0]), *shape[2:])

    def lacks(self, key: str) -> InputError:
        return lacks(self.name, key)

    def keep_transposed(self, tensors: Mapping[str, torch.Tensor]) -> set[str]:
        """Counts as whole the experts that transformers at most transposes, and returns those that it does."""
        flipped = set()
        for target, (key, *more) in list(self.converted.items()):
            step, *others = self._converter(key).operations
            if isinstance(step, core.Transpose) and {step.dim0, step.dim1} == {1, 2} and not more + others:
                self.whole[target] = self.converted.pop(target)[0]
                fits = key in tensors and tensors[key].shape == self.wanted[target].shape
                flipped |= set() if step.check_dims and fits else {target}
        return flipped

    def convert(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """The model's tensors that only transformers can put together."""
        made: dict[str, Any] = {}
        for target, keys in self.converted.items():
            converter = copy.deepcopy(self._converter(keys[0]))
            for key in keys:
                converter.add_tensor(target, key, self._target(key)[1], tensors[key])
            made |= converter.convert(target, model=self.model, config=self.model.config)
        return {name: tensor[0] if isinstance(tensor, list) else tensor for name, tensor in made.items()}

    def _converter(self, key: str) -> Any:
        return self._by_pattern[str(self._target(key)[1])]

    def check_weight(self, key: str, tensor: torch.Tensor, target: str) -> None:
        """The tensor is about to be cast to the target's dtype."""
        if self.wanted[target].is_floating_point() and (tensor.itemsize == 1 or not tensor.is_floating_point()):
            raise self._unannounced(f"{key} as {str(tensor.dtype).removeprefix('torch.')} codes")
        if self.holds(target):
            check_shape(key, tensor.shape, self.shape(target))

    def check_conversions(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Compares the converted tensors with those that transformers would save."""
        saved = core.revert_weight_conversion(self.model, self.wanted)
        shapes = {self._target(key): tensor.shape for key, tensor in saved.items()}
        for key in (key for keys in self.converted.values() for key in keys):
            check_shape(key, tensors[key].shape, shapes.get(self._target(key), tensors[key].shape))

    def needed(self, targets: Iterable[str]) -> set[str]:
        """Those that transformers does not let a checkpoint leave out."""
        return self._adjusted(set(targets), set()).missing_keys

    def _adjusted(self, missing: set[str], unexpected: set[str]) -> SimpleNamespace:
        report = SimpleNamespace(missing_keys=missing, unexpected_keys=unexpected)
        self.model._adjust_missing_and_unexpected_keys(report)
        return report

    def check_scales(self, unused: Iterable[str]) -> list[str]:
        """Refuses an unused tensor of a quantisation, and returns the others that transformers would not ignore."""
        targets = {key: self._target(key)[0] for key in unused}
        reported = self._adjusted(set(), set(targets.values())).unexpected_keys
        keys = sorted(key for key in targets if targets[key] in reported)
        used = *self.wanted, *(key for _, found in self._experts.values() for key in found.values())
        for key in keys:
            # A "scale" of a part that the model lacks, such as a value head, is just another unused tensor.
            (path, _, word), own = key.rpartition("."), targets[key].rpartition(".")[0]
            if _QUANTISATION.search(word) and (
                word.startswith("weight_") or any(f"{name}.".startswith((f"{path}.", f"{own}.")) for name in used)
            ):
                raise self._unannounced(key)
        return keys

    def _unannounced(self, what: str) -> InputError:
        return InputError(
            f"The checkpoint {self.name} holds {what}, which no quantization_config in its config.json accounts for. "
            "Its weights would be wrong. Restore or correct that entry, or start from the unquantised model."
        )


def _stacks(converter: core.WeightConverter) -> bool:
    """Whether it stacks the experts, and joins each one's matrices by rows."""
    steps = [(type(step), getattr(step, "dim", None)) for step in converter.operations]
    return steps in ([(core.MergeModulelist, 0)], [(core.MergeModulelist, 0), (core.Concatenate, 1)])


def lacks(name: object, key: str) -> InputError:
    return InputError(f"The checkpoint {name} lacks the weight {key}. Check that the config is its own.")


def check_shape(key: str, found: Iterable[int], wanted: Iterable[int]) -> None:
    if (found := tuple(found)) != (wanted := tuple(wanted)):
        raise InputError(
            f"The checkpoint's {key} is {found}, and its config says {wanted}. Check that the config is its own."
        )


def warn_unused(name: object, keys: list[str]) -> None:
    if keys:
        listed = ", ".join(keys[:3]) + f" and {len(keys) - 3} more" * (len(keys) > 3)
        message = f"The model does not use {listed}, which {name} holds. Check that the config is the checkpoint's own."
        warnings.warn(message, stacklevel=2)
