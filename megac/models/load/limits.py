"""Limits on a config, checked on its raw JSON: transformers builds lists as long as the numbers that it finds."""

import re
from functools import lru_cache
from typing import Any

from megac.errors import InputError

CONFIG_MIB = 32
TABLE_MIB = 256  # for a tokenizer's files and the index of the shards
NESTING = 32

# Configs have many names for one quantity. The first pattern that is found in a key gives its limit.
_NUMBERS = (
    (r"position_embeddings|positions$|^n_ctx$|seq_len$|window(_size)?$", 1 << 40),
    (r"(^|_)(dim|dimension|embd|inner|dff|channels)(_|$)|^d_", 1 << 22),
    (r"(hidden|intermediate|vocab|embed|embedding|ffn|mlp|head|state|kernel)_size(?!_base)", 1 << 22),
    (r"(^|_)(heads?|experts)(_|$)|expert_num$|^moe_(top_?)?k$|(^|_)(lora|adapter)_rank$|^num_labels$", 1 << 16),
    (r"^(?!max_)(.*_)?(?<!per_)(layers?|depths?|cycles|loops|passes|iters)$|^attention_types$", 1024),
    (r"^(n|num)_(.*_)?(layers|blocks)(_|$)", 1024),
    (r"^r$", 4096),  # an adapter's rank
)


def check_numbers(data: Any, file: object, keys: tuple[str, ...] = (), depth: int = 0) -> None:
    if depth > NESTING:
        raise InputError(f"{file} is nested more than {NESTING} deep. Correct it.")
    if isinstance(data, dict):
        for key, value in data.items():
            if key != "label2id":  # Its keys are the user's own words.
                check_numbers(value, file, (*keys, key), depth + 1)
    elif isinstance(data, list):
        for value in data:
            check_numbers(value, file, keys, depth + 1)
    elif isinstance(data, int | float) and (most := _limit(keys[-1])) and abs(data) > most:
        raise InputError(f"{file} has {'.'.join(keys):.200}={data!s:.40}, and megac's limit is {most}. Correct it.")


@lru_cache(1024)
def _limit(key: str) -> int | None:
    return next((most for pattern, most in _NUMBERS if re.search(pattern, key[:100])), None)
