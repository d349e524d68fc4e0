"""The words of a recurrent state that each task touches, as convolution.cuh and recurrence.cuh address them."""

from megac.ir.ops import Convolution, Recurrence
from tests.oracle.accesses import TILE_COLUMNS, span, tiles
from tests.oracle.failure import require

LOGGED = 8


def state_words(op, task):
    """From the start of a pass's state. A task reads and writes them all, for one row or another."""
    words = 0
    if isinstance(op, Convolution):
        for slot in range(op.taps + LOGGED):
            words |= span(task.start, task.stop) << slot * op.channels
        return words
    size, log = op.shape.key_size, LOGGED * (op.shape.key_size + TILE_COLUMNS + 4)
    for tile, (_, first, stop) in enumerate(tiles(op, task), task.start):
        words |= span(first * size, stop * size)
        words |= span(tile * log, (tile + 1) * log) << op.shape.heads * op.shape.value_size * size
    return words


def check_state(schedule, phases):
    """Nothing orders two SMs on the state, and a pass must find what it left. So no two may share a word."""
    taken, running = 0, iter(phases)
    for stage in schedule.stages:
        for phase in stage.phases:
            for task, op, _ in (entry for entry in next(running) if isinstance(entry[1], Convolution | Recurrence)):
                own = state_words(op, task)
                for layer in (layer for layer in range(stage.repeat) if layer not in phase.skips):
                    require(layer < len(op.offsets), "undefined", f"a pass of {op.label} has no state")
                    offset = op.offsets[layer]
                    inside = 0 <= offset <= schedule.recurrent - own.bit_length()
                    require(inside, "bounds", f"{op.label} reaches outside the recurrent state")
                    require(
                        isinstance(op, Convolution) or offset % 4 == 0, "bounds", f"{op.label} has a misaligned state"
                    )
                    require(
                        not taken & own << offset, "alias", f"{op.label} shares its state with another task or pass"
                    )
                    taken |= own << offset
