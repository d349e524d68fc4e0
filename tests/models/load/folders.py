"""Tiny checkpoints on disk, and edits to them."""

import json
import re

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests import tiny

MIXTRAL = dict(num_key_value_heads=2, num_local_experts=4, num_experts_per_tok=2)


def saved(folder, model_type="llama", dtype=torch.bfloat16, **changes):
    model = tiny.build(model_type, dtype, **{"num_hidden_layers": 1} | changes)
    model.save_pretrained(folder)
    return model


def save_tokenizer(folder, *words):
    tokenizer = Tokenizer(models.WordLevel({word: place for place, word in enumerate(("?", *words))}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    template = "{{ messages[0].content }}"
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, unk_token="?", chat_template=template).save_pretrained(folder)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, changes, file="model.safetensors"):
    """A tensor of None is removed."""
    tensors = load_file(folder / file) | changes
    save_file({key: t.clone() for key, t in tensors.items() if t is not None}, folder / file, {"format": "pt"})


def fp8_settings(targets, ignore=()):
    weights = dict(type="float", num_bits=8, strategy="channel", symmetric=True)
    groups = {"group_0": dict(targets=targets, weights=weights)}
    return dict(quant_method="compressed-tensors", format="float-quantized", config_groups=groups, ignore=list(ignore))


def to_fp8(folder, pattern, targets=None):
    """Quantises the modules that match, and returns the values that their codes and scales stand for."""
    changes, values = {}, {}
    for key, weight in load_file(folder / "model.safetensors").items():
        if re.match(pattern, key.removesuffix(".weight")):
            scale = (weight.float().abs().amax(1, keepdim=True) / 448).log2().ceil().exp2()
            codes = (weight / scale).to(torch.float8_e4m3fn)
            changes |= {key: codes, f"{key}_scale": scale}
            values[key] = (codes.float() * scale).to(weight.dtype)
    edit_tensors(folder, changes)
    edit_json(folder / "config.json", quantization_config=fp8_settings(targets or [f"re:{pattern}"]))
    return values
