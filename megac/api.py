"""The public functions. `compile` loads, traces, schedules and validates, and hands the result to an engine."""

import logging
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from megac.collector import no_collection
from megac.compiler import options, stored
from megac.compiler.job import Job
from megac.compiler.winners import Winners
from megac.engine.engine import MOST_ROWS, Engine, Planner
from megac.errors import InputError, UnsupportedModelError
from megac.generation import spread, warm
from megac.generation.adapter import compiled_model, compiled_within
from megac.generation.drafts import drafter_for
from megac.generation.report import CallReport
from megac.ir import serial
from megac.ir.schedule import Precision, Schedule
from megac.ir.target import CPU, Target
from megac.models import load
from megac.models.drafters.chosen import Chosen, choose, exported_for, refitted
from megac.models.live import adapters
from megac.models.load import prepare
from megac.models.load.quantised import footprint, is_quantised
from megac.models.load.source import locate
from megac.models.trace import Traced, trace
from megac.runtime.backend import Backend
from megac.runtime.cpu import CpuBackend
from megac.runtime.cuda import CudaBackend
from megac.runtime.driver import device_target
from megac.runtime.group import Group, ranks_of
from megac.runtime.memory import room_for
from megac.runtime.ranks import ALONE, Ranks
from megac.schedule.knobs import Variant
from megac.validator.certify import Certified, certify

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

log = logging.getLogger("megac")


