"""The compiled model: a subclass of the same name that overrides transformers' decoding loop."""

import copy
import inspect
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import torch
from transformers import GenerationConfig, GenerationMixin, PreTrainedModel
from transformers.generation import GenerateDecoderOnlyOutput

from megac.errors import InputError, UnsupportedModelError
from megac.generation import by_token, fallback, in_kernel, past
from megac.generation.call import Call, Result
from megac.generation.engine import Engine
from megac.generation.engines import Build, Engines
from megac.generation.prompt import Prompt, check_forced, check_input, check_length, read_prompt
from megac.generation.settings import kernel_settings
from megac.generation.shortcut import Shortcut, key_of, prompt_in
from megac.models.live.patches import is_own
from megac.models.live.state import Snapshot
from megac.models.load.quantised import is_quantised
from megac.runtime.memory import room_for
from megac.runtime.weights import Tensors

_POSITIONAL = list(inspect.signature(GenerationMixin.generate).parameters)[1:]
_SHARED = {*vars(torch.nn.Module()), "peft_config"}  # submodules, tensors and hooks: a change to them changes both

_Found = tuple[Engine, Tensors, Prompt]


class _Compiled:
    """Comes before the model's own class."""

    _megac: Engines

    def __reduce_ex__(self: Any, protocol: object) -> tuple:
        """A copy, or an unpickled model, is compiled when it first generates."""
        state = {name: value for name, value in self.__getstate__().items() if name != "_megac"}
        return _blank_model, (_original_class(self), self._megac.build), state

    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_quantised(self):
            raise InputError("A quantised model cannot be saved. Keep the original, and compile it again to load it.")
        inherited: Any = super()
        return inherited.save_pretrained(*args, **kwargs)

    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(_POSITIONAL, args, strict=False)) | kwargs
        prompt, device = prompt_in(given), self.device

        def moved(value: Any) -> Any:
            return value.to(device) if isinstance(value, torch.Tensor) else value

        inherited: Any = super()
        with (
            _ending_on_error(given.get("streamer")),
            _refusals_as_input_errors(),
            room_for("this call", None, device, "Free some, or use a shorter context or a smaller batch."),
        ):
            if replaced := vars(self).get("_replaced_generate"):
                fallback.hand_over("a replaced generate", past.cache_in(given), self.dtype)
                return replaced(*args, **kwargs)
            if prompt is not None:
                check_input(prompt)
            elif given.get("inputs_embeds") is None and not _has_bos(self, given):
                raise InputError("The prompt is empty, and the model has no BOS token to start from.")
            if given.get("custom_generate") is not None:
                fallback.hand_over("custom_generate", past.cache_in(given), self.dtype)
            original, shortcuts = _original_class(self), self._megac.shortcuts
            well_formed = len(given) == len(args) + len(kwargs)
            key = key_of(self, original, given, device) if well_formed else None
            shortcut = shortcuts.get(key)
            result = shortcut and _by_shortcut(self, inherited._sample, shortcut, given, device)
            if result is None:
                result = inherited.generate(*map(moved, args), **{name: moved(each) for name, each in kwargs.items()})
                shortcuts.learn(key, self, original, given, device)
            return result.to(prompt.device) if isinstance(result, torch.Tensor) and prompt is not None else result

    def init_continuous_batching(self: Any, *args: Any, **kwargs: Any) -> Any:
        """Every way into transformers' continuous batching comes through here."""
        fallback.hand_over("continuous batching, as in generate_batch()", None, self.dtype)
        inherited: Any = super()
        return inherited.init_continuous_batching(*args, **kwargs)

    def _get_deprecated_gen_repo(self: Any, generation_mode: Any, *others: Any, **named: Any) -> Any:
        """transformers fetches the loops that it no longer has, such as contrastive search, from the hub."""
        inherited: Any = super()
        if repository := inherited._get_deprecated_gen_repo(generation_mode, *others, **named):
            fallback.hand_over(generation_mode.value.replace("_", " "), None, self.dtype)
        return repository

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
        cache = past.cache_in(arguments)
        inherited: Any = super()
        now = self._megac.watcher.look(self)
        found = (
            fallback.reason_in_loop(self, inherited._sample)
            or fallback.reason_in_arguments(generation_config, arguments)
            or _prepare(self, now, input_ids, call.mask(arguments), arguments)
        )
        if isinstance(found, str):
            fallback.hand_over(found, cache, self.dtype)
            given = dict(logits_processor=logits_processor, stopping_criteria=stopping_criteria, streamer=streamer)
            return inherited._sample(input_ids, generation_config=generation_config, **given, **arguments)
        result = _serve(self, now, call, cache, found)
        as_dict = generation_config.return_dict_in_generate
        return GenerateDecoderOnlyOutput(**vars(result), **{past.NAME: cache}) if as_dict else result.sequences


@contextmanager
def _ending_on_error(streamer: Any) -> Iterator[None]:
    """A thread that reads the streamer would otherwise wait for ever."""
    try:
        yield
    except BaseException:
        if streamer is not None:
            with suppress(Exception):  # the first error is the one to report
                streamer.end()
        raise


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


