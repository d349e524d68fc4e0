"""The tensors of a safetensors checkpoint, from the files that transformers would read."""

import json
from contextlib import ExitStack
from typing import Any

from safetensors import safe_open
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from megac.errors import InputError
from megac.models.source import Source


def open_shards(name: Source, stack: ExitStack) -> dict[str, Any]:
    """Each tensor's open file."""
    if name.file(SAFE_WEIGHTS_NAME):
        shards = [SAFE_WEIGHTS_NAME]
    elif index := name.file(SAFE_WEIGHTS_INDEX_NAME):
        shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    else:
        raise InputError(f"{name} has no {SAFE_WEIGHTS_NAME} and no index. A quantised checkpoint must be safetensors.")
    files = [stack.enter_context(safe_open(str(name.file(shard) or shard), "pt")) for shard in shards]
    return {key: file for file in files for key in file.keys()}  # noqa: SIM118 (it is no dict)
