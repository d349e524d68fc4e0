"""The model's tensors in one call, what is made from them, and whether they have changed since the last call."""

import weakref
from collections.abc import Callable
from operator import call
from typing import TYPE_CHECKING, Any, SupportsInt

import torch

from megac.ir.schedule import Schedule
from megac.quantise.coded import tensors_of
from megac.runtime.backend import Backend, Spans
from megac.runtime.weights import Tensors, check_tensor, copy_weights, pack_weights, stored_forms, transposed_views

if TYPE_CHECKING:
    from megac.models.trace import Traced

Look = Callable[[], Tensors | None]  # the model's tensors; or None if it is no longer the model that was traced


class OutdatedError(Exception):
    """A call began on trust, and the model or its weights had changed. It has given no token."""


class Weights:
    """`p.data += ...` leaves a parameter's version as it was, so only a checksum shows every change.

    It costs a read of the weights. So it is taken before the first token only if that token relies on something that
    earlier weights gave, and never if the weights are `frozen`. `on_change` must drop all such things.
    """

    def __init__(self, traced: "Traced", backend: Backend, frozen: bool, on_change: Callable[[bool], None]) -> None:
        """`on_change` is told whether any address that a kernel reads has changed too."""
        self._traced, self._backend, self.frozen, self._on_change = traced, backend, frozen, on_change
        self.copies: Tensors | None = None  # derived tensors, and matrices that the kernel cannot read where they lie
        self.packed: dict[str, torch.Tensor] = {}  # copies of the matrices that a schedule packs
        self._layout: object = None  # where the tensors lie
        self._spans: Spans = {}
        # A new tensor may get a freed one's address. So each storage's reference adds itself to `_freed` when it dies.
        self._storages: list[weakref.ref] = []
        self._starts: list[int] = []  # of those, which move if they are resized
        self._freed: list[weakref.ref] = []
        self._known: int | None = None  # the checksum of the weights from which all that is kept was made
        self._makes_copies = False  # of any weight, so that a change in place would be missed
        self._quantised = any(known.format for known in traced.sources.values())
        self.close()

    def close(self) -> None:
        """Between calls nothing here holds the model's tensors."""
        self._given: Tensors = {}
        self._held: list[Any] = []
        self._look: Look | None = None
        self._verified = self._unchanged = True
        self._checksum: SupportsInt | None = None
        self._tensors: Tensors | None = None

    def open(self, given: Tensors | Look) -> None:
        """The tensors must have the forms that were traced. That is checked whenever one has moved.

        With a `Look`, they are taken on trust to be those of the last call. Either way their memory is held until
        `close`, since another thread may give a parameter other data.
        """
        self._verified = self.frozen
        if callable(given):
            self._look, self._held = given, list(map(call, self._storages))
            if self._freed or not self._held or list(map(torch.UntypedStorage.data_ptr, self._held)) != self._starts:
                self._verified = True  # there is nothing to read
                raise OutdatedError
        else:
            self._take(given)
        if self._makes_copies or self._traced.tables.lookups:
            self.verify()

    @property
    def on_trust(self) -> bool:
        return self._look is not None

    def confirm(self) -> None:
        """End the trust: look at the model, and raise unless it has the same tensors."""
        if self._look:
            if (given := self._look()) is None or self._layout_of(given)[1] != self._layout:
                raise OutdatedError
            self._given, self._look = given, None

    def _layout_of(self, given: Tensors) -> tuple[list[torch.Tensor], object]:
        parts = [given[name] for name in self._traced.sources if name in given]
        parts = [part for tensor in parts for part in tensors_of(tensor)] if self._quantised else parts
        return parts, (list(map(torch.Tensor.data_ptr, parts)), list(map(torch.Tensor.is_contiguous, parts)))

    def _take(self, given: Tensors) -> None:
        self._given, (parts, layout) = given, self._layout_of(given)
        if layout != self._layout or self._freed:
            self.forget(moved=True)
            graph = self._traced.graph
            transposed = {copy.tensor for copy in graph.copies.values() if copy.transposed} - graph.parameters.keys()
            for name, known in self._traced.sources.items():
                check_tensor(name, given.get(name), known, self._backend.device, name in transposed)
            copied = graph.copies.keys() - transposed_views(graph, given).keys()
            self._makes_copies = bool(copied or self._traced.derived.parameters())
            storages = [part.untyped_storage() for part in parts]
            self._layout, self._freed, self._starts = layout, [], [storage.data_ptr() for storage in storages]
            self._storages = [weakref.ref(storage, self._freed.append) for storage in storages]
            self._spans = dict(sorted(map(_span, parts)))  # of two at one address, the longer stays
        self._held = list(map(call, self._storages))

    def forget(self, moved: bool = False) -> None:
        self._on_change(moved or bool(self.copies or self.packed))
        self.packed = {}
        if moved or self.copies:
            self.copies, self._tensors = None, None

    def checksum_is_due(self) -> bool:
        return not self._verified and self._checksum is None

    def start_checksum(self) -> None:
        """A GPU works on it after what is queued already."""
        if self.checksum_is_due():
            self._checksum = self._backend.checksum(self._spans)

    def verify(self) -> bool:
        """After this, all that is kept comes from the weights as they are now. True if nothing had to go for that."""
        self.start_checksum()
        if not self._verified and self._checksum is not None:
            if (checksum := int(self._checksum)) != self._known:
                self.forget()
                self._unchanged = False
            self._known, self._verified = checksum, True
        return self._unchanged

    def tensors(self) -> Tensors:
        """By the names in the graph."""
        self.confirm()
        if self._tensors is None:
            graph, given = self._traced.graph, self._given
            if self.copies is None:
                derived = self._traced.derived.compute(given, self._backend.device)
                self.copies = derived | copy_weights(graph, {**given, **derived})
            self._tensors = {**given, **self.copies, **(stored_forms(graph, given) if self._quantised else {})}
        return self._tensors

    def with_packed(self, schedule: Schedule) -> Tensors:
        """The same, and the copies that this schedule packs. Call `verify` first if it packs any."""
        self.packed |= pack_weights(schedule, {**self.tensors(), **self.packed})
        return {**self.tensors(), **self.packed}


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    if tensor.is_contiguous():
        return tensor.data_ptr(), tensor.nbytes
    return tensor.untyped_storage().data_ptr(), tensor.untyped_storage().nbytes()