def _by_shortcut(
    model: PreTrainedModel, loop: Any, shortcut: Shortcut, given: dict[str, Any], device: torch.device
) -> torch.Tensor | None:
    """The sequences. Or None, before the streamer has seen anything, if transformers must prepare the call."""
    ids = prompt_in(given)
    on_cpu = ids.cpu()
    mask, now = shortcut.mask(model, on_cpu, given), model._megac.watcher.look(model)
    with torch.no_grad():
        try:
            found = fallback.reason_in_loop(model, loop) or _prepare(model, now, on_cpu, mask, {})
        except InputError:  # transformers may have an error of its own, which comes first
            return None
        if isinstance(found, str):
            return None
        if (streamer := given.get("streamer")) is not None:
            streamer.put(on_cpu)
        call = shortcut.call(model, ids.to(device), None if found[2].mask.numpy().all() else mask, given)
        return _serve(model, now, call, None, found).sequences


def _prepare(
    model: PreTrainedModel, now: Snapshot, ids: torch.Tensor, mask: torch.Tensor | None, arguments: dict[str, Any]
) -> _Found | str:
    """What the kernel needs for this call, or the reason why it cannot serve it."""
    if now.obstacle:
        return now.obstacle
    try:
        engine, weights = model._megac.find(model, now)
    except UnsupportedModelError as error:
        return f"the model as it has been changed ({error})"
    if reason := fallback.reason_in_trace(engine.traced, len(ids)):
        return reason
    cache = past.cache_in(arguments)
    cached = 0 if cache is None else int(cache.get_seq_length())
    prompt = read_prompt(ids, mask, cached, engine.schedule.vocabulary())
    return fallback.reason_in_prompt(prompt, arguments.get("position_ids"), engine.schedule) or (
        engine,
        weights,
        prompt,
    )


def _serve(model: PreTrainedModel, now: Snapshot, call: Call, cache: Any, found: _Found) -> Result:
    result = _decode(model, call, cache, *found)
    if call.runs_users_code:
        fallback.warn_if_changed(model, now)
    if call.streamer is not None:
        call.streamer.end()
    return result


def _decode(model: PreTrainedModel, call: Call, cache: Any, engine: Engine, weights: Tensors, prompt: Prompt) -> Result:
    schedule, tables = engine.schedule, engine.traced.tables
    check_length(prompt, call, schedule.max_context, model.config, tables.positions)
    check_forced(call.config, schedule.vocabulary())
    settings = kernel_settings(call, prompt, schedule.precision == "exact", schedule.vocabulary())
    outdated = past.will_be_outdated(prompt, call.new_tokens, tables.switch)
    prompt = prompt.without_cache() if outdated else prompt
    with engine.session(weights) as session:
        if prompt.past:
            past.take(session, prompt, cache)
        else:
            session.open(prompt.rows, call.new_tokens)
        if settings:
            result = in_kernel.decode(session, prompt.rows, call, settings)
        else:
            result = by_token.decode(session, prompt.rows, call)
        if cache is not None and (call.config.return_dict_in_generate or getattr(cache, "_is_user_defined", False)):
            if outdated:
                past.empty(cache, model.config)
            past.give(session, prompt, result.sequences[:, call.input_ids.shape[1] :], cache)
    return result


def _has_bos(model: PreTrainedModel, arguments: dict[str, Any]) -> bool:
    passed = arguments.get("bos_token_id", getattr(arguments.get("generation_config"), "bos_token_id", None))
    return passed is not None or model.generation_config.bos_token_id is not None


@cache
def _compiled_class(original: type) -> type:
    if issubclass(original, _Compiled):
        return original
    return type(original.__name__, (_Compiled, original), {"__module__": original.__module__})


def _original_class(model: PreTrainedModel) -> Any:
    return next(kind for kind in type(model).__mro__ if not issubclass(kind, _Compiled))


def _blank_model(original: type, build: Build) -> Any:
    """Pickles name this function, or `compiled_model`."""
    blank: Any = object.__new__(_compiled_class(original))
    vars(blank)["_megac"] = Engines(build)
    return blank


def compiled_model(model: PreTrainedModel, engine: Engine | None, build: Build) -> PreTrainedModel:
    """A second model object over the same submodules, and so the same weights."""
    compiled = _blank_model(type(model), build)
    for name, value in vars(uncompiled_model(model)).items():
        vars(compiled)[name] = copy.copy(value) if isinstance(value, dict | set) and name not in _SHARED else value
    if (own := vars(compiled).pop("generate", None)) and not is_own(model, "generate"):
        vars(compiled)["_replaced_generate"] = own  # as by a checkpoint's custom_generate folder
    compiled.generation_config = copy.deepcopy(model.generation_config)
    if engine:
        compiled._megac.add(compiled._megac.watcher.look(compiled), engine)
    return compiled


def uncompiled_model(model: PreTrainedModel) -> PreTrainedModel:
    """The same weights under transformers' own generate()."""
    original: Any = object.__new__(_original_class(model))
    vars(original).update({name: value for name, value in vars(model).items() if name != "_megac"})
    return original


def engine_and_weights(model: PreTrainedModel) -> tuple[Engine, Tensors]:
    """For the model as it is now, which is compiled again if it has a structure that it has not had before."""
    return model._megac.find(model, model._megac.watcher.look(model))


def engine_of(model: PreTrainedModel) -> Engine:
    return engine_and_weights(model)[0]
