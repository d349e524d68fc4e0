"""The rows of a step, and the launches that a schedule is tried with. A launch is its steps, and a step its runs."""

import random
from typing import NamedTuple

from megac.ir.ops import Attention, SplitKV

STEPS_BEFORE = 2  # that a launch takes before the number of splits changes
NEAR = 3  # positions that a step goes back when it drops drafts


class Run(NamedTuple):
    """Adjacent rows of one sequence, at consecutive positions. The rows after a step's last run are dead."""

    sequence: int
    position: int
    rows: int = 1

    def __str__(self):
        return f"sequence {self.sequence} at [{self.position}:{self.position + self.rows}]"


class Bundle(NamedTuple):
    """Rows of a run that share one read of its past."""

    run: Run
    first: int  # its first row, among the step's
    rows: int
    position: int  # of that row

    def length(self, window, member=0):
        """How many positions below the run's first a member attends to. The others do not come from the cache."""
        stop = self.run.position
        return max(0, min(stop, window - 1 - (self.position + member - stop))) if window else stop

    def splits(self, window, split):
        length = self.length(window)
        return min(split.most * self.rows, -(-length // split.step)) if split and length > split.above else 0


def bundles(runs, size):
    first = 0
    for run in runs:
        for offset in range(0, run.rows, size):
            yield Bundle(run, first + offset, min(size, run.rows - offset), run.position + offset)
        first += run.rows


def window_in(op, layer):
    return op.windows[layer] if op.windows else op.shape.window


def layer_in(op, layer):
    """Of its cache."""
    return op.layers[layer] if op.layers else layer


def launches(schedule, kernel, steps, seed):
    """Launches of at least `steps` steps. Only attention and split-KV ops depend on the rows."""
    batch, context = schedule.batch, schedule.max_context
    cuts = {
        (window_in(op, layer), kernel.split_of(op)[0])
        for stage, op in schedule.ops()
        if isinstance(op, Attention | SplitKV)
        for layer in range(min(stage.repeat, len(op.windows) or 1))
    }
    if not cuts:
        return [_one_each(batch, range(steps))]
    changes = sorted({position for cut in cuts for position in _changes(*cut, context)})
    firsts = (max(0, position - STEPS_BEFORE) for position in changes[:2])
    found = [_one_each(batch, range(first, first + steps)) for first in firsts]
    if changes:
        # The last split holds the oldest position, and the first the newest.
        last = changes[-1]
        oldest = min(last - _alone(last).length(window) for window, _ in cuts)
        found.append(_one_each(batch, (last - 1, last, last + 1, last, oldest)))
    else:
        found.append(_one_each(batch, (0, 1, 0, 1, 2)[:steps]))
    if changes and batch > 1:
        found.append(_drafts(batch, max(0, context - 2 * batch))[:steps])
    if changes or batch > 1:
        # Each schedule gets a launch of its own, and the same one every time.
        tiles = [(task.sm, task.stop, len(task.waits)) for phase in schedule.phases() for task in phase.tasks]
        found.append(_mixed(random.Random(f"{seed}/{tiles}"), batch, context, changes, steps))
    return list(dict.fromkeys(tuple(tuple(_within(run, context) for run in runs) for runs in one) for one in found))


def _alone(position):
    return Bundle(Run(0, position), 0, 1, position)


def _changes(window, split, context):
    """The positions at which a lone row has more splits than at the one before."""
    counts = [_alone(position).splits(window, split) for position in range(context if split else 0)]
    return [position for position in range(1, len(counts)) if counts[position] != counts[position - 1]]


def _one_each(batch, positions):
    return tuple(tuple(Run(sequence, position) for sequence in range(batch)) for position in positions)


def _drafts(batch, first):
    """One sequence takes all the rows. It goes on, goes back into the past that it has just read, and then slows."""
    runs = (first, batch), (first + batch, batch), (first + batch - 1, batch), (first + batch, 1), (first + batch, 2)
    return tuple((Run(0, *run),) for run in runs)


def _mixed(rng, batch, context, changes, steps):
    """Any sequences in any rows. Each goes on from its last position, or back by a little or a lot."""
    usual = [0, 1, *(max(0, position - 1) for position in changes)]
    lengths = [rng.choice((rng.choice(usual), rng.randrange(context))) for _ in range(max(2, batch // 2 + 1))]
    launch = []
    for _ in range(steps):
        free, runs = rng.choice((batch, rng.randint(1, batch))), []
        for sequence in rng.sample(range(len(lengths)), len(lengths)):
            if free:
                length = lengths[sequence]
                position = rng.choice((length, length, max(0, length - rng.randint(1, NEAR)), rng.randint(0, length)))
                runs.append(_within(Run(sequence, position, rng.randint(1, free)), context))
                free, lengths[sequence] = free - runs[-1].rows, runs[-1].position + runs[-1].rows
        launch.append(tuple(runs))
    return launch


def _within(run, context):
    rows = min(run.rows, context)
    return Run(run.sequence, min(run.position, context - rows), rows)
