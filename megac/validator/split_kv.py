"""Rules on split attention. They hold for any rows at any positions, and so for any number of splits."""

from collections import Counter
from collections.abc import Iterator

from megac.ir import block
from megac.ir.ops import Attention, SplitKV, operands
from megac.ir.schedule import Schedule
from megac.validator.form import MAX_EXTENT
from megac.validator.verdict import Problem


def split_kvs(schedule: Schedule) -> Iterator[Problem]:
    """A stamp that attention waits for is written earlier in the pass, by a split-KV op that cuts the past alike."""
    stamped = {buffer.name for buffer in schedule.arena.buffers if buffer.stamped and not buffer.tagged}
    uses: Counter[object] = Counter()
    for stage in schedule.stages:
        unmerged: dict[str, tuple[SplitKV, tuple[int, ...]]] = {}
        for phase in stage.phases:
            for op in phase.ops:
                uses.update(getattr(op, field, None) for field in ("output", "ordinals", "picks", "partials"))
                uses.update(load.name for load in operands(op) if load.space == "buffer")
                if isinstance(op, Attention) and op.partials is not None:
                    split_kv, skips = unmerged.pop(op.partials, (None, ()))
                    if not split_kv or (_past(split_kv), skips) != (_past(op), phase.skips):
                        message = f"No split-KV op like {op.label} writes {op.partials} earlier in its stage."
                        yield Problem("scans", message)
            unmerged |= {op.output: (op, phase.skips) for op in phase.ops if isinstance(op, SplitKV)}
        yield from (Problem("scans", f"No attention merges the partials of {op.label}.") for op, _ in unmerged.values())
    for op in (op for _, op in schedule.ops() if isinstance(op, SplitKV)):
        above, step, most = op.split.above, op.split.step, op.split.most
        if op.output not in stamped or uses[op.output] != 2:
            message = f"{op.output} must be stamped, untagged, and used by one split-KV op and one attention."
            yield Problem("scans", message)
        cuts = 0 <= above <= MAX_EXTENT and 0 < step <= MAX_EXTENT and not step % block.KV_ROWS and most <= 1024
        if not cuts or op.step_rows != schedule.batch:
            message = f"{op.label} must serve the batch, in at most 1024 splits, in steps of {block.KV_ROWS} positions."
            yield Problem("scans", message)
        most_rows = 1 if block.is_wide(op.shape) else schedule.batch
        if not 1 <= op.bundle <= most_rows:
            yield Problem("scans", f"{op.label} must bundle 1 to {most_rows} rows, not {op.bundle}.")
    for name in {buffer.name for buffer in schedule.arena.buffers if buffer.stamped} - schedule.split_kvs().keys():
        yield Problem("scans", f"{name} is stamped, as only a split-KV op's output may be.")


def _past(op: Attention | SplitKV) -> tuple:
    """What decides which keys and values an op attends to."""
    return op.shape, op.windows, op.cache, op.layers
