"""The compiled model: a subclass of the same name that overrides transformers' decoding loop."""

import copy
import inspect
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, cast

import torch
from transformers import GenerationConfig, GenerationMixin, PreTrainedModel, StoppingCriteriaList
from transformers.generation import GenerateDecoderOnlyOutput

from megac.engine.engine import Engine
from megac.engine.pool import History
from megac.engine.session import Session
from megac.errors import InputError, MegacError
from megac.generation import drafts, fallback, past, serve
from megac.generation.call import Call
from megac.generation.engines import Build, Engines
from megac.generation.prompt import check_input
from megac.generation.report import Stopwatch
from megac.generation.shortcut import SERVED_MODES, key_of, prompt_in
from megac.models.live.patches import is_own
from megac.models.live.state import sees
from megac.models.load.quantised import footprint, is_quantised
from megac.models.load.saving import save_quantised
from megac.runtime.memory import room_for
from megac.runtime.weights import Tensors

_POSITIONAL = list(inspect.signature(GenerationMixin.generate).parameters)[1:]
_SHARED = {*vars(torch.nn.Module()), "peft_config"}  # submodules, tensors and hooks: a change to them changes both


class _Compiled:
    """Comes before the model's own class."""

    _megac: Engines
    _is_stateful = False  # or transformers would refuse drafts, which the kernel can take back from a recurrent state

    def __reduce_ex__(self: Any, protocol: object) -> tuple:
        """A copy, or an unpickled model, is compiled when it first generates."""
        state = {name: value for name, value in self.__getstate__().items() if name != "_megac"}
        return _blank_model, (_original_class(self), self._megac.build), state

    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_quantised(self):
            return save_quantised(uncompiled_model(self), *args, **kwargs)
        inherited: Any = super()
        return inherited.save_pretrained(*args, **kwargs)

    def get_memory_footprint(self: Any, return_buffers: bool = True) -> int:
        """transformers would count a quantised matrix as if it were in the model's dtype."""
        return footprint([*self.parameters(), *(self.buffers() if return_buffers else ())])

    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        watch = self._megac.calls.last = Stopwatch()
        given = dict(zip(_POSITIONAL, args, strict=False)) | kwargs
        prompt, device = prompt_in(given), self.device

        def moved(value: Any) -> Any:
            return value.to(device) if isinstance(value, torch.Tensor) else value

        inherited: Any = super()
        with (
            _as_last_call(self, watch, given),
            _ending_on_error(given.get("streamer")),
            _refusals_as_input_errors(),
            room_for("this call", None, device, "Free some, or use a shorter context or a smaller batch."),
        ):
            if replaced := vars(self).get("_replaced_generate"):
                fallback.hand_over(self, "a replaced generate", past.cache_in(given))
                return replaced(*args, **kwargs)
            if prompt is not None:
                check_input(prompt)
            elif given.get("inputs_embeds") is None and not _has_bos(self, given):
                raise InputError("The prompt is empty, and the model has no BOS token to start from.")
            if given.get("custom_generate") is not None:
                fallback.hand_over(self, "custom_generate", past.cache_in(given))
            original, shortcuts = _original_class(self), self._megac.shortcuts
            well_formed = len(given) == len(args) + len(kwargs)
            key = key_of(self, original, given, device) if well_formed else None
            shortcut = shortcuts.get(key, self)
            result = shortcut and serve.by_shortcut(self, inherited._sample, shortcut, given, device)
            if result is None:
                result = inherited.generate(*map(moved, args), **{name: moved(each) for name, each in kwargs.items()})
                if watch.route != "transformers":
                    shortcuts.learn(key, self, original, given, device)
            return result.to(prompt.device) if isinstance(result, torch.Tensor) and prompt is not None else result

    def init_continuous_batching(self: Any, *args: Any, **kwargs: Any) -> Any:
        """Every way into transformers' continuous batching comes through here."""
        self._megac.calls.last = Stopwatch()
        fallback.hand_over(self, "continuous batching, as in generate_batch()")
        inherited: Any = super()
        return inherited.init_continuous_batching(*args, **kwargs)

    def _supports_mm_encoder_outputs(self) -> bool:
        """Or newer transformers would run the vision tower before the loop, in the model's dtype under "exact" too."""
        return False

    def _get_deprecated_gen_repo(self: Any, generation_mode: Any, *others: Any, **named: Any) -> Any:
        """transformers fetches the loops that it no longer has, such as contrastive search, from the hub."""
        inherited: Any = super()
        if repository := inherited._get_deprecated_gen_repo(generation_mode, *others, **named):
            fallback.hand_over(self, generation_mode.value.replace("_", " "))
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
        if generation_mode and generation_mode.value not in SERVED_MODES:
            fallback.hand_over(self, generation_mode.value.replace("_", " "), past.cache_in(model_kwargs))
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
        inherited: Any = super()
        return _decode(self, inherited._sample, call, arguments, {})

    def _assisted_decoding(
        self: Any,
        input_ids: torch.Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: GenerationConfig,
        streamer: Any = None,
        inputs_tensor: torch.Tensor | None = None,  # transformers passes it only to a loop that names it
        **arguments: Any,
    ) -> Any:
        call = Call(input_ids, logits_processor, stopping_criteria, generation_config, streamer)
        own = {name: arguments.pop(name) for name in ("assistant_model", "assistant_tokenizer") if name in arguments}
        # With an early exit the model is its own assistant, under an edited config, which the kernel would not see.
        inherited: Any = super() if generation_config.assistant_early_exit is None else uncompiled_model(self)
        return _decode(self, inherited._assisted_decoding, call, arguments, own | {"inputs_tensor": inputs_tensor})


