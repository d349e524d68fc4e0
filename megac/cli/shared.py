"""Options and helpers that several commands share."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import megac
from megac.codegen.cache import write_whole
from megac.errors import InputError
from megac.ir.block import BATCHES, MAX_RANKS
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
TensorParallel = Annotated[int, Option(min=1, max=MAX_RANKS, help="Spread the model over this many GPUs.")]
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
    ranks: int = 1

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
        """With several ranks, the others' processes then follow this one until it ends."""
        if self.ranks == 1:
            return self._compiled(self.device, None)
        from megac.cli import launcher

        devices = launcher.devices_for(self.ranks, self.device)
        self.checkpoint()  # what can be refused is refused before any process starts
        return launcher.lead(self._compiled, devices)

    def whole(self, compiled: Any) -> Any:
        """With several ranks, the model under transformers: on this one's GPU if there is room, else on the CPU."""
        import torch

        from megac.compiler import options
        from megac.models.load.prepare import placed

        if self.ranks == 1:
            return None
        if self.random_weights:
            whole = self._random(compiled.device, roomy=True)
            return placed(whole, whole.device, None, options.parse_quantize(self.quantize))
        checkpoint = self.checkpoint()
        return checkpoint.load(compiled.device if _has_room(compiled.device, checkpoint.plain) else torch.device("cpu"))

    def _random(self, device: Any, roomy: bool) -> Any:
        """With `roomy`, the weights lie on the CPU unless they leave the GPU room for a rank's share."""
        from megac.compiler import options
        from megac.models import load
        from megac.runtime.memory import room_for

        config, dtype = load.load_config(self.source()), options.parse_dtype(self.dtype)
        shell, where = load.load_shell(config, dtype), options.parse_device(device)
        where = where if not roomy or _has_room(where, shell) else options.parse_device("cpu")
        advice = "Free some, or take a smaller model or dtype."
        with room_for("the model's weights", shell.get_memory_footprint(), where, advice):
            return load.load_random(config, dtype, where)

    def _compiled(self, device: Any, group: Any) -> Any:
        from megac.compiler import options
        from megac.models import load
        from megac.models.drafters import chosen

        model = self.source()
        drafter: Any = self.drafter
        options.parse_quantize(self.quantize)
        if self.random_weights:
            model = self._random(device, roomy=group is not None)
            drafter = drafter if drafter in (None, "ngram") else chosen.RandomWeights(load.Source(drafter))
        return megac.compile(
            model,
            precision=self.precision,
            max_context=self.max_context,
            device=device,
            dtype=self.dtype,
            schedule=self.schedule,
            quantize=self.quantize,
            frozen=True,
            drafter=drafter,
            process_group=group,
        )


def _has_room(device: Any, shell: Any) -> bool:
    """By the GPU's whole memory, so that all ranks decide alike: random weights depend on where they are made."""
    import torch

    return device.type == "cuda" and 2 * shell.get_memory_footprint() < 0.9 * torch.cuda.mem_get_info(device)[1]
