"""Ranks as the threads of one process: for the twin, and for kernels side by side on one GPU."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace

import torch

from megac.errors import DeviceError
from megac.generation import spread
from megac.ir.target import TARGETS
from megac.models.trace import trace
from megac.runtime.group import Group
from megac.runtime.weights import pack_weights
from megac.schedule.knobs import Knobs
from megac.schedule.plan import plan
from megac.validator.certify import certify
from tests import tiny

_PATIENCE = 300  # seconds


class Thread(Group):
    def __init__(self, rank, board, barrier):
        self.rank, self.count, self.board, self.barrier = rank, len(board), board, barrier

    def gathered(self, value):
        try:
            self.board[self.rank] = value
            self.barrier.wait(_PATIENCE)
            values = list(self.board)
            self.barrier.wait(_PATIENCE)
        except threading.BrokenBarrierError:
            raise DeviceError("Another thread has ended.") from None
        return values

    def add_up(self, values):
        values.copy_(sum(own.to(values.device) for own in self.gathered(values.to("cpu", copy=True))))

    def mapped(self, words, device):
        return self.gathered(torch.full((words,), -1, dtype=torch.int64, device=device))

    def tell(self, order):
        return self.gathered(order)[0]

    def loading(self):
        return nullcontext()


def team(count):
    board, barrier = [None] * count, threading.Barrier(count)
    return [Thread(rank, board, barrier) for rank in range(count)]


def on_each(ranks, function, *each):
    """`function(rank, its own of each list)`, side by side. The first error ends the others, and is raised."""
    errors = []

    def run(rank, *own):
        try:
            return function(rank, *own)
        except BaseException as error:
            errors.append(error)
            rank.barrier.abort()

    with ThreadPoolExecutor(len(ranks)) as pool:
        results = list(pool.map(run, ranks, *each))
    if errors:
        raise errors[0]
    return results


def lower(model, ranks, precision="exact", max_context=64, target=TARGETS["h100"], variant=None, **knobs):
    """As `tiny.lower`, for each rank."""
    shell = spread.shell_of(model, None, None)
    whole = trace(shell)
    shares = [spread.for_rank(model, shell, whole, rank, model.device) for rank in ranks]
    certified = certify(plan(shares[0].graph, target, precision, max_context, Knobs(**knobs), variant))
    tables = whole.tables.compute(max_context, shares[0].derived.constants, model.device)
    first = tiny.Lowered(model, certified, tables, {})
    weights = (own.derived.constants for own in shares)
    return [replace(first, copies=own | pack_weights(first.schedule, own)) for own in weights]
