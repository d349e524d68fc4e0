"""The sweep's own verdicts. Its processes are forked, so they inherit a planted fault."""

import os
import time
import warnings

import pytest

import megac
from tests.sweep import __main__ as command
from tests.sweep import build, report
from tests.sweep.isolate import sweep
from tests.sweep.overrides import OVERRIDES
from tests.sweep.verdict import CRASHED, HANDED_OVER, MATCHES, REFUSED, UNBUILDABLE, UNTESTED, WRONG


def verdict(model_type="llama", **options):
    return dict(sweep([model_type], **options))[model_type]


def plant(monkeypatch, fault):
    """In megac's place, the reference itself after `fault` has had its way with it."""

    def compile(model, precision, process_group):
        planted = build.reference(model.config.model_type)
        fault(planted)
        return planted

    monkeypatch.setattr(megac, "compile", compile)


def test_a_match():
    assert verdict().kind == MATCHES


def test_a_refusal():
    refusal = verdict("mamba")
    assert refusal.kind == REFUSED
    assert report.short_reason(refusal.detail).startswith(
        "`mixer` uses aten.bmm. It multiplies activations, as Mamba-1"
    )


@pytest.mark.parametrize(
    ("fault", "kind", "detail"),
    [
        (lambda model: None, MATCHES, "logits"),
        (lambda model: model.lm_head.weight.neg_(), WRONG, "tokens"),
        (lambda model: model.lm_head.weight.mul_(1.001), WRONG, "logits"),
        (lambda model: 1 / 0, CRASHED, "ZeroDivisionError"),
        (lambda model: os._exit(3), CRASHED, "code 3"),
        (lambda model: warnings.warn("megac cannot, so transformers runs it", stacklevel=1), HANDED_OVER, "cannot"),
    ],
)
def test_a_planted_fault(monkeypatch, fault, kind, detail):
    plant(monkeypatch, fault)
    result = verdict()
    assert result.kind == kind
    assert detail in result.detail


def test_a_hang(monkeypatch):
    plant(monkeypatch, lambda model: time.sleep(60))
    result = verdict(time_limit=1)
    assert (result.kind, result.detail) == (CRASHED, "no result in 1 s")


def test_only_transformers_own_failure_is_unbuildable(monkeypatch):
    monkeypatch.setitem(OVERRIDES, "llama", dict(num_attention_heads=5))
    assert verdict().kind == UNBUILDABLE
    monkeypatch.setitem(OVERRIDES, "llama", dict(vocab_size=10**9))
    assert verdict().kind == UNTESTED


def test_the_command_outlives_a_crash_and_writes_between_the_markers(monkeypatch, tmp_path):
    doc, empty = tmp_path / "models.md", f"Before\n{report.START}\nstale\n{report.END}\nAfter\n"
    doc.write_text(empty)
    monkeypatch.setattr(command, "DOC", doc)
    monkeypatch.setattr(build, "TYPES", {name: build.TYPES[name] for name in ("gpt_neox", "llama")})
    plant(monkeypatch, lambda model: model.config.model_type == "gpt_neox" and os._exit(3))

    assert command.main(["llama"]) == 0
    assert doc.read_text() == empty
    assert command.main(["--jobs", "2"]) == 1
    text = doc.read_text()
    assert text.startswith(f"Before\n{report.START}\nOf 2 model types")
    assert "code 3 | `gpt_neox` |" in text
    assert text.endswith(f"### Matching\n\n`llama`\n{report.END}\nAfter\n")
