"""The reference for the tasks that keep a recurrent state: one position after another, in the kernel's memory."""

from collections.abc import Callable

import torch

from megac.ir.ops import Convolution, Recurrence
from megac.runtime import recurrent
from megac.runtime.formula import Formula, Operands
from megac.runtime.request import Row

# It takes the step's rows; the words of each one's state, or None if its sequence has ended; and the op's output.
Task = Callable[[Operands, list[Row], list[torch.Tensor | None], torch.Tensor], None]


def convolution(op: Convolution, start: int, stop: int) -> Task:
    input, taps = Formula(op.input, start, stop), Formula(op.weights, start * op.taps, stop * op.taps)

    def task(operands: Operands, rows: list[Row], states: list[torch.Tensor | None], output: torch.Tensor) -> None:
        inputs, weights = input(operands).expand(len(rows), -1), taps(operands).view(-1, op.taps)
        for k, (row, words) in enumerate(zip(rows, states, strict=True)):
            if words is not None:
                kept = recurrent.inputs_of(op, words)
                kept[row.position % len(kept), start:stop] = inputs[k]
                window = recurrent.last_inputs(op, words, row.position + 1, op.taps)[:, start:stop]
                output[k, start:stop] = (window * weights.T).sum(0)

    return task


def recurrence(op: Recurrence, start: int, stop: int) -> Task:
    shape, size = op.shape, op.shape.key_size
    formulas = [Formula(expr, 0, shape.groups * size, head=size) for expr in (op.query, op.key)]
    formulas += [Formula(op.value, 0, shape.heads * shape.value_size)]
    formulas += [Formula(expr, 0, shape.heads) for expr in (op.decay, op.rate)]

    def take_tile(tile: int, row: Row, place: int, words: torch.Tensor, *parts: torch.Tensor) -> torch.Tensor:
        """The row is at this `place` in its run. Its S is the stored one, with the run's earlier entries."""
        head, columns = tile // op.head_tiles, slice(op.first_column(tile), op.first_column(tile + 1))
        stored, log = recurrent.matrices_of(op, words).view(-1, size)[columns], recurrent.log_of(op, words)[tile]
        first = log[0, recurrent.POSITION].view(torch.int32)
        matrix = stored.clone() if row.position else torch.zeros_like(stored)
        for entry in log[: row.position - int(first)] if row.position else ():
            matrix = matrix * entry[recurrent.DECAY] + entry[size : size + len(matrix), None] * entry[:size]
        if not place:
            stored[:], first[...] = matrix, row.position
        query, key = (part.view(shape.groups, size)[head * shape.groups // shape.heads] for part in parts[:2])
        decay, rate = parts[3][head].exp(), parts[4][head]
        update = rate * (parts[2][columns] - (decay * matrix @ key if shape.corrects else 0))
        log[place, :size], log[place, size : size + len(update)], log[place, recurrent.DECAY] = key, update, decay
        return (matrix * decay + update[:, None] * key) @ query

    def task(operands: Operands, rows: list[Row], states: list[torch.Tensor | None], output: torch.Tensor) -> None:
        parts = [formula(operands).expand(len(rows), -1).contiguous() for formula in formulas]
        for k, (row, words) in enumerate(zip(rows, states, strict=True)):
            if words is not None:
                tiles = [take_tile(n, row, k - row.first, words, *(x[k] for x in parts)) for n in range(start, stop)]
                output[k, op.first_column(start) : op.first_column(stop)] = torch.cat(tiles)

    return task
