"""Rules on split attention. They hold for any position, and so for any number of parts."""

from collections import Counter
from collections.abc import Iterator

from megac.ir import block
from megac.ir.ops import Attention, Scan, operands
from megac.ir.schedule import Schedule
from megac.validator.form import MAX_EXTENT
from megac.validator.verdict import Problem


def scans(schedule: Schedule) -> Iterator[Problem]:
    """A stamp that attention waits for is written, earlier in the same pass, by a scan that cuts the past alike."""
    stamped = {buffer.name for buffer in schedule.arena.buffers if buffer.stamped and not buffer.tagged}
    uses: Counter[object] = Counter()
    for stage in schedule.stages:
        unmerged: dict[str, Scan] = {}
        for phase in stage.phases:
            for op in phase.ops:
                uses.update(getattr(op, field, None) for field in ("output", "ranks", "picks", "parts"))
                uses.update(load.name for load in operands(op) if load.space == "buffer")
                if isinstance(op, Attention) and op.parts is not None:
                    scan = unmerged.pop(op.parts, None)
                    if not scan or (scan.shape, scan.windows, scan.cache) != (op.shape, op.windows, op.cache):
                        yield Problem("scans", f"No scan like {op.label} writes {op.parts} earlier in its stage.")
            unmerged |= {op.output: op for op in phase.ops if isinstance(op, Scan)}
        yield from (Problem("scans", f"No attention merges the parts of {op.label}.") for op in unmerged.values())
    for op in (op for _, op in schedule.ops() if isinstance(op, Scan)):
        above, step, most = op.split.above, op.split.step, op.split.most
        if op.output not in stamped or uses[op.output] != 2:
            yield Problem("scans", f"{op.output} must be stamped, untagged, and used by one scan and one attention.")
        cuts = 0 <= above <= MAX_EXTENT and 0 < step <= MAX_EXTENT and not step % block.KV_ROWS and most <= 1024
        if not cuts or op.sequences != schedule.batch:
            message = f"{op.label} must serve the batch, in at most 1024 parts, in steps of {block.KV_ROWS} positions."
            yield Problem("scans", message)
    for name in {buffer.name for buffer in schedule.arena.buffers if buffer.stamped} - schedule.scans().keys():
        yield Problem("scans", f"{name} is stamped, as only a scan's output may be.")
