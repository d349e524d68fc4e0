"""Where an exchange's words lie in an inbox, as `Exchange::place` finds them, and what goes wrong in any timing."""

from itertools import pairwise

from megac.ir.ops import Choose, Map, Product
from tests.oracle.accesses import extent, logits, shared_axis, span
from tests.oracle.failure import require

NAMED_RANKS = 8  # the inboxes that a launch has pointers for


def exchanges(op, ranks):
    """Whether the op's template sends anything. Neither a map of elements nor a lone rank's choice does."""
    ignored = (isinstance(op, Map) and op.width == 1) or (isinstance(op, Choose) and ranks == 1)
    return getattr(op, "exchange", None) is not None and not ignored


def _per_result(op):
    """A reduction sends each matrix's dot product. A gather sends the finished logit."""
    return len(op.matrices) if isinstance(op, Product) and not op.picks else 1


def _row_words(op, schedule):
    """Each SM's choice is a token and an ending."""
    return 2 * schedule.sms if isinstance(op, Choose) else extent(op) * _per_result(op)


def _row_start(op, schedule, copy, sender, row):
    return op.exchange.offset + ((copy * schedule.ranks + sender) * schedule.batch + row) * _row_words(op, schedule)


def inbox_end(op, schedule):
    """The word after the last that any run of the op uses."""
    return _row_start(op, schedule, op.exchange.copies, 0, 0)


def sent(op, task, schedule, stamp, sender):
    """The range of words that one run of a task fills in every rank's inbox, for each row."""
    start, stop = (edge * _per_result(op) for edge in (task.start, task.stop))
    if isinstance(op, Choose):
        start, stop = 2 * task.sm, 2 * task.sm + 2
    firsts = (_row_start(op, schedule, stamp % op.exchange.copies, sender, row) for row in range(schedule.batch))
    return tuple((first + start, first + stop) for first in firsts if start < stop)


def check_exchanges(schedule, kernel, phases):
    ranks, tokens = schedule.ranks, 0
    for task, op, _ in (entry for phase in phases for entry in phase):
        if exchanges(op, ranks):
            _check_task(schedule, kernel, task, op)
        elif ranks > 1:
            require(not isinstance(op, Choose), "never-stops", "each rank chooses alone, and may run on alone")
            require(not getattr(op, "exchange", None), "coverage", f"{op.label} never adds the other ranks' terms")
        if isinstance(op, Product) and op.picks:
            require(op.rows <= kernel.vocabulary, "bounds", f"{op.label} has more rows than there are tokens")
            tokens |= logits(op, task, kernel)
    require(not tokens & ~span(0, kernel.vocabulary), "bounds", "the head takes a logit past its vocabulary")
    require(tokens == span(0, kernel.vocabulary), "coverage", "no rank has the logits of some tokens")


def _check_task(schedule, kernel, task, op):
    require(schedule.ranks > 1, "undefined", f"{op.label} sends words, and a lone rank has no inbox")
    require(op.exchange.copies > 0, "undefined", f"{op.label} has no copy of its words")
    # It sends under the number of a row's result, and receives under that of the listed experts' row.
    require(shared_axis(op, kernel) != "rows", "undefined", f"{op.label} awaits other words than its peers send")
    own = isinstance(op, Choose) or task.stop <= max(task.start, extent(op))
    require(own, "bounds", f"a task of {op.label} sends words into the place of another row or rank")
    inside = 0 <= op.exchange.offset <= inbox_end(op, schedule) <= schedule.inbox
    require(inside, "bounds", f"{op.label} sends words outside the inbox")


def check_apart(schedule):
    """Two ops that share a word may first collide on it after more steps than the oracle runs."""
    ops = sorted((op for _, op in schedule.ops() if exchanges(op, schedule.ranks)), key=lambda op: op.exchange.offset)
    for low, high in pairwise(ops):
        apart = inbox_end(low, schedule) <= high.exchange.offset
        require(apart, "alias", f"{low.label} and {high.label} share words of the inbox")
