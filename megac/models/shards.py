"""The tensors of a safetensors checkpoint, from the files that transformers would read."""

import json
import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from safetensors import safe_open
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from megac.errors import InputError


def open_shards(name: str, stack: ExitStack) -> dict[str, Any]:
    """Each tensor's open file."""

    def fetched(*files: str) -> Path:
        return Path(name if os.path.isdir(name) else snapshot_download(name, allow_patterns=list(files)))

    folder = fetched(SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME)
    if (folder / SAFE_WEIGHTS_NAME).is_file():
        shards = [SAFE_WEIGHTS_NAME]
    elif (folder / SAFE_WEIGHTS_INDEX_NAME).is_file():
        shards = sorted(set(json.loads((folder / SAFE_WEIGHTS_INDEX_NAME).read_bytes())["weight_map"].values()))
        folder = fetched(*shards)
    else:
        raise InputError(f"{name} has no {SAFE_WEIGHTS_NAME} and no index. A quantised checkpoint must be safetensors.")
    files = [stack.enter_context(safe_open(folder / shard, "pt")) for shard in shards]
    return {key: file for file in files for key in file.keys()}  # noqa: SIM118 (it is no dict)
