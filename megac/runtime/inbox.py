"""The memory into which the ranks' kernels write for each other."""

from collections.abc import Sequence
from itertools import accumulate

import torch

from megac.codegen.arguments import Launch
from megac.ir.schedule import Schedule
from megac.runtime.graphs import in_turn
from megac.runtime.memory import room_for
from megac.runtime.ranks import Ranks


class Inboxes:
    """Every rank's inbox, for the programs of one kernel.

    A launch counts its stamps from 1, so it needs an inbox of zeros, and a quick rank may write into a slow one's
    before that has started. So there are two, which launches take in turn, and each launch clears the one for the next.
    """

    def __init__(self, ranks: Ranks, programs: Sequence[Schedule], device: torch.device) -> None:
        self.ranks, self.device, self.digest = ranks, device, hash(tuple(map(_numbers, programs)))
        *self._starts, self._words = accumulate((program.inbox for program in programs), initial=0)
        self.mapped: list[torch.Tensor] = []  # [2, words] for each rank
        self._turn = 0

    def open(self, launches: Sequence[Launch], topic: object) -> None:
        """Meet for a launch, and give it the inboxes.

        Each rank first waits for its GPU. So by the meeting every last launch has ended, even one that gave up, and so
        has its clearing; and the kernels start at about the same time.
        """
        ranks = self.ranks
        if not self.mapped:
            ranks.meet(("inboxes", self.digest))
            room = room_for("the inboxes", 16 * self._words, self.device, "Free some.")
            with room, ranks.uninterrupted(), torch.inference_mode(False):  # later calls clear them, in any mode
                self.mapped = [words.view(2, -1) for words in ranks.mapped(2 * self._words, self.device)]
                self.mapped[ranks.rank].zero_()
        if self.device.type == "cuda":
            with in_turn(self.device) as stream:
                stream.synchronize()
        with ranks.uninterrupted():
            ranks.meet(("launch", self.digest, self._turn, topic))
            self.mapped[ranks.rank][self._turn].zero_()
            self._turn ^= 1
        for launch, start in zip(launches, self._starts, strict=False):
            launch.inboxes[: ranks.count] = addresses = [own[self._turn, start:].data_ptr() for own in self.mapped]
            launch.inbox, launch.rank = addresses[ranks.rank], ranks.rank


def inboxes_for(programs: Sequence[Schedule], ranks: Ranks, device: torch.device) -> Inboxes | None:
    if programs[0].ranks != ranks.count:
        raise AssertionError("a kernel lies outside what its schedule was certified for")
    return Inboxes(ranks, programs, device) if ranks.count > 1 else None


def _numbers(schedule: Schedule) -> tuple:
    """What tells one model's schedules apart. Unlike text, numbers hash alike in every process."""
    tasks = tuple((task.sm, task.start, task.stop) for phase in schedule.phases() for task in phase.tasks)
    return tasks, schedule.batch, schedule.inbox, schedule.arena.words, tuple(s.repeat for s in schedule.stages)
