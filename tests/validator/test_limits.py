"""Lists whose length would make a later check, or the compiler, take minutes."""

import pytest

from megac.ir.expr import Apply
from megac.validator.certify import validate
from tests import tiny
from tests.validator.build import edit


def doubled(expr, times):
    return doubled(Apply("add", (expr, expr)), times - 1) if times else expr


@pytest.mark.parametrize(
    ("path", "change", "message"),
    [
        ("weights.0.shape", (4096,) * 60_000, "sides of"),
        ("weights", lambda weights: weights * 2000, "weights, tables, caches, buffers and counters"),
        ("stages.1.phases.0.ops", lambda ops: ops[:1] * 4097, "ops: "),
        ("stages.1.phases.3.ops.0.result", lambda expr: doubled(expr, 14), "nodes of an expression"),
    ],
)
def test_a_long_list_is_refused(path, change, message):
    problem = validate(edit(tiny.lowered("llama", sms=4).schedule, path, change))[0]
    assert problem.rule == "limits" and message in problem.message
