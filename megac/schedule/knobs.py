"""The choices that change the speed of a schedule and not its meaning."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Knobs:
    """None leaves a choice to the scheduler's rules. megac/compiler/settings.py says what each does."""

    # Fusion, tiling and placement
    fuse: bool = True
    chunk: int | None = None
    rows: int | None = None
    sms: int | None = None
    balance: bool = True
    # The ring
    slots: int | None = None
    in_flight: int | None = None
    ahead: int | None = None
    boost: bool = True
    held: int | None = None
    packed: bool = False
    share: bool = True
    prefetch: int | None = None
    # Hand-overs
    tagged: bool = True
    early: int | None = None
    early_attention: int | None = None
    # Attention
    together: int | None = None
    split_above: int | None = None
    split_step: int | None = None
    splits: int | None = None
    bundle: int | None = None


@dataclass(frozen=True)
class Variant:
    """What a kernel is asked to do beyond greedy decoding of one row a step."""

    batch: int = 1
    samples: bool = False
    head_alone: bool = False  # it runs no layers: see head.py
    speculates: bool = False  # it is a program of such a kernel, and leaves room for what they share
