"""Options and helpers that several commands share."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import megac
from megac.codegen.cache import write_whole
from megac.errors import InputError
from megac.ir.block import BATCHES

JSON_VERSION = 1

Model = Annotated[str, Argument(help="A hub id or a folder.", show_default=False)]
Precision = Annotated[str | None, Option(help="fast (the default), or exact for the tokens of transformers in fp32.")]
MaxContext = Annotated[int | None, Option(help="The most tokens in a sequence. By default the cache grows as needed.")]
Device = Annotated[str | None, Option(help="cuda, cuda:N or cpu. By default the GPU, if there is one.")]
DType = Annotated[str | None, Option(help="bfloat16, float16 or float32. By default the checkpoint's.")]
Quantize = Annotated[str | None, Option(help="int8 or int4: quantise the matrices as they load.")]
Schedule = Annotated[Path | None, Option(help="A schedule.json, or its folder, to run in place of a fresh schedule.")]
RandomWeights = Annotated[bool, Option("--random-weights", help="Use seeded random weights: only the config is read.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
AlwaysJson = Annotated[bool, Option("--json", hidden=True)]  # scripts pass it to every command
Context = Annotated[int, Option(min=2, help="The first of the 128 positions that are timed.")]
Batch = Annotated[int, Option(min=1, help="Sequences that are decoded together.")]


def kernel_batch(batch: int) -> int:
    """The batch size of the kernel that serves this many sequences."""
    return next((size for size in BATCHES if size >= batch), BATCHES[-1])


def write_files(folder: Path, files: dict[str, bytes]) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, data in files.items():
            write_whole(folder / name, data)
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}.") from None


def progress(text: str) -> None:
    print(f"megac: {text}", file=sys.stderr)


def print_json(result: dict) -> None:
    print(json.dumps({"version": JSON_VERSION, **result}, indent=2))


def quiet_transformers() -> None:
    from transformers.utils import logging

    logging.set_verbosity_error()
    if not sys.stderr.isatty():
        logging.disable_progress_bar()


def compiled(
    name: str,
    random_weights: bool,
    precision: str | None,
    max_context: int | None,
    device: str | None,
    dtype: str | None,
    schedule: Path | None,
    quantize: str | None,
) -> Any:
    from megac import options
    from megac.models import load
    from megac.runtime.memory import room_for

    model = name
    options.parse_quantize(quantize)
    if random_weights:
        config, where, weight_dtype = load.load_config(name), options.parse_device(device), options.parse_dtype(dtype)
        size = load.load_shell(config, weight_dtype).get_memory_footprint()
        with room_for("the model's weights", size, where, "Free some, or take a smaller model or dtype."):
            model = load.load_random(config, weight_dtype, where)
    return megac.compile(
        model,
        precision=precision,
        max_context=max_context,
        device=device,
        dtype=dtype,
        schedule=schedule,
        quantize=quantize,
    )
