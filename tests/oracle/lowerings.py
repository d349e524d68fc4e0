"""Real lowerings of the tiny models."""

from functools import cache
from itertools import product

from megac.ir.target import TARGETS
from megac.models.trace import trace
from megac.schedule.knobs import Knobs, Variant
from megac.schedule.plan import plan
from tests import tiny

MODELS = tiny.CASES | tiny.BATCH_CASES
MIXTURES = tuple(name for name, (*_, changes) in MODELS.items() if "num_experts" in changes)
SMALL_SMS = (2, 3, 4, 5, 6)
PLAIN = Variant()
VARIANTS = tuple(Variant(batch, samples) for batch in (1, 2, 4, 8) for samples in (False, True))
KNOBS = {
    "together": (1, 2, 8),
    "rows": (16, 32),
    "balance": (False,),
    "fuse": (False,),
    "packed": (True,),
    "early": (1, 2, 3),
    "early_attention": (1, 2, 3),
}
# Between them these turn every knob that changes tasks, waits or signals.
TURNED = (
    {"split_above": 2, "split_step": 16, "splits": 2, "early": 2, "early_attention": 3, "packed": True},
    {"split_above": 0, "split_step": 16, "splits": 3, "together": 1, "rows": 16, "balance": False, "fuse": False},
)


@cache
def _graph(name, layers):
    model_type, dtype, changes = MODELS[name]
    return trace(tiny.build(model_type, dtype, **changes | ({"num_hidden_layers": layers} if layers else {}))).graph


@cache
def lowering(name, sms, tagged, layers=None, variant=PLAIN, **knobs):
    """As the scheduler makes it, before any validation."""
    return plan(_graph(name, layers), TARGETS["h100"], "exact", 64, Knobs(sms=sms, tagged=tagged, **knobs), variant)


def every_lowering(names):
    for name in names:
        for variant in VARIANTS:
            for sms in (*SMALL_SMS, 17, 132) if variant == PLAIN else (3, 132):
                for tagged in (True, False):
                    title = f"{name} on {sms} SMs, {'tagged' if tagged else 'fenced'}, {variant}"
                    yield title, lowering(name, sms, tagged, None, variant)
        for knobs, (sms, tagged, variant) in product(
            TURNED, ((3, True, PLAIN), (5, False, PLAIN), (17, True, Variant(4)))
        ):
            title = f"{name} on {sms} SMs, {'tagged' if tagged else 'fenced'}, {variant}, {knobs}"
            yield title, lowering(name, sms, tagged, None, variant, **knobs)


def random_lowering(rng, names):
    """Few SMs and one layer come up most, since they cost least. So do mixtures, which have the most to break."""
    names = [*names, *(name for name in names if name in MIXTURES for _ in range(2))]
    sms, layers = rng.choice((2, 2, 2, 3, 3, *SMALL_SMS)), rng.choice((1, 1, None))
    variant = PLAIN if rng.random() < 0.2 else rng.choice(VARIANTS)
    knobs = {name: rng.choice(values) for name, values in KNOBS.items() if rng.random() < 0.25}
    if rng.random() < 0.4:
        knobs |= {"split_above": rng.choice((0, 2)), "split_step": 16, "splits": rng.choice((2, 2, 3))}
    return lowering(rng.choice(names), sms, rng.random() < 0.5, layers, variant, **knobs)
