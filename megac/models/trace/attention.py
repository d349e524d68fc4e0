"""Attention as a node of the op graph, with latent attention in its absorbed form.

A latent model keeps one short vector for each position, and a matrix makes every head's key and value from it. That is
linear, so the matrix can go to the query and to the result instead. All heads then attend to the latent itself.
"""

from dataclasses import dataclass, replace

import torch

from megac.ir.graph import Heads, Join, MatVec
from megac.models.trace.builder import CannotLower, Value
from megac.models.trace.matrices import Matrices


@dataclass(frozen=True)
class _Latent:
    vector: Value
    matrix: str  # its rows are each head's part of the key, and then that head's value
    size: int  # of that part
    shared: Value  # the rest of the key, which is the same for all heads


def attention(
    matrices: Matrices,
    query: Value,
    key: Value,
    value: Value,
    scale: float,
    window: int,
    softcap: float,
    causal: bool,
    sinks: Value | None = None,
) -> Value:
    (batch, heads, length, size), kv_heads, value_size = query.ids.shape, key.ids.shape[1], value.ids.shape[-1]
    fits = (key.ids.shape, value.ids.shape) == ((1, kv_heads, 1, size), (1, kv_heads, 1, value_size))
    if (batch, length) != (1, 1) or not fits or heads % kv_heads:
        raise CannotLower("with queries, keys and values of unlike shapes")
    builder, shape = query.builder, Heads(heads, kv_heads, 0, scale, window, softcap, causal=causal)
    if heads != kv_heads or not (latent := _latent_of(matrices, key, value)):
        if value_size > size:
            raise CannotLower("with values that are wider than the keys")
        return _heads(replace(shape, value_padding=size - value_size), query, key, value, sinks)
    own, rest = (builder.origin(query.moved(ids)) for ids in query.ids[0, :, 0].tensor_split([latent.size], 1))
    query = builder.concatenate([matrices.multiply_blocks(own, latent.matrix, 0, latent.size, True), rest], 1)
    key, shape = builder.concatenate([latent.vector, latent.shared], 0), replace(shape, kv_heads=1)
    zeros = builder.constant(0, tuple(latent.vector.ids.shape))
    attended = _heads(replace(shape, latent=len(zeros.ids)), query, key, zeros, sinks)
    rows = latent.size, latent.size + value_size
    result = matrices.multiply_blocks(attended.moved(attended.ids[0, 0]), latent.matrix, *rows, False)
    return result.moved(result.ids[None, None])


def _heads(shape: Heads, query: Value, key: Value, value: Value, sinks: Value | None) -> Value:
    builder, size = query.builder, query.ids.shape[-1]
    wide = size + -size % 8
    values = builder.constant(0, (wide,)) if shape.latent else value.padded(wide)
    args = tuple(map(builder.flat, (query.padded(wide), key.padded(wide), values, *filter(None, [sinks]))))
    result = builder.value(replace(shape, head_size=wide, padding=wide - size), args, (1, 1, shape.heads, wide))
    return result.moved(result.ids[..., : value.ids.shape[-1]])


def _latent_of(matrices: Matrices, key: Value, value: Value) -> _Latent | None:
    builder = key.builder
    joined, values = (builder.origin(x.moved(x.ids[0, :, 0])) for x in (key, value))
    join, product = builder.nodes[joined.node].operation, builder.nodes[values.node]
    if not isinstance(join, Join) or not isinstance(matrix := product.operation, MatVec):
        return None
    if matrix != MatVec(matrix.weight) or matrix.weight in matrices.copies or not 0 < join.bound < joined.ids.shape[1]:
        return None
    keys, shared = (builder.origin(joined.moved(ids)) for ids in joined.ids.tensor_split([join.bound], 1))
    rows = torch.cat([keys.ids, values.ids], 1).flatten()
    whole = torch.equal(rows, torch.arange(len(matrices.tensors[matrix.weight])))
    if keys.node != values.node or not whole or (shared.ids != shared.ids[0]).any():
        return None
    vector = Value(builder, product.args[0], torch.arange(builder.nodes[product.args[0]].size))
    return _Latent(vector, matrix.weight, join.bound, shared.moved(shared.ids[0]))
