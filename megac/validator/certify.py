"""The validator's driver. Code is generated, and executors are built, only from a `Certified`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice

from megac.errors import UnsafeScheduleError
from megac.ir import serial
from megac.ir.schedule import Schedule
from megac.validator import footprint, form
from megac.validator.deadlock import deadlock
from megac.validator.exchanges import exchanges
from megac.validator.experts import experts
from megac.validator.exports import exports
from megac.validator.races import races
from megac.validator.recurrent import recurrent
from megac.validator.split_kv import split_kvs
from megac.validator.verdict import Problem

MAX_PROBLEMS = 8

# Each check may rely on those before it.
CHECKS: tuple[Callable[[Schedule], Iterator[Problem]], ...] = (
    form.limits,
    form.names,
    form.shapes,
    form.placement,
    form.ending,
    exchanges,
    experts,
    split_kvs,
    exports,
    recurrent,
    form.packing,
    form.storage,
    form.reset,
    form.resources,
    footprint.shifts,
    footprint.bounds,
    footprint.declared,
    footprint.in_place,
    deadlock,
    races,
)


@dataclass(frozen=True)
class Certified:
    schedule: Schedule

    def __reduce__(self) -> tuple:
        """A pickle holds the versioned JSON, so that it outlives changes to the classes."""
        return _unpickled, (serial.dumps(self.schedule),)


def _unpickled(text: str) -> Certified:
    return certify(serial.loads(text))


def validate(schedule: Schedule) -> list[Problem]:
    """The first few problems that the first failing check finds. A safe schedule has none."""
    for check in CHECKS:
        if problems := list(islice(check(schedule), MAX_PROBLEMS)):
            return problems
    return []


def certify(schedule: Schedule) -> Certified:
    if problems := validate(schedule):
        raise UnsafeScheduleError(f"The validator refused the schedule: {problems[0]}")
    return Certified(schedule)
