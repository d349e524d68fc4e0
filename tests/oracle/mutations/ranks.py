"""Mutations of what passes between ranks: their number, the inbox, the exchanges and the head's vocabulary."""

from dataclasses import replace

from megac.ir.ops import Choose, Exchange, Map, Product, Sample
from tests.oracle.edit import ops_of, with_op
from tests.oracle.exchanges import inbox_end
from tests.oracle.mutations.pick import change_op, redeclare
from tests.oracle.spread import exchanging, heads, packed_inbox, with_ordinals


def _mostly_packed(schedule, rng):
    return packed_inbox(schedule) if rng.random() < 0.8 else schedule


def _some_exchange(schedule, rng, change):
    """An op in a loop comes up most, since only its runs can follow each other with no other exchange between."""
    if not (found := exchanging(schedule)):
        return schedule
    repeats = [stage.repeat for stage in schedule.stages for _ in stage.phases]
    ((place, op),) = rng.choices(found, [max(1, repeats[place]) ** 2 for place, _ in found])
    return with_op(schedule, place, op, exchange=change(op))


def _redeclared_logits(schedule):
    for place, _ in heads(schedule) + ops_of(schedule, Sample):
        schedule = redeclare(schedule, place, lambda task: task)
    return schedule


def change_copies(schedule, rng):
    copies = rng.choice((1, 1, 1, 1, 1, 3, 4, 5, 0))
    return _mostly_packed(_some_exchange(schedule, rng, lambda op: replace(op.exchange, copies=copies)), rng)


def narrow_scope(schedule, rng):
    return _some_exchange(schedule, rng, lambda op: replace(op.exchange, scope="gpu"))


def move_words(schedule, rng):
    """By a little, or onto either end of another op's. The inbox may grow to hold them."""

    def change(op):
        _, other = rng.choice(exchanging(schedule))
        offset = rng.choice((op.exchange.offset, other.exchange.offset, inbox_end(other, schedule)))
        return replace(op.exchange, offset=offset + rng.choice((0, 0, -1, 1, -2, 4)))

    moved = _some_exchange(schedule, rng, change)
    ends = [inbox_end(op, moved) for _, op in exchanging(moved) if rng.random() < 0.8]
    return replace(moved, inbox=max([moved.inbox, *ends]))


def resize_inbox(schedule, rng):
    end = max((inbox_end(op, schedule) for _, op in exchanging(schedule)), default=0)
    return replace(schedule, inbox=rng.choice((end, end - 1, end - 1, end + 1, end // 2, 0)))


def change_ranks(schedule, rng):
    schedule = replace(schedule, ranks=rng.choice((0, 1, 1, 2, 2, 3, 3, 4, 9)))
    return _mostly_packed(_redeclared_logits(schedule), rng)


def flip_exchange(schedule, rng):
    """Any op that has the field gains or loses its exchange. A head may keep its vocabulary."""
    if not (found := ops_of(schedule, Product | Map | Choose)):
        return schedule
    place, op = rng.choice(found)
    changes = {"exchange": None if op.exchange else Exchange()}
    if getattr(op, "picks", None) is True and rng.random() < 0.5:
        changes["vocabulary"] = 0 if op.exchange else op.rows
    return _mostly_packed(_redeclared_logits(with_op(schedule, place, op, **changes)), rng)


def change_vocabulary(schedule, rng):
    """Mostly the head's, to about the least or the most that the ranks' rows cover. The ordinals may follow."""
    place, op = rng.choice(heads(schedule) * 20 + ops_of(schedule, Product))
    size = max(0, rng.choice((op.rows, op.vocabulary, schedule.ranks * op.rows)) + rng.choice((-1, 0, 1)))
    schedule = change_op(schedule, rng, place, op, vocabulary=size)
    return with_ordinals(_redeclared_logits(schedule), size) if op.picks and size and rng.random() < 0.7 else schedule


EXCHANGES = (
    *(change_copies, change_copies, change_copies, narrow_scope, move_words, move_words, resize_inbox),
    *(change_ranks, flip_exchange, flip_exchange, change_vocabulary, change_vocabulary),
)
