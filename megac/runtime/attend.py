"""Causal attention in torch, of a run of queries over one layer's cache."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

import torch
from torch.backends.cuda import SDPAParams, can_use_flash_attention, flash_sdp_enabled
from torch.nn.functional import pad, scaled_dot_product_attention

from megac.ir import block
from megac.ir.graph import Heads

_MOST_SCORES = 1 << 26
_CAUSAL_FROM_THE_END = 2  # torch's CustomMaskType::CausalFromBottomRight
_LONG = 8192  # tokens from which torch's own choice of kernel, which may plan for the length first, pays

log = logging.getLogger("megac")


def attend(
    query: torch.Tensor, cache: torch.Tensor, start: int, shape: Heads, sinks: torch.Tensor | None = None
) -> torch.Tensor:
    """`query` is [tokens, heads, size] from position `start`, and the cache already holds those positions."""
    tokens, heads, size = query.shape
    stop, window = start + tokens, shape.window or start + tokens
    fused = query.is_cuda and query.dtype != torch.float32 and not shape.softcap
    if fused and size > block.WARP_HEAD_SIZE and stop <= window and sinks is None:
        return _attend_wide(query, cache[:, :, :stop], shape)
    if fused and _has_flash(query.device, query.dtype, heads, cache.shape[1], size, flash_sdp_enabled()):
        if stop > window or sinks is not None:
            return _attend_in_window(query, cache[:, :, max(0, start - window + 1) : stop], shape, sinks)
        inputs = query.transpose(0, 1)[None], cache[0, None, :, :stop], cache[-1, None, :, :stop]
        if start or tokens < _LONG:  # this kernel aligns its mask with the last key, and makes no plan for each length
            result = torch.ops.aten._scaled_dot_product_flash_attention(*inputs, is_causal=True, scale=shape.scale)[0]
        else:
            result = scaled_dot_product_attention(*inputs, is_causal=True, scale=shape.scale, enable_gqa=True)
        return result[0].transpose(0, 1).reshape(tokens, -1)
    results = []
    for queries in query.split(max(1, _MOST_SCORES // (heads * stop))):
        first, end = max(0, start - window + 1), start + len(queries)
        sides = cache[:, :, first:end].float()
        grouped = queries.float().transpose(0, 1).reshape(sides.shape[1], -1, size)
        scores = grouped @ sides[0].mT * shape.scale
        if shape.softcap:
            scores = (scores / shape.softcap).tanh() * shape.softcap
        by_head = scores.view(heads, len(queries), -1)
        if len(queries) > 1:
            back = torch.arange(start, end, device=query.device)[:, None] - torch.arange(
                first, end, device=query.device
            )
            by_head.masked_fill_((back < 0) | (back >= window), -torch.inf)
        result = (scores.softmax(-1) @ sides[-1]).view(heads, -1, size).transpose(0, 1)
        results.append((result if sinks is None else _with_sinks(result, by_head.logsumexp(-1), sinks)).flatten(1))
        start = end
    return torch.cat(results)


def _with_sinks(result: torch.Tensor, log_sums: torch.Tensor, sinks: torch.Tensor) -> torch.Tensor:
    """A sink only adds to the softmax's denominator, whose logarithm is [heads, tokens]."""
    return result * (log_sums.T - sinks).sigmoid()[..., None]


def _attend_in_window(
    query: torch.Tensor, cache: torch.Tensor, shape: Heads, sinks: torch.Tensor | None
) -> torch.Tensor:
    """Flash attention through the one op of torch's that takes a window."""
    keys, values = (cache[side, None].transpose(1, 2) for side in (0, -1))
    window = {"window_size_left": shape.window - 1, "window_size_right": 0} if shape.window else {}
    result, log_sums, *_ = torch.ops.aten._flash_attention_forward(
        query[None], keys, values, None, None, len(query), keys.shape[1], 0.0, True, False, scale=shape.scale, **window
    )
    return (result[0] if sinks is None else _with_sinks(result[0], log_sums[0], sinks)).flatten(1)


def _attend_wide(query: torch.Tensor, cache: torch.Tensor, shape: Heads) -> torch.Tensor:
    """Flash attention takes no head this wide. The memory-efficient kernel has no GQA, so each KV head is a batch."""
    grouped = query.unflatten(1, (cache.shape[1], -1)).transpose(0, 1)
    keys, values = (cache[side, :, :, None].expand(-1, -1, grouped.shape[2], -1) for side in (0, -1))
    result = torch.ops.aten._efficient_attention_forward(
        grouped, keys, values, None, None, None, None, None, 0.0, _CAUSAL_FROM_THE_END, scale=shape.scale
    )[0]
    return result.transpose(0, 1).flatten(1)


@lru_cache
def _has_flash(device: torch.device, dtype: torch.dtype, heads: int, kv_heads: int, size: int, enabled: bool) -> bool:
    """Ask torch, whose Windows builds lack the kernel. A program can switch it off, so `enabled` is part of the key."""
    query, keys = (torch.empty(1, count, 8, size, dtype=dtype, device=device) for count in (heads, kv_heads))
    with torch.cuda.device_of(query):  # torch judges by the current device's architecture
        usable = enabled and can_use_flash_attention(SDPAParams(query, keys, keys, None, 0.0, True, True))
    if not usable:
        cause = f"has no flash attention for heads of {size} in {dtype}" if enabled else "has flash attention disabled"
        log.warning("torch %s on %s, so megac reads prompts with plain attention, which is slower.", cause, device)
    return usable


def attend_split(query: torch.Tensor, cache: torch.Tensor, shape: Heads) -> torch.Tensor:
    """`query` is [heads, size] and `cache` [sides, positions, size]. Each head gets its top, its sum and its values."""
    keys, values = cache[0].float(), cache[-1].float()
    scores = query @ keys.T * shape.scale
    if shape.softcap:
        scores = (scores / shape.softcap).tanh() * shape.softcap
    top = pad(scores, (0, 1), value=-torch.inf).amax(1, keepdim=True)  # there may be no position
    weights = (scores - top).exp()
    return torch.cat([top, weights.sum(1, keepdim=True), weights @ values], 1)


def merge_partials(partials: torch.Tensor) -> torch.Tensor:
    """From [splits, heads, 2 + size] to attention's result, [heads, size]."""
    merged = (partials[..., :1].softmax(0) * partials[..., 1:]).sum(0)
    return merged[:, 1:] / merged[:, :1]


@contextmanager
def true_fp32(device: torch.device) -> Iterator[None]:
    """No TF32, autocast or gradients, whatever the program has set."""
    matmul = torch.backends.cuda.matmul
    before = matmul.fp32_precision
    try:
        if before == "tf32":
            matmul.fp32_precision = "ieee"
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            yield
    finally:
        if before == "tf32":
            matmul.fp32_precision = before
