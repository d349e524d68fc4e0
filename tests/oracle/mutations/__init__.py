"""Random changes to a schedule. Some break it and some are harmless: only the oracle says which."""

from megac.ir.ops import Attention, Convolution, Recurrence, SplitKV
from tests.oracle.edit import ops_of, quantised, routed
from tests.oracle.mutations.caches import CACHE_ORDER
from tests.oracle.mutations.experts import EXPERT_FORM, EXPERT_ORDER
from tests.oracle.mutations.formats import FORMAT_FORM
from tests.oracle.mutations.general import FORM, ORDER
from tests.oracle.mutations.layers import BY_PASS, RECURRENT_FORM
from tests.oracle.mutations.ranks import EXCHANGES
from tests.oracle.mutations.split_kv import SPLIT_KV_FORM, SPLIT_KV_ORDER


def mutate(schedule, rng, count, form_share):
    """Apply `count` mutations. Those of ORDER keep the declarations honest. Special ops get their own share."""
    for _ in range(count):
        if rng.random() < (0.5 if schedule.ranks > 1 else 0.01):
            choices = EXCHANGES
        elif quantised(schedule) and rng.random() < 0.4:
            choices = FORMAT_FORM
        elif ops_of(schedule, Convolution | Recurrence) and rng.random() < 0.3:
            choices = RECURRENT_FORM
        elif any(phase.skips for phase in schedule.phases()) and rng.random() < 0.3:
            choices = BY_PASS
        elif ops_of(schedule, Attention) and rng.random() < 0.2:
            choices = CACHE_ORDER
        elif ops_of(schedule, SplitKV) and rng.random() < 0.4:
            choices = SPLIT_KV_FORM if rng.random() < 0.4 else SPLIT_KV_ORDER
        elif routed(schedule) and rng.random() < 0.6:
            choices = EXPERT_FORM if rng.random() < 0.35 else EXPERT_ORDER
        else:
            choices = FORM if rng.random() < form_share else ORDER
        schedule = rng.choice(choices)(schedule, rng)
    return schedule
