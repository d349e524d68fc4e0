"""From an op graph to certified schedules: the defaults, a stored one, or the winner of a search."""

from typing import Any


def __getattr__(name: str) -> Any:
    if name == "_engine":  # Pickles of compiled models name it here.
        from megac.api import _engine

        return _engine
    raise AttributeError(f"module 'megac.compiler' has no attribute {name!r}")
