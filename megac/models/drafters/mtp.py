"""The multi-token prediction layer that some checkpoints carry beside the model, and that transformers leaves unloaded.

Row t projects the embedding of token t + 1 and a state, runs one layer of the model's own kind and a norm, and predicts
token t + 2 with the model's head. The state is the head's input, or for a drafted position the last row's own.
"""

import copy
import re
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

from megac.errors import InputError
from megac.ir.speculation import Method
from megac.models import load
from megac.models.drafters.published import Built, Published, Tensors
from megac.models.load.methods import method_of
from megac.models.load.plain import model_of
from megac.models.load.source import Source
from megac.models.load.unpack import all_dequantised
from megac.models.trace import hooks

# The two layouts: under `mtp.`, and as one more of the model's layers. The first pattern that matches renames a tensor.
_PREFIX = r"^(?:mtp\.|(?:model\.)?(?:language_model\.)?layers\.{count}\.)"
_NAMES = {
    r"(pre_fc_norm_embedding|enorm)\.": "enorm.",
    r"(pre_fc_norm_hidden|hnorm)\.": "hnorm.",
    r"(fc|eh_proj)\.": "proj.",
    r"(shared_head\.)?norm\.": "model.norm.",
    r"(shared_head\.head|embed_tokens|layers\.[1-9]\d*)\.": None,  # copies of the model's own, and further layers
    r"(layers\.0\.)?": "model.layers.0.",
}


def own_tensors(tensors: Tensors, target: PreTrainedConfig, name: str) -> Tensors:
    """Those of a checkpoint's that are the prediction layer's, by their names here.

    Quantised ones are dequantised. Rounding them can only cost drafts.
    """
    text = target.get_text_config(decoder=True)
    prefix = _PREFIX.format(count=text.num_hidden_layers)
    if settings := getattr(target, "quantization_config", None):
        layer = {key: tensor for key, tensor in tensors.items() if re.match(prefix, key)}
        tensors = all_dequantised(method_of(settings, name), layer, target.dtype or text.dtype or torch.float32)
    own: dict[str, torch.Tensor] = {}
    for key, tensor in tensors.items():
        if start := re.match(prefix, key):
            rest = key[start.end() :]
            found, new = next((m, new) for pattern, new in _NAMES.items() if (m := re.match(pattern, rest)))
            own |= {new + rest[found.end() :]: tensor} if new else {}
    if "proj.weight" not in own:
        raise InputError(
            f'{name} has no multi-token prediction layer. Take drafter="ngram", or another drafter. '
            "transformers' save_pretrained leaves that layer out."
        )
    return own


class Mtp(Published):
    method = Method.STATE_CHAIN

    def read_config(self) -> None:
        """Of a model with one layer like the last, with full attention, and with an unused vocabulary of one."""
        self.config = config = copy.deepcopy(self.target)
        self.reads = [config.num_hidden_layers]
        vars(config).pop("quantization_config", None)
        changes = dict(num_hidden_layers=1, vocab_size=1, tie_word_embeddings=False, first_k_dense_replace=0)
        changes |= {name: kinds[-1:] for name, kinds in vars(config).items() if name.endswith("layer_types") and kinds}
        tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))
        for name, value in (changes | tokens | {"layer_types": ["full_attention"]}).items():
            if hasattr(config, name):
                setattr(config, name, value)
        config._attn_implementation = config._experts_implementation = "eager"

    def modules(self) -> nn.Module:
        model, size = AutoModelForCausalLM.from_config(copy.deepcopy(self.config)).model, self.config.hidden_size
        model.embed_tokens = None
        norms = {name: copy.deepcopy(model.norm) for name in ("enorm", "hnorm")}
        return nn.ModuleDict(norms | {"proj": nn.Linear(2 * size, size, bias=False), "model": model})

    def checked(self, tensors: Tensors) -> Tensors:
        """transformers puts the layer together as it does the model's own."""
        own = dict(tensors)
        layer = {name: own.pop(name) for name in list(own) if name.startswith("model.")}
        unused = {
            name: torch.zeros(1, self.config.hidden_size) for name in ("model.embed_tokens.weight", "lm_head.weight")
        }
        model = model_of(load.load_shell(self.config, None), self.config, Source(self.name), None, layer | unused)
        return self.matched(own | {n: t for n, t in model.state_dict().items() if n not in unused}, self.shapes)

    def dtype_of(self, tensors: Tensors, name: str, target: PreTrainedModel) -> torch.dtype:
        """What the checkpoint has in fp32 beside narrower matrices, such as a router's bias, stays so."""
        wider = tensors[name].dtype is torch.float32 and tensors["proj.weight"].dtype is not torch.float32
        return torch.float32 if wider else target.dtype

    def build(self, tensors: Tensors | None, target: PreTrainedModel) -> Built:
        weights = self.filled(tensors, target)
        # No file has its buffers.
        weights.model.rotary_emb = type(weights.model.rotary_emb)(self.config).to(target.device)
        return Built(*(_Step(self, weights, target, table) for table in ("target states", "own states")))


class _Step(PreTrainedModel):
    """It exists only to be traced."""

    def __init__(self, drafter: Mtp, weights: Any, target: PreTrainedModel, table: str) -> None:
        super().__init__(drafter.config)
        self.drafter, self.table = weights.eval(), table
        self.embedding, self.head = target.get_input_embeddings(), target.get_output_embeddings()

    def forward(self, input_ids: torch.Tensor, **others: Any) -> CausalLMOutput:
        own, state = self.drafter, hooks.states(input_ids, self.table, self.config.hidden_size)
        x = own.proj(torch.cat([own.enorm(self.embedding(input_ids)), own.hnorm(state)], -1))
        return CausalLMOutput(logits=self.head(hooks.export(own.model(inputs_embeds=x, **others).last_hidden_state)))
