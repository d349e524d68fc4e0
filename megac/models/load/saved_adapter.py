"""A saved peft adapter: find its base model, and put it into that model's modules."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils import ADAPTER_CONFIG_NAME, ADAPTER_SAFE_WEIGHTS_NAME, ADAPTER_WEIGHTS_NAME, CONFIG_NAME

from megac.errors import InputError, UnsupportedModelError
from megac.models.load.configs import read_settings
from megac.models.load.failures import loading
from megac.models.load.layout import check_shape, warn_unused
from megac.models.load.patterns import Patterns
from megac.models.load.shards import WEIGHT_FILES, read_shard
from megac.models.load.source import Source


@dataclass(frozen=True)
class Adapter:
    source: Source
    base: Source
    settings: dict[str, Any]

    def add_to(self, shell: PreTrainedModel) -> None:
        """Adds the modules, and fetches no weights."""
        with loading(self.source, "adapter"):
            config = self._config(shell)
            if isinstance(getattr(config, "init_lora_weights", None), str):  # Those methods read the base's weights.
                config.init_lora_weights = True
            shell.add_adapter(config)
        # A buffer that peft copies from a weight has no values here, and a trace needs some.
        for module in shell.modules():
            for name, buffer in module.named_buffers(recurse=False):
                if buffer.is_meta:
                    setattr(module, name, torch.zeros_like(buffer, device="cpu"))
        shell.eval().requires_grad_(False)

    def load_into(self, model: PreTrainedModel) -> None:
        with loading(self.source, "adapter"):
            path = self.source.file(ADAPTER_SAFE_WEIGHTS_NAME) or self.source.file(ADAPTER_WEIGHTS_NAME)
            if path is None:
                self.source.check_reachable(ADAPTER_SAFE_WEIGHTS_NAME)
                raise InputError(f"The adapter {self.source} has no {ADAPTER_SAFE_WEIGHTS_NAME}. Save it again.")
            tensors = {_name_in(model, key): tensor for key, tensor in read_shard(path).items()}
            report = model.load_adapter(
                peft_config=self._config(model), adapter_state_dict=dict(tensors), ignore_mismatched_sizes=True
            )
            _load_the_rest(model, tensors, report)
        for key, found, wanted in sorted(report.mismatched_keys):
            check_shape(key, found, wanted)
        if report.missing_keys:
            raise InputError(
                f"The adapter {self.source} lacks the weight {min(report.missing_keys)}. "
                f"Check that it was trained on {self.base}."
            )
        warn_unused(self.source, sorted(report.unexpected_keys))
        model.eval()

    def _config(self, model: PreTrainedModel) -> Any:
        try:
            import peft
        except ImportError:
            raise InputError(f"{self.source} is an adapter, which needs peft. Run `pip install peft`.") from None
        config = peft.PeftConfig.from_peft_type(**self.settings | self._spelled_out(model))
        if config.is_prompt_learning or config.is_adaption_prompt:
            raise UnsupportedModelError(
                f"{self.source} is a {self.settings['peft_type']} adapter, which lives in peft's wrapper and not in "
                "the model's modules. Load it with `peft.PeftModel.from_pretrained`, and run it there."
            )
        return config

    def _spelled_out(self, model: PreTrainedModel) -> dict[str, Any]:
        """peft matches patterns with no limit on the time, so it gets ones that only list the matching modules."""
        given = {key: self.settings.get(key) for key in ("target_modules", "exclude_modules")}
        given = {key: value for key, value in given.items() if isinstance(value, str) and value != "all-linear"}
        by_module = {key: self.settings[key] for key in ("rank_pattern", "alpha_pattern") if self.settings.get(key)}
        if not given and not by_module:
            return {}
        # peft also tries parameters' names, and fused experts under the names that transformers saves them with.
        shapes = {key: torch.empty(parameter.shape, device="meta") for key, parameter in model.named_parameters()}
        stacks = {key: tensor[:1] for key, tensor in shapes.items() if tensor.dim() == 3}
        leaves = {key.split(".")[-2] for key in revert_weight_conversion(model, stacks)}
        experts = {f"{key.rpartition('.')[0]}.{leaf}" for key in stacks for leaf in leaves}
        names = sorted({name for name, _ in model.named_modules()} | shapes.keys() | experts)
        patterns = Patterns(f"the {ADAPTER_CONFIG_NAME} of {self.source}")
        found = {key: [n for n in names if patterns.matches(str(given[key]), n, whole=True)] for key in given}
        if found.get("target_modules") == []:
            raise InputError(
                f"The target_modules of {self.source} match no module of {self.base}. Check that it is the right base."
            )
        spelled: dict[str, Any] = {key: "|".join(map(re.escape, matched)) for key, matched in found.items()}

        def plain(pattern: str) -> str:
            """peft matches these against the end of a name. One with no repeats or branches is quick as it is."""
            if not set(pattern) & set("*+?{|"):
                return pattern
            matched = [name for name in names if patterns.matches(rf"(.*\.)?({pattern})", name, whole=True)]
            return "^(" + "|".join(map(re.escape, matched)) + ")"

        return spelled | {key: _first_wins(plain, held) for key, held in by_module.items()}


def _name_in(model: PreTrainedModel, key: str) -> str:
    """An adapter for a model that sees may have been trained on its text model alone."""
    key = key.removeprefix("base_model.model.")
    inner, _, rest = key.partition(".")
    wrapper, first = getattr(model, inner, None), rest.partition(".")[0]
    moved = hasattr(getattr(wrapper, "language_model", None), first) and not hasattr(wrapper, first)
    return f"{inner}.language_model.{rest}" if moved else key


def _first_wins(rename: Callable[[str], str], held: dict[str, Any]) -> dict[str, Any]:
    renamed: dict[str, Any] = {}
    for key, value in held.items():
        renamed.setdefault(rename(key), value)
    return renamed


def _load_the_rest(model: PreTrainedModel, tensors: dict[str, torch.Tensor], report: Any) -> None:
    """`load_adapter` may miss DoRA's magnitudes, trained tokens and whole modules, which peft saves by other names."""
    for name in sorted(report.missing_keys):
        key = re.sub(r"\.modules_to_save\.default(?=\.)|(?<=_vector)\.default\.weight$|\.default$", "", name)
        if key in tensors:
            own = model.state_dict(keep_vars=True)[name]
            check_shape(key, tensors[key].shape, own.shape)
            own.data.copy_(tensors[key])
            report.missing_keys.discard(name)
            report.unexpected_keys -= {key, f"{key}.default", name.removesuffix(".weight")}


def find_adapter(source: Source) -> Adapter | None:
    if os.path.isfile(source.name) or (settings := read_settings(source, ADAPTER_CONFIG_NAME)) is None:
        return None
    file = f"The {ADAPTER_CONFIG_NAME} of {source}"
    if not isinstance(settings.get("peft_type"), str):
        raise InputError(f"{file} has no peft_type. Save the adapter again with peft.")
    with loading(source, "config"):
        if source.file(CONFIG_NAME) and any(map(source.has, WEIGHT_FILES)):
            return Adapter(source, source, settings)
    name = settings.get("base_model_name_or_path")
    if not name or not isinstance(name, str):
        raise InputError(f"{file} names no base model. Set its base_model_name_or_path to a hub id or a folder.")
    # The revision and the subfolder are the adapter's. peft records the base's revision in the settings.
    base = replace(source, name=name, revision=settings.get("revision"), subfolder="")
    try:
        further = read_settings(base, ADAPTER_CONFIG_NAME)
    except InputError as error:
        raise InputError(f"{file} names the base model {name}. {error}") from error
    if further is not None:
        raise InputError(f"{file} names the base model {name}, which is an adapter too. Merge that one first.")
    return Adapter(source, base, settings)
