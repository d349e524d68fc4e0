"""Read and check a checkpoint's config and generation config."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    GenerationConfig,
    PreTrainedConfig,
)
from transformers.configuration_utils import get_configuration_file
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME

from megac.errors import InputError, UnsupportedModelError
from megac.models.load import limits
from megac.models.load.failures import loading
from megac.models.load.files import read_json, staged
from megac.models.load.methods import method_of
from megac.models.load.source import Source

_SIZES = dict.fromkeys(("vocab_size", "hidden_size", "intermediate_size"), 1 << 22) | {"num_hidden_layers": 1024}
_NUMBERS_WITH_NO_DEFAULT = ("max_new_tokens", "min_new_tokens", "max_time", "min_p", "top_h", "guidance_scale")
_OR_DELETE = "Correct it, or delete the file."


def read_settings(source: Source, file: str, way_out: str = "Correct it.") -> dict[str, Any] | None:
    """The content of one of the config files, within the limits; or None if there is no such file."""
    with loading(source, "config"):
        if not (path := source.file(file)):
            return None
        data = read_json(path, way_out=way_out)
    if file == CONFIG_NAME and (versions := data.pop("configuration_files", None)):
        with loading(source, "config"):
            if (newer := get_configuration_file(versions)) != file:
                return read_settings(source, newer)
    limits.check_numbers(data, path)
    return data


def read_config(source: Source) -> PreTrainedConfig:
    if os.path.isfile(source.name):
        raise InputError(f"{source.name} is a file. Give the model's folder, or its hub id.")
    data = read_settings(source, CONFIG_NAME)
    with loading(source, "config"):
        if data is None:
            source.check_reachable(CONFIG_NAME)
            raise InputError(f"{source} has no config.json, so it is not a HuggingFace model.")
        with staged({CONFIG_NAME: data}) as folder:
            try:
                config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
            except ValueError as error:
                raise ValueError(str(error).replace(str(folder), str(source))) from None
        config.name_or_path = source.name
        nested = vars(config.get_text_config(decoder=True)).pop("quantization_config", None)
    older = vars(config).pop("compression_config", None)  # compressed-tensors' first name, which transformers ignores
    older = {"quant_method": "compressed-tensors"} | older if isinstance(older, dict) else None
    if settings := getattr(config, "quantization_config", None) or nested or older:
        if isinstance(settings, dict) and str(settings.get("quant_method")).lower() == "gptq":
            settings = _with_gptq_file(settings, source)
        config.quantization_config = settings
    kinds = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING if has_vision(config) else MODEL_FOR_CAUSAL_LM_MAPPING
    if type(config) not in kinds:
        raise not_causal(f"{source} ({config.model_type})")
    check_config(config, kinds[type(config)], str(source))
    return config


def _with_gptq_file(settings: dict[str, Any], source: Source) -> dict[str, Any]:
    """GPTQ's tools keep their settings in a file of their own, and config.json may have only some of them.

    The shapes of the tensors check most settings. Nothing checks the format, which moves every zero point by one.
    """
    own = read_settings(source, "quantize_config.json") or {}
    merged = own | {key: value for key, value in settings.items() if value is not None}
    for key in ("checkpoint_format", "format"):
        if own.get(key) and str(own[key]).lower() != str(merged[key]).lower():
            raise InputError(
                f"{source} has {key}={merged[key]!r:.40} in config.json and {own[key]!r:.40} in quantize_config.json, "
                "so its zero points are in doubt. Make both that of the tensors."
            )
    return merged


def has_vision(config: PreTrainedConfig) -> bool:
    """Such a model is loaded with its vision tower, so that it can take images."""
    return "vision_config" in config.sub_configs and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def read_generation_config(source: Source) -> GenerationConfig:
    """As in transformers, a model without the file has its settings in its config."""
    file, data = GENERATION_CONFIG_NAME, read_settings(source, GENERATION_CONFIG_NAME, _OR_DELETE)
    if data is None:
        file, data = CONFIG_NAME, read_settings(source, CONFIG_NAME) or {}
    with loading(source, file), staged({GENERATION_CONFIG_NAME: data}) as folder:
        _check_unquoted(data, f"The {file} of {source}")
        return GenerationConfig.from_pretrained(folder, **{"_from_model_config": True} if file == CONFIG_NAME else {})


def _check_unquoted(data: dict[str, Any], file: str) -> None:
    """transformers lets a string in. It then fails in mid-call, or passes: "false" counts as true."""
    defaults = GenerationConfig._get_default_generation_params()
    for key, value in data.items():
        numeric = isinstance(defaults.get(key), int | float) and (key, value) != ("early_stopping", "never")
        numeric, tokens = (
            numeric or key in _NUMBERS_WITH_NO_DEFAULT,
            key.endswith("os_token_id") or key == "pad_token_id",
        )
        if tokens and value == []:
            raise InputError(f"{file} has {key}=[]. Give at least one id, or null for none.")
        for each in value if tokens and isinstance(value, list) else [value]:
            if (numeric or tokens) and (not isinstance(each, int | float | None) or each != each):
                wanted = "true or false" if isinstance(defaults.get(key), bool) else "a number"
                raise InputError(f"{file} has {key}={each!r:.40}. Make it {wanted}, without quotes.")


def check_config(config: PreTrainedConfig, kind: type, name: str) -> None:
    encoder = getattr(config, "is_decoder", True) is False and hasattr(config, "type_vocab_size")
    saved_as = getattr(config, "architectures", None) or [kind.__name__]
    generates = any(a == kind.__name__ or a.endswith(("CausalLM", "LMHeadModel", "Generation")) for a in saved_as)
    if getattr(config, "is_encoder_decoder", False) or encoder or not generates:
        raise not_causal(f"{name} ({saved_as[0]})")
    check_sizes({field: getattr(config.get_text_config(decoder=True), field, None) for field in _SIZES}, name)
    if settings := getattr(config, "quantization_config", None):
        method_of(settings, name)


@contextmanager
def known_names(config: PreTrainedConfig) -> Iterator[None]:
    """transformers looks up an activation or a kind of RoPE by its name, and raises a bare KeyError."""
    try:
        yield
    except KeyError as error:
        text = config.get_text_config(decoder=True)
        settings = vars(text) | (getattr(text, "rope_parameters", None) or {})
        if not (field := next((field for field, value in settings.items() if (value,) == error.args), None)):
            raise
        raise InputError(
            f"{config.name_or_path or config.model_type} has {field}={error.args[0]!r:.40} in its config, which "
            "transformers does not know. Check its spelling, or upgrade transformers."
        ) from None


def check_sizes(config: dict[str, Any], name: str) -> None:
    for field, most in _SIZES.items():
        if isinstance(size := config.get(field), int) and not 1 <= size <= most:
            raise InputError(f"{name} has {field}={size} in its config, outside 1 to {most}.")


def not_causal(name: str) -> UnsupportedModelError:
    return UnsupportedModelError(f"{name} is not a causal language model. megac compiles decoder-only models.")
