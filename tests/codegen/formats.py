"""Tiny models in the formats that `quantize` gives only to wider matrices, or that only checkpoints have."""

import torch

from megac.models.load.quantised import routers, uses, with_parameters
from megac.models.trace import trace
from megac.quantise.coded import MXFP4
from megac.quantise.lossless import LOSSLESS, lossless
from tests import tiny
from tests.quantise.test_kernel import ORDERED, random_codes
from tests.quantise.test_lossless import with_outliers

_CPU = torch.device("cpu")


def coded(model, format_of):
    """`format_of` takes a matrix's name. A lossless one gets outliers, so that records are patched and spilled."""
    graph = trace(model).graph
    ways = {name: use for name, use in uses(graph).items() if name not in routers(graph)}

    def make(name, weight):
        if name not in ways:
            return weight
        if format_of(name) == LOSSLESS:
            return lossless(with_outliers(weight), ways[name], _CPU)
        return random_codes(format_of(name), ways[name], tuple(weight.shape), weight.dtype)

    return with_parameters(model, make, ways, _CPU)


def lossless_experts():
    return coded(tiny.model("experts"), lambda _: LOSSLESS)


def ordered_experts():
    return coded(tiny.model("experts"), lambda _: ORDERED)


def all_formats():
    """One layer has them all. The MXFP4 experts have gpt-oss's 23 strips, so their copies reach past a row."""
    sizes = dict(num_hidden_layers=1, num_local_experts=2, hidden_size=96, intermediate_size=2880, vocab_size=99)

    def format_of(name):
        return ORDERED if "self_attn" in name else MXFP4 if "down_proj" in name else LOSSLESS

    return coded(tiny.build("mixtral", num_key_value_heads=2, **sizes), format_of)
