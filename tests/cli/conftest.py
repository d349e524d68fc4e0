import sys

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from megac.cli.app import main
from tests import tiny


@pytest.fixture
def megac(monkeypatch, capsys):
    """Runs a command, and returns its exit status or message, and what it printed. `notices` holds the rest."""

    def run(*args):
        monkeypatch.setattr(sys, "argv", ["megac", *map(str, args)])
        with pytest.raises(SystemExit) as stopped:
            main()
        printed, run.notices = capsys.readouterr()
        return stopped.value.code, printed

    return run


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MEGAC_TUNING_DIR", str(tmp_path / "tuning"))
    tiny.model("llama").save_pretrained(tmp_path / "model")
    return tmp_path / "model"


@pytest.fixture
def tokenizer():
    """A token for each byte, then one for a run of 64 spaces, and two special ones."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({character: k for k, character in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_tokens([" " * 64])
    core.add_special_tokens(["<|end|>", "<|start|>"])
    template = "{% for m in messages %}{{ m.role }}: {{ m.content | trim }}\n{% endfor %}assistant:"
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template)


@pytest.fixture
def talker(tmp_path, tokenizer):
    """The folder of a tiny model with that tokenizer."""
    model = tiny.build("llama", num_hidden_layers=1, vocab_size=259, max_position_embeddings=600).float()
    model.save_pretrained(tmp_path / "talker")
    tokenizer.save_pretrained(tmp_path / "talker")
    return tmp_path / "talker"


@pytest.fixture
def pipe(tmp_path, monkeypatch):
    """Puts bytes on standard input."""

    def fill(data):
        (tmp_path / "piped").write_bytes(data)
        monkeypatch.setattr(sys, "stdin", (tmp_path / "piped").open())

    return fill
