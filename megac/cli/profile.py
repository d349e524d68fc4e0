"""The command that shows where a token's time goes."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Column, Table

from megac.cli import shared, terminal
from megac.errors import DeviceError
from megac.ir import cost
from megac.schedule.knobs import Variant
from megac.validator.form import MAX_EXTENT

TRACE, PICTURE = "trace.json", "timeline.png"


def profile(
    model: shared.Model,
    context: Annotated[int, typer.Option(min=1, max=MAX_EXTENT, help="The first position that is recorded.")] = 128,
    batch: shared.Batch = 1,
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write.")] = Path("megac-profile"),
    random_weights: shared.RandomWeights = False,
    revision: shared.Revision = None,
    precision: shared.Precision = None,
    device: shared.Device = None,
    dtype: shared.DType = None,
    quantize: shared.Quantize = None,
    schedule: shared.Schedule = None,
    as_json: shared.Json = False,
) -> None:
    """Record each SM's timeline in the kernel, and rank the phases by the time that they lose. Needs a GPU."""
    from megac.compiler.options import parse_device
    from megac.generation.adapter import engine_of
    from megac.measure import timeline, views
    from megac.measure.ceiling import ceiling_seconds
    from megac.measure.rig import rig
    from megac.runtime.cuda import CudaExecutor

    variant = Variant(shared.kernel_batch(batch))
    if parse_device(device).type != "cuda":
        raise DeviceError("`megac profile` needs a GPU: the timeline is recorded inside the kernel.")
    shared.write_files(output, {})
    built = shared.Recipe(
        model, revision, precision, device, dtype, quantize, schedule, None, random_weights
    ).compiled()
    engine, where = engine_of(built), built.device
    certified = engine.planner(variant, context)
    size = cost.weight_bytes(certified.schedule) + variant.batch * cost.attended_bytes(certified.schedule, context)
    ceiling = ceiling_seconds(size, where)
    with rig(built, context + timeline.STEPS, variant.batch) as ready:
        plain = min(ready.step_seconds(engine.executor(variant, context), context, timeline.STEPS) for _ in range(3))
        recorded = timeline.record(ready, CudaExecutor(certified, where, timeline=True), context)
    losses = timeline.losses(recorded, size / ceiling)
    title = f"{terminal.visible(model)} at position {context}, batch {variant.batch}"
    shared.write_files(output, {TRACE: views.perfetto_trace(recorded), PICTURE: views.picture(recorded, title)})
    micros = {"ceiling": 1e6 * ceiling, "recording": sum(loss.time for loss in losses), "not recording": 1e6 * plain}
    gpu, files = certified.schedule.target.name, [str(output / name) for name in (TRACE, PICTURE)]
    if as_json:
        phases = [asdict(loss) for loss in losses]
        terminal.show_json({"model": model, "gpu": gpu, "us_per_token": micros, "phases": phases, "files": files})
        return
    numbers = (Column(name, justify="right") for name in ("passes", "lost", "time", "ceiling", "hand-over", "starved"))
    table = Table(Column("microseconds a token", overflow="fold"), *numbers)
    for loss in losses:
        times = loss.lost, loss.time, loss.ceiling, loss.hand_over, loss.starved
        table.add_row(terminal.visible(loss.phase), str(loss.passes), *(f"{time:.1f}" for time in times))
    terminal.show(f"{title}, on {gpu}")
    Console(markup=False, emoji=False).print(table)
    terminal.show(", ".join(f"{name} {time:.1f} us" for name, time in micros.items()))
    terminal.show(f"wrote {files[0]}, which ui.perfetto.dev opens, and {files[1]}")
