"""The commands that check and time a model."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Column, Table

from megac.cli import shared, terminal, text
from megac.cli.bench_server import bench_server
from megac.cli.prompts import surely_more
from megac.errors import DeviceError, InputError


def verify(
    model: shared.Model,
    new_tokens: Annotated[int, typer.Option(min=1, help="New tokens for each of the five prompts.")] = 64,
    text_file: Annotated[
        Path | None, typer.Option("--text", help="The text on which to measure what quantising cost.")
    ] = None,
    original: Annotated[str | None, typer.Option(help="For that, what a quantised checkpoint was made from.")] = None,
    random_weights: shared.RandomWeights = False,
    revision: shared.Revision = None,
    precision: shared.Precision = None,
    max_context: shared.MaxContext = None,
    device: shared.Device = None,
    dtype: shared.DType = None,
    quantize: shared.Quantize = None,
    schedule: shared.Schedule = None,
    drafter: shared.Drafter = None,
    tensor_parallel: shared.TensorParallel = 1,
    as_json: shared.Json = False,
) -> None:
    """Compare tokens and logits with transformers in fp32 at every new position. Exits with 1 on a broken promise."""
    from megac.compiler.options import UNLIMITED_CONTEXT
    from megac.generation.adapter import engine_of, uncompiled_model
    from megac.measure import verify as measure
    from megac.models.load import load_tokenizer

    recipe = shared.Recipe(
        model,
        revision,
        precision,
        device,
        dtype,
        quantize,
        schedule,
        max_context,
        random_weights,
        drafter,
        tensor_parallel,
    )
    source = recipe.source()
    sample = None if text_file is None else text.read_file(text_file)
    if sample == "":
        raise InputError(f"{text_file} is empty. Give --text some text, or leave it out.")
    if (
        sample
        and len(sample.encode()) > UNLIMITED_CONTEXT  # A token is at least a byte.
        and surely_more(load_tokenizer(source), sample, UNLIMITED_CONTEXT)
    ):
        raise InputError(f"{text_file} has more than the {UNLIMITED_CONTEXT} tokens that --text takes. Shorten it.")
    compiled = recipe.compiled()
    try:
        prompts = [] if random_weights else load_tokenizer(source)(list(measure.PROMPTS)).input_ids
    except InputError:
        prompts = []
    if not prompts or max(map(max, prompts)) >= engine_of(compiled).schedule.vocabulary():
        terminal.progress("the prompts are random token ids, for want of a tokenizer that fits these weights")
        prompts = measure.random_prompts(compiled, [1, 5, 9, 13, 17])
    room = engine_of(compiled).schedule.max_context - max(map(len, prompts))
    if new_tokens > room:
        raise InputError(
            f"The prompts leave room for {max(room, 0)} new tokens. Lower --new-tokens, or raise --max-context."
        )
    whole = recipe.whole(compiled)
    parity = measure.verify(compiled, [[prompt] for prompt in prompts], new_tokens, whole)
    loss = _loss(compiled, whole or uncompiled_model(compiled), source, original, random_weights, sample)
    if as_json:
        cost = {"quantising": asdict(loss)} if loss else {}
        terminal.show_json({"model": model, "device": str(compiled.device), **asdict(parity), **cost})
    else:
        terminal.show(parity, *filter(None, [loss]))
    raise typer.Exit(not parity.holds)


def _loss(compiled: Any, whole: Any, name: Any, original: str | None, random_weights: bool, sample: str | None) -> Any:
    """What quantising cost, if there is an original to compare with."""
    import torch

    from megac.generation.adapter import engine_of
    from megac.measure import loss
    from megac.models import load
    from megac.models.load.quantised import is_quantised

    if not is_quantised(whole):
        if sample is not None or original:
            raise InputError("--text and --original measure what quantising cost. Add --quantize, or leave them out.")
        return None
    if random_weights or getattr(load.load_config(original or name), "quantization_config", None):
        terminal.progress("what quantising cost is not measured: that takes real, unquantised weights (--original)")
        return None
    try:
        tokens = load.load_tokenizer(name)(loss.sample_text() if sample is None else sample).input_ids
    except InputError as error:
        terminal.progress(f"what quantising cost is not measured: {error}")
        return None
    schedule, plain = engine_of(compiled).schedule, load.load_pretrained(original or name, None)
    sizes = {each.config.get_text_config(decoder=True).vocab_size for each in (plain, compiled)}
    if len(sizes) > 1 or max(tokens, default=0) >= schedule.vocabulary():
        raise InputError(f"{original or name} and the tokenizer of {name} do not have this model's vocabulary.")
    if whole.device.type == "cuda" and torch.cuda.mem_get_info(whole.device)[0] > 2 * plain.get_memory_footprint():
        plain.to(whole.device)
    window = min(loss.WINDOW, engine_of(compiled).traced.tables.positions)
    return loss.loss(whole, plain, tokens, window)


def bench(
    model: shared.Model,
    random_weights: shared.RandomWeights = False,
    context: shared.Context = 128,
    batch: shared.Batch = 1,
    compiled: Annotated[bool, typer.Option("--compiled", help="Also time transformers under torch.compile.")] = False,
    brief: Annotated[bool, typer.Option("--brief", help="Time only greedy decoding and its baselines.")] = False,
    serve: Annotated[bool, typer.Option("--serve", help="Time the server beside generate(), and no baseline.")] = False,
    requests: Annotated[
        int, typer.Option(min=0, max=10**7, help="With --serve, also check so many mixed requests from 64 clients.")
    ] = 0,
    revision: shared.Revision = None,
    precision: shared.Precision = None,
    device: shared.Device = None,
    dtype: shared.DType = None,
    quantize: shared.Quantize = None,
    schedule: shared.Schedule = None,
    drafter: shared.Drafter = None,
    tensor_parallel: shared.TensorParallel = 1,
    as_json: shared.Json = False,
) -> None:
    """Check generate(), then time it beside the ceiling, cuBLAS and transformers. Needs a GPU."""
    shared.check_alone(batch, drafter)
    if serve and (batch > 1 or compiled or brief):
        raise InputError("--serve times one stream and eight. Leave out --batch, --compiled and --brief.")
    if tensor_parallel > 1 and (serve or compiled):
        raise InputError("--tensor-parallel times generate() alone. Leave out --serve and --compiled.")
    if requests and not serve:
        raise InputError("--requests go to the server. Add --serve, or leave them out.")
    from megac.compiler.options import parse_device
    from megac.generation.adapter import engine_of
    from megac.measure import bench as measure

    if parse_device(device).type != "cuda":
        raise DeviceError("`megac bench` needs a GPU. `megac generate` prints the CPU executor's speed.")
    recipe = shared.Recipe(
        model, revision, precision, device, dtype, quantize, schedule, None, random_weights, drafter, tensor_parallel
    )
    if serve:
        return bench_server(recipe, context, requests, as_json)
    built = recipe.compiled()
    result = measure.bench(built, context, batch, compiled, terminal.progress, brief, recipe.whole(built))
    if as_json:
        terminal.show_json({"model": model, "random_weights": random_weights, "quantize": quantize, **asdict(result)})
        return
    first, last = result.positions
    coded = any(weight.format for weight in engine_of(built).schedule.weights)
    weights = f"{'random ' * random_weights}{quantize or ('quantised' if coded else result.dtype)} weights"
    gpus = f"{result.ranks} x " * (result.ranks > 1) + result.gpu
    terminal.show(f"{model}, {weights}, on {gpus}, batch {batch}, positions {first} to {last}\n{result.parity}")
    table = Table("", *(Column(name, justify="right") for name in ("ms a step", "tokens/s", "GB/s", "of the ceiling")))
    for name, ms in result.ms_per_token.items():
        share = result.ms_per_token["ceiling"] / ms
        table.add_row(
            name, f"{ms:.4f}", f"{1000 * batch / ms:.0f}", f"{result.bytes_per_token / ms / 1e6:.0f}", f"{share:.1%}"
        )
    waits = Table(f"after {first} prompt tokens", Column("ms to the first token", justify="right"))
    for name, ms in result.ms_to_first_token.items():
        waits.add_row(name, f"{ms:.2f}")
    Console(markup=False, emoji=False).print(table, *[waits] * (not brief))
    if result.rounds:
        Console(markup=False, emoji=False).print(_rounds_table(result.rounds))


def _rounds_table(rounds: list[Any]) -> Table:
    names = "drafts", "ms a round", "its ceiling", "in steps", "breaks even at an acceptance of"
    table = Table(*(Column(name, justify="right") for name in names))
    for row in rounds:
        even = "" if not row.drafts else "none" if row.break_even is None else f"{row.break_even:.1%}"
        table.add_row(str(row.drafts), f"{row.ms:.4f}", f"{row.ceiling_ms:.4f}", f"{row.steps:.3f}", even)
    return table
