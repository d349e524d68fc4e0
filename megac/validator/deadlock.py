"""No deadlock: every wait is for signals that come earlier in program order.

Queues, tags and the ring also block only on what comes earlier, so the first unfinished phase can
always finish. A wait for a later signal is refused, and its cycle is named where there is one.
"""

from bisect import bisect_left
from collections.abc import Iterator

import networkx as nx

from megac.ir.schedule import Schedule, Task, Wait
from megac.validator.runs import Run, Runs, signallers
from megac.validator.verdict import Problem

_NAMED = 8  # tasks of a cycle in the message


def deadlock(schedule: Schedule) -> Iterator[Problem]:
    waits = [
        [(task, wait) for task in phase.tasks for wait in task.waits + task.lead if wait.extra > 0]
        for phase in schedule.phases()
    ]
    if any(waits):
        runs = Runs(schedule)
        run = next(run for run in runs.all if waits[run.place])
        yield _explain(runs, run, *waits[run.place][0])


def _last_needed(runs: Runs, run: Run, wait: Wait) -> int | None:
    """The time of the run whose signal brings the counter to the wait's threshold."""
    rounds = bisect_left(runs.counts[wait.counter], runs.threshold(run, wait))
    return runs.times[wait.counter][rounds] if rounds < len(runs.times[wait.counter]) else None


def _explain(runs: Runs, start: Run, task: Task, wait: Wait) -> Problem:
    name, end = start.name(task.sm), _last_needed(runs, start, wait)
    graph = nx.DiGraph()  # edges lead from what waits to what it waits for
    previous: dict[int, int] = {}
    for run in runs.all[start.time - 1 : end or start.time]:
        for other in run.phase.tasks:
            graph.add_node((run.time, other.sm))
            if other.sm in previous:
                graph.add_edge((run.time, other.sm), (previous[other.sm], other.sm))
            previous[other.sm] = run.time
            for awaited in other.waits + other.lead:
                graph.add_edge((run.time, other.sm), (_last_needed(runs, run, awaited), awaited.counter))
        for counter in {t.signal.counter for t in run.phase.tasks if t.signal}:
            graph.add_edges_from(((run.time, counter), (run.time, t.sm)) for t in signallers(run.phase, counter))
    try:
        edges = nx.find_cycle(graph, (start.time, task.sm))
    except nx.NetworkXNoCycle:
        message = f"{name} waits on {wait.counter} for a signal that comes after it in program order, or never."
        return Problem("deadlock", message, (name,))
    cycle = tuple(runs.at(time).name(sm) for (time, sm), _ in edges if isinstance(sm, int))
    shown = [*cycle[:_NAMED], *(["..."] if len(cycle) > _NAMED else []), cycle[0]]
    return Problem("deadlock", f"These tasks wait in a cycle: {' waits for '.join(shown)}.", cycle)
