"""Which drafter a call uses, and how: that of transformers' own arguments, or else the compiled model's."""

from functools import partial
from math import inf
from numbers import Real
from typing import Any

from transformers import GenerationConfig, PreTrainedModel

from megac.engine import speculate
from megac.engine.drafter import LOOKUP, Drafter, Drafting, Models
from megac.engine.engine import Engine
from megac.errors import InputError, UnsafeScheduleError, UnsupportedModelError
from megac.generation.engines import Engines
from megac.generation.shortcut import OTHER_DRAFTS
from megac.ir.speculation import MOST_DRAFTS, Method
from megac.models.drafters.chosen import Chosen, Trained
from megac.models.live import adapters
from megac.models.trace import trace

_SCHEDULE, _LENGTH = "num_assistant_tokens_schedule", "num_assistant_tokens"


def drafter_for(chosen: Chosen, model: PreTrainedModel, engine: Engine) -> Drafter:
    """It raises unless the programs can be certified together."""
    if isinstance(chosen, str):
        drafter = LOOKUP
    elif isinstance(chosen, Trained):
        built = chosen.published.build(chosen.tensors, model)
        models = partial(_models, *((step, _engines(engine)) for step in (built.follow, built.draft)))
        drafter = Drafter(chosen.published.method, models, built.token_map, built.mask_token, built.block_rows)
    else:
        drafter = _chain(chosen, _engines(engine))
    speculate.certified(engine, drafter.method, drafter.models(), False, 1)
    return drafter


def _engines(engine: Engine) -> Engines:
    make = engine.drafter_engine

    def build(model: PreTrainedModel) -> Engine:
        if (traced := trace(model)).cache_layers.recurrents:
            raise UnsupportedModelError(
                f"The drafter {type(model).__name__} has recurrent layers, whose state cannot go back over several "
                'drafts. Take drafter="mtp" or "ngram", or a drafter with attention alone.'
            )
        return make(traced)

    return Engines(build)


def _models(*compiled: tuple[PreTrainedModel, Engines]) -> Models:
    found = [engines.find(model, engines.watcher.look(model)) for model, engines in compiled]
    return found if found[1:] else found * 2


def _chain(model: PreTrainedModel, engines: Engines) -> Drafter:
    return Drafter(Method.CHAIN, partial(_models, (model, engines)))


def stated(name: str, model: PreTrainedModel, given: dict[str, Any]) -> Any:
    """A setting as the user gave it, before transformers fills in its default. transformers reads the assistant's."""
    configs = given.get("generation_config"), getattr(given.get("assistant_model"), "generation_config", None)
    values = given.get(name), *(getattr(config, name, None) for config in (*configs, model.generation_config))
    return next((value for value in values if value is not None), None)


def unserved(config: GenerationConfig, given: dict[str, Any]) -> str | None:
    """A way to draft that only transformers has."""
    if given.get("assistant_tokenizer") is not None:
        return "an assistant_model with another tokenizer"
    return next((name for name, off in OTHER_DRAFTS.items() if getattr(config, name, None) not in (None, off)), None)


def drafting_for(model: PreTrainedModel, engine: Engine, config: Any, given: dict[str, Any]) -> Drafting | str | None:
    """Or why the kernel cannot serve the drafter that the call asks for. Precedence is as in transformers."""
    assistant, drafter = given.get("assistant_model"), engine.drafter
    if not drafter and assistant is None and config.prompt_lookup_num_tokens is None:
        return None
    name, most = _LENGTH, stated(_LENGTH, model, given)
    try:
        if config.prompt_lookup_num_tokens is not None:
            name, most, drafter = "prompt_lookup_num_tokens", config.prompt_lookup_num_tokens, LOOKUP
        elif assistant is not None:
            assistant = adapters.unwrapped(assistant)
            if not isinstance(assistant, PreTrainedModel) or assistant.config.is_encoder_decoder:
                return f"an assistant_model that is a {type(assistant).__name__}"
            if {parameter.device for parameter in assistant.parameters()} != {model.device}:
                return "an assistant_model on another device"
            drafter = _chain(assistant, engine.assistants.setdefault(assistant, _engines(engine)))
        assert drafter
        if drafter is not engine.drafter:
            speculate.certified(engine, drafter.method, drafter.models(), False, 1)
    except (UnsupportedModelError, UnsafeScheduleError) as error:
        return f"these drafts ({error})"
    size = _count("max_matching_ngram_size", config.max_matching_ngram_size or 2)
    most = MOST_DRAFTS if most is None else min(_count(name, most, least=int(name != _LENGTH)), MOST_DRAFTS)
    return Drafting(drafter, most, stated(_SCHEDULE, model, given) == "constant", size) if most else None


def own_drafting(model: PreTrainedModel, engine: Engine) -> Drafting | None:
    """That of the model's own drafter, for a call that asks for nothing else."""
    drafting = drafting_for(model, engine, GenerationConfig(), {})
    return drafting if isinstance(drafting, Drafting) else None


def _count(name: str, value: Any, least: int = 1) -> int:
    """transformers' own schedule leaves a float in an assistant's config."""
    if isinstance(value, bool) or not isinstance(value, Real) or not least <= float(value) < inf:
        raise InputError(f"{name} must be a number of at least {least}, not {value!r:.40}.")
    return int(float(value))
