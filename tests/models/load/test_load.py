import json
from unittest import mock

import pytest
import torch
from huggingface_hub import errors
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModel, BertConfig, T5Config

import megac
from megac.models import load
from megac.models.load import source
from tests import real, tiny


@pytest.fixture
def folder(tmp_path):
    tiny.model("llama").save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (errors.GatedRepoError, "is gated.*hf auth login"),
        (errors.RepositoryNotFoundError, "neither a folder nor a model"),
    ],
)
def test_the_hub_refuses(monkeypatch, error, message):
    def refuse(*args, **kwargs):
        raise OSError("long text") from error("no", response=mock.MagicMock(headers={}))

    monkeypatch.setattr(source, "cached_file", refuse)
    with pytest.raises(megac.InputError, match=message):
        megac.compile("someone/something")


def test_paths_that_hold_no_model(tmp_path):
    (tmp_path / "file").touch()
    for path, message in (
        (tmp_path, "no config.json"),
        (tmp_path / "file", "is a file"),
        (tmp_path / "a", "neither a folder"),
    ):
        with pytest.raises(megac.InputError, match=message):
            megac.compile(path)
    with pytest.raises(megac.InputError, match="got Linear"):
        megac.compile(torch.nn.Linear(1, 1))


@pytest.mark.parametrize(
    "config",
    [
        BertConfig(),
        T5Config(),
        AutoConfig.for_model("vit"),
        AutoConfig.for_model("llama", architectures=["LlamaForSequenceClassification"]),
    ],
)
def test_a_checkpoint_that_is_not_causal(tmp_path, config):
    config.save_pretrained(tmp_path)
    with pytest.raises(megac.UnsupportedModelError, match="not a causal language model"):
        megac.compile(tmp_path)


def test_a_loaded_model_without_a_head():
    with pytest.raises(megac.UnsupportedModelError, match="not a causal language model"):
        megac.compile(AutoModel.from_config(tiny.model("llama").config))


def test_absent_damaged_and_incomplete_weights(folder):
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items() if name != "model.norm.weight"}
    save_file(tensors, path, {"format": "pt"})
    with pytest.raises(megac.InputError, match=r"lacks the weight model\.norm\.weight"):
        megac.compile(folder, device="cpu")
    for damage in (lambda: path.write_bytes(path.read_bytes()[:999]), path.unlink):
        damage()
        with pytest.raises(megac.InputError, match="Cannot load the weights"):
            megac.compile(folder, device="cpu")


def test_a_config_that_states_no_dtype(folder):
    config = json.loads((folder / "config.json").read_text())
    del config["dtype"]
    (folder / "config.json").write_text(json.dumps(config))
    compiled = megac.compile(folder, device="cpu")
    assert compiled.dtype == torch.bfloat16
    assert compiled.generate(torch.tensor([[1]]), max_new_tokens=2).shape == (1, 3)


@pytest.mark.parametrize(
    "change", [dict(intermediate_size=0), dict(num_hidden_layers=10**6), dict(hidden_act="zz")], ids=str
)
def test_an_absurd_config(folder, change):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | change))
    with pytest.raises(megac.InputError, match=str(*change.values())):
        megac.compile(folder)


def test_a_shell_has_real_buffers_and_no_weights():
    shell = load.load_shell(load.load_config(real.SHAPES / "llama-3.2-1b"), None)
    assert all(parameter.is_meta and parameter.dtype == torch.bfloat16 for parameter in shell.parameters())
    assert shell.model.rotary_emb.inv_freq[0] == 1
    assert not torch.nn.Linear(1, 1).weight.is_meta