def compile(
    model: load.Name | PreTrainedModel,
    *,
    precision: str | None = None,
    max_context: int | None = None,
    device: str | int | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    schedule: str | os.PathLike[str] | None = None,
    quantize: str | None = None,
    frozen: bool = False,
    drafter: load.Name | torch.nn.Module | None = None,
    process_group: "ProcessGroup | None" = None,
    revision: str | None = None,
    token: str | bool | None = None,
    subfolder: str = "",
    cache_dir: str | os.PathLike[str] | None = None,
    local_files_only: bool = False,
) -> PreTrainedModel:
    """Compile a causal language model. The result works as the original does, with `generate()` on the kernel.

    Args:
        model: A hub id, a folder, a loaded model or a peft model. A loaded model's modules and weights are
            shared, unless `device`, `dtype` or `quantize` asks for others.
        precision: "fast" (the default) keeps the KV cache in the model's dtype. "exact" keeps it in fp32
            and gives the tokens of transformers in fp32.
        max_context: The most tokens in a sequence, prompt included. By default the cache grows as needed.
        device: "cuda", "cuda:N" or "cpu". By default the loaded model's, or else the GPU if there is one.
        dtype: The weights' dtype. By default the checkpoint's or the loaded model's.
        schedule: A `schedule.json`, or the folder that holds one, to run in place of the one that `megac tune`
            stored or of the default. It sets the precision, `max_context` and `quantize`.
        quantize: "lossless" packs bf16 matrices into 12 bits, and keeps every bit. "int8" and "int4" round them.
            Either happens tensor by tensor, on their way to the device.
        frozen: Your word that no weight will be changed in place. A call then takes no checksum of the weights, which
            costs one read of them. A weight that is replaced by another tensor is still seen.
        drafter: Makes every call speculate, which changes its speed and not its tokens. It is "ngram"; "mtp", for
            the prediction layer in the model's own checkpoint; or a hub id, folder or loaded model of EAGLE-3, of
            DFlash, or of a small causal model with the same vocabulary.
        process_group: Spreads the model over the GPUs of this torch.distributed group, in tensor parallel. Every rank
            calls this, and then makes the same calls of `generate()`. Each keeps only its share of the weights.
        revision: The branch, tag or commit of a hub id. This and the next four are as in `from_pretrained`.
        token: The hub's access token. By default the one that `hf auth login` stored.
        subfolder: The folder within the repository, or within `model`, that holds the files.
        cache_dir: Where downloads are kept. By default the hub's usual cache.
        local_files_only: Use only what is downloaded already.
    """
    asked = None if precision is None else options.parse_precision(precision)
    weight_dtype, context = options.parse_dtype(dtype), options.parse_context(max_context)
    given = None if schedule is None else certify(_read_schedule(schedule, asked, max_context))
    if not isinstance(frozen, bool):
        raise InputError(f"frozen must be True or False, not {frozen!r}.")
    build = partial(_engine, precision=asked or "fast", max_context=context, given=given, frozen=frozen)
    quantize = options.parse_quantize(quantize)
    hub: dict[str, Any] = dict(
        revision=revision, token=token, subfolder=subfolder, cache_dir=cache_dir, local_files_only=local_files_only
    )
    # A drafter that is fetched by name takes the hub options too, but for the model's own revision and subfolder.
    fetched = isinstance(drafter, str | os.PathLike) and drafter not in ("ngram", "mtp")
    own = {"revision", "subfolder"} if fetched else set() if drafter == "mtp" else set(hub)
    shared = {option: value for option, value in hub.items() if option not in own}
    source = locate(model, hub if isinstance(model, str | os.PathLike | load.Source) else {o: hub[o] for o in own})

    def with_drafter(config: PreTrainedConfig, where: torch.device) -> partial[Engine]:
        if drafter is None:
            return build
        with _room_for_weights(where, None):
            files = source or (
                load.Source(config.name_or_path, **hub) if drafter == "mtp" and config.name_or_path else None
            )
            chosen = choose(drafter, config, where, shared, files)
        if given and exported_for(chosen):
            raise InputError(
                "A stored schedule keeps no hidden states, which this drafter reads. Leave `schedule` out."
            )
        return partial(build, drafter=chosen)

    if isinstance(ranks := ranks_of(process_group), Group):
        with ranks.together():
            ranks.check_devices(where := options.parse_rank_device(device))
            _target(where, given)
        return _spread(model, source, ranks, where, weight_dtype, quantize, given, with_drafter)

    if source is None:
        wrapper, model = model, adapters.unwrapped(model)
        load.check_causal(model)
        where = options.parse_device(_device_of(model) if device is None else device)
        quantize = quantize or (None if is_quantised(model) else _quantize_of(given))
        build = with_drafter(model.config, where)
        with _room_for_weights(where, None if quantize or weight_dtype else model):
            placed = prepare.placed(model, where, weight_dtype, quantize)
        with _room_for_kernel(where):
            return adapters.rewrapped(wrapper, model, compiled_model(placed, build(placed), build))

    # What can be refused is refused before the weights are fetched.
    where = options.parse_device(device)
    _target(where, given)
    checkpoint = prepare.Checkpoint(source, weight_dtype, quantize, _quantize_of(given))
    traced = checkpoint.traced
    options.fit_context(context, traced.tables.positions)
    build = with_drafter(checkpoint.config, where)
    with _room_for_weights(where, checkpoint.shell):
        placed = checkpoint.load(where)
    stale = checkpoint.adapter or _forms_differ(placed, traced.sources) or _buffers_differ(placed, checkpoint.shell)
    with _room_for_kernel(where):
        return compiled_model(placed, build(placed, None if stale else traced), build)


