"""Options and helpers that several commands share."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import megac
from megac.codegen.cache import write_whole
from megac.errors import InputError
from megac.ir.block import BATCHES
from megac.validator.form import MAX_EXTENT

Model = Annotated[str, Argument(help="A hub id or a folder.", show_default=False)]
Revision = Annotated[str | None, Option(help="The branch, tag or commit of a hub id. By default main.")]
Precision = Annotated[str | None, Option(help="fast (the default), or exact for the tokens of transformers in fp32.")]
MaxContext = Annotated[int | None, Option(help="The most tokens in a sequence. By default the cache grows as needed.")]
Device = Annotated[str | None, Option(help="cuda, cuda:N or cpu. By default the GPU, if there is one.")]
DType = Annotated[str | None, Option(help="bfloat16, float16 or float32. By default the checkpoint's.")]
Quantize = Annotated[str | None, Option(help="lossless, int8 or int4: store the matrices in fewer bits.")]
Schedule = Annotated[Path | None, Option(help="A schedule.json, or its folder, to run in place of a fresh schedule.")]
Drafter = Annotated[str | None, Option(help="Speculate with ngram, with mtp, or with a drafter's hub id or folder.")]
RandomWeights = Annotated[bool, Option("--random-weights", help="Use seeded random weights: only the config is read.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
AlwaysJson = Annotated[bool, Option("--json", hidden=True)]  # scripts pass it to every command
Context = Annotated[int, Option(min=2, max=MAX_EXTENT, help="The first of the 128 positions that are timed.")]
Batch = Annotated[int, Option(min=1, max=MAX_EXTENT, help="Sequences that are decoded together.")]


def kernel_batch(batch: int) -> int:
    """The batch size of the kernel that serves this many sequences."""
    return next((size for size in BATCHES if size >= batch), BATCHES[-1])


def check_alone(batch: int, drafter: str | None) -> None:
    if drafter is not None and batch > 1:
        raise InputError("A batch does without drafts. Leave out --batch or --drafter.")


def write_files(folder: Path, files: dict[str, bytes]) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, data in files.items():
            write_whole(folder / name, data)
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}.") from None


def quiet_transformers() -> None:
    from transformers.utils import logging

    logging.set_verbosity_error()
    if not sys.stderr.isatty():
        logging.disable_progress_bar()


@dataclass(frozen=True)
class Recipe:
    """A command's model and how to compile it, as the flags gave them."""

    model: str
    revision: str | None
    precision: str | None
    device: str | None
    dtype: str | None
    quantize: str | None
    schedule: Path | None = None
    max_context: int | None = None
    random_weights: bool = False
    drafter: str | None = None

    def source(self) -> Any:
        from megac.models.load import Source

        quiet_transformers()
        return Source(self.model, self.revision)

    def checkpoint(self) -> Any:
        """What the config alone tells."""
        from megac.compiler import options
        from megac.models.load.prepare import Checkpoint

        return Checkpoint(self.source(), options.parse_dtype(self.dtype), options.parse_quantize(self.quantize))

    def compiled(self) -> Any:
        from megac.compiler import options
        from megac.models import load
        from megac.models.drafters import chosen
        from megac.runtime.memory import room_for

        model = self.source()
        drafter: Any = self.drafter
        options.parse_quantize(self.quantize)
        if self.random_weights:
            config, where, dtype = (
                load.load_config(model),
                options.parse_device(self.device),
                options.parse_dtype(self.dtype),
            )
            size = load.load_shell(config, dtype).get_memory_footprint()
            with room_for("the model's weights", size, where, "Free some, or take a smaller model or dtype."):
                model = load.load_random(config, dtype, where)
            drafter = drafter if drafter in (None, "ngram") else chosen.RandomWeights(load.Source(drafter))
        return megac.compile(
            model,
            precision=self.precision,
            max_context=self.max_context,
            device=self.device,
            dtype=self.dtype,
            schedule=self.schedule,
            quantize=self.quantize,
            frozen=True,
            drafter=drafter,
        )
