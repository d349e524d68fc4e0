from functools import cache

import pytest

import megac
from tests import tiny


@cache
def _pair(name, precision, device):
    model = tiny.model(name).to(device)
    return megac.compile(model, precision=precision), tiny.reference(model)


@pytest.fixture
def pair(device):
    """Gives a compiled tiny model and its reference. They are shared, so a test must leave them as they are."""
    return lambda name="llama", precision="exact": _pair(name, precision, device)