def _spread(
    model: Any,
    source: load.Source | None,
    ranks: Group,
    device: torch.device,
    dtype: torch.dtype | None,
    quantize: str | None,
    given: Certified | None,
    with_drafter: Callable[[PreTrainedConfig, torch.device], partial[Engine]],
) -> PreTrainedModel:
    """A checkpoint's weights stay mapped from their files on the CPU, and only this rank's share goes to its device."""
    with ranks.together(), ranks.loading():
        if source:
            checkpoint = prepare.Checkpoint(source, dtype, quantize, _quantize_of(given))
            build, quantize = with_drafter(checkpoint.config, device), checkpoint.quantize
            whole = checkpoint.load(torch.device("cpu"), as_stored=True)
        else:
            load.check_causal(whole := adapters.unwrapped(model))
            build = with_drafter(whole.config, device)
            quantize = quantize or (None if is_quantised(whole) else _quantize_of(given))
        shell, exported = spread.shell_of(whole, dtype, quantize), exported_for(build.keywords.get("drafter"))
        with _room_for_weights(device, None):
            traced = spread.for_rank(whole, shell, trace(shell, exported), ranks, device)
            bare = spread.without_weights(shell, device)
            lender = spread.lender(whole, shell, device) if exported else bare
        with _room_for_kernel(device):
            compiled = compiled_model(bare, engine := build(lender, traced, ranks=ranks, frozen=True), _no_other_engine)
    spread.check_alike(whole, engine.schedule, ranks)
    return compiled if source else adapters.rewrapped(model, whole, compiled)


def _no_other_engine(_: PreTrainedModel) -> Engine:
    raise UnsupportedModelError("Its rank has only a share of the weights. Change the original, and compile that.")


def warm_up(model: torch.nn.Module, *, batch_size: int = 1, max_tokens: int = 4096, **settings: Any) -> None:
    """Build ahead all that calls of `generate()` would otherwise wait for: kernels, CUDA graphs and tables.

    It leaves the random generators, the kept conversations and `last_call` as they were.

    Args:
        model: What `megac.compile` returned.
        batch_size: The number of prompts in those calls.
        max_tokens: The most tokens in a sequence: its prompt and its `max_new_tokens`.
        settings: Their other arguments, such as `do_sample=True`. Call this once for each set that you will use.
    """
    warm.warm_up(compiled_within(model, "warm_up"), batch_size, max_tokens, settings)


def last_call(model: torch.nn.Module) -> CallReport | None:
    """How this thread's last call of the model's `generate()` ran; or None if none has begun to decode.

    The result has `route` ("kernel", "by_token" or "transformers") and the `reason` for any but the first,
    `reused_tokens`, `first_token_seconds` and `tokens_per_second`; and `rounds`, `drafted_tokens` and `kept_drafts`.
    """
    return compiled_within(model, "last_call")._megac.calls.last.report()


@no_collection()
def _engine(
    model: PreTrainedModel,
    traced: Traced | None = None,
    *,
    precision: Precision,
    max_context: int,
    given: Certified | None,
    frozen: bool = False,
    drafter: Chosen | None = None,
    ranks: Ranks = ALONE,
) -> Engine:
    device = options.parse_device(model.device)
    drafter = refitted(drafter, model)
    target, exported = _target(device, given), exported_for(drafter)
    traced = trace(model, exported) if not traced or (exported and not traced.graph.exports) else traced
    if given:
        traced = replace(traced, graph=stored.as_released(traced.graph, traced.derived.constants, given.schedule))
        stored.check_computes(given.schedule, traced.graph)
    max_context = options.fit_context(given.schedule.max_context if given else max_context, traced.tables.positions)
    if given:
        planner = stored.planner(given, traced.graph)
    else:
        roomy = device.type == "cuda" and torch.cuda.mem_get_info(device)[0] > 2 * model.get_memory_footprint()
        planner = Winners(Job(traced.graph, target, precision, max_context), may_pack=roomy)
    if device.type == "cpu":
        _announce_cpu()
    certified = given or planner(Variant(), 1)
    backend: Backend = CudaBackend(device, ranks) if device.type == "cuda" else CpuBackend(ranks)
    engine = Engine(traced, certified, backend, planner, frozen)
    engine.executor(Variant(certified.schedule.batch, certified.schedule.samples()), 1)
    engine.drafter_engine = partial(
        _drafter_engine, engine.backend, certified.schedule, given.schedule.sms if given else None
    )
    engine.exported = exported
    engine.drafter = None if drafter is None else drafter_for(drafter, model, engine)
    return engine


