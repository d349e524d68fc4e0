"""What each kind of the prefill's steps does to a frame, apart from the formulas."""

from collections.abc import Iterator
from typing import Any, cast

import torch
from torch.nn.functional import pad

from megac.ir.graph import Heads
from megac.ir.ops import Convolution, Product, Recurrence, Route
from megac.quantise.coded import Coded
from megac.quantise.lossless import Lossless
from megac.runtime import attend, experts, recurrent
from megac.runtime.backend import Backend
from megac.runtime.formula import Formula, Operands
from megac.runtime.prefill.frame import Frame, Segment, Value
from megac.runtime.ranks import Ranks

_MOST_DECODED = 256  # tokens. For more, a lossless matrix is unpacked once, and cuBLAS multiplies.
_MOST_CHUNKED = 32 * recurrent.CHUNK  # positions at a time, which bounds the memory of the chunked form


def take_positions(table: str, frame: Frame, output: Value) -> None:
    torch.index_select(frame.tables[table], 0, frame.positions, out=frame[output])


def embed(weight: str, frame: Frame, output: Value) -> None:
    rows = frame.weights[weight]
    torch.index_select(rows.view(len(rows), -1), 0, frame.tokens, out=frame[output])


def take_last(frame: Frame, whole: Value, output: Value) -> None:
    torch.index_select(frame[whole], 0, frame.last_lines, out=frame[output])


def add_up(frame: Frame, terms: Value, output: Value) -> None:
    torch.sum(frame[terms].unflatten(1, (output.width, -1)), 2, out=frame[output])


def all_reduce(ranks: Ranks, frame: Frame, value: Value, wide: Value) -> None:
    """In fp32, so that the sum is rounded once, however many ranks there are. It allocates nothing."""
    frame.reductions += 1
    ranks.add_up(frame.used(wide).copy_(frame.used(value)))
    frame.used(value).copy_(frame.used(wide))


def sort_columns(name: str, frame: Frame, x: Value, output: Value) -> None:
    """As a matrix in activation order has its codes."""
    torch.index_select(frame[x], 1, cast(Any, frame.weights[name]).order[1], out=frame[output])


def multiply(op: Product, backend: Backend, frame: Frame, x: Value, *dots: Value) -> None:
    held, few = None, x.dtype == torch.bfloat16 and len(frame[x]) <= _MOST_DECODED  # held: the matrix in the scratch
    for (name, first), output in zip(op.starts(), dots, strict=True):
        if few and isinstance(packed := frame.weights[name], Lossless):
            backend.multiply(packed, first, frame[x], frame[output], frame.scratch)
            continue
        if name != held:
            held, matrix = name, frame.weights[name]
            if isinstance(matrix, Coded):
                matrix = backend.dense(matrix, frame.scratch.view(x.dtype))
            elif matrix.dtype != x.dtype:
                matrix = frame.scratch.view(x.dtype)[: matrix.numel()].view(matrix.shape).copy_(matrix)
        torch.mm(frame[x], matrix[first : first + op.rows].T, out=frame[output])


def route(op: Route, frame: Frame, *values: Value) -> None:
    *parts, output = map(frame.used, values)
    experts.choose(op, output, *parts)


def multiply_experts(op: Product, backend: Backend, frame: Frame, x: Value, route: Value, *dots: Value) -> None:
    named = {name: frame.weights[name] for name in op.matrices}
    orders = getattr(named[op.matrices[0]], "order", None)
    for name, matrix in named.items():
        if isinstance(matrix, Coded):
            named[name] = backend.dense(matrix, frame[x].new_empty(matrix.padded_size))
    weights = [named[name] for name in op.matrices]
    if route not in frame.routes:
        frame.routes = {route: experts.Chosen(frame.used(route), len(weights[0]))}
    frame.routes[route].dots(op, weights, frame.used(x), list(map(frame.used, dots)), orders)


def export(start: int, frame: Frame, value: Value) -> None:
    for segment in frame.attended():
        assert segment.cache.states is not None
        segment.cache.states[segment.positions, start : start + value.width] = frame[value][segment.lines]


def _of_weights(formula: Formula, frame: Frame) -> torch.Tensor:
    return formula(Operands(lambda _, name: frame.weights[name].reshape(1, -1)))[0]


