"""Find a model on the hub or in a folder, and load it with weights, without, or with random ones."""

import copy
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from huggingface_hub import errors as hub
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from megac.errors import InputError, MegacError, UnsupportedModelError
from megac.models import schemes
from megac.models.source import Name, Source, source_of

_SIZES = dict.fromkeys(("vocab_size", "hidden_size", "intermediate_size"), 1 << 22) | {"num_hidden_layers": 1024}
_LOADING = threading.RLock()  # transformers sets torch's default dtype and device while it builds a model


def load_config(name: Name) -> PreTrainedConfig:
    source = source_of(name)
    if os.path.isfile(source.name):
        raise InputError(f"{name} is a file. Give the model's folder, or its hub id.")
    with loading(name, "config"):
        if source.file("adapter_config.json"):  # without peft, transformers would ignore it
            raise _unmerged(f"{name}, with its adapter_config.json,")
    if os.path.isdir(source.name) and not source.file("config.json"):
        raise InputError(f"The folder {name} has no config.json, so it is not a HuggingFace model.")
    with loading(name, "config"):
        config = AutoConfig.from_pretrained(source.name, trust_remote_code=False, **source.options)
    older = vars(config).pop("compression_config", None)  # compressed-tensors' first name, which transformers ignores
    if isinstance(older, dict) and not getattr(config, "quantization_config", None):
        config.quantization_config = {"quant_method": "compressed-tensors"} | older
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise _not_causal(f"{name} ({config.model_type})")
    _check_config(config, MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], str(name))
    return config


def check_causal(model: object) -> None:
    if not isinstance(model, PreTrainedModel) and hasattr(model, "peft_config"):
        raise _unmerged(type(model).__name__)
    if not isinstance(model, PreTrainedModel):
        raise InputError(f"Expected a hub id, a folder or a transformers model, and got {type(model).__name__}.")
    if not model.can_generate():
        raise _not_causal(type(model).__name__)
    _check_config(model.config, type(model), type(model).__name__)


def load_shell(config: PreTrainedConfig, dtype: torch.dtype | None) -> PreTrainedModel:
    """The model with real buffers and no weights: all that tracing needs."""
    thread = threading.get_ident()

    def to_meta(_: torch.nn.Module, __: str, parameter: torch.nn.Parameter) -> torch.nn.Parameter | None:
        if threading.get_ident() != thread or parameter.is_meta:
            return None
        return torch.nn.Parameter(parameter.to("meta"), requires_grad=False)

    with _LOADING, register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        return _from_config(config, dtype)


def load_random(config: PreTrainedConfig, dtype: torch.dtype | None, device: torch.device) -> PreTrainedModel:
    """The model's shape with seeded random weights, made on the device."""
    if getattr(config, "quantization_config", None):
        raise InputError(f"{config.name_or_path} is quantised. For random weights, give the original and --quantize.")
    with torch.random.fork_rng([device] if device.type == "cuda" else []), device:
        torch.manual_seed(0)
        return _from_config(config, dtype)


def load_pretrained(name: Name, dtype: torch.dtype | None) -> PreTrainedModel:
    source = source_of(name)
    with loading(name, "weights"):
        model, report = AutoModelForCausalLM.from_pretrained(
            source.name, dtype=dtype or "auto", trust_remote_code=False, output_loading_info=True, **source.options
        )
    if report["missing_keys"]:
        raise InputError(f"The checkpoint {name} lacks the weight {min(report['missing_keys'])}.")
    return model.eval()


def load_tokenizer(name: Name) -> PreTrainedTokenizerBase:
    source = source_of(name)
    with loading(name, "tokenizer"):
        tokenizer = AutoTokenizer.from_pretrained(source.name, trust_remote_code=False, **source.options)
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # transformers makes an empty one where there are no files
        raise InputError(f"{name} has no tokenizer files.")
    return tokenizer


def _from_config(config: PreTrainedConfig, dtype: torch.dtype | None) -> PreTrainedModel:
    with loading(config.name_or_path or config.model_type, "architecture"):
        config = copy.deepcopy(config)
        vars(config).pop("quantization_config", None)
        model = AutoModelForCausalLM.from_config(config, dtype=dtype or config.dtype or torch.float32)
    return model.eval().requires_grad_(False)


def _check_config(config: PreTrainedConfig, kind: type, name: str) -> None:
    encoder = getattr(config, "is_decoder", True) is False and hasattr(config, "type_vocab_size")
    saved_as = getattr(config, "architectures", None) or [kind.__name__]
    generates = any(a == kind.__name__ or a.endswith(("CausalLM", "LMHeadModel", "Generation")) for a in saved_as)
    if getattr(config, "is_encoder_decoder", False) or encoder or not generates:
        raise _not_causal(f"{name} ({saved_as[0]})")
    for field, most in _SIZES.items():
        size = getattr(config, field, None)
        if isinstance(size, int) and not 1 <= size <= most:
            raise InputError(f"{name} has {field}={size} in its config, outside 1 to {most}.")
    if settings := getattr(config, "quantization_config", None):
        schemes.check_settings(settings, name)


def _unmerged(name: str) -> InputError:
    return InputError(
        f"{name} is an unmerged adapter. Load it with peft, and compile `model.merge_and_unload()`. "
        "One that cannot be merged, such as prompt tuning, runs only in transformers."
    )


def _not_causal(name: str) -> UnsupportedModelError:
    return UnsupportedModelError(f"{name} is not a causal language model. megac compiles decoder-only models.")


@contextmanager
def loading(name: Name, part: str) -> Iterator[None]:
    try:
        with _LOADING:
            yield
    except (MegacError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise InputError(_explain(source_of(name), part, error)) from error


def _explain(source: Source, part: str, error: BaseException) -> str:
    name = source.name
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, hub.GatedRepoError):
            return f"{name} is gated. Ask for access at https://huggingface.co/{name}, then run `hf auth login`."
        if isinstance(cause, hub.RepositoryNotFoundError | hub.HFValidationError):
            return (
                f"{name} is neither a folder nor a model on the hub. "
                "Check the name, and run `hf auth login` if the model is private."
            )
        if isinstance(cause, hub.RevisionNotFoundError):
            return f"{name} has no revision {source.revision}. Give one of its branches, tags or commits."
        if isinstance(cause, hub.LocalEntryNotFoundError):
            return f"{source} is not a folder and is not downloaded, and the hub cannot be reached or refused it."
        cause = cause.__cause__ or cause.__context__
    text = " ".join(str(error).split())
    return f"Cannot load the {part} of {source}: {type(error).__name__}: {text:.400}"
