"""A seeded slice of the campaign."""

import random
import tempfile
from dataclasses import replace
from functools import cache

import pytest

from megac.ir import serial
from megac.validator.certify import validate
from tests.oracle.campaign import campaign, compare, generate, main
from tests.oracle.explore import judge
from tests.oracle.failure import ORDER
from tests.oracle.scenarios import unseen_query

NAMES = ("llama", "neox", "shared-expert")


def test_the_validator_accepts_nothing_unsafe():
    outcomes = campaign(900, seed=2, names=NAMES)
    assert [(o.rule, o.verdict) for o in outcomes if o.evidence] == []
    assert len({o.identity for o in outcomes}) == 900
    assert sum(o.verdict.kind is not None for o in outcomes) >= 430
    assert sum(o.verdict.kind in ORDER for o in outcomes) >= 300
    assert sum(o.rule is None for o in outcomes) >= 95
    assert sum(o.verdict.exhaustive for o in outcomes) >= 95
    mixtures = [o for o in outcomes if "Experts" in o.features]
    assert {o.verdict.kind for o in mixtures} >= {"stale-route", "lost-route", "no-expert", "straddle", "deadlock"}
    assert sum(o.rule is None for o in mixtures) >= 9
    split_kvs = [o for o in outcomes if "Split-KV" in o.features]
    assert {o.verdict.kind for o in split_kvs} >= {"stale-read", "lost-tag", "unwritten", "coverage", "deadlock"}
    assert sum(o.rule is None for o in split_kvs) >= 9
    assert {o.verdict.kind for o in outcomes} >= {"stale-cache", "lost-cache", "miscoded"}
    spread = [o for o in outcomes if "Ranks" in o.features]
    assert {o.verdict.kind for o in spread} >= {"lost-exchange", "stale-exchange", "deadlock", "bounds", "stale-read"}
    for feature in ("Several rows", "Bundles", "Quantised", "Recurrent", "Skips", "Ranks"):
        assert sum(o.rule is None for o in outcomes if feature in o.features) >= 5, feature


def test_an_idle_split_kv_op_does_not_count_as_the_reader_of_a_tag():
    assert judge(unseen_query(8)).kind and {problem.rule for problem in validate(unseen_query(8))} == {"tag-wrap"}


@cache
def drawn(seed):
    source, schedule = generate(random.Random(seed), NAMES)
    return source, schedule, {problem.rule for problem in validate(schedule)}


@pytest.mark.parametrize(
    "rule",
    [
        "read-after-write",
        "write-after-read",
        "deadlock",
        "route-lead",
        "experts",
        "scans",
        "cache-rewrite",
        "packing",
        "recurrent",
        "ranks",
        "scope",
        "inbox",
    ],
)
def test_notices_a_validator_that_lacks_a_rule(rule):
    let_through = ((source, schedule) for source, schedule, rules in map(drawn, range(2000)) if rules == {rule})
    assert any(compare(*case, lambda schedule: []).evidence for case in let_through)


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
