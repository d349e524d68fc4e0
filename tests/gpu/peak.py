"""Prints the most GPU memory in use while the 8B shape loads in int4 and takes a 2,048-token prompt."""

import torch

import megac
from megac.measure.verify import continuation, random_prompts
from megac.models import load
from megac.models.live.twin import twin
from tests import real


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


def used_bytes():
    """By all processes."""
    torch.cuda.synchronize()
    free, total = torch.cuda.mem_get_info()
    return total - free


def peak_bytes():
    """The most that torch's allocator held, and what the GPU holds beside it at the end."""
    model = on_the_cpu("llama-3.1-8b")
    torch.cuda.empty_cache(), torch.cuda.reset_peak_memory_stats()
    compiled = megac.compile(model, device="cuda", quantize="int4")
    assert len(continuation(compiled, *random_prompts(compiled, [2048]), 128)) == 2176
    return torch.cuda.max_memory_reserved(), used_bytes() - torch.cuda.memory_reserved()


if __name__ == "__main__":
    print(*peak_bytes())
