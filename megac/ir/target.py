"""GPUs as data. A live device reports its own limits; this table serves compiles without one."""

from dataclasses import dataclass

from megac.errors import InputError

SUPPORTED_ARCHS = (90,)


@dataclass(frozen=True)
class Target:
    name: str
    arch: int  # compute capability times ten
    sms: int
    shared_bytes: int  # the most that one block can have


TARGETS = {
    target.name: target
    for target in (
        Target("h100", 90, 132, 232448),
        Target("h100-pcie", 90, 114, 232448),
        Target("h200", 90, 132, 232448),
    )
}

# Bytes a second that a plain read reaches, for the ceiling that `megac compile` expects: measured on
# an H100 SXM, and the same share of the data sheet's rate for the others.
READ_RATES = {"h100": 3.13e12, "h100-pcie": 1.87e12, "h200": 4.48e12}

# The CPU executor runs tasks one after another, so a few large ones are quickest.
CPU = Target("cpu", 90, 3, 232448)


def target_named(name: str) -> Target:
    if name.lower() not in TARGETS:
        raise InputError(f"There is no target {name!r}. Choose one of: {', '.join(TARGETS)}.")
    return TARGETS[name.lower()]
