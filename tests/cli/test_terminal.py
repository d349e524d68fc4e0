"""Other people's text stays text."""

import logging
import sys
import warnings

import numpy as np
import pytest

from megac.cli import terminal
from megac.codegen.arguments import Moment
from megac.compiler.records import Trial
from megac.ir import serial
from megac.ir.cost import phase_count
from megac.measure import views
from megac.measure.timeline import Timeline
from megac.tuning.plot import plot
from tests import tiny
from tests.validator.build import edit

CODES, SPELLED = "\x1b]0;x\x07\x9b2J\r\x7f", r"\x1b]0;x\x07\x9b2J\r\x7f"


def test_only_controls_are_spelled_out():
    assert terminal.visible(f"{CODES}\udcff é世🙂\t\n[red]") == SPELLED + "\\udcff é世🙂\t\n[red]"


def test_a_label(megac, tmp_path):
    unsafe = edit(tiny.lowered("llama", sms=4).schedule, "stages.1.phases.3.tasks.0.waits", ())
    (tmp_path / "schedule.json").write_text(serial.dumps(edit(unsafe, "stages.1.phases.3.ops.0.label", CODES)))
    status, printed = megac("validate", tmp_path)
    assert status == 1 and SPELLED in printed and "\x1b" not in printed


def test_a_path(megac, folder, tmp_path):
    status, printed = megac("compile", folder.rename(tmp_path / CODES), "-o", tmp_path / f"out{CODES}")
    for text in printed, megac.notices, megac("validate", CODES)[0]:
        assert status == 0 and SPELLED in text and "\x1b" not in text


def test_a_log_record_and_a_warning(caplog):
    with terminal.visible_warnings():
        logging.getLogger("megac").warning("in %s", CODES)
        assert SPELLED in warnings.formatwarning(CODES, UserWarning, "file", 1)
    assert caplog.messages == [f"in {SPELLED}"]


@pytest.mark.parametrize("at_a_terminal", [True, False])
def test_a_reply_is_exact_unless_it_goes_to_a_terminal(capsys, monkeypatch, at_a_terminal):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: at_a_terminal)
    terminal.show_reply(CODES)
    assert capsys.readouterr().out == (SPELLED if at_a_terminal else CODES)


def test_dollars_in_pictures():
    name = r"/models/$\x_{$"
    schedule = edit(tiny.lowered("llama", sms=4).schedule, "stages.1.phases.3.ops.0.label", name)
    shape = 2, phase_count(schedule), 1, len(Moment)
    micros = np.arange(np.prod(shape), dtype=float).reshape(shape).repeat(schedule.sms, 2)
    pictures = (
        views.picture(Timeline(schedule, 0, micros), name),
        plot([Trial("timed", {}, ms=1, incumbent_ms=2)], name),
    )
    assert all(picture.startswith(b"\x89PNG") for picture in pictures)
