"""Find a model on the hub or in a folder, and load it with weights, without, or with random ones."""

import copy
import threading

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from megac.errors import InputError
from megac.models.load.configs import (
    check_config,
    has_vision,
    known_names,
    not_causal,
    read_config,
    read_generation_config,
)
from megac.models.load.failures import LOADING, loading
from megac.models.load.methods import method_of
from megac.models.load.plain import plain_model
from megac.models.load.random_codes import random_model
from megac.models.load.saved_adapter import Adapter, find_adapter
from megac.models.load.source import Name, Source, source_of
from megac.models.load.tokenizer import has_tokenizer, read_tokenizer
from megac.quantise.coded import Coded

_BESIDE = "_megac_beside"  # A config's attribute for what lay beside it, which `load_random` needs. No model keeps it.


def find(name: Name) -> tuple[Source, Adapter | None]:
    """Where the config and the weights are, and the adapter that goes on top of them."""
    source = source_of(name)
    adapter = find_adapter(source)
    return adapter.base if adapter else source, adapter


def load_config(name: Name) -> PreTrainedConfig:
    """An adapter's config is that of its base model."""
    base, adapter = find(name)
    config, generation = read_config(base), read_generation_config(base)
    setattr(config, _BESIDE, {"adapter": adapter and str(adapter.source), "generation": generation.to_diff_dict()})
    return config


def check_causal(model: object) -> None:
    if not isinstance(model, PreTrainedModel):
        raise InputError(f"Expected a hub id, a folder or a transformers model, and got {type(model).__name__}.")
    if not model.can_generate():
        raise not_causal(type(model).__name__)
    check_config(model.config, type(model), type(model).__name__)


def load_shell(config: PreTrainedConfig, dtype: torch.dtype | None) -> PreTrainedModel:
    """The model with real buffers and no weights: all that tracing needs."""
    thread = threading.get_ident()

    def to_meta(_: torch.nn.Module, __: str, parameter: torch.nn.Parameter) -> torch.nn.Parameter | None:
        if threading.get_ident() != thread or parameter.is_meta:
            return None
        return torch.nn.Parameter(parameter.to("meta"), requires_grad=False)

    with LOADING, register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        return _from_config(config, dtype)


def load_random(config: PreTrainedConfig, dtype: torch.dtype | None, device: torch.device) -> PreTrainedModel:
    """The model's shape with seeded random weights, made on the device. A quantised config gets random codes."""
    beside = getattr(config, _BESIDE, {})
    if adapter := beside.get("adapter"):
        raise InputError(f"{adapter} is an adapter. For random weights, give its base model, {config.name_or_path}.")
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(0)
        if settings := getattr(config, "quantization_config", None):
            method = method_of(settings, config.name_or_path)
            model = with_experts_by_rows(random_model(load_shell(config, dtype), method, device))
        else:
            with device:
                model = _from_config(config, dtype)
    _temper_attention(model)
    if beside:
        model.generation_config = GenerationConfig.from_dict(beside["generation"])
    return model


@torch.no_grad()
def _temper_attention(model: PreTrainedModel) -> None:
    """Attention with no scale leaves that to its norms' weights. Left at 1, they make each softmax so sharp that
    rounding decides the logits: even transformers' own fp32 kernels then disagree, and nothing can be verified."""
    for module in model.modules():
        norm = getattr(getattr(module, "q_norm", None), "weight", None)
        if norm is not None and getattr(module, "scaling", None) == 1:
            norm.mul_(len(norm) ** -0.5)


def load_pretrained(name: Name, dtype: torch.dtype | None) -> PreTrainedModel:
    """An unquantised model with its adapter, if it has one, mapped from its files on the CPU."""
    base, adapter = find(name)
    config, generation = read_config(base), read_generation_config(base)
    if getattr(config, "quantization_config", None):
        raise InputError(f"{base} is quantised. Give the unquantised original.")
    model = load_weights(base, config, dtype)
    model.generation_config = generation
    if adapter:
        adapter.load_into(model)
    return model


def load_weights(source: Source, config: PreTrainedConfig, dtype: torch.dtype | None) -> PreTrainedModel:
    with loading(source, "weights"):
        return plain_model(load_shell(config, dtype), config, source, dtype)


def load_tokenizer(name: Name) -> PreTrainedTokenizerBase:
    base, adapter = find(name)
    return read_tokenizer(adapter.source if adapter and has_tokenizer(adapter.source) else base, base)


def _from_config(config: PreTrainedConfig, dtype: torch.dtype | None) -> PreTrainedModel:
    with loading(config.name_or_path or config.model_type, "architecture"):
        config = copy.deepcopy(config)
        settings = vars(config).pop("quantization_config", None)
        usual = method_of(settings, config.name_or_path).dtype if settings else torch.float32
        vars(config).pop(_BESIDE, None)
        auto = AutoModelForImageTextToText if has_vision(config) else AutoModelForCausalLM
        with known_names(config):
            model = auto.from_config(config, dtype=dtype or config.dtype or config.get_text_config().dtype or usual)
    return with_experts_by_rows(model.eval().requires_grad_(False))


def with_experts_by_rows(model: PreTrainedModel) -> PreTrainedModel:
    """Experts of [in, out] become transposed views of [out, in], which the kernel reads with no second copy."""
    for module in (module for module in model.modules() if getattr(module, "is_transposed", False)):
        for parameter in (parameter for parameter in module.parameters(recurse=False) if parameter.dim() == 3):
            if not isinstance(parameter, Coded):
                parameter.data = parameter.data.mT.contiguous().mT
    return model
