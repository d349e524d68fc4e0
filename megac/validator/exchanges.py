"""Rules on what passes between ranks.

Every rank runs this one schedule, and ranks share nothing but their inboxes. There a task exchanges words with its
*peers*: the same task on each rank. It sends the n-th exchange's words to all of them, and then waits for theirs, each
of which carries n as its stamp. No other rule relies on an exchange, so to those it is only a delay. For any timing:

- The delay ends. A peer's waits are for earlier phases of its own rank, and it sends before it waits. So the first
  unfinished phase of all the ranks together can always finish.
- No word is lost, given two copies that the exchanges take in turn. A thread overwrites the words of exchange n
  with those of n + 2, by when it has received n + 1. Its peer sent that after it had read n.
"""

from collections.abc import Iterator

from megac.ir import block
from megac.ir.ops import Choose, Map, Op, Product, exchange_of
from megac.ir.schedule import Schedule
from megac.validator.verdict import Problem

MAX_INBOX_WORDS = 1 << 27
MAX_COPIES = 4


def exchanges(schedule: Schedule) -> Iterator[Problem]:
    ranks, spans = schedule.ranks, []
    for _, op in schedule.ops():
        yield from (Problem("ranks", f"{op.label} {fault}.") for fault in _form_faults(op, ranks))
        if not (exchange := exchange_of(op)):
            continue
        if exchange.scope != "sys":
            yield Problem("scope", f"{op.label} reaches other GPUs at .{exchange.scope} scope, and that takes .sys.")
        if not 2 <= exchange.copies <= MAX_COPIES:
            message = (
                f"{op.label} needs 2 to {MAX_COPIES} copies, or a rank may overwrite what its peer has yet to read."
            )
            yield Problem("inbox", message)
        spans.append((exchange.offset, exchange.offset + block.inbox_words(op, schedule), op.label))
    end, previous = 0, "the inbox's start"
    for start, stop, label in sorted(spans):
        if start < end or stop > schedule.inbox:
            yield Problem(
                "inbox", f"The words of {label} overlap {previous}, or end past the inbox's {schedule.inbox}."
            )
        end, previous = max(end, stop), f"those of {label}"
    if not 0 <= schedule.inbox <= MAX_INBOX_WORDS:
        yield Problem("limits", f"inbox words: {schedule.inbox} is outside 0 to {MAX_INBOX_WORDS}.")


def _form_faults(op: Op, ranks: int) -> Iterator[str]:
    exchanging = bool(exchange_of(op))
    if exchanging and ranks == 1:
        yield "has an exchange, and there is one rank"
    if isinstance(op, Choose) and ranks > 1 and not exchanging:
        yield "must exchange its choice, or the ranks may not stop together"
    if isinstance(op, Map) and exchanging and op.width == 1:
        yield "has an exchange, as only a map of sums may"
    if isinstance(op, Product):
        if exchanging and (op.blocks > 1 or (op.experts and op.experts.axis == "rows")):
            yield "has an exchange, so it may have no blocks, and no experts one below another"
        if not (op.rows <= op.vocabulary <= ranks * op.rows if exchanging and op.picks else op.vocabulary == 0):
            yield "must have a vocabulary just if it gathers logits, and the ranks' rows must cover that"
