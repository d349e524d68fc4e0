"""The tensors of a checkpoint, from the files that transformers would read."""

import warnings
from pathlib import Path

import torch
from transformers import PreTrainedConfig
from transformers.modeling_utils import load_state_dict
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, WEIGHTS_INDEX_NAME, WEIGHTS_NAME
from transformers.utils.hub import cached_files

from megac.errors import InputError
from megac.models.load import limits
from megac.models.load.files import read_json
from megac.models.load.source import Source

WEIGHT_FILES = (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME, WEIGHTS_NAME, WEIGHTS_INDEX_NAME)


def read_tensors(source: Source, config: PreTrainedConfig) -> dict[str, torch.Tensor]:
    """They are mapped from their files, so only what is used is read."""
    tensors: dict[str, torch.Tensor] = {}
    for shard in _shards(source, getattr(config, "transformers_weights", None)):
        found = read_shard(shard)
        if twice := tensors.keys() & found.keys():
            warnings.warn(f"{source} holds {min(twice)} twice. megac takes the one in {shard.name}.", stacklevel=2)
        tensors |= found
    return tensors


def read_shard(path: Path) -> dict[str, torch.Tensor]:
    try:
        return load_state_dict(path)
    except Exception as error:
        cause = " ".join(str(error).split())
        raise InputError(f"Cannot load the weights in {path} ({cause:.200}). Fetch or save the file again.") from error


def _shards(source: Source, named: str | None) -> list[Path]:
    names = (named,) if named else WEIGHT_FILES
    path = next(filter(None, map(source.file, names)), None)
    if path is None:
        source.check_reachable(names[0])
        raise InputError(f"Cannot load the weights of {source}: it has no {names[0]}, and no index of shards.")
    if path.suffix != ".json":
        return [path]
    places = read_json(path, limits.TABLE_MIB).get("weight_map")
    if not places or not isinstance(places, dict) or not all(isinstance(shard, str) for shard in places.values()):
        raise InputError(f'{path} has no "weight_map" from tensors to their files. Fetch or save the model again.')
    return list(map(Path, cached_files(source.name, sorted(set(places.values())), **source.options)))
