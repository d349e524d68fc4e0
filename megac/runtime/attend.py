"""Causal attention in torch, of a run of queries over one layer's cache."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

import torch
from torch.backends.cuda import SDPAParams, can_use_flash_attention, flash_sdp_enabled
from torch.nn.functional import pad, scaled_dot_product_attention

from megac.ir.graph import Heads

_MOST_SCORES = 1 << 26
_LONG = 8192  # tokens from which torch's own choice of kernel, which may plan for the length first, pays

log = logging.getLogger("megac")


def attend(query: torch.Tensor, cache: torch.Tensor, start: int, shape: Heads) -> torch.Tensor:
    """`query` is [tokens, heads, size] from position `start`, and the cache already holds those positions."""
    tokens, heads, size = query.shape
    stop, window = start + tokens, shape.window or start + tokens
    plain = query.is_cuda and query.dtype != torch.float32 and not shape.softcap and stop <= window
    if plain and _has_flash(query.device, query.dtype, heads, cache.shape[1], size, flash_sdp_enabled()):
        inputs = query.transpose(0, 1)[None], cache[0, None, :, :stop], cache[1, None, :, :stop]
        if start or tokens < _LONG:  # this kernel aligns its mask with the last key, and makes no plan for each length
            result = torch.ops.aten._scaled_dot_product_flash_attention(*inputs, is_causal=True, scale=shape.scale)[0]
        else:
            result = scaled_dot_product_attention(*inputs, is_causal=True, scale=shape.scale, enable_gqa=True)
        return result[0].transpose(0, 1).reshape(tokens, -1)
    results = []
    for queries in query.split(max(1, _MOST_SCORES // (heads * stop))):
        first, end = max(0, start - window + 1), start + len(queries)
        keys, values = cache[:, :, first:end].float()
        grouped = queries.float().transpose(0, 1).reshape(len(keys), -1, size)
        scores = grouped @ keys.mT * shape.scale
        if shape.softcap:
            scores = (scores / shape.softcap).tanh() * shape.softcap
        if len(queries) > 1:
            back = torch.arange(start, end, device=query.device)[:, None] - torch.arange(
                first, end, device=query.device
            )
            scores.view(heads, len(queries), -1).masked_fill_((back < 0) | (back >= window), -torch.inf)
        results.append((scores.softmax(-1) @ values).view(heads, -1, size).transpose(0, 1).flatten(1))
        start = end
    return torch.cat(results)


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
    """`query` is [heads, size] and `cache` [2, positions, size]. Each head gets its top, its sum and its values."""
    keys, values = cache.float()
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