def convolve(op: Convolution, taps: Formula, frame: Frame, x: Value, output: Value) -> None:
    weights, (offset,) = _of_weights(taps, frame).view(op.channels, op.taps), op.offsets
    for segment in frame.segments:
        states, start = segment.states(), segment.positions.start
        before = recurrent.last_inputs(op, states[segment.positions.stop][offset:], start, op.taps)
        window = torch.cat([before, frame[x][segment.lines]])
        recurrent.convolve(window, weights, frame[output][segment.lines])
        for length, words in states.items():
            recurrent.keep_inputs(op, words[offset:], length, window[length - start :][: op.taps])


def recur(op: Recurrence, frame: Frame, *values: Value) -> None:
    (offset,) = op.offsets
    for segment in frame.segments:
        states, start = segment.states(), segment.positions.start
        matrices = recurrent.matrices_at(op, states[segment.positions.stop][offset:], start)
        for *operands, output in zip(*(frame[x][segment.lines].split(_MOST_CHUNKED) for x in values), strict=True):
            output[:], at_edges = recurrent.in_chunks(op.shape, matrices, *operands)
            for length in (length for length in states if start < length <= start + len(output)):
                edge = at_edges[-(-(length - start) // recurrent.CHUNK)]
                recurrent.keep_matrices(op, states[length][offset:], length, edge)
            start, matrices = start + len(output), at_edges[-1]


def _appended(shape: Heads, layer: int, frame: Frame, fresh: Value) -> Iterator[tuple[Segment, torch.Tensor]]:
    """Each segment with its cache. `fresh` holds each token's keys and then, unless they are latent, its values."""
    if frame.cache:
        frame[fresh].masked_fill_(frame.padding, 0)  # a masked weight of 0 would keep a NaN
    sides = frame[fresh].view(frame.count, -1, shape.kv_heads, shape.head_size).permute(1, 2, 0, 3)
    for segment in frame.attended():
        cache = segment.cache.layers[layer]
        cache[:, :, segment.positions] = sides[:, :, segment.lines]
        yield segment, cache


def append_and_attend(
    shape: Heads, layer: int, sink: Formula | None, frame: Frame, queries: Value, fresh: Value, output: Value
) -> None:
    heads, sinks = frame[queries].view(frame.count, shape.heads, -1), _of_weights(sink, frame) if sink else None
    for segment, cache in _appended(shape, layer, frame, fresh):
        frame[output][segment.lines] = attend.attend(heads[segment.lines], cache, segment.positions.start, shape, sinks)


def expand_and_attend(
    shape: Heads, layer: int, sink: Formula | None, before: Product, after: Product, frame: Frame, *values: Value
) -> None:
    """Latent attention over the keys and values of each head. They take a third of the absorbed form's arithmetic."""
    own, rest, output = (frame[values[k]].view(frame.count, shape.heads, -1) for k in (0, 1, 3))
    shared, sinks = slice(shape.latent, shape.head_size - shape.padding), _of_weights(sink, frame) if sink else None
    for_keys, for_values = (frame.weights[op.matrices[0]].unflatten(0, (shape.heads, -1)) for op in (before, after))
    key_size, value_size = before.columns + shared.stop - shared.start, output.shape[2]
    size = -(-max(key_size, value_size) // 8) * 8
    queries = torch.cat([own, rest[..., shared]], 2)
    queries = pad(queries, (0, size - key_size)) if size > key_size else queries
    for segment, cache in _appended(shape, layer, frame, values[2]):
        past = cache[0, 0, : segment.positions.stop].to(own.dtype)
        expanded = past.new_zeros(2, shape.heads, len(past), size)
        latents = past[:, : shape.latent].expand(shape.heads, -1, -1)
        torch.bmm(latents, for_keys.to(own.dtype), out=expanded[0, ..., : before.columns])
        expanded[0, ..., before.columns : key_size] = past[:, shared]
        torch.bmm(latents, for_values[..., : shape.latent].to(own.dtype).mT, out=expanded[1, ..., :value_size])
        result = attend.attend(queries[segment.lines], expanded, segment.positions.start, shape, sinks)
        output[segment.lines] = result.view(len(result), shape.heads, size)[..., :value_size]
