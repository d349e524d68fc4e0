"""The choices that change the speed of a schedule and not its meaning."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Knobs:
    """None leaves a choice to the scheduler's rule for the model, the batch and the target."""

    # Fusion, tiling and placement
    fuse: bool = True  # repeat and reorder work where that saves a wait
    chunk: int | None = None  # columns that are staged at a time
    rows: int = 8  # of a matrix, that are worth an SM
    sms: int | None = None
    balance: bool = True  # left-over rows go to the SMs that have streamed least, and are not spread evenly
    # The ring
    slots: int | None = None
    in_flight: int | None = None
    boost: bool = True
    held: int | None = None
    packed: bool = False
    # Hand-overs
    tagged: bool = True  # else every hand-over is fenced
    early: int = 0
    early_attention: int = 0
    # Attention
    together: int | None = None
    split_above: int | None = None
    split_step: int | None = None
    splits: int | None = None


@dataclass(frozen=True)
class Variant:
    """What a kernel is asked to do beyond greedy decoding of one sequence."""

    batch: int = 1
    samples: bool = False
