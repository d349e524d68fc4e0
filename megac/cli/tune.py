"""The commands that search for a schedule, or let a script do so."""

import json
import os
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any

import typer

from megac.cli import shared, terminal, text
from megac.cli.search import Search, job_of, target_of
from megac.compiler import records
from megac.compiler.job import Job
from megac.compiler.settings import DEFAULTS, KNOBS, Settings, changed, check_settings, describe
from megac.compiler.winners import schedule_of
from megac.errors import InputError
from megac.ir import serial
from megac.ir.schedule import Schedule
from megac.ir.target import TARGETS, target_named
from megac.schedule.knobs import Variant
from megac.tuning.space import space_of
from megac.tuning.study import Study

NamedTarget = Annotated[str, typer.Option(help=f"What to schedule for without a GPU: one of {', '.join(TARGETS)}.")]


def tune(
    model: shared.Model,
    minutes: Annotated[float, typer.Option(min=0, max=1e5, help="The longest that the search runs.")] = 5,
    context: shared.Context = 128,
    batch: shared.Batch = 1,
    start: Annotated[
        str | None, typer.Option(help="Settings, as JSON, to search from in place of the records.")
    ] = None,
    jobs: Annotated[int | None, typer.Option(min=1, help="Compilers at once. By default nearly one a core.")] = None,
    random_weights: shared.RandomWeights = False,
    revision: shared.Revision = None,
    precision: shared.Precision = None,
    device: shared.Device = None,
    dtype: shared.DType = None,
    quantize: shared.Quantize = None,
    drafter: shared.Drafter = None,
    as_json: shared.Json = False,
) -> None:
    """Search for the fastest schedule on this GPU, and store it for `megac.compile`. Run it again to go on."""
    first = None if start is None else changed(check_settings(_json(os.fsencode(start), "--start")), {})
    shared.check_alone(batch, drafter)
    recipe = shared.Recipe(model, revision, precision, device, dtype, quantize, None, None, random_weights, drafter)
    search = Search(recipe, context, batch, first, jobs)
    results = search.run(60 * minutes)
    if as_json:
        found = results[""] if drafter is None else {"drafter": drafter, "programs": results}
        return terminal.show_json({"model": model, **found})
    for name, result in results.items():
        r = SimpleNamespace(**result)
        terminal.show(
            *[f"the {name} program"] * bool(name),
            f"{'winner':10}{r.schedule or describe(r.settings)}",
            f"{search.unit:10}{r.ms:.4f} ms on {r.gpu}, and {r.default_ms:.4f} with the defaults",
            f"{'records':10}{r.folder}: {records.WINNER}, {records.LOG}, {records.PLOT}",
        )


def space(
    model: shared.Model,
    context: shared.Context = 128,
    batch: shared.Batch = 1,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write the incumbent's schedule here.")] = None,
    target: NamedTarget = "h100",
    revision: shared.Revision = None,
    precision: shared.Precision = None,
    device: shared.Device = None,
    dtype: shared.DType = None,
    quantize: shared.Quantize = None,
    _: shared.AlwaysJson = True,
) -> None:
    """Print the search space and the incumbent as JSON. Needs only the config."""
    from megac.compiler import options

    gpu, promise = target_of(options.parse_device(device), target), options.parse_precision(precision or "fast")
    traced = shared.Recipe(model, revision, precision, device, dtype, quantize).checkpoint().traced
    longest = options.fit_context(options.UNLIMITED_CONTEXT, traced.tables.positions)
    job = Job(traced.graph, gpu, promise, longest, Variant(shared.kernel_batch(batch)))
    study = Study.of(job, context)
    winner, values = study.winner(), space_of(job.planned({}).schedule, may_pack=True)
    if output:
        output = output / serial.FILE_NAME if os.path.isdir(output) else output
        shared.write_files(
            output.parent, {output.name: serial.dumps(schedule_of(job, winner, study.folder).schedule).encode()}
        )
    knobs = {
        name: {"default": DEFAULTS[name], "values": values[name], "about": about}
        | ({"min": allowed[0], "max": allowed[-1], "step": allowed.step} if allowed else {})
        for name, (about, allowed) in KNOBS.items()
    }
    incumbent = {"settings": winner.settings, "schedule": winner.schedule, "ms": winner.ms}
    study_of = {"model": model, "gpu": gpu.name, "context": context, "batch": job.variant.batch}
    terminal.show_json({**study_of, "knobs": knobs, "incumbent": incumbent, "folder": str(study.folder)})


def evaluate(
    model: shared.Model,
    proposal: Annotated[str, typer.Argument(help="Settings or a schedule: JSON, its file, or - for standard input.")],
    context: shared.Context = 128,
    batch: shared.Batch = 1,
    target: NamedTarget = "h100",
    random_weights: shared.RandomWeights = False,
    revision: shared.Revision = None,
    precision: shared.Precision = None,
    device: shared.Device = None,
    dtype: shared.DType = None,
    quantize: shared.Quantize = None,
    _: shared.AlwaysJson = True,
) -> None:
    """Print one verdict on a proposal as JSON, and keep it if it wins. Exits with 1 if it is turned down."""
    try:
        proposed = _proposal(proposal)
    except InputError as error:
        trial = records.Trial("rejected", {}, reason=str(error))
    else:
        from megac.tuning.tuner import tuner

        target_named(target)
        built = shared.Recipe(
            model, revision, precision, device, dtype, quantize, random_weights=random_weights
        ).compiled()
        with tuner(built, job_of(built, batch, target), context, lambda _: None) as loop:
            trial = loop.evaluate(proposed)
    terminal.show_json({name: value for name, value in asdict(trial).items() if name not in ("build", "start")})
    raise typer.Exit(trial.verdict not in ("timed", "correct"))


def _json(data: bytes, origin: str) -> Any:
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{origin} is not valid JSON ({error}).") from None


def _proposal(given: str) -> Settings | Schedule:
    if given == "-":
        raw = serial.read_stream(text.stdin(), text.STDIN)
    else:
        raw = os.fsencode(given) if given.lstrip().startswith(("{", "[")) else serial.read(given)
    data = _json(raw, "The proposal")
    return serial.loads(raw, "The proposal") if isinstance(data, dict) and "format" in data else check_settings(data)
