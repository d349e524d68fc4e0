"""The commands that need no weights and no GPU."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from megac.cli import shared
from megac.errors import InputError
from megac.ir import block, cost, serial
from megac.ir.schedule import Schedule
from megac.ir.target import READ_RATES, TARGETS, target_named
from megac.schedule.knobs import Variant
from megac.tuning.job import Job
from megac.tuning.winners import Winners
from megac.validator import certify


def compile(
    model: shared.Model,
    target: Annotated[str, typer.Option(help=f"One of {', '.join(TARGETS)}.")] = "h100",
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write.")] = Path("megac-out"),
    precision: shared.Precision = None,
    max_context: shared.MaxContext = None,
    dtype: shared.DType = None,
    quantize: shared.Quantize = None,
) -> None:
    """Write a model's kernel.cu, kernel.cubin and schedule.json. Needs only its config."""
    gpu = target_named(target)
    if os.path.isfile(output):
        raise InputError(f"{output} is a file. Give a folder for the output.")
    from megac import options
    from megac.codegen import cache, source
    from megac.models.prepare import Checkpoint

    shared.quiet_transformers()
    promise, weight_dtype = options.parse_precision(precision or "fast"), options.parse_dtype(dtype)
    context = options.parse_context(max_context)
    traced = Checkpoint(model, weight_dtype, options.parse_quantize(quantize)).traced
    context = options.fit_context(context, traced.tables.positions)
    winners = Winners(Job(traced.graph, gpu, promise, context))
    certified, (_, tuned) = winners(Variant(), 1), winners.nearest(1, 1)
    schedule, text = certified.schedule, source.render(certified)
    compiled = cache.build(text, gpu.arch)
    files = {
        "kernel.cu": text.encode(),
        "kernel.cubin": compiled.cubin,
        serial.FILE_NAME: serial.dumps(schedule).encode(),
    }
    shared.write_files(output, files)
    size, rate = cost.weight_bytes(schedule), READ_RATES[gpu.name]
    for name, value in {
        "model": model,
        "target": f"{gpu.name} (sm_{gpu.arch}, {gpu.sms} SMs), precision {promise}, max_context {context}",
        "schedule": f"the winner in {tuned}" if tuned else "the defaults",
        "phases": f"{cost.phase_count(schedule)} a token",
        "tasks": f"{cost.task_count(schedule)} a token",
        "bytes a token": f"{size} ({size / 1e9:.3f} GB of weights)",
        "KV cache": f"{cost.cache_bytes(schedule, 1)} bytes a position",
        "kernel": f"{compiled.registers} registers, {compiled.local_bytes} bytes spilled, "
        f"{block.shared_bytes(schedule)} bytes of shared memory",
        "verdict": _safe(schedule),
        "ceiling": f"{1000 * size / rate:.3f} ms a token, {rate / size:.0f} tokens/s, at {rate / 1e12:.2f} TB/s",
        "wrote": ", ".join(str(output / name) for name in files),
    }.items():
        print(f"{name:14}{value}")


def validate(
    schedule: Annotated[Path, typer.Argument(help="A schedule.json, or its folder.", show_default=False)],
    as_json: shared.Json = False,
) -> None:
    """Give the validator's verdict on a schedule. Exits with 1 unless it is safe."""
    loaded = serial.load(schedule)
    problems = certify.validate(loaded)
    if as_json:
        shared.print_json({"safe": not problems, "problems": [asdict(problem) for problem in problems]})
    else:
        print("\n".join(["unsafe:", *(f"  {problem}" for problem in problems)]) if problems else _safe(loaded))
    raise typer.Exit(bool(problems))


def _safe(schedule: Schedule) -> str:
    return f"safe: no deadlock, race, unwritten read or access out of bounds in {schedule.max_context} positions"