def _decode(model: Any, loop: Any, call: Call, arguments: dict[str, Any], for_loop: dict[str, Any]) -> Any:
    """In the kernel; or else by transformers' own `loop`, which alone takes `for_loop`."""
    cache, now, watch = past.cache_in(arguments), model._megac.watcher.look(model), model._megac.calls.last
    found = (
        fallback.reason_in_loop(model, loop)
        or fallback.reason_in_arguments(call.config, arguments, sees(model))
        or (drafts.unserved(call.config, for_loop) if for_loop else None)
        or serve.prepare(model, uncompiled_model(model), now, call, arguments)
    )
    if isinstance(found, str):
        if for_loop and getattr(_original_class(model), "_is_stateful", False):
            raise InputError(
                f"megac's kernel cannot serve {found}, and transformers cannot draft for a recurrent model."
            )
        fallback.hand_over(model, found, cache)
        # An assisted loop tests its criteria once for several tokens, so they cannot count those.
        timed = StoppingCriteriaList([*call.criteria, *[watch] * (not for_loop)])
        given = dict(logits_processor=call.processors, stopping_criteria=timed, streamer=call.streamer)
        return loop(call.input_ids, generation_config=call.config, **given, **for_loop, **arguments)
    result = serve.run(model, now, call, cache, found)
    as_dict = call.config.return_dict_in_generate
    return GenerateDecoderOnlyOutput(**vars(result), **{past.NAME: cache}) if as_dict else result.sequences


@contextmanager
def _as_last_call(model: PreTrainedModel, watch: Stopwatch, given: dict[str, Any]) -> Iterator[None]:
    """Even if a processor has made a call of its own meanwhile."""
    try:
        watch.given = given
        yield
    finally:
        model._megac.calls.last, watch.given = watch, {}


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


def cache_for_media(model: Any, session: Session, inputs: dict[str, torch.Tensor]) -> tuple[list[int], History]:
    """For a caller of the engine: transformers prepares a processor's output, and runs all but its last token."""

    def loop(
        _: Any, ids: torch.Tensor, logits_processor: Any, stopping_criteria: Any, generation_config: Any, **others: Any
    ) -> Any:
        call = Call(ids, logits_processor, stopping_criteria, generation_config, None)
        arguments = {name: value for name, value in others.items() if name not in past.NAMES}
        return serve.run_media(session, model, uncompiled_model(model), call, arguments)

    plain = dict(max_new_tokens=1, do_sample=False, num_beams=1, num_return_sequences=1, custom_generate=loop)
    try:
        with room_for("the prompt's images", None, model.device, "Send fewer or smaller ones."):
            return _original_class(model).generate(model, **{n: x.to(model.device) for n, x in inputs.items()}, **plain)
    except MegacError:
        raise
    except (ValueError, RuntimeError, IndexError) as error:  # as when an image has more placeholders than it fills
        raise InputError(f"The model cannot take this prompt: {error}") from None


def compiled_within(model: object, function: str) -> PreTrainedModel:
    """The compiled model itself, or the one inside a wrapper such as peft's."""
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    if (found := next((module for module in modules if isinstance(module, _Compiled)), None)) is None:
        raise InputError(f"{function} takes the model that megac.compile returned, not this {type(model).__name__}.")
    return cast(PreTrainedModel, found)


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
