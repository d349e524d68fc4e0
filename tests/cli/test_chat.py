"""`chat`, from a pipe and at a terminal."""

import json
import os
import pty
import select
import subprocess
import sys

import pytest

from megac.cli.messages import command_meant
from megac.cli.prompts import Prompter
from tests import real


@pytest.fixture
def chat(megac, talker, pipe, monkeypatch):
    """Returns the conversations that reached the model, and what was printed."""
    asked, ids = [], Prompter.chat
    monkeypatch.setattr(Prompter, "chat", lambda self, said: (asked.append(said), ids(self, said))[1])

    def run(typed, *flags):
        asked.clear()
        pipe(typed.encode())
        status, printed = megac("chat", talker, "--max-new-tokens", 8, "--device", "cpu", *flags)
        assert status == 0
        return [[message["content"] for message in said] for said in asked], printed

    return run


def test_commands_and_their_typos_never_reach_the_model(chat, megac):
    asked, _ = chat("/help\n/exti\n/etc/hosts is what?\n/reset\n/tmp\n/exit\nunread\n", "--system", "S")
    assert asked == [["S", "/etc/hosts is what?"], ["S", "/tmp"]]
    for notice in "Ctrl-C", "If you meant /exit", "cut at 8 tokens":
        assert notice in megac.notices


@pytest.mark.parametrize(
    ("meant", "messages"),
    [
        ("/exit", ["/exti", "/EXIT", "/exit now", "/quit", "/exi"]),
        ("/reset", ["/rest", "/resett", "/clear"]),
        ("/help", ["/hlep", "/?", "/help me"]),
        (
            None,
            ["/etc", "/home is full", "/test", "/help.txt", "/reset/run.sh", "/no_think hi", "/* c */", "/", "exit"],
        ),
    ],
)
def test_what_looks_like_a_command(meant, messages):
    assert {command_meant(message) for message in messages} == {meant}


def test_a_stop_text_stays_out_of_the_conversation(chat, talker):
    (_, (_, whole, _)), _ = chat("Hi\nMore\n", "--max-new-tokens", 16)
    stop = next(character for character in whole[1:] if character.isalnum() and character != whole[0])
    (talker / "generation_config.json").write_text(json.dumps({"num_beams": 2, "stop_strings": ["never"]}))
    (_, (_, cut, _)), printed = chat("Hi\nMore\n", "--max-new-tokens", 16, "--stop", stop)
    assert cut == whole[: whole.index(stop)] and printed.startswith(cut + "\n") and stop not in printed


def test_a_message_that_is_too_long_is_dropped_and_the_chat_goes_on(chat, megac):
    asked, _ = chat("x" * 100_000 + "\nHi\n")
    assert asked[1] == ["Hi"] and "model's limit is 600" in megac.notices


def test_the_line_editor():
    script = "from megac.cli.messages import messages\nfor m in messages(): print(ascii(m), flush=True)"
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    streams = dict(stdin=theirs, stderr=theirs, stdout=subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", script], cwd=real.ROOT, env=environment, **streams) as editor:
        try:
            for keys in [
                "wrld\x1b[D\x1b[D\x1b[Do\x01hello \r",
                "half a line\x03",
                "\x03",
                "\x1b[A!\r",
                "\x1b[200~  if x:\r\r/exit\r\x1b[201~why?\r",
                "one\x1b\rtwo\r",
                "\x04",
            ]:
                drawn = b""
                while b"\x1b[?2004h" not in drawn:  # The editor asks for bracketed paste whenever it starts on a line.
                    assert select.select([ours], [], [], 60)[0]
                    drawn += os.read(ours, 4096)
                os.write(ours, keys.encode())
            printed = editor.communicate(timeout=60)[0].decode().splitlines()
        finally:
            editor.kill()
            os.close(ours), os.close(theirs)
    assert editor.returncode == 0
    assert printed == [ascii(m) for m in ("hello world", "hello world!", "  if x:\n\n/exit\nwhy?", "one\ntwo")]
