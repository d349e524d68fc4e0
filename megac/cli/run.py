"""The commands that run a model."""

import time
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Column, Table

import megac
from megac.cli import shared
from megac.errors import DeviceError, InputError

NewTokens = Annotated[int, typer.Option(min=1, help="The most new tokens.")]


def _compile(
    name: str,
    random_weights: bool,
    precision: str | None,
    max_context: int | None,
    device: str | None,
    dtype: str | None,
    schedule: Path | None,
) -> Any:
    from megac import options
    from megac.models import load
    from megac.runtime.executor import room_for

    model = name
    if random_weights:
        config, where, weight_dtype = load.load_config(name), options.parse_device(device), options.parse_dtype(dtype)
        size = load.load_shell(config, weight_dtype).get_memory_footprint()
        with room_for("the model's weights", size, where, "Free some, or take a smaller model or dtype."):
            model = load.load_random(config, weight_dtype, where)
    return megac.compile(
        model, precision=precision, max_context=max_context, device=device, dtype=dtype, schedule=schedule
    )


def generate(
    model: shared.Model,
    prompt: Annotated[str, typer.Option("--prompt", "-p", help="The text.", show_default=False)],
    max_new_tokens: NewTokens = 128,
    raw: Annotated[bool, typer.Option("--raw", help="Leave out the chat template.")] = False,
    precision: shared.Precision = None,
    max_context: shared.MaxContext = None,
    device: shared.Device = None,
    dtype: shared.DType = None,
    schedule: shared.Schedule = None,
) -> None:
    """Print the greedy continuation of a prompt, then the speed."""
    if not prompt:
        raise InputError("The prompt is empty. Give some text with -p.")
    if not prompt.isascii() and prompt != prompt.encode(errors="replace").decode():
        raise InputError("The prompt is not valid UTF-8.")
    from megac.generation import schedule_of
    from megac.measure.verify import PLAIN_GREEDY
    from megac.models import load

    shared.quiet_transformers()
    load.load_config(model)
    tokenizer = load.load_tokenizer(model)
    if tokenizer.chat_template and not raw:
        chat = [{"role": "user", "content": prompt}]
        ids = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt", return_dict=True
        ).input_ids
    else:
        ids = tokenizer(prompt, return_tensors="pt").input_ids
    compiled = _compile(model, False, precision, max_context, device, dtype, schedule)
    known, context = ids.shape[1], schedule_of(compiled).max_context
    allowed, start = max(1, min(max_new_tokens, context - known)), time.perf_counter()
    tokens = compiled.generate(ids, attention_mask=ids.new_ones(ids.shape), max_new_tokens=allowed, **PLAIN_GREEDY)[0]
    seconds = time.perf_counter() - start
    print(tokenizer.decode(tokens[known:], skip_special_tokens=True))
    steps = len(tokens) - 1  # a prompt token costs a step too
    counts = f"{known} of prompt and {len(tokens) - known} new, in {seconds:.2f} s"
    print(f"\n{steps / seconds:.1f} tokens/s on {compiled.device} ({counts})")
    if allowed < max_new_tokens and len(tokens) == context:
        shared.progress(f"stopped at max_context={context}; raise --max-context for more")


def verify(
    model: shared.Model,
    new_tokens: Annotated[int, typer.Option(min=1, help="New tokens for each of the five prompts.")] = 64,
    random_weights: shared.RandomWeights = False,
    precision: shared.Precision = None,
    max_context: shared.MaxContext = None,
    device: shared.Device = None,
    dtype: shared.DType = None,
    schedule: shared.Schedule = None,
    as_json: shared.Json = False,
) -> None:
    """Compare tokens and logits with transformers in fp32 at every position. Exits with 1 on a broken promise."""
    from megac.generation import schedule_of
    from megac.measure import verify as measure
    from megac.models.load import load_tokenizer

    shared.quiet_transformers()
    compiled = _compile(model, random_weights, precision, max_context, device, dtype, schedule)
    try:
        prompts = [] if random_weights else load_tokenizer(model)(list(measure.PROMPTS)).input_ids
    except InputError:
        prompts = []
    if not prompts or max(map(max, prompts)) >= schedule_of(compiled).vocabulary():
        shared.progress("the prompts are random token ids, for want of a tokenizer that fits these weights")
        prompts = measure.random_prompts(compiled, [1, 5, 9, 13, 17])
    room = schedule_of(compiled).max_context - max(map(len, prompts))
    if new_tokens > room:
        raise InputError(
            f"The prompts leave room for {max(room, 0)} new tokens. Lower --new-tokens, or raise --max-context."
        )
    parity = measure.verify(compiled, prompts, new_tokens)
    if as_json:
        shared.print_json({"model": model, "device": str(compiled.device), **asdict(parity)})
    else:
        print(parity)
    raise typer.Exit(not parity.holds)


def bench(
    model: shared.Model,
    random_weights: shared.RandomWeights = False,
    context: Annotated[int, typer.Option(min=2, help="The first of the 128 positions that are timed.")] = 128,
    compiled: Annotated[bool, typer.Option("--compiled", help="Also time transformers under torch.compile.")] = False,
    precision: shared.Precision = None,
    device: shared.Device = None,
    dtype: shared.DType = None,
    schedule: shared.Schedule = None,
    as_json: shared.Json = False,
) -> None:
    """Check generate(), then time it beside the ceiling, cuBLAS and transformers. Needs a GPU."""
    from megac.measure import bench as measure
    from megac.options import parse_device

    shared.quiet_transformers()
    if parse_device(device).type != "cuda":
        raise DeviceError("`megac bench` needs a GPU. `megac generate` prints the CPU executor's speed.")
    max_context = None if schedule else context + measure.SPAN
    built = _compile(model, random_weights, precision, max_context, device, dtype, schedule)
    result = measure.bench(built, context, compiled, shared.progress)
    if as_json:
        shared.print_json({"model": model, "random_weights": random_weights, **asdict(result)})
        return
    first, last = result.positions
    weights = f"{'random ' * random_weights}{result.dtype} weights"
    print(f"{model}, {weights}, on {result.gpu}, positions {first} to {last}\n{result.parity}")
    table = Table("", *(Column(name, justify="right") for name in ("ms a token", "tokens/s", "GB/s", "of the ceiling")))
    for name, ms in result.ms_per_token.items():
        share = result.ms_per_token["ceiling"] / ms
        table.add_row(name, f"{ms:.4f}", f"{1000 / ms:.0f}", f"{result.bytes_per_token / ms / 1e6:.0f}", f"{share:.1%}")
    Console().print(table)
