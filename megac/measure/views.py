"""A timeline's last step as a Perfetto trace, and as a picture."""

import io
import json
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from megac.measure.timeline import Moment, Timeline, phase_name

VERSION = 1

_PARTS = {"waiting for a counter": "#d9d9d9", "fetching inputs": "#f2a93b", "working": "#2b6cb0"}
_PIXELS = 2400


def _tasks(timeline: Timeline) -> Iterator[tuple[int, str, int, list[float]]]:
    """Each task's SM, label, pass and moments."""
    for (phase, layer), moments in zip(timeline.turns(), timeline.micros[-1], strict=True):
        for task in phase.tasks:
            yield task.sm, phase.ops[task.op].label, layer, moments[task.sm].tolist()


def perfetto_trace(timeline: Timeline) -> bytes:
    """In the Trace Event format: a process for the warps that compute and one for the producers, a thread an SM."""
    origin = float(timeline.micros[-1, ..., Moment.ISSUING].min(initial=timeline.micros[-1, ..., Moment.BEGUN].min()))
    events: list[dict[str, Any]] = []

    def add(process: int, sm: int, name: str, start: float, stop: float, **args: float) -> None:
        if stop > start:
            times = {"ts": round(start - origin, 3), "dur": round(stop - start, 3)}
            events.append({"ph": "X", "pid": process, "tid": sm + 1, "name": name, **times, "args": args})

    for process, name in ((1, "consumers"), (2, "producers")):
        events.append({"ph": "M", "pid": process, "name": "process_name", "args": {"name": name}})
        for sm in range(timeline.schedule.sms):
            events.append(
                {"ph": "M", "pid": process, "tid": sm + 1, "name": "thread_name", "args": {"name": f"SM {sm:03}"}}
            )
    for sm, label, layer, at in _tasks(timeline):
        add(1, sm, "wait", at[Moment.BEGUN], at[Moment.READY])
        add(1, sm, "fetch", at[Moment.READY], at[Moment.FED])
        add(1, sm, label, at[Moment.FED], at[Moment.DONE], layer=layer, starved_us=at[Moment.STARVED])
        add(2, sm, label, at[Moment.ISSUING], at[Moment.ISSUED], layer=layer, ring_full_us=at[Moment.BLOCKED])
    trace = {"traceEvents": events, "displayTimeUnit": "ns", "otherData": {"format": "megac-trace", "version": VERSION}}
    return json.dumps(trace, separators=(",", ":")).encode()


def picture(timeline: Timeline, title: str) -> bytes:
    """A PNG of the whole step, and of the middle pass of its longest loop."""
    turns, moments = timeline.turns(), timeline.micros[-1]
    ends = np.maximum.accumulate(
        [at[[t.sm for t in p.tasks], Moment.DONE].max() for (p, _), at in zip(turns, moments, strict=True)]
    )
    edges = np.concatenate([[timeline.micros[-2, ..., Moment.DONE].max()], ends])
    loop = max(timeline.schedule.stages, key=lambda stage: (stage.repeat, len(stage.phases)))
    own = {id(phase) for phase in loop.phases}
    middle = [k for k, (phase, layer) in enumerate(turns) if id(phase) in own and layer == loop.repeat // 2]
    figure = Figure(figsize=(14, 9), layout="constrained")
    whole, zoomed = figure.subplots(2)
    for axes, start, stop in ((whole, edges[0], edges[-1]), (zoomed, edges[middle[0]], edges[middle[-1] + 1])):
        image = np.zeros((timeline.schedule.sms, _PIXELS))
        for sm, _, _, at in _tasks(timeline):
            pixels = [int(min(max((time - start) / (stop - start), 0), 1) * _PIXELS) for time in at[: Moment.DONE + 1]]
            for part in range(len(_PARTS)):
                image[sm, pixels[part] : pixels[part + 1]] = part + 1
        colours, extent = ListedColormap(["white", *_PARTS.values()]), (0, stop - start, timeline.schedule.sms, 0)
        axes.imshow(
            image, cmap=colours, vmin=0, vmax=len(_PARTS), aspect="auto", interpolation="nearest", extent=extent
        )
        axes.set(xlabel="microseconds", ylabel="SM")
    for turn in middle:
        start, stop = edges[turn : turn + 2] - edges[middle[0]]
        if stop > start:
            zoomed.axvline(stop, color="black", linewidth=0.6)
            name = phase_name(turns[turn][0]).rpartition(".")[2]
            zoomed.text((start + stop) / 2, 0, name, rotation=20, va="bottom", fontsize=9, parse_math=False)
    whole.set_title(f"{title}: one token, and below it pass {loop.repeat // 2}", parse_math=False)
    figure.legend(
        handles=[Patch(color=c, label=name) for name, c in _PARTS.items()], loc="outside lower center", ncols=3
    )
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=120)
    return png.getvalue()
