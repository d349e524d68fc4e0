"""A seeded slice of the campaign."""

import tempfile
from dataclasses import replace

import pytest

from megac.ir import serial
from megac.validator.certify import validate
from tests.oracle.campaign import campaign, main
from tests.oracle.explore import judge
from tests.oracle.failure import ORDER

NAMES = ("llama", "neox", "shared-expert")


def test_the_validator_accepts_nothing_unsafe():
    outcomes = campaign(1500, seed=1, names=NAMES)
    assert [(o.rule, o.verdict) for o in outcomes if o.evidence] == []
    assert len({o.identity for o in outcomes}) == 1500
    assert sum(o.verdict.kind is not None for o in outcomes) >= 720
    assert sum(o.verdict.kind in ORDER for o in outcomes) >= 500
    assert sum(o.rule is None for o in outcomes) >= 160
    assert sum(o.verdict.exhaustive for o in outcomes) >= 160
    mixtures = [o for o in outcomes if o.experts]
    assert {o.verdict.kind for o in mixtures} >= {"stale-route", "lost-route", "no-expert", "straddle", "deadlock"}
    assert sum(o.rule is None for o in mixtures) >= 15


@pytest.mark.parametrize("rule", ["read-after-write", "write-after-read", "deadlock", "route-lead", "experts"])
def test_notices_a_validator_that_lacks_a_rule(rule):
    def lenient(schedule):
        return [problem for problem in validate(schedule) if problem.rule != rule]

    outcomes = (o for seed in range(10) for o in campaign(100, seed, names=NAMES, validator=lenient))
    assert any(o.rule is None and o.verdict.kind for o in outcomes)


def test_the_command_fails_and_saves_each_false_accept(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert main(["--schedules", "20"], names=("neox",), validator=lambda schedule: []) == 1
    saved = list(tmp_path.glob("megac-campaign-*/*.json"))
    assert saved and all(judge(serial.load(path)).kind for path in saved)
    assert capsys.readouterr().err.count("false accept") == len(saved)


def test_the_command_fails_if_a_real_lowering_is_refused(capsys):
    def strict(schedule):
        return validate(replace(schedule, sms=0))

    assert main(["--schedules", "1"], names=("neox",), validator=strict) == 1
    assert "Real lowerings accepted: 0 of" in capsys.readouterr().out
