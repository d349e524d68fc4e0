"""The compiled model: a subclass of the same name that overrides transformers' decoding loop."""

import copy
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedModel
from transformers.generation import GenerateDecoderOnlyOutput

from megac.errors import InputError
from megac.generation import by_token, fallback, in_kernel, past
from megac.generation.call import Call, Result
from megac.generation.engine import Engine
from megac.generation.prompt import Prompt, check_input, check_length, read_prompt
from megac.generation.settings import kernel_settings
from megac.models.quantised import is_quantised
from megac.models.state import has_global_hooks, structure
from megac.options import UNLIMITED_CONTEXT

_POSITIONAL = ("inputs", "generation_config", "logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn")


@dataclass
class _State:
    build: Callable[[PreTrainedModel], Engine]
    engine: Engine | None
    structure: object  # of the model, when the engine was built


class _Compiled:
    """Comes before the model's own class."""

    _megac: _State

    def __reduce_ex__(self: Any, protocol: object) -> tuple:
        """A copy, or an unpickled model, is compiled when it first generates."""
        return compiled_model, (uncompiled_model(self), None, self._megac.build)

    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_quantised(self):
            raise InputError("A quantised model cannot be saved. Keep the original, and compile it again to load it.")
        inherited: Any = super()
        return inherited.save_pretrained(*args, **kwargs)

    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(_POSITIONAL, args, strict=False)) | kwargs
        prompt = given["inputs"] if given.get("inputs") is not None else given.get("input_ids")
        if prompt is not None:
            check_input(prompt)
        elif (
            given.get("inputs_embeds") is None and self.generation_config.bos_token_id is None and not _sets_bos(given)
        ):
            raise InputError("The prompt is empty, and the model has no BOS token to start from.")

        def moved(value: Any) -> Any:
            return value.to(self.device) if isinstance(value, torch.Tensor) else value

        inherited: Any = super()
        with _refusals_as_input_errors():
            if reason := fallback.reason_in_entry(given):
                fallback.hand_over(reason, past.cache_in(given), self.dtype)
            result = inherited.generate(*map(moved, args), **{name: moved(value) for name, value in kwargs.items()})
        return result.to(prompt.device) if isinstance(result, torch.Tensor) and prompt is not None else result

    def _prepare_cache_for_generation(
        self: Any,
        generation_config: GenerationConfig,
        model_kwargs: dict,
        generation_mode: Any,
        *others: Any,
        **named: Any,
    ) -> Any:
        """transformers calls this once it has chosen a decoding loop, and before it runs the loop."""
        if generation_mode and generation_mode.value not in ("greedy_search", "sample"):
            fallback.hand_over(generation_mode.value.replace("_", " "), past.cache_in(model_kwargs), self.dtype)
        inherited: Any = super()
        return inherited._prepare_cache_for_generation(
            generation_config, model_kwargs, generation_mode, *others, **named
        )

    def _sample(
        self: Any,
        input_ids: torch.Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: GenerationConfig,
        streamer: Any = None,
        **arguments: Any,
    ) -> Any:
        call = Call(input_ids, logits_processor, stopping_criteria, generation_config, streamer)
        cache, reason = past.cache_in(arguments), fallback.reason_in_arguments(call, arguments)
        try:
            reason = reason or ("a global forward hook" if has_global_hooks() else None)
            if not reason and (engine := engine_of(self)).traced.observed:
                reason = f"the forward hook on {engine.traced.observed[0]}"
            if not reason:
                cached = 0 if cache is None else int(cache.get_seq_length())
                prompt = read_prompt(input_ids, arguments.get("attention_mask"), cached, engine.schedule.vocabulary())
                reason = fallback.reason_in_prompt(prompt, arguments.get("position_ids"), engine.schedule)
            if not reason:
                result = _decode(self, engine, call, prompt, cache)
                as_dict = generation_config.return_dict_in_generate
                return GenerateDecoderOnlyOutput(**vars(result), **{past.NAME: cache}) if as_dict else result.sequences
        finally:
            if streamer is not None and not reason:  # after an error too, or a thread that reads it would hang
                streamer.end()
        fallback.hand_over(reason, cache, self.dtype)
        inherited: Any = super()
        return inherited._sample(
            input_ids, logits_processor, stopping_criteria, generation_config, streamer=streamer, **arguments
        )


@contextmanager
def _refusals_as_input_errors() -> Iterator[None]:
    """transformers refuses a bad setting with a plain ValueError. One from the user's own code stays as it is."""
    try:
        yield
    except ValueError as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        if type(error) is ValueError and frame.f_globals.get("__name__", "").startswith("transformers.generation"):
            raise InputError(str(error)) from error
        raise


def _decode(model: PreTrainedModel, engine: Engine, call: Call, prompt: Prompt, cache: Any) -> Result:
    schedule = engine.schedule
    limit = (
        getattr(model.config, "max_position_embeddings", None) if schedule.max_context == UNLIMITED_CONTEXT else None
    )
    check_length(prompt, call.new_tokens, schedule.max_context, limit, engine.traced.tables.positions)
    settings = kernel_settings(call, schedule.precision == "exact", schedule.vocabulary())
    with engine.session(dict(model.named_parameters(remove_duplicate=False))) as session:
        if prompt.past:
            past.take(session, prompt, cache)
        else:
            session.open(prompt.rows, call.new_tokens)
        if settings:
            result = in_kernel.decode(session, prompt.rows, call, settings)
        else:
            result = by_token.decode(session, prompt.rows, call)
        if cache is not None and (call.config.return_dict_in_generate or getattr(cache, "_is_user_defined", False)):
            past.give(session, prompt, result.sequences[:, call.input_ids.shape[1] :], cache)
    return result


def _sets_bos(arguments: dict[str, Any]) -> bool:
    return arguments.get("bos_token_id", getattr(arguments.get("generation_config"), "bos_token_id", None)) is not None


@cache
def _compiled_class(original: type) -> type:
    if issubclass(original, _Compiled):
        return original
    return type(original.__name__, (_Compiled, original), {"__module__": original.__module__})


def compiled_model(
    model: PreTrainedModel, engine: Engine | None, build: Callable[[PreTrainedModel], Engine]
) -> PreTrainedModel:
    """A second model object over the same submodules, and so the same weights."""
    kind: Any = type(model)
    compiled: Any = object.__new__(_compiled_class(kind))
    vars(compiled).update({name: copy.copy(v) if isinstance(v, dict | set) else v for name, v in vars(model).items()})
    vars(compiled).pop("generate", None)  # a checkpoint's custom generate() would bypass the kernel
    compiled.generation_config = copy.deepcopy(model.generation_config)
    compiled._megac = _State(build, engine, _structure(model))
    return compiled


def uncompiled_model(model: PreTrainedModel) -> PreTrainedModel:
    """The same weights under transformers' own generate()."""
    original: Any = object.__new__(next(kind for kind in type(model).__mro__ if not issubclass(kind, _Compiled)))
    vars(original).update({name: value for name, value in vars(model).items() if name != "_megac"})
    return original


def engine_of(model: PreTrainedModel) -> Engine:
    """A model that was moved, converted, or given other modules or hooks since it was compiled is compiled again."""
    state: _State = model._megac
    if state.engine is None or state.structure != _structure(model):
        state.engine, state.structure = state.build(model), _structure(model)
    return state.engine


def _structure(model: PreTrainedModel) -> object:
    return model.device, model.dtype, structure(model)
