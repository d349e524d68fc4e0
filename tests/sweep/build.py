"""A tiny random model whose faults show, and its greedy decoding."""

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as TYPES

from tests.sweep.shrink import tiny_config

MOST_PARAMETERS = 20_000_000
PROMPT = [17, 203, 45, 99, 131, 8, 250, 76, 164, 29, 188, 53]
NEW_TOKENS = 24


class TooLargeError(Exception):
    """The sweep's fault, not transformers'."""


def tiny_model(model_type, **options):
    """In bf16, with the same weights at every call."""
    kind = getattr(transformers, TYPES[model_type])
    with torch.device("meta"):
        size = kind._from_config(tiny_config(kind.config_class)).num_parameters()
    if size > MOST_PARAMETERS:
        raise TooLargeError(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    model = kind._from_config(tiny_config(kind.config_class), dtype=torch.bfloat16, **options)
    model.requires_grad_(False).eval()
    _randomise(model)
    model.generation_config.eos_token_id = model.generation_config.forced_eos_token_id = None
    return model


def _randomise(model):
    """Not left to initializer_range: some types ignore it, and some start routers or projections at zero.

    With larger matrices or biases, or smaller embeddings, post-norm models repeat one token whatever the input.
    """
    embeddings = {module.weight for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    for name, parameter in model.named_parameters():
        if parameter.dim() > 1:
            parameter.normal_(std=1.0 if parameter in embeddings else 0.1)
        else:
            parameter += (0.05 if name.endswith("bias") else 0.2) * torch.randn_like(parameter)
    for buffer in model.buffers():
        if buffer.is_floating_point() and not buffer.any():  # such as a router's bias
            buffer.normal_(std=0.1)


def reference(model_type):
    """Built afresh, since some types cannot switch their attention afterwards."""
    return tiny_model(model_type, attn_implementation="eager").float()


def decode(model):
    """The new tokens, and the logits that chose them."""
    prompt = torch.tensor([PROMPT])
    output = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=NEW_TOKENS,
        do_sample=False,
        num_return_sequences=1,  # MusicGen has no default
        output_logits=True,
        return_dict_in_generate=True,
    )
    return output.sequences.flatten()[len(PROMPT) :].tolist(), torch.cat(output.logits)
