"""Prepare a call from what transformers made of the same settings before.

Most of transformers' preparation depends on the settings alone: it merges and validates the configs, inspects
signatures, and makes tensors of the special tokens. Other parts serve only its own loop: the cache and the position
ids. Once a call has come through all that, a later one with the same settings runs only the steps that depend on the
prompt, and those are still transformers' own. Anything unusual has no shortcut.
"""

import inspect
import marshal
import threading
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from transformers import GenerationConfig, GenerationMixin, LogitsProcessorList, StoppingCriteriaList

from megac.generation import media
from megac.generation.call import Call
from megac.models.live.patches import is_stock
from megac.models.live.values import home, is_plain_data

SERVED_MODES = ("greedy_search", "sample", "assisted_generation")
# Ways to draft that only transformers has, and the values at which they are off.
OTHER_DRAFTS = {
    "assistant_early_exit": None,
    "use_mtp": False,
    "speculation_type": None,
    "assistant_ensemble_weight": None,
}

_MOST_KEPT = 64

# Arguments that are no settings: each call brings its own.
_PER_CALL = {"inputs", "input_ids", "attention_mask", "streamer", "tokenizer", "generation_config"}
_PER_CALL |= {"logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn", *media.TOKEN_TYPES}
# Settings that need a step which the shortcut leaves out, and the values at which they do not.
_USUAL = {
    "return_dict_in_generate": False,
    "cache_implementation": None,
    "num_return_sequences": 1,
    "token_healing": False,
    "guidance_scale": 1,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "is_assistant": False,
}
# transformers refuses a call if the model's config sets one of the generation parameters.
_IN_MODEL_CONFIG = {*GenerationConfig._get_default_generation_params(), "is_encoder_decoder"}
# The methods that prepare a call. A model that overrides one has no shortcuts.
_NAMED = inspect.unwrap(GenerationMixin.generate).__code__.co_names
_STEPS = {"generate", "_maybe_initialize_input_ids_for_generation", *_NAMED} & vars(GenerationMixin).keys()
_steps_of = attrgetter(*_STEPS)
# But a model whose RoPE has an image's axes may override these, which then treat text as GenerationMixin's do.
_FOR_IMAGES = {"_prepare_position_ids_for_generation", "_expand_inputs_for_generation"}


@dataclass(frozen=True)
class Shortcut:
    config: GenerationConfig  # merged and validated, with its special tokens on the CPU, where reading them is free
    eos: torch.Tensor | None  # on the model's device, for the processors
    default_lengths: dict[str, bool]

    def mask(self, model: Any, ids: torch.Tensor, given: dict[str, Any]) -> torch.Tensor:
        """On the CPU, as `ids` are."""
        mask = given.get("attention_mask")
        return model._prepare_attention_mask_for_generation(ids, self.config, {}) if mask is None else mask.cpu()

    def call(self, model: Any, ids: torch.Tensor, padding: torch.Tensor | None, given: dict[str, Any]) -> Call:
        """`ids` are on the model's device. `padding` is the attention mask, unless that is all ones."""
        config, length = object.__new__(GenerationConfig), ids.shape[1]
        vars(config).update(vars(self.config), _eos_token_tensor=self.eos)
        if "max_new_tokens" in given:
            config.max_new_tokens = given["max_new_tokens"]
        config = model._prepare_generated_length(
            config, **self.default_lengths, model_input_name="input_ids", input_ids_length=length, inputs_tensor=ids
        )
        model._validate_generated_length(config, length, self.default_lengths["has_default_max_length"])
        processors = model._get_logits_processor(
            generation_config=config,
            input_ids_seq_length=length,
            prefix_allowed_tokens_fn=given.get("prefix_allowed_tokens_fn"),
            logits_processor=given.get("logits_processor") or LogitsProcessorList(),
            device=ids.device,
            model_kwargs={"attention_mask": None if padding is None else padding.to(ids.device)},
        )
        config._eos_token_tensor = self.config._eos_token_tensor  # the criterion moves it if it is ever called
        criteria = model._get_stopping_criteria(
            config, given.get("stopping_criteria") or StoppingCriteriaList(), given.get("tokenizer")
        )
        return Call(ids, processors, criteria, config, given.get("streamer"))


