"""Serve a prepared call of `generate()` from the engine."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.nn.functional import pad
from transformers import DynamicCache, PreTrainedModel

from megac.engine.drafter import Drafting
from megac.engine.embedded import EmbeddedPrefill
from megac.engine.engine import Engine
from megac.engine.pool import History
from megac.engine.sequence import Rules
from megac.engine.session import Session, open_session
from megac.engine.weights import Look, OutdatedError
from megac.errors import InputError, MegacError, UnsupportedModelError
from megac.generation import by_token, drafts, fallback, in_kernel, media, past
from megac.generation.call import Call, Result
from megac.generation.prompt import Prompt, check_forced, check_length, read_embeddings, read_prompt
from megac.generation.settings import kernel_settings
from megac.generation.shortcut import Shortcut, prompt_in
from megac.models.live.state import Snapshot
from megac.models.trace import trace_embedded
from megac.runtime.kv import UNKNOWN
from megac.runtime.weights import Tensors

_IMAGES_ACROSS_ROPES = "images in a call that may reach the length at which the model changes its RoPE"

_RunPrompt = Callable[[DynamicCache], None]  # fills a cache with what the prompt has as UNKNOWN
_Found = tuple[Engine, Tensors, Prompt, Drafting | None, _RunPrompt | None]


def by_shortcut(
    model: PreTrainedModel, loop: Any, shortcut: Shortcut, given: dict[str, Any], device: torch.device
) -> torch.Tensor | None:
    """The sequences. Or None, before the streamer has seen anything, if transformers must prepare the call.

    It begins on the guess that the model is as it was in its last call.
    """
    if (guess := model._megac.guess(model, partial(fallback.reason_in_loop, model, loop))) is None:
        return None
    if guess.engine.backend.ranks.count > 1:  # the other ranks could not tell a wrong guess from an error
        return None
    ids = prompt_in(given)
    on_cpu, on_device = ids.cpu(), ids.to(device)  # one of the two waits for what the program has queued
    mask = shortcut.mask(model, on_cpu, given)
    try:
        with torch.no_grad():
            if isinstance(prompt := _served_prompt(guess.engine, on_cpu, mask, {}), str):
                return None
            call = shortcut.call(model, on_device, None if prompt.mask.numpy().all() else mask, given)
            if isinstance(drafting := drafts.drafting_for(model, guess.engine, call.config, given), str):
                return None
            result = _decode(model, call, None, guess.engine, guess.look, prompt, drafting, None)
    except (OutdatedError, MegacError) as error:
        if guess.now and isinstance(error, MegacError):  # else it may come from the guess, or transformers' comes first
            raise
        model._megac.calls.last.route, model._megac.calls.last.reused_tokens = None, 0
        return None
    _end(model, guess.now, call)
    return result.sequences


def prepare(
    model: PreTrainedModel, original: PreTrainedModel, now: Snapshot, call: Call, arguments: dict[str, Any]
) -> _Found | str:
    """What the kernel needs for this call, or the reason why it cannot serve it. `original` is the model uncompiled."""
    if now.obstacle:
        return now.obstacle
    try:
        engine, weights = model._megac.find(model, now)
    except UnsupportedModelError as error:
        return f"the model as it has been changed ({error})"
    has_media, run_prompt = bool(fallback.others_in(media.without_idle(model, arguments))), None
    if has_media:
        run_prompt = partial(media.run_prompt, original, call, arguments, engine.dtype is torch.float32)
    if reason := (has_media and media.obstacle(model, call, arguments)) or _unlike_cache(
        engine, call, arguments, has_media
    ):
        return reason
    if arguments.get("inputs_embeds") is not None and isinstance(embedded := _embedded(engine, original), str):
        return f"inputs_embeds for this model ({embedded})"
    if isinstance(prompt := _served_prompt(engine, call.input_ids, call.mask(arguments), arguments, has_media), str):
        return prompt
    if has_media and past.will_be_outdated(prompt, call.new_tokens, engine.traced.tables.switch):
        return _IMAGES_ACROSS_ROPES
    drafting = drafts.drafting_for(model, engine, call.config, model._megac.calls.last.given)
    return drafting if isinstance(drafting, str) else (engine, weights, prompt, drafting, run_prompt)


def run_media(
    session: Session, model: PreTrainedModel, original: PreTrainedModel, call: Call, arguments: dict[str, Any]
) -> tuple[list[int], History]:
    """For one prompt with images: its tokens as the engine knows them, and a cache with all but the last."""
    engine, cache = session.engine, DynamicCache(config=model.config)
    reason = media.obstacle(model, call, arguments) or _unlike_cache(engine, call, arguments, True)
    prompt = reason or _served_prompt(engine, call.input_ids, call.mask(arguments), arguments, True)
    if not isinstance(prompt, str) and past.will_be_outdated(prompt, 1, engine.traced.tables.switch):
        prompt = _IMAGES_ACROSS_ROPES
    if isinstance(prompt, str):
        raise InputError(f"megac's kernel cannot serve {prompt}.")
    media.run_prompt(original, call, arguments, engine.dtype is torch.float32, cache)
    return prompt.rows[0], next(past.take(session, prompt, cache))


def _gives_cache(call: Call, cache: Any) -> bool:
    return cache is not None and bool(call.config.return_dict_in_generate or getattr(cache, "_is_user_defined", False))


def _unlike_cache(engine: Engine, call: Call, arguments: dict[str, Any], has_media: bool) -> str | None:
    unlike = engine.traced.cache_layers.unlike
    exchanged = unlike and (has_media or _gives_cache(call, past.cache_in(arguments)))
    return f"past_key_values with {unlike}" if exchanged else None


def _embedded(engine: Engine, model: PreTrainedModel) -> EmbeddedPrefill | str:
    if engine.backend.ranks.count > 1:
        return "it is spread over ranks"
    with engine.lock:
        if engine.embedded is None:
            try:
                graph = trace_embedded(model, engine.exported).graph
                engine.embedded = EmbeddedPrefill(engine.prefill, engine.traced.graph, graph)
            except UnsupportedModelError as error:
                engine.embedded = str(error)
        return engine.embedded


def run(model: PreTrainedModel, now: Snapshot, call: Call, cache: Any, found: _Found) -> Result:
    result = _decode(model, call, cache, *found)
    _end(model, now, call)
    return result


def _served_prompt(
    engine: Engine, ids: torch.Tensor, mask: torch.Tensor | None, arguments: dict[str, Any], has_media: bool = False
) -> Prompt | str:
    if reason := fallback.reason_in_trace(engine.traced, len(ids)):
        return reason
    cache = past.cache_in(arguments)
    cached, embeddings = past.length_of(cache), arguments.get("inputs_embeds")
    if cached and mask is not None and not past.counts_positions(cache):  # all that is given is then new
        mask = pad(mask[:, -(ids if embeddings is None else embeddings).shape[1] :], (cached, 0), value=1)
    if isinstance(engine.embedded, EmbeddedPrefill) and embeddings is not None:
        prompt = read_embeddings(ids, embeddings, mask, cached, engine.embedded.width)
    else:
        prompt = read_prompt(ids, mask, cached, engine.schedule.vocabulary(), has_media)
    if has_media:  # by then transformers will have run all the other columns
        rows = [[UNKNOWN] * (len(row) - 1) + row[-1:] for row in prompt.rows]
        prompt = replace(prompt, rows=rows, past=prompt.mask.shape[1] - 1)
    return fallback.checked_prompt(prompt, arguments.get("position_ids"), engine.schedule)


def _end(model: PreTrainedModel, now: Snapshot, call: Call) -> None:
    if call.runs_users_code:
        fallback.warn_if_changed(model, now)
    if call.streamer is not None:
        call.streamer.end()


def _decode(
    model: PreTrainedModel,
    call: Call,
    cache: Any,
    engine: Engine,
    weights: Tensors | Look,
    prompt: Prompt,
    drafting: Drafting | None,
    run_prompt: _RunPrompt | None,
) -> Result:
    """With a `Look`, the streamer has not had the prompt yet."""
    schedule, tables, watch = engine.schedule, engine.traced.tables, model._megac.calls.last
    check_length(prompt, call, schedule.max_context, model.config, tables.positions)
    check_forced(call.config, schedule.vocabulary())
    settings = kernel_settings(call, prompt, schedule.precision == "exact", schedule.vocabulary())
    outdated = past.will_be_outdated(prompt, call.new_tokens, tables.switch)
    prompt = prompt.without_cache() if outdated else prompt
    if isinstance(settings, str):
        watch.route, watch.reason, rules = "by_token", settings, [Rules(call.new_tokens)] * len(prompt.rows)
    else:
        watch.route, watch.samples = "kernel", bool(settings.rules.sampling)
        seeds = in_kernel.draw_seeds(prompt, settings, peek=callable(weights))  # a wrong guess must draw nothing
        rules = in_kernel.rules_for(call, prompt, settings, seeds)
        if drafting and len(rules) == 1:  # a batch does without drafts
            rules = [replace(rules[0], drafting=drafting, known=prompt.known(schedule.vocabulary()))]
    if prompt.embeddings is not None:
        lines = zip(prompt.embeddings, prompt.mask[:, prompt.past :], rules, strict=True)
        rules = [replace(own, embeddings=given[real]) for given, real, own in lines]
    source = DynamicCache(config=model.config) if run_prompt and cache is None else cache
    if run_prompt:
        run_prompt(source)
    longest = max(map(len, prompt.rows))  # as in transformers, it decides for all when the model changes its RoPE
    with open_session(engine, weights) as session:
        caches = list(past.take(session, prompt, source)) if prompt.past else [None] * len(rules)
        for row, own, passed in zip(prompt.rows, rules, caches, strict=True):
            session.add(row, replace(own, padding=longest - len(row)), passed)
        del caches, passed  # one that is outgrown must be freed
        try:
            if callable(weights):
                session.confirm() if isinstance(settings, str) else session.start(in_kernel.starts_ahead(settings))
                if not isinstance(settings, str) and in_kernel.draw_seeds(prompt, settings) != seeds:
                    raise OutdatedError  # another thread has drawn those
                if call.streamer is not None:
                    call.streamer.put(prompt.input_ids)
            if isinstance(settings, str):
                result = by_token.decode(session, call, watch)
            else:
                result = in_kernel.decode(session, call, settings, watch)
        finally:
            watch.reused_tokens = sum(sequence.reused for sequence in session.sequences)
            watch.drafts = session.sequences[0].drafts
        if _gives_cache(call, cache):
            if outdated:
                past.empty(cache, model.config)
            past.give(session, prompt, result.sequences[:, call.input_ids.shape[1] :], cache)
    return result
