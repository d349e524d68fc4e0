"""GPUs as data. A live device reports its own limits; this table serves compiles without one."""

from dataclasses import dataclass

from megac.errors import InputError

BULK_ARCH = 90

# Every minor version of the majors 8 (Ampere, Ada) to 12 (Blackwell), since a later minor version runs the code of an
# earlier one. A new major version has a new instruction set, and is added once the kernel has been compiled for it.
SUPPORTED_ARCHS = range(80, 130)


@dataclass(frozen=True)
class Target:
    name: str
    arch: int  # compute capability times ten
    sms: int
    shared_bytes: int  # the most that one block can have
    bulk_copies: bool = True  # else the ring is filled by cp.async


# The architecture, the SMs, KiB of shared memory a block, MiB of memory as nvidia-smi reports it, and the data
# sheet's TB/s. The A100 is the one with 80 GB.
_GPUS = {
    "a100": (80, 108, 163, 81920, 2.039),
    "a10g": (86, 80, 99, 23028, 0.6),
    "l4": (89, 58, 99, 23034, 0.3),
    "rtx-4090": (89, 128, 99, 24564, 1.008),
    "l40s": (89, 142, 99, 46068, 0.864),
    "h100": (90, 132, 227, 81559, 3.35),
    "h100-pcie": (90, 114, 227, 81559, 2.0),
    "h200": (90, 132, 227, 143771, 4.8),
    "b200": (100, 148, 227, 183359, 8.0),
    "rtx-5090": (120, 170, 99, 32607, 1.792),
}
TARGETS = {name: Target(name, arch, sms, kib << 10, arch >= BULK_ARCH) for name, (arch, sms, kib, *_) in _GPUS.items()}
MEMORY_BYTES: dict[str, int] = {name: mib << 20 for name, (*_, mib, _) in _GPUS.items()}

# Bytes a second that a plain read reaches, for the ceiling that `megac compile` expects: measured on
# an H100 SXM, and the same share of the data sheet's rate for the others.
READ_RATES = {name: 3.13e12 * rate / _GPUS["h100"][-1] for name, (*_, rate) in _GPUS.items()}

# The CPU executor runs tasks one after another, so a few large ones are quickest.
CPU = Target("cpu", 90, 3, 232448)


def target_named(name: str) -> Target:
    if name.lower() not in TARGETS:
        raise InputError(f"There is no target {name!r}. Choose one of: {', '.join(TARGETS)}.")
    return TARGETS[name.lower()]
