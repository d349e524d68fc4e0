"""The prefill's attention takes torch's flash kernel only where torch offers it, and is right either way."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from megac.ir.graph import Heads
from megac.runtime import attend as module
from megac.runtime.attend import attend

SHAPE = Heads(4, 2, 64, 0.125, 0, 0.0)
FLASH = "_scaled_dot_product_flash_attention"


class OnGpu(torch.Tensor):
    is_cuda = True


@pytest.fixture(autouse=True)
def undecided():
    module._has_flash.cache_clear()
    yield
    module._has_flash.cache_clear()


def inputs(start, tokens, dtype=torch.bfloat16, device="cpu", shape=SHAPE):
    generator = torch.Generator().manual_seed(0)
    query = torch.randn(tokens, shape.heads, shape.head_size, generator=generator)
    cache = torch.randn(2, shape.kv_heads, start + tokens + 3, shape.head_size, generator=generator)
    return query.to(device, dtype), cache.to(device, dtype)


def reference(query, cache, start):
    stop = start + len(query)
    keys, values = cache[:, :, :stop].float().repeat_interleave(query.shape[1] // cache.shape[1], 1)
    mask = torch.ones(len(query), stop, dtype=torch.bool, device=query.device).tril(start)
    result = scaled_dot_product_attention(query.float().transpose(0, 1), keys, values, mask, scale=SHAPE.scale)
    return result.transpose(0, 1).flatten(1)


@pytest.fixture
def flash_calls(monkeypatch):
    calls = []
    monkeypatch.setattr(torch.ops.aten, FLASH, lambda query, *args, **kwargs: (query, calls.append(query.dtype)))
    return calls


@pytest.mark.parametrize("start", [0, 21])
def test_without_the_kernel_the_result_is_right_and_the_user_is_told_once(start, monkeypatch, flash_calls, caplog):
    monkeypatch.setattr(module, "can_use_flash_attention", lambda params: False)
    monkeypatch.setattr(module, "_LONG", 8)
    monkeypatch.delattr(module, "scaled_dot_product_attention")  # its own fallback would hold all the scores at once
    query, cache = inputs(start, 40)
    for _ in range(2):
        result = attend(query.as_subclass(OnGpu), cache, start, SHAPE)
        torch.testing.assert_close(result.as_subclass(torch.Tensor), reference(query, cache, start))
    assert not flash_calls and caplog.text.count("no flash attention for heads of 64 in torch.bfloat16") == 1


def test_without_the_kernel_the_scores_are_held_in_bounded_chunks(monkeypatch):
    sizes, softmax = [], torch.Tensor.softmax
    monkeypatch.setattr(module, "_MOST_SCORES", 1000)
    query, cache = inputs(10, 40)
    expected = reference(query, cache, 10)
    monkeypatch.setattr(torch.Tensor, "softmax", lambda x, dim: (sizes.append(x.numel()), softmax(x, dim))[1])
    torch.testing.assert_close(attend(query, cache, 10, SHAPE), expected)
    assert len(sizes) == 8 and max(sizes) <= 1000


def test_torch_is_asked_once_for_each_dtype_and_its_switch_is_followed(monkeypatch, flash_calls):
    asked = []

    def only_fp16(params):
        asked.append((params.query.shape[1::2], params.key.shape[1::2], params.enable_gqa))
        return params.query.dtype == torch.float16

    def run(dtype, tokens):
        query, cache = inputs(0, tokens, dtype)
        attend(query.as_subclass(OnGpu), cache, 0, SHAPE)

    monkeypatch.setattr(module, "can_use_flash_attention", only_fp16)
    with sdpa_kernel(SDPBackend.MATH):
        run(torch.float16, 5)
    assert not flash_calls
    for dtype in torch.float16, torch.bfloat16, torch.float32:
        run(dtype, 5)
        run(dtype, 9)
    assert asked == [((4, 64), (2, 64), True)] * 2 and flash_calls == [torch.float16] * 2


@pytest.mark.gpu
@pytest.mark.parametrize("start", [0, 77])
@pytest.mark.parametrize(
    ("shape", "has_sinks"),
    [
        (Heads(4, 2, 64, 0.125, 50, 0.0), False),
        (Heads(4, 2, 64, 0.125, 50, 0.0), True),
        (Heads(4, 2, 64, 0.125, 0, 0.0), True),
        (Heads(4, 2, 512, 0.04, 0, 0.0), False),
        (Heads(4, 1, 576, 0.04, 0, 0.0, latent=512), False),
    ],
)
def test_torchs_kernels_for_windows_sinks_and_wide_heads_agree_with_plain_attention(start, shape, has_sinks):
    query, cache = inputs(start, 200, torch.bfloat16, "cuda", shape)
    cache, sinks = cache[: 1 if shape.latent else 2], torch.arange(4.0, device="cuda") + 2 if has_sinks else None
    fused, plain = (attend(query.to(dtype), cache, start, shape, sinks) for dtype in (query.dtype, torch.float32))
    torch.testing.assert_close(fused.float(), plain, atol=2e-2, rtol=2e-2)


@pytest.mark.gpu
@pytest.mark.parametrize(("start", "size", "dtype"), [(0, 64, torch.bfloat16), (77, 256, torch.float16)])
def test_the_gpu_gives_the_same_result_without_the_kernel(start, size, dtype, monkeypatch):
    shape = Heads(4, 2, size, SHAPE.scale, 0, 0.0)
    query, cache = inputs(start, 200, dtype, "cuda", shape)
    calls, flash = [], getattr(torch.ops.aten, FLASH)
    monkeypatch.setattr(torch.ops.aten, FLASH, lambda *args, **kwargs: (calls.append(1), flash(*args, **kwargs))[1])
    usual = attend(query, cache, start, shape).float()
    module._has_flash.cache_clear()
    monkeypatch.setattr(module, "can_use_flash_attention", lambda params: False)
    plain = attend(query, cache, start, shape)
    assert len(calls) == torch.backends.cuda.is_flash_attention_available()
    torch.testing.assert_close(plain.cpu(), reference(query.cpu(), cache.cpu(), start), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(usual, plain, atol=2e-2, rtol=2e-2)