class Shortcuts:
    """The shortcuts for a model's last few settings."""

    def __init__(self) -> None:
        self._known: dict[object, Shortcut | None] = {}
        self._lock = threading.Lock()
        self._deltas: object = None  # as the last call with text alone left them

    def get(self, key: object, model: Any) -> Shortcut | None:
        """After an image there is none, so that transformers resets what the model has noted of it."""
        return self._known.get(key) if _rope_deltas(model) is self._deltas else None

    def learn(self, key: object, model: Any, original: type, given: dict[str, Any], device: torch.device) -> None:
        """From a call that transformers has prepared and megac has served. `key` is from before that call."""

        def unchanged() -> bool:
            return key == key_of(model, original, given, device)

        if key is None:
            return
        self._deltas = _rope_deltas(model)
        if key in self._known or not unchanged():
            return
        shortcut = _shortcut(model, given, device) if _has_stock_steps(model, original) else None
        with self._lock:
            if unchanged():  # another thread may have edited a config meanwhile
                self._known = dict([*self._known.items()][1 - _MOST_KEPT :]) | {key: shortcut}


def _rope_deltas(model: Any) -> object:
    return vars(model.base_model).get("rope_deltas")


def prompt_in(given: dict[str, Any]) -> Any:
    return given["inputs"] if given.get("inputs") is not None else given.get("input_ids")


def key_of(model: Any, original: type, given: dict[str, Any], device: torch.device) -> object:
    """All that the steps left out depend on, or None for a call that can have no shortcut.

    `original` is the model's class before it was compiled. marshal copies values, and tells 1 from 1.0 and True.
    """
    ids, mask = prompt_in(given), given.get("attention_mask")
    if ids is None or ("inputs" in given and "input_ids" in given):
        return None
    if "custom_generate" in given or not _STEPS.isdisjoint(vars(model)):
        return None
    # transformers looks through a batch without a mask for padding, and logs what it finds.
    if mask is None and len(ids) > 1:
        return None
    types = [name for name in media.TOKEN_TYPES if given.get(name) is not None]
    by_column = (x for x in (mask, *map(given.get, types)) if x is not None)
    if not all(isinstance(x, torch.Tensor) and x.shape == ids.shape for x in by_column):
        return None
    if types and not media.without_idle(model, given).keys().isdisjoint(types):
        return None
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    if distributed and model._extract_generation_mode_kwargs(None, {}, None, None, None).get("synced_gpus"):
        return None
    if (values := _values(model, given)) is None:
        return None
    try:
        return (
            marshal.dumps([values, types], 2),
            _steps_of(type(model)),
            _steps_of(original),
            type(model).forward,
            device,
        )
    except ValueError:  # a setting is an object
        return None


def _settings(given: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in given.items() if name not in _PER_CALL}


def _values(model: Any, given: dict[str, Any]) -> list[Any] | None:
    configs = [config for config in (model.generation_config, given.get("generation_config")) if config is not None]
    if any(type(config) is not GenerationConfig for config in configs):
        return None
    settings, held = _settings(given), vars(model.config)
    if type(count := settings.get("max_new_tokens")) is int and count > 0:
        settings["max_new_tokens"] = 1  # all such numbers are equally valid, so they share a shortcut
    return [settings, {name: held[name] for name in held if name in _IN_MODEL_CONFIG}, *map(vars, configs)]


def _has_stock_steps(model: Any, original: type) -> bool:
    """Whether the model prepares a call as GenerationMixin does, but for megac's own overrides."""
    overridable = _FOR_IMAGES if _rope_deltas(model) is not None else set()

    def is_usual(name: str, step: Any) -> bool:
        return is_stock(step) and (name in overridable or inspect.unwrap(step).__module__ == GenerationMixin.__module__)

    compiled = ((name, getattr(type(model), name)) for name in _STEPS)
    return all(is_usual(name, getattr(original, name)) for name in _STEPS) and all(
        home(step).startswith("megac.") or is_usual(name, step) for name, step in compiled
    )


def _shortcut(model: Any, given: dict[str, Any], device: torch.device) -> Shortcut | None:
    takes_mask = "attention_mask" in inspect.signature(model.forward).parameters
    if not takes_mask or model.config.is_encoder_decoder or not is_plain_data(_values(model, given)):
        return None
    # A copy, since the config keeps the lists that it is given, and the caller may edit those.
    settings, passed = marshal.loads(marshal.dumps(_settings(given))), given.get("generation_config")
    config, others = model._prepare_generation_config(passed, **settings)
    if others or config.get_generation_mode().value not in SERVED_MODES:
        return None
    if any(getattr(config, name, None) not in (None, usual) for name, usual in (_USUAL | OTHER_DRAFTS).items()):
        return None
    model._prepare_special_tokens(config, True, device="cpu")
    sources = settings, vars(model.generation_config), {} if passed is None else vars(passed)
    defaults = {
        f"has_default_{name}": all(source.get(name) is None for source in sources)
        for name in ("max_length", "min_length")
    }
    eos = config._eos_token_tensor
    return Shortcut(config, None if eos is None else eos.to(device), defaults)
