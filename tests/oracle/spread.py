"""Spread a generated schedule over ranks."""

from dataclasses import replace

from megac.ir.ops import Choose, Exchange, Product
from tests.oracle.accesses import kernel_of
from tests.oracle.edit import declared, ops_of, with_arena, with_buffer, with_each_task, with_op
from tests.oracle.exchanges import inbox_end


def exchanging(schedule):
    """The ops with an exchange, as (the phase's place, the op)."""
    return [(place, op) for place, op in ops_of(schedule, object) if getattr(op, "exchange", None)]


def heads(schedule):
    return [(place, op) for place, op in ops_of(schedule, Product) if op.picks]


def packed_inbox(schedule):
    """Each op's words follow the last one's with no gap, so that an error of one word in any size shows."""
    end = 0
    for place, op in exchanging(schedule):
        exchange = replace(op.exchange, offset=end)
        schedule = with_op(schedule, place, op, exchange=exchange)
        end = inbox_end(replace(op, exchange=exchange), schedule)
    return replace(schedule, inbox=end)


def with_ordinals(schedule, size):
    """The head's ordinals move to the arena's end, where they have room for this many."""
    for name in {op.ordinals for _, op in heads(schedule)} - {None}:
        first = -(-schedule.arena.words // 4) * 4
        schedule = with_buffer(schedule, name, offset=first, size=size)
        schedule = with_arena(schedule, words=first + schedule.batch * -(-size // 4) * 4)
    return schedule


def spread(schedule, ranks, vocabulary=0):
    """The ranks exchange their choice, and with a `vocabulary` the head gathers. The tasks keep their waits."""
    for place, op in ops_of(schedule, Choose):
        schedule = with_op(schedule, place, op, exchange=Exchange())
    for place, op in heads(schedule) if vocabulary else ():
        schedule = with_ordinals(with_op(schedule, place, op, exchange=Exchange(), vocabulary=vocabulary), vocabulary)
    schedule = packed_inbox(replace(schedule, ranks=ranks))
    kernel = kernel_of(schedule)
    return with_each_task(schedule, lambda op, task: declared(op, task, kernel))
