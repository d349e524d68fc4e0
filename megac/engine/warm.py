"""Build ahead all that a session could have to wait for."""

from megac.engine import speculate
from megac.engine.batcher import Batcher
from megac.engine.drafter import Drafting
from megac.engine.engine import MOST_ROWS, Engine
from megac.engine.sequence import Rules
from megac.engine.session import open_session
from megac.ir import block
from megac.runtime.prefill import BUCKETS, MOST_WHOLE
from megac.runtime.weights import Tensors
from megac.schedule.knobs import Variant

_SERVED_LENGTH = 32768  # tokens. A longer sequence waits once for longer tables, or for a kernel that was tuned for it.


def warm_up(
    engine: Engine, weights: Tensors, sequences: int, samples: bool, length: int, drafting: Drafting | None = None
) -> None:
    """For calls with this many sequences, of up to `length` tokens each."""
    length = min(length, engine.schedule.max_context)
    rows = next(count for count in block.BATCHES if count >= min(sequences, MOST_ROWS))
    with open_session(engine, weights):
        engine.weights.verify()
        if length > engine.traced.tables.switch:
            engine.tables(length, long=True)
        tables, models = engine.tables(length, long=False), drafting.drafter.models() if drafting else []
        for context in sorted({length, *(1 << n for n in range(length.bit_length()))}):  # each may have a tuned kernel
            for count in {rows, MOST_ROWS} if engine.fits_most_rows(samples, context) else {rows}:
                engine.bind(engine.executor(Variant(count, samples), context), tables)
            if drafting:
                speculate.ready(engine, drafting, models, samples, context, context)
        head = engine.executor(Variant(rows, samples, head_alone=True), length)
        engine.bind(head, engine.head_tables(head))
        _prefills(engine, tables, sequences, length)
        for own, tensors in models[:1]:
            length = min(length, own.schedule.max_context, max(BUCKETS))
            with own.serving(tensors):
                read = speculate.drafter_tables(own, length, engine.pool.new(length), own.pool.new(1))
                _prefills(own, read, 1, length)


def warm_batcher(engine: Engine, weights: Tensors, drafting: Drafting | None) -> None:
    """Every kernel of a `Batcher`; and a short conversation, for those that torch loads on their first use."""
    batcher = Batcher(engine)
    for rows in (rows for rows in block.BATCHES if rows <= batcher.capacity):
        warm_up(engine, weights, rows, True, _SERVED_LENGTH, drafting if rows == 1 else None)
    with engine.serving(weights):
        engine.weights.verify()
        for length in (n for n in (2 * MOST_ROWS, 8 * MOST_ROWS) if n < engine.schedule.max_context):
            batcher.join([0] * length, Rules(1, bias={0: 1.0}, top_logprobs=2))
            while batcher.sequences:
                batcher.advance()
    engine.pool.kept.clear()


def _prefills(engine: Engine, tables: Tensors, sequences: int, length: int) -> None:
    """On a GPU, a bucket's first use loads its kernels, and its second records its graphs."""
    buckets = engine.prefill.buckets
    needed = [count for count, below in zip(buckets, [0, *buckets], strict=False) if below < sequences * length]
    for count in (needed or [2 * MOST_ROWS]) * (2 if needed else 1):
        pieces = [min(length, count - first) for first in range(0, count, length)][:MOST_ROWS]
        # A short pass has one form for the start of one sequence, and one for all else.
        for job in [pieces] if count > MOST_WHOLE else [pieces[:1], pieces if pieces[1:] else [1, pieces[0] - 1]]:
            engine.prefill.run(engine.weights.tensors(), tables, [(engine.pool.new(n), [0] * n) for n in job])
