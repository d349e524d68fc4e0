"""Load an unquantised checkpoint: megac accounts for its tensors, and transformers puts them into the model."""

import copy

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from megac.models.load.layout import Layout, check_shape, warn_unused
from megac.models.load.shards import read_tensors
from megac.models.load.source import Source


def plain_model(
    shell: PreTrainedModel, config: PreTrainedConfig, source: Source, dtype: torch.dtype | None
) -> PreTrainedModel:
    return model_of(shell, config, source, dtype, read_tensors(source, config))


def model_of(
    shell: PreTrainedModel,
    config: PreTrainedConfig,
    source: Source,
    dtype: torch.dtype | None,
    tensors: dict[str, torch.Tensor],
) -> PreTrainedModel:
    """`tensors` are by their names in a checkpoint."""
    layout = Layout(shell, tensors, source)
    targets = {key: target for target, keys in layout.converted.items() for key in keys}
    # A packed checkpoint also lacks weights, and the scales are the better explanation.
    layout.check_scales(layout.unknown)
    targets |= {key: t for t in layout.wanted if layout.holds(t) for keys in layout.keys(t) for key in keys}
    for key, target in targets.items():
        layout.check_weight(key, tensors[key], target)
    own = copy.deepcopy(shell.config)  # Of a model with images, this may be the text's config alone.
    own.dtype = config.dtype or config.get_text_config().dtype
    try:
        model, report = type(shell).from_pretrained(
            None,
            config=own,
            state_dict={key: tensors[key] for key in tensors if key in targets},
            dtype=dtype or "auto",
            ignore_mismatched_sizes=True,  # They are then reported, and refused below by name.
            output_loading_info=True,
        )
    except RuntimeError as error:
        if "CONVERSION" in str(error):  # transformers gives the details only to its log.
            layout.check_conversions(tensors)
        raise
    for key, found, wanted in sorted(report["mismatched_keys"]):
        check_shape(key, found, wanted)
    if report["missing_keys"]:
        raise layout.lacks(min(report["missing_keys"]))
    warn_unused(source, layout.check_scales(tensors.keys() - targets.keys()))
    model.name_or_path = model.config.name_or_path = source.name
    return model.eval()
