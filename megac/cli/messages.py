"""What the user says in a chat: typed into a line editor, or piped, a line a message."""

import re
import sys
from collections.abc import Iterator
from difflib import get_close_matches

from megac.cli import terminal, text
from megac.errors import InputError

COMMANDS = {"/help": "Show this.", "/reset": "Start over, with the same system message.", "/exit": "Leave."}
_KEYS = {
    "Enter": "Send the message. A pasted block is one message.",
    "Alt-Enter": "Start another line.",
    "Up, Down": "Go through earlier messages. Ctrl-R searches them.",
    "Ctrl-C": "Clear the line, or cut a reply short.",
    "Ctrl-D": "Leave.",
}
HELP = "\n".join(f"{name:11}{meaning}" for name, meaning in (COMMANDS | _KEYS).items())

# What other chat programs call the commands.
_ELSEWHERE = {"/?": "/help", "/h": "/help", "/clear": "/reset", "/new": "/reset"}
_ELSEWHERE |= {"/q": "/exit", "/quit": "/exit", "/bye": "/exit"}


def command_meant(message: str) -> str | None:
    """The command that a message starts with, or nearly. A path has more slashes or a dot, or is like no command."""
    if not (start := re.match(r"/[\w?]{1,12}(?!\S)", message)):
        return None
    word = start[0].lower()
    close = get_close_matches(word, COMMANDS, 1, 0.75)
    return _ELSEWHERE.get(word, close[0] if close else None)


def messages() -> Iterator[str]:
    """Commands are among them. The first line of a block keeps its indentation."""
    for message in _typed() if text.typed() else _piped():
        if stripped := message.strip():
            yield message.strip("\n").rstrip() if "\n" in stripped else stripped


def _piped() -> Iterator[str]:
    print("> ", end="", file=sys.stderr, flush=True)
    for line in text.piped_lines():
        yield line
        print("> ", end="", file=sys.stderr, flush=True)


def _typed() -> Iterator[str]:
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings
    from prompt_toolkit.output import create_output

    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    # Where the replies go to a file, the editor draws on standard error.
    editor: PromptSession[str] = PromptSession("> ", key_bindings=keys, output=create_output(always_prefer_tty=True))
    terminal.progress("/help lists the commands and keys")
    while True:
        try:
            yield text.checked(editor.prompt(), "The message")
        except KeyboardInterrupt:
            if not editor.default_buffer.text:
                terminal.progress("/exit or Ctrl-D leaves")
        except InputError as error:
            terminal.progress(str(error))
        except EOFError:
            return
