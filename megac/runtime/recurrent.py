"""A sequence's recurrent state in torch: its layout, and the two ops for many tokens at once.

The state is fp32 words, and each pass of each op has its own:

    a convolution   its last inputs, as [position modulo (taps + LOGGED), channel]
    a recurrence    S as [head, value, key]; then each tile's log, as [LOGGED, entry]

S lags: it is as it was at the position of the log's first entry. Each entry has what one more position adds, so the
state stands for any length from there to the end of the last step's run.
"""

import torch
from torch.nn.functional import pad

from megac.ir import block
from megac.ir.graph import Delta
from megac.ir.ops import TILE_COLUMNS, Convolution, Recurrence, extent

CHUNK = 64  # positions

# An entry of the log is a key, an update for each of the tile's columns, and then these.
DECAY, POSITION = -4, -3


def inputs_of(op: Convolution, words: torch.Tensor) -> torch.Tensor:
    return words[: (op.taps + block.LOGGED) * op.channels].view(-1, op.channels)


def matrices_of(op: Recurrence, words: torch.Tensor) -> torch.Tensor:
    shape = op.shape.heads, op.shape.value_size, op.shape.key_size
    return words[: shape[0] * shape[1] * shape[2]].view(shape)


def log_of(op: Recurrence, words: torch.Tensor) -> torch.Tensor:
    return words[matrices_of(op, words).numel() : block.recurrent_words(op)].view(extent(op), block.LOGGED, -1)


def last_inputs(op: Convolution, words: torch.Tensor, length: int, count: int) -> torch.Tensor:
    """Of the `count` positions below `length`, with zeros before position 0."""
    inputs = inputs_of(op, words)
    if not length:
        return inputs.new_zeros(count, op.channels)
    known = inputs.roll(-length, 0)[-min(length, count) :]
    return known if length >= count else pad(known, (0, 0, count - length, 0))


def keep_inputs(op: Convolution, words: torch.Tensor, length: int, last: torch.Tensor) -> None:
    """`last` are those of up to `taps` positions below `length`."""
    inputs = inputs_of(op, words)
    first = (length - len(last)) % len(inputs)
    before_wrap = min(len(last), len(inputs) - first)
    inputs[first : first + before_wrap] = last[:before_wrap]
    if before_wrap < len(last):
        inputs[: len(last) - before_wrap] = last[before_wrap:]


def matrices_at(op: Recurrence, words: torch.Tensor, length: int) -> torch.Tensor:
    """S after `length` positions, with the log replayed. It does not wait for a GPU."""
    matrices, log, size = matrices_of(op, words), log_of(op, words), op.shape.key_size
    if not length:
        return torch.zeros_like(matrices)
    positions = log[0, 0, POSITION].view(torch.int32) + torch.arange(block.LOGGED, device=log.device)
    log = log.where((positions < length)[:, None], 0)
    decays = log[..., DECAY].where(positions < length, 1)
    from_here_on = pad(decays, (0, 1), value=1).flip(1).cumprod(1).flip(1)
    added = (log[..., size : size + TILE_COLUMNS] * from_here_on[:, 1:, None]).mT @ log[..., :size]
    by_head = added.view(op.shape.heads, -1, size)[:, : op.shape.value_size]
    return torch.addcmul(by_head, matrices, from_here_on[:: op.head_tiles, :1, None])


def keep_matrices(op: Recurrence, words: torch.Tensor, length: int, matrices: torch.Tensor) -> None:
    """With an empty log."""
    matrices_of(op, words).copy_(matrices)
    log_of(op, words)[:, 0, POSITION].view(torch.int32).fill_(length)


def convolve(window: torch.Tensor, weights: torch.Tensor, output: torch.Tensor) -> None:
    """`window` has the inputs of the output's positions, after those of as many earlier ones as there are taps."""
    torch.mul(window[1 : 1 + len(output)], weights[:, 0], out=output)
    for k in range(1, weights.shape[1]):
        output.addcmul_(window[1 + k : 1 + k + len(output)], weights[:, k])


def in_chunks(shape: Delta, start: torch.Tensor, *operands: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The delta rule's chunked form: matrix products within each CHUNK positions, and S carried from one to the next.

    The operands are a `Recurrence`'s five, with a line for each position. Returns the results, and S at the start of
    each chunk and at the end of the last.
    """
    count, size = len(operands[0]), min(CHUNK, len(operands[0]))

    def chunked(x: torch.Tensor, heads: int) -> torch.Tensor:
        """As [chunk, group, head of the group, position, element]. A position of zeros leaves S as it is."""
        x = pad(x, (0, 0, 0, -count % size)) if count % size else x
        return x.view(len(x) // size, size, shape.groups, heads // shape.groups, -1).permute(0, 2, 3, 1, 4)

    query, key = (chunked(x, shape.groups) for x in operands[:2])
    value, decay, rate = (chunked(x, shape.heads) for x in operands[2:])
    so_far = decay.cumsum(3)
    from_start, to_end = so_far.exp(), (so_far[..., -1:, :] - so_far).exp()
    between = (so_far - so_far.mT).tril_().exp_().tril_()  # the decay from each position to each later one
    updates = (value * rate).contiguous()
    states = start.new_empty(len(value) + 1, *start.shape)
    states[0], wholes = start, from_start[..., -1:, :].flatten(1, 2)
    if shape.corrects:
        # Each update depends on the chunk's earlier ones, and on the S that the chunk starts from.
        both = torch.cat([updates, key * (rate * from_start)], -1)
        both = torch.linalg.solve_triangular(key @ key.mT * between * rate, both, upper=False, unitriangular=True)
        updates, recalled = (x.contiguous() for x in both.split([shape.value_size, shape.key_size], -1))
        by_chunk = (x.flatten(1, 2) for x in (updates, recalled, key * to_end))
        for own, recall, keys, whole, before, after in zip(*by_chunk, wholes, states, states[1:], strict=False):
            own.baddbmm_(recall, before.mT, alpha=-1)
            torch.mul(before, whole, out=after).baddbmm_(own.mT, keys)
    else:
        states[1:] = ((updates * to_end).mT @ key).flatten(1, 2)
        for whole, before, after in zip(wholes, states, states[1:], strict=False):
            after.addcmul_(before, whole)
    from_before = query @ states[:-1].unflatten(1, (shape.groups, -1)).mT
    results = ((query @ key.mT * between) @ updates).addcmul_(from_before, from_start)
    return results.permute(0, 3, 1, 2, 4).reshape(-1, shape.heads * shape.value_size)[:count], states