def _drafter_engine(backend: Backend, like: Schedule, sms: int | None, traced: Traced) -> Engine:
    """A change to a drafter's weights in place can only cost drafts, so they take no checksum."""
    context = options.fit_context(options.UNLIMITED_CONTEXT, traced.tables.positions)
    # Each rank has the whole drafter, and they exchange only its choices.
    traced = replace(traced, graph=replace(traced.graph, ranks=like.ranks))
    # A drafter's cache must have the dtype of the states that it reads.
    wide = like.states and like.states_dtype() == "float32"
    job = Job(traced.graph, like.target, "exact" if wide else like.precision, context)
    on_sms = cache(lambda variant: replace(job, variant=variant).planned({"sms": sms}))
    planner: Planner = (lambda variant, _: on_sms(variant)) if sms else Winners(job, may_pack=False)
    reads_target = "target states" in traced.graph.tables
    rows = MOST_ROWS if reads_target else 1
    engine = Engine(traced, planner(Variant(rows, speculates=True), 1), backend, planner, frozen=True)
    # The sum of several hidden states overflows fp16.
    engine.prefill.narrow &= not (reads_target and engine.schedule.states_dtype() == "float16")
    return engine


def _target(device: torch.device, given: Certified | None) -> Target:
    if device.type == "cpu":
        return CPU
    target = device_target(device)
    if given:
        stored.check_fits(given.schedule, target)
    return target


def _read_schedule(path: object, precision: str | None, max_context: int | None) -> Schedule:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"schedule must be the path of a schedule.json or of its folder, not {type(path).__name__}.")
    schedule = serial.load(os.fspath(path))
    for name, given, own in (
        ("precision", precision, schedule.precision),
        ("max_context", max_context, schedule.max_context),
    ):
        if given not in (None, own):
            raise InputError(f"{name}={given!r} contradicts the schedule's {own!r}. Leave it out, or compile again.")
    return schedule


def _device_of(model: PreTrainedModel) -> torch.device:
    devices = {parameter.device for parameter in model.parameters()}
    if len(devices) > 1:
        raise InputError(f"The model is spread over {', '.join(sorted(map(str, devices)))}. Pass one device.")
    return model.device if model.device.type != "meta" else torch.device("cpu")


def _forms_differ(model: PreTrainedModel, traced: dict) -> bool:
    """A checkpoint's dtypes may not be those that its config states, and only its values tell how a matrix is coded."""
    pairs = ((model.get_parameter(name), known) for name, known in traced.items())
    return any((str(p.dtype), getattr(p, "format", None)) != (f"torch.{k.dtype}", k.format) for p, k in pairs)


def _buffers_differ(model: PreTrainedModel, shell: PreTrainedModel) -> bool:
    """A checkpoint may hold buffers, such as a router's bias, whose values a trace takes for granted."""
    traced = dict(shell.named_buffers())
    return not all(n in traced and torch.equal(b.cpu().float(), traced[n].float()) for n, b in model.named_buffers())


def _quantize_of(given: Certified | None) -> str | None:
    codes = {weight.format.codes for weight in given.schedule.weights if weight.format} if given else set()
    return next((name for name in ("int4", "int8", "lossless") if name in codes), None)


def _room_for_weights(device: torch.device, like: PreTrainedModel | None) -> AbstractContextManager[None]:
    size = like and footprint(like.parameters())
    return room_for("the model's weights", size, device, "Free some, take a smaller model or dtype, or quantise it.")


def _room_for_kernel(device: torch.device) -> AbstractContextManager[None]:
    return room_for("the kernel", None, device, "Free some.")


@cache
def _announce_cpu() -> None:
    cause = "the model is on the CPU" if torch.cuda.is_available() else "there is no GPU"
    log.warning("megac: %s, so the schedule runs on the CPU executor, which is correct and slow.", cause)
