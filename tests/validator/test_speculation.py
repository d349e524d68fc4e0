"""For each refusal of hidden states, or of programs together, a case that it is the first to refuse."""

import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest

import megac
from megac.compiler import stored
from megac.engine import speculate
from megac.generation.adapter import engine_of
from megac.ir import serial
from megac.ir.ops import Attention
from megac.ir.speculation import Method, Program
from megac.schedule.knobs import Variant
from megac.validator.certify import Certified, certify
from megac.validator.speculation import certify_together
from tests import tiny
from tests.speculation import drafters
from tests.validator.build import edit


@cache
def sound(kind):
    with tempfile.TemporaryDirectory() as folder:
        model = drafters.target()
        engine = engine_of(megac.compile(model, drafter=drafters.named(kind, model, Path(folder))))
    return speculate.certified(engine, engine.drafter.method, engine.drafter.models(), False, 1).speculation


def each_op(change):
    return "stages.*.phases.*.ops.*", change


def exporting(change):
    return each_op(lambda op: replace(op, exports=change(op.exports)) if getattr(op, "exports", ()) else op)


def state_tables(**changes):
    return "tables.*", lambda table: replace(table, **changes) if table.states else table


def alone(program, path, change):
    return lambda: certify(edit(sound("eagle3").programs[program], path, change))


def together(program, path, change, kind="eagle3", method=None):
    """The programs are taken as certified, so that only the rules on all of them can refuse."""

    def check():
        programs = list(sound(kind).programs)
        programs[program] = edit(programs[program], path, change)
        certify_together(method or sound(kind).method, tuple(map(Certified, programs)))

    return check


def unmasked(op):
    return replace(op, shape=replace(op.shape, causal=False)) if isinstance(op, Attention) else op


def with_no_cache():
    certify(replace(tiny.lowered("llama", sms=4, variant=Variant(head_alone=True)).schedule, states=1))


PLAIN, VERIFY, FOLLOW, DRAFT = Program
CASES = {
    "exports.*a place in the states for each pass": alone(VERIFY, *exporting(lambda starts: (*starts, -1))),
    "exports.*overlap": alone(VERIFY, *exporting(lambda starts: tuple(min(start, 0) for start in starts))),
    "exports.*do not fill": with_no_cache,
    "exports.*only a lone row": alone(DRAFT, *state_tables(width=65)),
    "exports.*one for all passes": alone(FOLLOW, "tables.*", lambda t: replace(t, passes=(t.name,)) if t.states else t),
    "programs.*rows": together(PLAIN, "batch", 2),
    "programs.*same SMs": together(DRAFT, "sms", 2),
    "programs.*shared memory": together(DRAFT, "ring.slots", 16),
    "programs.*recurrent state": together(DRAFT, "recurrent", 4),
    "programs.*later rows": together(VERIFY, *each_op(unmasked), kind="dflash"),
    "shared-cache.*plain": together(VERIFY, "caches.0.dtype", "float32"),
    "shared-cache.*follow": together(DRAFT, "states", 32),
    "states.*follow program reads target states": together(FOLLOW, *state_tables(width=64)),
    "states.*draft program reads": together(DRAFT, *state_tables(states="target")),
    "states.*no earlier step": together(PLAIN, "batch", 1, method=Method.CHAIN),
    "tokens.*vocabularies": together(VERIFY, "stages.-1.phases.-2.ops.0.rows", 128),
    "tokens.*fewer rows": together(DRAFT, "weights.*.shape", lambda shape: (min(shape[0], 255), *shape[1:])),
    "join": together(FOLLOW, "stages.-1.phases.-1.tasks.1.waits.*.acquire", False),
}


@pytest.mark.parametrize("refusal", CASES)
def test_refused(refusal):
    with pytest.raises(megac.UnsafeScheduleError, match=rf"\[{refusal}"):
        CASES[refusal]()


@pytest.mark.parametrize("kind", drafters.KINDS)
def test_sound_programs_pass_and_survive_their_file_format(kind):
    programs = tuple(certify(serial.loads(serial.dumps(schedule))) for schedule in sound(kind).programs)
    assert certify_together(sound(kind).method, programs).speculation == sound(kind)


@pytest.mark.parametrize("change", [each_op(unmasked), ("tables.0.states", "target")], ids=["unmasked", "states"])
def test_a_stored_schedule_may_use_neither(change):
    model = tiny.model("llama")
    engine = engine_of(megac.compile(model))
    with pytest.raises(megac.InputError, match="not this model's"):
        stored.check_computes(edit(engine.schedule, *change), engine.traced.graph)
