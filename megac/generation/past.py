"""Copy keys and values between the kernel's caches and a transformers `past_key_values`."""

from collections.abc import Iterator
from typing import Any

import torch
from transformers import DynamicCache
from transformers.generation import GenerateDecoderOnlyOutput

from megac.engine.pool import History
from megac.engine.session import Session
from megac.errors import InputError
from megac.generation.prompt import Prompt, check_tokens
from megac.models.trace.hooks import PROBED_POSITIONS
from megac.runtime.kv import UNKNOWN

# Later releases of transformers call it `cache`, and still take the old name from users.
NAME = "cache" if "cache" in GenerateDecoderOnlyOutput.__dataclass_fields__ else "past_key_values"


def cache_in(arguments: dict[str, Any]) -> Any:
    return arguments.get(NAME, arguments.get("past_key_values"))


def will_be_outdated(prompt: Prompt, new_tokens: int, switch: int) -> bool:
    """Whether a passed cache was made with the short tables, and the call may need the long ones."""
    if not prompt.past or switch == PROBED_POSITIONS:
        return False
    return int(prompt.mask[:, : prompt.past].sum(1).max()) <= switch < max(map(len, prompt.rows)) + new_tokens - 1


def empty(cache: DynamicCache, config: Any) -> None:
    cache.layers[:] = DynamicCache(config=config).layers


def take(session: Session, prompt: Prompt, cache: Any) -> Iterator[History]:
    """The engine's cache for each row, from a passed one. A sliding layer holds only its last columns."""
    places = session.engine.traced.cache_layers
    filled = [place for place, layer in enumerate(cache.layers) if layer.keys is not None]
    if filled != sorted(places):
        raise InputError(f"past_key_values has {len(filled)} layers, and the model {len(places)}.")
    for number, row in enumerate(prompt.rows):
        own, real = session.engine.pool.new(len(row)), prompt.mask[number, : prompt.past]
        length, layers = int(real.sum()), own.unpadded_layers()
        own.storage.zero_()
        for ours, theirs in zip(layers, (cache.layers[place] for place in places), strict=True):
            shape = tuple(theirs.keys.shape)
            if (*shape[:2], shape[3]) != (len(prompt.rows), ours.shape[1], ours.shape[3]):
                raise InputError(
                    f"past_key_values holds keys of shape {shape}, which fit neither this model nor this batch."
                )
            columns = real[prompt.past - shape[2] :].nonzero()[:, 0].to(theirs.keys.device)
            for side, tensor in enumerate((theirs.keys, theirs.values)):
                ours[side, :, length - len(columns) : length] = tensor[number][:, columns]
        own.tokens = [UNKNOWN] * length
        yield own


def give(session: Session, prompt: Prompt, new: torch.Tensor, cache: Any) -> None:
    """Extend the cache, as transformers would have, by every column but the last. Padding gets zeros."""
    check_tokens(new.tolist(), session.engine.schedule.vocabulary())
    rows = zip(session.sequences, prompt.rows, new.tolist(), strict=True)
    session.fill({sequence: row + tokens[:-1] for sequence, row, tokens in rows})
    mask = torch.cat([prompt.mask, prompt.mask.new_ones(len(new), new.shape[1] - 1)], 1)
    positions = (mask.cumsum(1) - 1)[:, prompt.past :].clamp(min=0).to(session.device)
    padding = ~mask[:, None, prompt.past :, None].to(session.device)
    by_layer = zip(*(sequence.cache.unpadded_layers() for sequence in session.sequences), strict=True)
    for number, layers in zip(session.engine.traced.cache_layers, by_layer, strict=True):
        both = torch.stack([layer[:, :, places] for layer, places in zip(layers, positions, strict=True)], 1)
        keys, values = both.masked_fill_(padding, 0)
        cache.update(keys, values, number)
