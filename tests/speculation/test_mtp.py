"""The prediction layer of a checkpoint, in both layouts, against transformers' own and against its formula."""

import copy

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.modeling_layers import MtpModel

import megac
from megac.ir.speculation import Program
from megac.measure.rounds import round_rig
from megac.measure.verify import continuation, random_prompts, verify
from tests import tiny

SIZE = tiny.SMALL["hidden_size"]
EXTRAS = {
    "delta": ("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm", "mtp.layers.0."),
    "latent-groups": (
        *(f"model.layers.3.{n}" for n in ("enorm", "hnorm", "eh_proj", "shared_head.norm")),
        "model.layers.3.",
    ),
}


def checkpoint(name, folder):
    """The layer's tensors are those of the model's last one with attention, reversed."""
    model, (*extras, prefix) = tiny.model(name), EXTRAS[name]
    model.save_pretrained(folder)
    tensors, like = load_file(folder / "model.safetensors"), f"layers.{5 if name == 'delta' else 2}."
    tensors |= {prefix + key.partition(like)[2]: x.flip(0) for key, x in tensors.items() if like in key}
    for extra, shape in zip(extras, ((SIZE,), (SIZE,), (SIZE, 2 * SIZE), (SIZE,)), strict=True):
        tensors[f"{extra}.weight"] = (0.2 * torch.randn(shape) + (len(shape) == 1)).bfloat16()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return model, tensors


def by_formula(model, tensors, states, tokens):
    """With Qwen's own layer, from a model that has only that one."""
    config = copy.deepcopy(model.config)
    config.num_hidden_layers, config.layer_types = 1, ["full_attention"]
    one = AutoModelForCausalLM.from_config(config, dtype=torch.float32).model
    one.load_state_dict(
        {k[4:]: x for k, x in tensors.items() if k.startswith(("mtp.layers", "mtp.norm"))}, strict=False
    )

    def norm(x, name):
        return torch.nn.functional.rms_norm(x, (SIZE,), 1 + tensors[f"mtp.pre_fc_norm_{name}.weight"].float(), 1e-6)

    both = torch.cat([norm(model.model.embed_tokens(tokens), "embedding"), norm(states, "hidden")], -1)
    return model.lm_head(one(inputs_embeds=both @ tensors["mtp.fc.weight"].float().T).last_hidden_state)[0, -1]


def by_transformers(folder, states, tokens):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model._keys_to_ignore_on_load_unexpected = {r"model\.layers\.3.*"}  # it knows the layer by the real model's depth
    positions = torch.arange(tokens.shape[1])[None] + 1
    return MtpModel.from_pretrained(model)(tokens, states, torch.ones_like(tokens), positions, None)[1][0, -1]


@pytest.mark.parametrize("name", EXTRAS)
def test_the_first_draft_has_the_references_logits_and_no_token_changes(name, tmp_path, device):
    model, tensors = checkpoint(name, tmp_path)
    compiled, reference = (
        megac.compile(tmp_path, precision="exact", drafter="mtp", device=device),
        tiny.reference(model),
    )
    with round_rig(compiled, 40) as rig:
        text, (flight, _) = torch.tensor([rig.sequence.tokens]), rig.run(1, tokens=3, keep_logits=(Program.FOLLOW,))
        ours = flight.logits(Program.FOLLOW)[0, 0].cpu()
    with torch.no_grad():
        given = reference.model(text[:, :-1]).last_hidden_state, text[:, 1:]
        expected = by_formula(reference, tensors, *given) if name == "delta" else by_transformers(tmp_path, *given)
    torch.testing.assert_close(ours, expected, atol=2e-4, rtol=0)
    (prompt,) = random_prompts(compiled, [12], seed=1)
    assert continuation(compiled, prompt, 16) == continuation(reference, prompt, 16)
    assert verify(compiled, [[prompt]], 12).holds and megac.last_call(compiled).drafted_tokens


def test_a_loaded_model_takes_the_layer_from_its_files(tmp_path):
    checkpoint("latent-groups", tmp_path)
    compiled = megac.compile(AutoModelForCausalLM.from_pretrained(tmp_path), drafter="mtp")
    compiled.generate(torch.tensor([[1, 2, 3]]), max_new_tokens=6, num_assistant_tokens_schedule="constant")
    assert megac.last_call(compiled).drafted_tokens


@pytest.mark.parametrize("name", ["delta", "state-space"])
def test_a_checkpoint_without_the_layer_is_refused(name, tmp_path):
    (model := tiny.model(name)).save_pretrained(tmp_path)
    with pytest.raises(megac.InputError, match="has no multi-token prediction layer"):
        megac.compile(tmp_path, drafter="mtp")
    with pytest.raises(megac.InputError, match="read from the checkpoint, and this model has none"):
        megac.compile(model, drafter="mtp")
