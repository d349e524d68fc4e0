"""Real lowerings of the tiny models."""

from dataclasses import replace
from functools import cache
from itertools import product

import torch

from megac.ir.target import TARGETS
from megac.models.load.prepare import placed
from megac.models.load.quantised import with_parameters
from megac.models.trace import trace
from megac.quantise.coded import Coded
from megac.schedule.knobs import Knobs, Variant
from megac.schedule.plan import plan
from megac.schedule.shard import shard
from tests import tiny
from tests.oracle.edit import FORMATS, MXFP4

MODELS = tiny.CASES | tiny.BATCH_CASES | tiny.NEWER_CASES
MIXTURES = tuple(name for name, (*_, changes) in MODELS.items() if "num_experts" in changes)
SMALL_SMS = (2, 3, 4, 5, 6)
RANKS = (2, 4)
PLAIN = Variant()
VARIANTS = tuple(Variant(batch, samples) for batch in (1, 2, 4, 8) for samples in (False, True))
KNOBS = {
    "together": (1, 2, 8),
    "rows": (16, 32),
    "balance": (False,),
    "fuse": (False,),
    "packed": (True,),
    "share": (False,),
    "early": (1, 2, 3),
    "early_attention": (1, 2, 3),
}
# Between them these turn every knob that changes tasks, waits or signals.
TURNED = (
    {"split_above": 2, "split_step": 16, "splits": 2, "early": 2, "early_attention": 3, "packed": True},
    {"split_above": 0, "split_step": 16, "splits": 3, "together": 1, "rows": 16, "balance": False, "fuse": False}
    | {"share": False},
)
# (the batch, the bundle). The last bundle of a run of 4 or 8 rows is short if a bundle has 3.
BUNDLES = ((2, 2), (4, 1), (4, 3), (4, 4), (8, 8))
# (the SMs, whether tagged, the variant, the knobs), for each number of ranks.
SHARDED = (
    *((3, False, PLAIN, {}), (132, True, PLAIN, {}), (17, True, Variant(8, True), {})),
    *((5, True, Variant(2, True), knobs) for knobs in TURNED),
)

_CPU = torch.device("cpu")


@cache
def _traced(name, layers, codes):
    model_type, dtype, changes = MODELS[name]
    layers = None if name in tiny.NEWER_CASES else layers  # their kinds of layer come in a given order
    model = tiny.build(model_type, dtype, **changes | ({"num_hidden_layers": layers} if layers else {}))
    model = placed(model, _CPU, None, "int4" if codes == "mxfp4" else codes)
    return trace(with_parameters(model, _as_mxfp4, {}, _CPU) if codes == "mxfp4" else model).graph


def _as_mxfp4(_, weight):
    in_int4 = isinstance(weight, Coded) and weight.format.codes == "int4"
    return Coded.empty(MXFP4, weight.use, tuple(weight.shape), weight.dtype, _CPU) if in_int4 else weight


def _graph(name, layers, form):
    """A format pads its matrices as int8, int4 or MXFP4 does, so one of those is traced and stands in for it."""
    codes = form and (form.codes if form.codes in ("int4", "mxfp4") else "int8")
    graph = _traced(name, layers, codes)
    recoded = {
        key: replace(p, format=form) for key, p in graph.parameters.items() if p.format and p.format.codes == codes
    }
    return replace(graph, parameters=graph.parameters | recoded)


@cache
def _sharded(name, layers, form, ranks):
    return shard(_graph(name, layers, form), ranks)[0]


@cache
def lowering(name, sms, tagged, layers=None, variant=PLAIN, form=None, ranks=1, **knobs):
    """As the scheduler makes it, before any validation."""
    graph = _sharded(name, layers, form, ranks) if ranks > 1 else _graph(name, layers, form)
    return plan(graph, TARGETS["h100"], "exact", 64, Knobs(sms=sms, tagged=tagged, **knobs), variant)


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
        for (batch, bundle), (sms, tagged) in product(BUNDLES, ((3, False), (17, True))):
            title = f"{name} on {sms} SMs, {'tagged' if tagged else 'fenced'}, in bundles of {bundle} of {batch} rows"
            yield title, lowering(name, sms, tagged, None, Variant(batch), bundle=bundle, split_step=16)
        for form, (sms, variant) in product(FORMATS, ((3, PLAIN), (17, Variant(4, True)))):
            yield f"{name} on {sms} SMs, {variant}, {form}", lowering(name, sms, True, 1, variant, form)
        for ranks, (sms, tagged, variant, knobs) in product(RANKS, SHARDED):
            title = f"{name} on {ranks} ranks of {sms} SMs, {'tagged' if tagged else 'fenced'}, {variant}, {knobs}"
            yield title, lowering(name, sms, tagged, None, variant, None, ranks, **knobs)
        for form in FORMATS:
            yield f"{name} on 2 ranks of 3 SMs, {form}", lowering(name, 3, True, 1, PLAIN, form, 2)


def random_lowering(rng, names):
    """Few SMs and one layer come up most, since they cost least. So do mixtures, which have the most to break."""
    names = [*names, *(name for name in names if name in MIXTURES for _ in range(2))]
    sms, layers = rng.choice((2, 2, 2, 3, 3, *SMALL_SMS)), rng.choice((1, 1, None))
    variant = PLAIN if rng.random() < 0.2 else rng.choice(VARIANTS)
    knobs = {name: rng.choice(values) for name, values in KNOBS.items() if rng.random() < 0.25}
    knobs["bundle"] = rng.choice((variant.batch, rng.randint(1, variant.batch)))
    if rng.random() < 0.4:
        knobs |= {"split_above": rng.choice((0, 2)), "split_step": 16, "splits": rng.choice((2, 2, 3))}
    form = rng.choice(FORMATS) if rng.random() < 0.25 else None
    ranks = rng.choice((2, 2, 2, 4)) if sms <= 3 and rng.random() < 0.25 else 1
    return lowering(rng.choice(names), sms, rng.random() < 0.5, 1 if form else layers, variant, form, ranks, **knobs)
