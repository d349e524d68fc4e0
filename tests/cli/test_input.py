"""Prompts: their encodings, and their limits."""

import io
import json
import sys

import pytest
from transformers import AutoConfig

from megac.cli import text
from megac.cli.prompts import Prompter, surely_more
from megac.cli.shared import Recipe
from megac.compiler.options import prompt_limit
from megac.ir import serial
from megac.models.load import load_tokenizer
from tests import real, tiny


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "utf-16-be", "utf-32-be"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_prompt_from_a_file_or_standard_input(tmp_path, pipe, encoding, line_end):
    prompt, path = "Grüße, 世界\n\nनमस्ते 🙂", tmp_path / "prompt.txt"
    path.write_text("\ufeff" * encoding.endswith("be") + prompt + "\n", encoding, newline=line_end)
    pipe(path.read_bytes())
    assert text.read_prompt(None, path) == text.read_prompt(None, None) == prompt
    pipe(path.read_bytes())
    assert list(text.piped_lines()) == prompt.split("\n")


@pytest.mark.parametrize("data", ["Grüße".encode("cp1252"), "Grüße".encode("utf-16-le"), b"\0\1\2\3", b"text\0"])
def test_a_prompt_of_unknown_encoding_is_refused(megac, tmp_path, data):
    (tmp_path / "prompt.txt").write_bytes(data)
    assert "is not UTF-8 text" in megac("generate", real.PYTHIA, "-f", tmp_path / "prompt.txt")[0]


class Endless(io.RawIOBase):
    given = 0

    def readable(self):
        return True

    def readinto(self, buffer):
        self.given += len(buffer)
        assert self.given < 2 * text.MAX_CHARACTERS
        buffer[:] = b"a" * len(buffer)
        return len(buffer)


@pytest.mark.parametrize("command", ["generate", "generate -f -", "chat", "verify --text -", "evaluate -"])
def test_endless_input_is_refused_at_the_limit(megac, talker, monkeypatch, command):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(Endless())))
    name, *rest = command.split()
    status, printed = megac(name, talker, *rest, "--device", "cpu")
    assert "16 MiB" in json.loads(printed)["reason"] if name == "evaluate" else "33,554,432 characters" in status


def test_the_limit_itself_is_read(pipe):
    pipe(b"a" * text.MAX_CHARACTERS + b"\r\n")
    assert len(text.read_prompt(None, None)) == text.MAX_CHARACTERS


def test_closed_input(megac, talker, monkeypatch):
    monkeypatch.setattr(sys, "stdin", None)
    assert "is closed" in megac("generate", talker)[0]


@pytest.mark.parametrize(
    ("flags", "message"),
    [((), "model's limit is 600"), (("--raw",), "model's limit is 600"), (("--max-context", 900), "max_context=900")],
)
def test_a_long_prompt_is_refused_from_its_start_and_without_weights(megac, talker, pipe, monkeypatch, flags, message):
    (talker / "model.safetensors").unlink()
    kind, lengths = type(load_tokenizer(talker)), []
    call = kind.__call__
    monkeypatch.setattr(kind, "__call__", lambda self, t, **named: (lengths.append(len(t)), call(self, t, **named))[1])
    pipe(b"word " * 2_000_000)
    assert message in megac("generate", talker, *flags)[0] and 0 < sum(lengths) < 100_000


def test_a_prompt_that_just_fits_runs(megac, talker, pipe):
    """It is several pieces long, and the cuts fall inside its tokens."""
    for prompt, fits in ("x" + " " * 64 * 599, True), ("xx" + " " * 64 * 599, False):
        pipe(prompt.encode())
        status, printed = megac("generate", talker, "--raw", "--json", "--max-new-tokens", 1, "--device", "cpu")
        assert json.loads(printed)["prompt_tokens"] == 600 if fits else "has 601 tokens" in status


def test_what_the_template_drops_does_not_count(talker):
    prompter = Prompter(Recipe(str(talker), None, None, None, None, None))
    assert prompter.chat([{"role": "user", "content": "Hi" + "\n" * 100_000}]).shape == (1, 19)


def test_a_schedule_sets_the_longest_prompt(talker, tmp_path):
    (tmp_path / "schedule.json").write_text(serial.dumps(tiny.lowered("neox", sms=2).schedule))
    assert Prompter(Recipe(str(talker), None, None, None, None, None, tmp_path)).most == 63


@pytest.mark.parametrize("unit", ["The quick brown fox. ", " ", "=", "1234567", "世界🙂", "<|endoftext|>", "\n\n    x"])
def test_counting_in_pieces_never_overshoots(unit):
    tokenizer, prompt = load_tokenizer(real.PYTHIA), "a" + unit * (140_000 // len(unit))
    exact = len(tokenizer(prompt).input_ids)
    assert not surely_more(tokenizer, prompt, exact) and surely_more(tokenizer, prompt, exact // 2)


@pytest.mark.parametrize(
    ("rope", "positions"),
    [
        (dict(rope_type="default"), 32),
        (dict(rope_type="yarn", factor=4.0), 128),
        (dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=8), 32),
    ],
)
def test_scaled_positions_count(rope, positions):
    config = AutoConfig.for_model("qwen2", max_position_embeddings=32, rope_parameters=rope | {"rope_theta": 1e4})
    assert prompt_limit(config) == positions


def test_verify_refuses_a_text_of_too_many_tokens(megac, talker, pipe, monkeypatch):
    monkeypatch.setattr("megac.compiler.options.UNLIMITED_CONTEXT", 1000)
    pipe(b"word " * 100_000)
    assert "more than the 1000 tokens" in megac("verify", talker, "--text", "-", "--quantize", "int8")[0]
