"""Records come from outside too."""

import json
from dataclasses import asdict

import pytest

from megac import InputError
from megac.compiler import records
from megac.tuning.study import Study

BLANK = records.Winner("abc", [1.0, 2.0], "Some GPU", 4, "fast", 1, 8)
TRIAL = records.Trial("timed", {"held": 4}, ms=1.0, incumbent_ms=2.0, noise=0.002)
NUMBERS = [10**400, -1, float("nan"), float("inf"), "8", True, [1]]


@pytest.fixture
def study(tmp_path, monkeypatch):
    monkeypatch.setenv("MEGAC_TUNING_DIR", str(tmp_path))
    study = Study(BLANK)
    with study.held():
        study.crown(BLANK)
    return study


@pytest.mark.parametrize(
    ("field", "values"),
    [
        *((field, [*NUMBERS, 0]) for field in ("context", "batch", "sms", "ms")),
        ("shape", [[10**400], [float("nan")], [1.0] * 5000, "1", None]),
        *((field, ["a\0", "\x1b[2J", "x" * 5000, 7]) for field in ("model", "gpu", "precision", "schedule")),
    ],
)
def test_a_winner_with_a_bad_field_is_named_and_passed_over(study, caplog, field, values):
    path = study.folder / records.WINNER
    sound = json.loads(path.read_text())
    assert study.winner() == BLANK
    for value in values:
        path.write_text(json.dumps(sound | {field: value}))
        with pytest.raises(InputError, match=f"{field} must be"):
            study.winner()
        assert records.stored_winners() == [] and str(path) in caplog.text


def test_bad_lines_of_the_log_are_passed_over(study):
    changes = [{field: value} for field in ("ms", "incumbent_ms", "noise") for value in NUMBERS]
    changes += [{"start": {"sms": 10**400}}, {"verdict": []}, {"kept": "yes"}, {"reason": 1}, {"settings": None}]
    lines = [json.dumps({"version": 1} | asdict(TRIAL) | change) for change in [*changes, {}]]
    (study.folder / records.LOG).write_text("\n".join(["[" * 100_000, "9" * 10_000, "[]", *lines]))
    assert study.trials() == [TRIAL]


@pytest.mark.parametrize(
    ("name", "size", "message"),
    [
        (records.WINNER, records.MAX_WINNER_BYTES, "64 KiB"),
        (records.LOG, records.MAX_LOG_BYTES, "16384 KiB"),
        (records.LOG, records.MAX_TRIALS, "100000 lines"),
    ],
)
def test_an_oversized_file(study, name, size, message):
    (study.folder / name).write_bytes(b"\n" * (size + 1))
    with pytest.raises(InputError, match=message):
        study.winner(), study.trials()


def test_a_long_reason_does_not_fill_the_log(study):
    study.add(records.Trial("failed", {}, reason="x" * records.MAX_LOG_BYTES))
    assert study.trials()[0].reason == "x" * records.MAX_REASON
