"""Copy keys, values and recurrent states between the kernel's caches and a transformers `past_key_values`."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from transformers import DynamicCache
from transformers.generation import GenerateDecoderOnlyOutput

from megac.engine.engine import Engine
from megac.engine.pool import History
from megac.engine.session import Session
from megac.errors import InputError
from megac.generation.prompt import Prompt, check_tokens
from megac.ir import block, cost
from megac.ir.ops import Convolution, Recurrence, Recurrent
from megac.models.trace.hooks import PROBED_POSITIONS
from megac.runtime import recurrent
from megac.runtime.kv import UNKNOWN

# Later releases of transformers call it `cache`, and still take the old name from users.
NAME = "cache" if "cache" in GenerateDecoderOnlyOutput.__dataclass_fields__ else "past_key_values"
NAMES = NAME, "past_key_values", "cache_params"  # the last is that of models without attention
_COUNT = "cumulative_length_linear"  # of the positions in a recurrent layer, in later releases


def cache_in(arguments: dict[str, Any]) -> Any:
    return next((arguments[name] for name in NAMES if arguments.get(name) is not None), None)


def name_in_forward(model: torch.nn.Module) -> str:
    """A forward ignores a cache under any other name."""
    return next((name for name in NAMES if name in inspect.signature(model.forward).parameters), NAMES[1])


def counts_positions(cache: Any) -> bool:
    layers = getattr(cache, "layers", ())
    return not layers or any(hasattr(layer, "keys") or hasattr(layer, _COUNT) for layer in layers)


def length_of(cache: Any) -> int:
    """A cache of recurrent states alone may have none. Any will do that leaves no tap before position 0."""
    if cache is None or counts_positions(cache):
        return 0 if cache is None else int(cache.get_seq_length())
    return block.MAX_TAPS * cache.has_previous_state()


def will_be_outdated(prompt: Prompt, new_tokens: int, switch: int) -> bool:
    """Whether a passed cache was made with the short tables, and the call may need the long ones."""
    if not prompt.past or switch == PROBED_POSITIONS:
        return False
    return int(prompt.mask[:, : prompt.past].sum(1).max()) <= switch < max(map(len, prompt.rows)) + new_tokens - 1


def empty(cache: DynamicCache, config: Any) -> None:
    cache.layers[:] = DynamicCache(config=config).layers


def _recurrents(engine: Engine) -> Iterator[tuple[int, int, Recurrent]]:
    """Each one's layer of a transformers cache, and its offset in the recurrent state."""
    layers = zip(engine.traced.cache_layers.recurrents, cost.recurrents(engine.schedule).items(), strict=True)
    return ((layer, offset, op) for layer, (offset, op) in layers)


def _as_stored(op: Recurrence, matrices: torch.Tensor) -> torch.Tensor:
    """Or back. transformers' gated delta rule has the side of the keys first, and its Mamba-2 last."""
    return matrices.mT if op.shape.corrects else matrices


def take(session: Session, prompt: Prompt, cache: Any) -> Iterator[History]:
    """The engine's cache for each row, from a passed one. A sliding layer holds only its last columns."""
    places = session.engine.traced.cache_layers.attentions
    filled = [place for place, layer in enumerate(cache.layers) if getattr(layer, "keys", None) is not None]
    if filled != sorted(set(places)):
        raise InputError(f"past_key_values has {len(filled)} layers, and the model {len(set(places))}.")
    for number, row in enumerate(prompt.rows):
        own, real = session.engine.pool.new(len(row)), prompt.mask[number, : prompt.past]
        length = int(real.sum())
        own.storage.zero_()
        for halves, theirs in zip(own.unpadded_layers(), (cache.layers[place] for place in places), strict=True):
            for ours, tensor in zip(halves, (theirs.keys, theirs.values), strict=True):
                _check_shape("keys or values", tensor, (len(prompt.rows), len(ours), tensor.shape[2], ours.shape[2]))
                columns = real[prompt.past - tensor.shape[2] :].nonzero()[:, 0].to(tensor.device)
                ours[:, length - len(columns) : length] = tensor[number][:, columns]
        own.tokens, own.shift = [UNKNOWN] * length, prompt.shifts[number]
        if own.recurrent:
            for layer, offset, op in _recurrents(session.engine):
                _take_state(op, own.recurrent.words[offset:], length, cache.layers[layer], number, len(prompt.rows))
            own.recurrent.length = own.recurrent.given = length
            own.snapshot()
        yield own


def _take_state(op: Recurrent, words: torch.Tensor, length: int, layer: Any, row: int, rows: int) -> None:
    if isinstance(op, Convolution):
        inputs: Any = getattr(layer, "conv_states", [None])[0]
        _check_shape("a convolution's state", inputs, (rows, op.channels, op.taps))
        recurrent.keep_inputs(op, words, length, inputs[row].T)
    else:
        matrices: Any = getattr(layer, "recurrent_states", [None])[0]
        _check_shape("a recurrent state", matrices, (rows, *_as_stored(op, recurrent.matrices_of(op, words)).shape))
        recurrent.keep_matrices(op, words, length, _as_stored(op, matrices[row]))


def _check_shape(what: str, tensor: torch.Tensor | None, wanted: tuple[int, ...]) -> None:
    if tensor is None or tensor.shape != wanted:
        found = f"lacks {what}" if tensor is None else f"holds {what} of shape {tuple(tensor.shape)}"
        raise InputError(f"past_key_values {found}, and so would fit neither this model nor this batch.")


def give(session: Session, prompt: Prompt, new: torch.Tensor, cache: Any) -> None:
    """Extend the cache, as transformers would have, by every column but the last. Padding gets zeros."""
    check_tokens(new.tolist(), session.engine.schedule.vocabulary())
    rows = zip(session.sequences, prompt.rows, new.tolist(), strict=True)
    session.fill({sequence: row + tokens[:-1] for sequence, row, tokens in rows})
    mask = torch.cat([prompt.mask, prompt.mask.new_ones(len(new), new.shape[1] - 1)], 1)
    positions = (mask.cumsum(1) - 1)[:, prompt.past :].clamp(min=0).to(session.device)
    padding = ~mask[:, None, prompt.past :, None].to(session.device)
    by_layer = zip(*(sequence.cache.unpadded_layers() for sequence in session.sequences), strict=True)
    for number, layers in dict(zip(session.engine.traced.cache_layers.attentions, by_layer, strict=True)).items():
        keys, values = (
            torch.stack([own[:, places] for own, places in zip(half, positions, strict=True)]).masked_fill_(padding, 0)
            for half in zip(*layers, strict=True)
        )
        cache.update(keys, values, number)
    states = [(own.words, len(s.cache.tokens)) for s in session.sequences if (own := s.cache.recurrent)]
    for number, offset, op in _recurrents(session.engine):
        if isinstance(op, Convolution):
            inputs = [recurrent.last_inputs(op, words[offset:], length, op.taps).T for words, length in states]
            cache.update_conv_state(torch.stack(inputs).to(session.engine.dtype), number, conv_kernel_size=op.taps)
            if hasattr(cache.layers[number], _COUNT):
                getattr(cache.layers[number], _COUNT).fill_(mask.shape[1])
        else:
            matrices = [_as_stored(op, recurrent.matrices_at(op, words[offset:], length)) for words, length in states]
            cache.update_recurrent_state(torch.stack(matrices), number)
