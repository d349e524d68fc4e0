"""What the validator says."""

from dataclasses import dataclass

from megac.ir.schedule import Phase, Region, Task


@dataclass(frozen=True)
class Problem:
    rule: str
    message: str
    tasks: tuple[str, ...] = ()  # those involved; for a deadlock, the cycle
    region: Region | None = None

    def __str__(self) -> str:
        return f"[{self.rule}] {self.message}"


def task_name(place: int, phase: Phase, task: Task) -> str:
    return f"{phase.ops[task.op].label} (phase {place}, SM {task.sm})"


def region_name(region: Region) -> str:
    return f"{region.buffer}[{region.start}:{region.stop}]"
