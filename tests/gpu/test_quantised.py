"""Quantised full-size shapes, and real weights."""

import gc

import pytest
import torch

import megac
from megac.measure.verify import continuation, random_prompts, verify
from megac.models import load
from megac.models.twin import twin
from tests import real

pytestmark = pytest.mark.gpu


def on_the_cpu(shape):
    """Random weights. Those of one size share their memory."""
    made = {}

    def like(weight):
        if weight.shape not in made:
            made[weight.shape] = (torch.randn(weight.shape, device="cuda") * 0.02 + (weight.dim() == 1)).to(
                "cpu", weight.dtype
            )
        return made[weight.shape]

    return twin(load.load_shell(load.load_config(real.SHAPES / shape), None), like, lambda buffer: buffer)


def peak_bytes(model):
    """Of torch's allocator, and of all that the GPU holds at the end."""
    gc.collect(), torch.cuda.empty_cache(), torch.cuda.reset_peak_memory_stats()
    before, compiled = torch.cuda.memory_reserved(), megac.compile(model, device="cuda", quantize="int4")
    assert len(continuation(compiled, *random_prompts(compiled, [2048]), 128)) == 2176
    free, total = torch.cuda.mem_get_info()
    print(
        f"{(torch.cuda.max_memory_reserved() - before) / 1e9:.2f} GB at the peak; {(total - free) / 1e9:.2f} GB in all"
    )
    return torch.cuda.max_memory_reserved() - before + total - free - torch.cuda.memory_reserved()


@pytest.mark.alone
def test_the_8b_shape_in_int4_loads_and_runs_in_7_gb():
    assert peak_bytes(on_the_cpu("llama-3.1-8b")) < 7e9


@pytest.mark.parametrize("precision", ["exact", "fast"])
@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_the_promises_hold_on_real_weights(quantize, precision):
    name = real.smollm2_cut()
    compiled = megac.compile(name, quantize=quantize, precision=precision)
    parity = verify(compiled, [[prompt] for prompt in real.prompts(name, compiled.config.vocab_size)], 64)
    print(f"\n{quantize}: {parity}")
    assert parity.holds
