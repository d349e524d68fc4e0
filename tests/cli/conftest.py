import sys

import pytest

from megac.cli.app import main
from tests import tiny


@pytest.fixture
def megac(monkeypatch, capsys):
    """Runs a command, and returns its exit status or message, and what it printed."""

    def run(*args):
        monkeypatch.setattr(sys, "argv", ["megac", *map(str, args)])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, capsys.readouterr().out

    return run


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MEGAC_TUNING_DIR", str(tmp_path / "tuning"))
    tiny.model("llama").save_pretrained(tmp_path / "model")
    return tmp_path / "model"
