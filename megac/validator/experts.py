"""Rules on products with experts. They hold for any numbers that a route can give at run time."""

from collections.abc import Iterator

from megac.ir import block
from megac.ir.ops import Product, Route
from megac.ir.schedule import Schedule
from megac.validator.verdict import Problem, task_name


def experts(schedule: Schedule) -> Iterator[Problem]:
    """Each number is an expert's, and each copy of the ring's lies within one expert."""
    weights = {weight.name: weight for weight in schedule.weights}
    ops = [op for _, op in schedule.ops()]
    for op in ops:
        if not isinstance(op, Product) or not op.experts:
            continue
        faults, route, count = [], op.experts.route, op.experts.count
        shapes, item = {weights[name].shape for name in op.matrices}, weights[op.matrices[0]].column_bytes
        if op.picks or count < 1 or len(shapes) > 1 or len(min(shapes)) != 3:
            yield Problem("experts", f"{op.label} needs matrices of one shape [experts, out, in], and may not pick.")
            continue
        if op.experts.axis == "rows":
            left_over = op.rows % (count * block.unit_rows(weights[op.matrices[0]]))
        elif (format := weights[op.matrices[0]].format) and format.lossless:
            left_over = op.columns % (count * block.RECORD_COLUMNS)
        else:
            left_over = op.columns * item % (count * block.STRIP_BYTES)
        if left_over:
            faults.append("does not give each expert whole units of rows, or whole strips or records of columns")
        if schedule.ring.share:
            faults += block.sharing_faults(op, weights[op.matrices[0]], schedule.batch)
        for writer in (
            other for other in ops if route in (getattr(other, name, None) for name in ("output", "ordinals"))
        ):
            if not isinstance(writer, Route) or writer.count != count or writer.size > min(shapes)[0]:
                faults.append(f"takes {count} of {min(shapes)[0]} experts from {writer.label}, which can name others")
        yield from (Problem("experts", f"{op.label} {fault}.") for fault in faults)
    for place, phase in enumerate(schedule.phases()):
        for task in phase.tasks:
            chosen = getattr(phase.ops[task.op], "experts", None)
            if (task.lead and (schedule.ring.share or not chosen)) or (
                chosen and chosen.axis == "rows" and task.start % block.UNIT_ROWS
            ):
                name = task_name(place, phase, task)
                message = f"{name} starts within a unit of an expert's rows, or its producer waits and reads no route."
                yield Problem("experts", message, (name,))
