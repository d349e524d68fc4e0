"""What each producer asks the L2 cache for while it waits for a route: the end of its next task's rows.

Those are read last, so by then the task's first rows and the next task's keep the memory busy.
"""

import numpy as np
import torch
from numpy.typing import NDArray

from megac.ir import block, cost
from megac.ir.ops import Product
from megac.ir.schedule import Phase, Schedule, turns
from megac.quantise.coded import tensors_of
from megac.runtime.weights import Tensors, packed_name

_MOST_BYTES = 128 << 10  # for each SM. More would leave the cache again before they are used.


def prefetches(schedule: Schedule, weights: Tensors) -> NDArray[np.int64]:
    """[turns, SMs, 2]: the address at which some bytes end, and their count. It is empty if nothing is prefetched."""
    table = np.zeros((cost.turn_count(schedule) * bool(schedule.ring.prefetch), schedule.sms, 2), np.int64)
    phases, waiting = schedule.phases(), []
    for turn, (place, layer, runs) in enumerate(turns(schedule.stages) if len(table) else ()):
        routed = [bool(op.experts) for op in phases[place].ops if isinstance(op, Product) and runs]
        if any(routed):
            waiting.append(turn)
        elif routed and waiting:
            table[waiting], waiting = _ends(schedule, phases[place], layer, weights), []
    return table


def _ends(schedule: Schedule, phase: Phase, layer: int, weights: Tensors) -> NDArray[np.int64]:
    found, known = np.zeros((schedule.sms, 2), np.int64), {weight.name: weight for weight in schedule.weights}
    for number, op in enumerate(phase.ops):
        if isinstance(op, Product):
            weight, first = known[op.matrices[0]], op.starts()[0][1]
            name, unit = weight.tensors[layer], block.unit_rows(weight) if weight.format else 1
            stored: torch.Tensor = tensors_of(weights[packed_name(name) if weight.packed else name])[0]
            sms, starts, stops = np.array([(t.sm, t.start, t.stop) for t in phase.tasks if t.op == number]).T
            unit_bytes = stored.nbytes // -(-weight.shape[0] // unit)
            starts, stops = ((first + rows) // unit * unit_bytes for rows in (starts, stops))
            found[sms] = np.stack([stored.data_ptr() + stops, np.minimum(stops - starts, _MOST_BYTES)], 1)
    return found
