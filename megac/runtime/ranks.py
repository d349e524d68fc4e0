"""The ranks of tensor parallel, as one of their hosts sees them.

Every host runs the whole engine, and all must take the same course. So they *meet* before each prefill and each launch,
and compare what they are about to do. Every meeting is one collective of one form. Ranks that have drifted apart
therefore find that out at once, and none waits for a message that another will never send.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, NamedTuple, TypeVar

import torch

from megac.errors import DeviceError, InputError, MegacError

T = TypeVar("T")

_SAME_CALLS = "Every rank must make the same calls, with the same arguments."


class Ranks:
    """A model on one device has a single rank, which waits for nobody."""

    rank, count = 0, 1

    def meet(self, topic: object, value: Any = None) -> list[Any]:
        """Every rank's value. It raises unless all have come with this topic."""
        return [value]

    def first(self, topic: object, value: T) -> T:
        """The first rank's."""
        return self.meet(topic, None if self.rank else value)[0]

    def together(self) -> AbstractContextManager[None]:
        """All ranks leave this context together. An error on any of them is raised on all."""
        return nullcontext()

    def uninterrupted(self) -> AbstractContextManager[None]:
        """For work in which the others would wait for this rank outside a meeting. Ctrl-C then comes after it."""
        return nullcontext()

    def add_up(self, values: torch.Tensor) -> None:
        """The prefill's all-reduce, in place. The ranks must have met for that prefill."""

    def mapped(self, words: int, device: torch.device) -> list[torch.Tensor]:
        """New int64 memory of every rank's, as this one's device reaches it. The ranks must have met for this."""
        return [torch.empty(words, dtype=torch.int64, device=device)]

    def tell(self, order: T) -> T:
        """The first rank's order. The others wait for it without a limit, as those of an idle server do."""
        return order


ALONE = Ranks()


class _Note(NamedTuple):
    """What a rank brings to a meeting."""

    topic: object
    value: Any = None
    leaves: int = 0  # the depth of the context of `together` that it is leaving, if any


class _Left(InputError):
    """Another rank has left a context that this one is still working in."""


class Several(Ranks, ABC):
    _depth = 0

    @abstractmethod
    def gathered(self, value: T) -> list[T]:
        """Every rank's. It raises DeviceError if one does not come in time."""

    def meet(self, topic: object, value: Any = None) -> list[Any]:
        notes = self.gathered(_Note(topic, value))
        for rank, note in enumerate(notes):
            if note.leaves:
                raise _Left(f"Rank {rank} has ended the call that rank {self.rank} is in. {_SAME_CALLS}")
        for rank, note in enumerate(notes):
            if note.topic != topic:
                raise InputError(f"Ranks {self.rank} and {rank} are about to do different work. {_SAME_CALLS}")
        return [note.value for note in notes]

    @contextmanager
    def together(self) -> Iterator[None]:
        self._depth += 1
        try:
            yield
        except KeyboardInterrupt as error:
            with suppress(DeviceError):
                self._leave(error)
            raise
        except BaseException as error:
            cause = self._leave(error)
            if cause and isinstance(error, _Left):
                raise cause from None
            raise
        if cause := self._leave(None):
            raise cause

    def _leave(self, error: BaseException | None) -> MegacError | None:
        """The others' reason to fail. Those that are still at work raise when they see this note, and follow."""
        depth, self._depth = self._depth, self._depth - 1
        told = None if error is None else (isinstance(error, _Left), self.rank, _for_others(error, self.rank))
        while True:
            notes = self.gathered(_Note(None, told, depth))
            if all(note.leaves == depth for note in notes):
                return min((note.value for note in notes if note.value), default=(None,))[-1]
            if any(0 < note.leaves < depth for note in notes):
                return _Left(f"Another rank has ended the call that rank {self.rank} is in. {_SAME_CALLS}")


def _for_others(error: BaseException, rank: int) -> MegacError:
    if isinstance(error, _Left):
        return _Left(str(error))
    if isinstance(error, DeviceError | InputError):
        return (DeviceError if isinstance(error, DeviceError) else InputError)(f"{error} (On rank {rank}.)")
    return InputError(f"Rank {rank} ended the call with {error!r:.500}.")
