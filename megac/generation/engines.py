"""A compiled model's engines: one for each structure that the model has had, so going back to one compiles nothing."""

import threading
from collections.abc import Callable
from dataclasses import dataclass

from transformers import PreTrainedModel

from megac.errors import UnsupportedModelError
from megac.generation.engine import Engine
from megac.models.live.state import Snapshot
from megac.runtime.weights import Tensors

Build = Callable[[PreTrainedModel], Engine]

_MOST_KEPT = 16


@dataclass(frozen=True, eq=False)
class _Entry:
    structure: list[object]
    roles: dict[str, str]  # of the tensors, by the names that they had when the model was traced
    engine: Engine | str  # or why there is none


class Engines:
    def __init__(self, build: Build) -> None:
        self.build = build
        self._entries: list[_Entry] = []  # the one in use last
        self._lock = threading.Lock()

    def add(self, now: Snapshot, engine: Engine | str) -> None:
        if not isinstance(engine, str) and (unknown := engine.traced.sources.keys() - now.roles.keys()):
            engine = f"The model uses {min(unknown)}, which belongs to an adapter that is not active."
        self._entries = [*self._entries[1 - _MOST_KEPT :], _Entry(now.structure, now.roles, engine)]

    def find(self, model: PreTrainedModel, now: Snapshot) -> tuple[Engine, Tensors]:
        """The engine for the model as it is, and the model's tensors by the names that this engine knows."""
        with self._lock:
            entry = next((entry for entry in reversed(self._entries) if entry.structure == now.structure), None)
            if (
                self._entries
                and entry is not self._entries[-1]
                and not isinstance(last := self._entries[-1].engine, str)
            ):
                last.release()
            if entry is None:
                try:
                    self.add(now, self.build(model))
                except UnsupportedModelError as error:
                    self.add(now, str(error))
            else:
                self._entries.sort(key=lambda other: other is entry)
            entry = self._entries[-1]
        if isinstance(entry.engine, str):
            raise UnsupportedModelError(entry.engine)
        return entry.engine, {name: now.weights[role] for name, role in entry.roles.items()}
