"""What a call costs and leaves on the GPU. These tests need the GPU to themselves."""

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import megac
from megac.generation import decode, schedule_of
from megac.ir import cost
from megac.measure.verify import continuation
from megac.runtime.executor import Request
from tests import tiny

pytestmark = [pytest.mark.gpu, pytest.mark.alone]


def used_bytes():
    torch.cuda.synchronize()
    free, total = torch.cuda.mem_get_info()
    return total - free


def test_memory_beyond_the_weights_and_the_kv_cache(llama):
    torch.cuda.empty_cache()
    before = used_bytes()
    compiled = megac.compile(llama)
    continuation(compiled, [1, 2, 3], 256)
    extra = used_bytes() - before - cost.cache_bytes(schedule_of(compiled))
    print(f"\n{extra / 1e6:.1f} MB beyond the weights and the KV cache")
    assert extra < 128e6


def test_a_call_is_one_launch(llama):
    compiled = megac.compile(llama)
    continuation(compiled, [1, 2, 3], 2)

    def kernels(new_tokens):
        with profile(activities=[ProfilerActivity.CUDA]) as recorded:
            continuation(compiled, [1, 2, 3], new_tokens)
        events = [event for event in recorded.events() if event.device_type == torch.autograd.DeviceType.CUDA]
        return [event.name for event in events if not event.name.startswith(("Memcpy", "Memset"))]

    short, long = kernels(2), kernels(200)
    print(f"\nkernels of a call: {[name[:60] for name in long]}")
    assert long.count("megac_decode") == 1 and long[-1] == "megac_decode"
    assert short == long  # the others are transformers preparing the arguments


def test_two_runs_give_the_same_bits(llama):
    compiled = megac.compile(llama)
    first, second = (decode(compiled, Request([1, 2, 3], 600, keep_logits=True)) for _ in range(2))
    assert first.tokens == second.tokens
    assert torch.equal(first.logits.view(torch.int32), second.logits.view(torch.int32))


def test_weights_are_shared_and_followed():
    model = tiny.model("llama").cuda()
    compiled = megac.compile(model, precision="exact")
    before = continuation(compiled, [1, 2, 3], 16)
    model.model.layers[1].mlp.up_proj.weight.mul_(-1)
    model.lm_head.weight.data = model.lm_head.weight.data.flip(0)
    assert before != continuation(compiled, [1, 2, 3], 16) == continuation(tiny.reference(model), [1, 2, 3], 16)
    assert compiled.generate(torch.tensor([[1, 2]]), max_new_tokens=2).device.type == "cpu"


def test_too_little_memory_is_one_clear_error(llama):
    wide = tiny.build("llama", vocab_size=1 << 18)
    torch.cuda.empty_cache()
    ballast = torch.empty(torch.cuda.mem_get_info()[0] - (48 << 20), dtype=torch.uint8, device="cuda")
    with pytest.raises(megac.DeviceError, match=r"too little GPU memory for a KV cache.*smaller max_context"):
        megac.compile(llama)
    with pytest.raises(megac.DeviceError, match="too little GPU memory for the model's weights"):
        megac.compile(wide, device="cuda", dtype="float32")
    del ballast
    assert len(continuation(megac.compile(llama), [1], 4)) == 5
