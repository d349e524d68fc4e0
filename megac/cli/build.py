"""The commands that need no weights and no GPU."""

import os
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any

import typer

from megac.cli import shared, terminal
from megac.cli.memory import RESERVE, memory_of, quantize_that_fits, ranks_that_fit
from megac.compiler.job import Job
from megac.compiler.winners import Winners
from megac.errors import InputError
from megac.ir import block, cost, serial
from megac.ir.schedule import Schedule
from megac.ir.target import MEMORY_BYTES, READ_RATES, TARGETS, target_named
from megac.schedule.knobs import Variant
from megac.schedule.shard import shard
from megac.validator import certify


def compile(
    model: shared.Model,
    target: Annotated[str, typer.Option(help=f"One of {', '.join(TARGETS)}.")] = "h100",
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write.")] = Path("megac-out"),
    revision: shared.Revision = None,
    precision: shared.Precision = None,
    max_context: shared.MaxContext = None,
    dtype: shared.DType = None,
    quantize: shared.Quantize = None,
    tensor_parallel: shared.TensorParallel = 1,
    as_json: shared.Json = False,
) -> None:
    """Write a model's kernel.cu, kernel.cubin and schedule.json. Needs only its config."""
    gpu = target_named(target)
    if os.path.isfile(output):
        raise InputError(f"{output} is a file. Give a folder for the output.")
    terminal.progress(f"tracing {model}")
    from megac.codegen import cache, source
    from megac.compiler import options

    promise, context = options.parse_precision(precision or "fast"), options.parse_context(max_context)
    checkpoint = shared.Recipe(model, revision, precision, None, dtype, quantize).checkpoint()
    context = options.fit_context(context, checkpoint.traced.tables.positions)
    terminal.progress(f"scheduling for {gpu.name}, and validating")
    graph = shard(checkpoint.traced.graph, tensor_parallel)[0] if tensor_parallel > 1 else checkpoint.traced.graph
    winners = Winners(Job(graph, gpu, promise, context))
    certified, (_, tuned) = winners(Variant(), 1), winners.nearest(1, 1)
    terminal.progress(f"compiling the kernel for sm_{gpu.arch}")
    schedule, text = certified.schedule, source.render(certified)
    compiled = cache.build(text, gpu.arch)
    files = {
        "kernel.cu": text.encode(),
        "kernel.cubin": compiled.cubin,
        serial.FILE_NAME: serial.dumps(schedule).encode(),
    }
    shared.write_files(output, files)
    size, rate, memory = cost.weight_bytes(schedule), READ_RATES[gpu.name], memory_of(checkpoint, graph, schedule)
    fits = memory.positions(gpu.name) > 0
    report = {
        "model": model,
        "target": gpu.name,
        "arch": gpu.arch,
        "sms": gpu.sms,
        "ranks": schedule.ranks,  # The sizes below are those of one.
        "exchanges": cost.exchange_count(schedule),
        "precision": promise,
        "max_context": context,
        "winner": tuned and str(tuned),
        "phases": cost.phase_count(schedule),
        "tasks": cost.task_count(schedule),
        "bytes_per_token": size,
        "registers": compiled.registers,
        "spilled_bytes": compiled.local_bytes,
        "shared_bytes": block.shared_bytes(schedule),
        "safe": True,  # An unsafe schedule has raised by now.
        "weight_bytes": memory.weights,
        "copy_bytes": memory.copies,
        "kv_bytes_per_position": cost.cache_bytes(schedule, 1),
        "recurrent_bytes": memory.recurrent,
        "gpu_bytes": MEMORY_BYTES[gpu.name],
        "fits": fits,
        "positions_that_fit": memory.positions(gpu.name),
        "quantize_that_fits": None if fits or graph.ranks > 1 else quantize_that_fits(checkpoint, memory, gpu.name),
        "ranks_that_fit": None if fits else ranks_that_fit(checkpoint, memory, graph.ranks, gpu.name),
        "targets_that_fit": [name for name in TARGETS if memory.positions(name)],
        "ceiling": {"ms_per_token": 1000 * size / rate, "tokens_per_second": rate / size} if fits else None,
        "files": [str(output / name) for name in files],
    }
    if as_json:
        terminal.show_json(report)
    else:
        terminal.show(*(f"{name:14}{line}" for name, line in _in_words(report, schedule).items()))


def _in_words(report: dict[str, Any], schedule: Schedule) -> dict[str, str]:
    r = SimpleNamespace(**report)
    card = f"the {r.target}'s {r.gpu_bytes / 1e9:.1f} GB"
    if r.fits:
        ms, speed = r.ceiling.values()
        fit = f"yes: {card} leave room for about {r.positions_that_fit} positions"
        ceiling = f"{ms:.3f} ms a token, {speed:.0f} tokens/s, at {READ_RATES[r.target] / 1e12:.2f} TB/s"
    else:
        ways = [f"--quantize {r.quantize_that_fits}"] if r.quantize_that_fits else []
        ways += [f"--tensor-parallel {r.ranks_that_fit}"] if r.ranks_that_fit else []
        ways += [f"a larger GPU ({', '.join(r.targets_that_fit)})"] if r.targets_that_fit else []
        fit = (
            f"no: the model does not fit in {card}, of which CUDA and the activations take about {RESERVE / 1e9:.0f}. "
        )
        fit += f"It would with {', or with '.join(ways)}." if ways else "Take a smaller model."
        ceiling = "none, since the model does not fit"
    return {
        "model": r.model,
        "target": f"{r.target} (sm_{r.arch}, {r.sms} SMs), precision {r.precision}, max_context {r.max_context}",
        **(
            {"ranks": f"{r.ranks}, with {r.exchanges} exchanges a token; the figures below are for each"}
            if r.ranks > 1
            else {}
        ),
        "schedule": f"the winner in {r.winner}" if r.winner else "the defaults",
        "phases": f"{r.phases} a token",
        "tasks": f"{r.tasks} a token",
        "bytes a token": f"{r.bytes_per_token} ({r.bytes_per_token / 1e9:.3f} GB of weights)",
        "memory": f"{r.weight_bytes / 1e9:.3f} GB of weights, and {r.copy_bytes / 1e9:.3f} GB of megac's copies",
        "KV cache": f"{r.kv_bytes_per_position} bytes a position",
        **({"state": f"{r.recurrent_bytes} bytes of recurrent state a sequence"} if r.recurrent_bytes else {}),
        "fits": fit,
        "kernel": f"{r.registers} registers, {r.spilled_bytes} bytes spilled, {r.shared_bytes} bytes of shared memory",
        "verdict": _safe(schedule),
        "ceiling": ceiling,
        "wrote": ", ".join(r.files),
    }


def validate(
    schedule: Annotated[Path, typer.Argument(help="A schedule.json, or its folder.", show_default=False)],
    as_json: shared.Json = False,
) -> None:
    """Give the validator's verdict on a schedule. Exits with 1 unless it is safe."""
    loaded = serial.load(schedule)
    problems = certify.validate(loaded)
    if as_json:
        terminal.show_json({"safe": not problems, "problems": [asdict(problem) for problem in problems]})
    else:
        terminal.show("unsafe:" if problems else _safe(loaded), *(f"  {problem}" for problem in problems))
    raise typer.Exit(bool(problems))


def _safe(schedule: Schedule) -> str:
    reach = f"{schedule.max_context} positions" + f", on {schedule.ranks} ranks" * (schedule.ranks > 1)
    return f"safe: no deadlock, race, unwritten read or access out of bounds in {reach}"
