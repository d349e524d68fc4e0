"""Cases that `make test` leaves to `make test-all`."""

import pytest


def slow(*values, **options):
    return pytest.param(*values, marks=pytest.mark.slow, **options)


def slow_but(cases, *quick):
    assert set(quick) <= set(cases)
    return [case if case in quick else slow(case) for case in cases]
