"""Real lowerings of the tiny models."""

from functools import cache

from megac.ir.target import TARGETS
from megac.models.trace import trace
from megac.schedule.plan import Knobs, plan
from tests import tiny

SMALL_SMS = (2, 3, 4, 5, 6)


@cache
def _graph(name, layers):
    model_type, dtype, changes = tiny.CASES[name]
    return trace(tiny.build(model_type, dtype, **changes | ({"num_hidden_layers": layers} if layers else {}))).graph


@cache
def lowering(name, sms, tagged, layers=None):
    """As the scheduler makes it, before any validation."""
    return plan(_graph(name, layers), TARGETS["h100"], "exact", 64, Knobs(sms=sms, tagged=tagged))


def every_lowering(names):
    for name in names:
        for sms in (*SMALL_SMS, 17, 132):
            for tagged in (True, False):
                yield f"{name} on {sms} SMs, {'tagged' if tagged else 'fenced'}", lowering(name, sms, tagged)


def random_lowering(rng, names):
    """Few SMs and one layer come up most, since they cost least."""
    sms, layers = rng.choice((2, 2, 2, 3, 3, *SMALL_SMS)), rng.choice((1, 1, None))
    return lowering(rng.choice(names), sms, rng.random() < 0.5, layers)
