"""Quantised full-size shapes, and real weights."""

import subprocess
import sys

import pytest

import megac
from megac.measure.verify import verify
from tests import real
from tests.gpu.peak import used_bytes

pytestmark = pytest.mark.gpu


@pytest.mark.alone
def test_the_8b_shape_in_int4_loads_and_runs_in_7_gb():
    """In a process of its own, so that its context counts and no earlier test's kernels do."""
    before, command = used_bytes(), [sys.executable, "-m", "tests.gpu.peak"]
    printed = subprocess.run(command, cwd=real.ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout
    peak = sum(map(int, printed.split())) - before
    print(f"8B in int4: {peak / 1e9:.2f} GB at the peak")
    assert peak < 7e9


@pytest.mark.parametrize("precision", ["exact", "fast"])
@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_the_promises_hold_on_real_weights(quantize, precision):
    name = real.smollm2_cut()
    compiled = megac.compile(name, quantize=quantize, precision=precision)
    parity = verify(compiled, [[prompt] for prompt in real.prompts(name, compiled.config.vocab_size)], 64)
    print(f"\n{quantize}: {parity}")
    assert parity.holds
