"""The rule on a sequence's recurrent state."""

from collections.abc import Iterator

from megac.ir import block
from megac.ir.ops import Recurrent
from megac.ir.schedule import Schedule
from megac.validator.verdict import Problem

MAX_WORDS = 1 << 30


def recurrent(schedule: Schedule) -> Iterator[Problem]:
    """The passes of the recurrent ops fill the state exactly.

    Within a pass's words, each channel and each tile has its own, and the rule `placement` gives those to one task.
    So one SM makes every access to a word, in the order of its queue, whatever the rows are.
    """
    spans = []
    for (stage, op), (_, passes) in zip(schedule.ops(), schedule.op_passes(), strict=True):
        if isinstance(op, Recurrent):
            if len(op.offsets) != stage.repeat:
                yield Problem("recurrent", f"{op.label} needs a place in the recurrent state for each pass.")
                return
            spans += [(op.offsets[k], op.offsets[k] + block.recurrent_words(op)) for k in passes]
    spans.sort()
    if [0, *(stop for _, stop in spans)] != [*(start for start, _ in spans), min(schedule.recurrent, MAX_WORDS)]:
        yield Problem("recurrent", f"The recurrent ops overlap, or do not fill a state of {schedule.recurrent} words.")
