"""The `drafter` that a user names: "ngram", "mtp", or a hub id, folder or loaded model that its config tells apart."""

import os
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import CONFIG_NAME

from megac.errors import InputError
from megac.models import load
from megac.models.drafters import layout_of
from megac.models.drafters.mtp import Mtp, own_tensors
from megac.models.drafters.published import Published, Tensors
from megac.models.live import adapters
from megac.models.load import prepare
from megac.models.load.configs import read_settings
from megac.models.load.failures import loading
from megac.models.load.limits import check_numbers
from megac.models.load.shards import read_tensors
from megac.models.load.source import Source


@dataclass(frozen=True)
class Trained:
    """A drafter that reads hidden states, with its checked tensors; or with none, for random ones."""

    published: Published
    tensors: Tensors | None


@dataclass(frozen=True)
class RandomWeights:
    source: Source


Chosen: TypeAlias = Literal["ngram"] | PreTrainedModel | Trained


def choose(
    drafter: object, target: PreTrainedConfig, device: torch.device, hub: dict[str, Any], origin: Source | None = None
) -> Chosen:
    """`hub` has the options for a hub id. `origin` is where the target's files are, if it has any."""
    if isinstance(drafter, RandomWeights) and drafter.source.name == "mtp":
        return Trained(Mtp(target.name_or_path, {}, target), None)
    if isinstance(drafter, str) and drafter == "mtp":
        return _own_layer(target, origin)
    if isinstance(drafter, str) and drafter == "ngram":
        return "ngram"
    if isinstance(drafter, torch.nn.Module):
        return _loaded(adapters.unwrapped(drafter), target, device)
    if not isinstance(drafter, RandomWeights | str | os.PathLike):
        raise InputError(
            f'drafter must be "ngram", "mtp", a hub id, a folder or a loaded model, not {type(drafter).__name__}.'
        )
    random = isinstance(drafter, RandomWeights)
    source = drafter.source if isinstance(drafter, RandomWeights) else Source(drafter, **hub)
    data = None if os.path.isfile(source.name) else read_settings(source, CONFIG_NAME)
    if data and (layout := layout_of(data, str(source))):
        published = layout(str(source), data, target)
        with loading(source, "weights"):
            return Trained(published, None if random else published.checked(read_tensors(source, published.config)))
    config = load.load_config(source)
    check_vocabulary(config, target, str(source))
    if random:
        return load.load_random(config, None, device)
    return prepare.Checkpoint(source, None, None).load(device)


def _own_layer(target: PreTrainedConfig, origin: Source | None) -> Trained:
    if origin is None:
        raise InputError('drafter="mtp" is read from the checkpoint, and this model has none. Load it from its files.')
    base, _ = load.find(origin)
    with loading(base, "weights"):
        tensors = own_tensors(read_tensors(base, target), target, str(base))
        published = Mtp(str(base), {}, target)
        return Trained(published, published.checked(tensors))


def _loaded(model: Any, target: PreTrainedConfig, device: torch.device) -> Chosen:
    name, config = type(model).__name__, getattr(model, "config", None)
    data = config.to_dict() if isinstance(config, PreTrainedConfig) else {}
    if layout := layout_of(data | {"architectures": data.get("architectures") or [name]}, name):
        check_numbers(data, name)
        published = layout(name, data, target)
        return Trained(published, published.checked(model.state_dict()))
    load.check_causal(model)
    check_vocabulary(model.config, target, name)
    return prepare.placed(model, device, None, None)


def check_vocabulary(config: PreTrainedConfig, target: PreTrainedConfig, name: str) -> None:
    own, wanted = (each.get_text_config(decoder=True).vocab_size for each in (config, target))
    if own != wanted:
        raise InputError(
            f"The drafter {name} does not fit this model: it has a vocabulary of {own}, and the model {wanted}. "
            "Take one with the same tokenizer."
        )


def refitted(drafter: Chosen | None, model: PreTrainedModel) -> Chosen | None:
    """For the model as it is now, which may have been moved, resized or pruned since it was compiled."""
    if isinstance(drafter, PreTrainedModel):
        check_vocabulary(drafter.config, model.config, type(drafter).__name__)
        return prepare.placed(drafter, model.device, None, None)
    if isinstance(drafter, Trained):
        known, tensors = drafter.published, drafter.tensors
        if isinstance(tensors, dict):  # in place, so that the engines for a model's adapters share one copy
            tensors |= {n: t.to(model.device, known.dtype_of(tensors, n, model)) for n, t in tensors.items()}
        return Trained(type(known)(known.name, known.data, model.config), tensors)
    return drafter


def exported_for(drafter: Chosen | None) -> tuple[int, ...]:
    return drafter.published.exported if isinstance(drafter, Trained) else ()
