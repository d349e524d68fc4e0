"""Settings: a knob's name to its value, for the knobs that are not left at their default."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from megac.errors import InputError
from megac.ir import block
from megac.schedule.knobs import Knobs

Settings = dict[str, Any]

DEFAULTS: Settings = asdict(Knobs())

# What each knob does; and for a number, the values that it may take.
KNOBS: dict[str, tuple[str, range | None]] = {
    "in_flight": ("Slots that an SM has requested and that have not landed.", range(1, 17)),
    "ahead": ("The same for weights that the SM has no use for yet; 0 for as many.", range(17)),
    "rows": ("The fewest rows of a matrix that are worth an SM.", range(8, 129, 8)),
    "early": ("A product or route signals with fewer slots than this left; 0 for at its end.", range(65)),
    "early_attention": ("The same for attention.", range(65)),
    "together": ("The most query heads that attend on one SM, over one read of a short past.", range(1, 9)),
    "split_above": ("A past of more positions than this is split over SMs.", range(8193)),
    "split_step": ("A split past gets another split for each of this many positions.", range(16, 8193, 16)),
    "splits": ("The most splits of one KV head's past.", range(1, 1025)),
    "bundle": ("The most rows of one sequence that share a read of its past.", range(1, max(block.BATCHES) + 1)),
    "share": ("Read an expert once for all the rows of a step that choose it.", None),
    "prefetch": ("KB of later weights that go into L2 with each poll for a route.", range(block.MAX_PREFETCH + 1)),
    "tagged": ("Hand activations over by tags, and not by fences.", None),
    "held": ("Slots of weights that a product takes into registers before its input comes.", range(block.MAX_HELD + 1)),
    "slots": ("The most slots of 16 KB in the ring.", range(1, 33)),
    "sms": ("The SMs that the kernel takes.", range(1, 1025)),
    "chunk": ("Columns of an input that are staged at a time.", range(1024, block.MAX_CHUNK + 1, 1024)),
    "balance": ("Give left-over rows to the SMs that have streamed least, and do not spread them evenly.", None),
    "boost": ("A task with more rows than usual has more in flight.", None),
    "fuse": ("Repeat and reorder work where that saves a wait.", None),
    "packed": ("Read a repacked copy of the matrices, which doubles their memory.", None),
}


def changed(settings: Mapping[str, Any], changes: Mapping[str, Any]) -> Settings:
    """None takes a knob back to its default."""
    merged = {**settings, **changes}
    return {name: merged[name] for name in KNOBS if merged.get(name) not in (None, DEFAULTS[name])}


def check_settings(settings: object) -> Settings:
    if not isinstance(settings, dict):
        raise InputError(f'Settings must be a JSON object such as {{"in_flight": 2}}, not {settings!r:.40}.')
    for name, value in settings.items():
        if name not in KNOBS:
            raise InputError(f"There is no knob {name!r:.40}. The knobs are: {', '.join(KNOBS)}.")
        allowed = KNOBS[name][1]
        if allowed is None and value is not None and not isinstance(value, bool):
            raise InputError(f"{name} must be true or false, not {value!r:.40}.")
        if allowed and value is not None and (type(value) is not int or value not in allowed):
            kind = "a whole number" if allowed.step == 1 else f"a multiple of {allowed.step}"
            raise InputError(f"{name} must be {kind} from {allowed[0]} to {allowed[-1]}, not {value!r:.40}.")
    return settings


def describe(settings: Mapping[str, Any]) -> str:
    return " ".join(f"{name}={str(value).lower()}" for name, value in settings.items()) or "the defaults"
