"""The format of what tuning keeps: a winner and a log of trials for each model, GPU, precision, batch and context."""

import hashlib
import json
import logging
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from math import log2, prod
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args

from megac.compiler.settings import Settings, check_settings
from megac.errors import InputError
from megac.ir.graph import CONSTANT, ITEM_BYTES, Graph, Heads
from megac.ir.target import TARGETS, Target

FORMAT, VERSION = "megac-tuning", 1
LOG, PLOT, WINNER = "log.jsonl", "progress.png", "winner.json"
MAX_WINNER_BYTES, MAX_LOG_BYTES, MAX_TRIALS = 64 << 10, 16 << 20, 100_000
MAX_COUNT = 1 << 22  # SMs, sequences or positions
MAX_REASON = 2000  # characters that the log keeps of one

log = logging.getLogger("megac")

Verdict = Literal["rejected", "failed", "wrong", "correct", "timed"]


@dataclass(frozen=True)
class Trial:
    verdict: Verdict
    settings: Settings
    schedule: str | None = None  # the file of a whole schedule, which then stands in for the settings
    reason: str | None = None
    ms: float | None = None  # a step
    incumbent_ms: float | None = None  # in alternation with it
    noise: float | None = None  # the share of the incumbent's time that it had to win by
    kept: bool = False
    build: str = ""  # a digest of the default kernel: trials of another megac are tried again
    start: Settings | None = None  # where the search began, if not at the winner


@dataclass(frozen=True)
class Winner:
    model: str  # a digest of its parameters' names, shapes and dtypes, and of its attention
    shape: list[float]  # logarithms of its sizes, for finding the nearest
    gpu: str
    sms: int
    precision: str
    batch: int
    context: int
    settings: Settings = field(default_factory=dict)
    schedule: str | None = None
    ms: float | None = None

    def runs_on(self, target: Target) -> bool:
        """A named target stands for the live GPUs of that name."""
        named = target.name in TARGETS and target.name.removesuffix("-pcie").replace("-", " ") in self.gpu.lower()
        return self.sms == target.sms and (named or self.gpu == target.name)

    def distance(self, other: "Winner") -> float:
        own, others = ([*w.shape, log2(w.context) / 2, 2 * log2(w.batch)] for w in (self, other))
        return sum(abs(a - b) for a, b in zip(own, others, strict=False)) + 2 * (self.gpu != other.gpu)


def tuning_dir() -> Path:
    if chosen := os.environ.get("MEGAC_TUNING_DIR"):
        return Path(chosen).expanduser()
    usual = os.environ.get("APPDATA" if sys.platform == "win32" else "XDG_DATA_HOME")
    return Path(usual or Path.home() / ".local" / "share") / "megac"


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def untuned(graph: Graph, target: Target, precision: str, batch: int, context: int, rounds: bool = False) -> Winner:
    """The defaults, as the winner of a study that has none yet. A study of `rounds` counts as another model's."""
    heads = [node.operation for node in graph.nodes if isinstance(node.operation, Heads)]
    weights = sorted(
        (name, known.shape, known.dtype) for name, known in graph.parameters.items() if CONSTANT not in name
    )
    # The digest names stored folders, so it lists its fields: one that a class gains later must not change it.
    coded = {name: known.format for name, known in graph.parameters.items() if known.format}
    formats = sorted((name, f.codes, f.group, f.zeros, *["ordered"] * f.ordered) for name, f in coded.items())
    model = digest(json.dumps([weights + formats, [(h.heads, h.kv_heads, h.head_size, h.window) for h in heads]]))
    model = digest(f"{model} in rounds") if rounds else model
    size, layers = sum(prod(shape) * ITEM_BYTES[dtype] for _, shape, dtype in weights), max(1, len(heads))
    sizes = [size / layers, layers, *((heads[0].heads, heads[0].kv_heads, heads[0].head_size) if heads else (1, 1, 1))]
    return Winner(model, [round(log2(n), 2) for n in sizes], target.name, target.sms, precision, batch, context)


def stored_winners(model: str = "*") -> list[tuple[Winner, Path]]:
    """Each with its folder. One that cannot be read is passed over with a warning, and left as it is."""
    found = []
    for path in sorted(tuning_dir().glob(f"{model}-*/{WINNER}")):
        try:
            found.append((read_winner(path), path.parent))
        except InputError as error:
            log.warning("megac: %s", error)
    return found


def _number(value: Any, least: float, most: float) -> bool:
    return type(value) in (int, float) and least <= value <= most  # NaN fails every comparison.


def _name(value: Any) -> bool:
    return isinstance(value, str) and len(value) <= 255 and value.isprintable()


# The fields of a stored winner or trial, each with what it must be and a test of that.
_FIELDS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    name: (wanted, test)
    for names, wanted, test in (
        ("model gpu precision build", "a name of up to 255 characters", _name),
        ("schedule", "null or a file's name", lambda v: v is None or _name(v)),
        (
            "sms batch context",
            f"a whole number from 1 to {MAX_COUNT}",
            lambda v: type(v) is int and 1 <= v <= MAX_COUNT,
        ),
        ("ms incumbent_ms", "null or from 1e-9 to 1e9", lambda v: v is None or _number(v, 1e-9, 1e9)),
        ("noise", "null or from 0 to 1e9", lambda v: v is None or _number(v, 0, 1e9)),
        (
            "shape",
            "up to 16 numbers from -64 to 64",
            lambda v: isinstance(v, list) and len(v) <= 16 and all(_number(n, -64, 64) for n in v),
        ),
        ("settings", "settings", lambda v: check_settings(v) is v),
        ("start", "null or settings", lambda v: v is None or check_settings(v) is v),
        ("verdict", "a verdict", lambda v: v in get_args(Verdict)),
        ("reason", "null or text", lambda v: isinstance(v, str | None)),
        ("kept", "true or false", lambda v: isinstance(v, bool)),
    )
    for name in names.split()
}
_Record = TypeVar("_Record", Winner, Trial)


def checked(record: _Record) -> _Record:
    for name, value in vars(record).items():
        wanted, test = _FIELDS[name]
        if not test(value):
            raise ValueError(f"{name} must be {wanted}, not {value!r:.40}")
    return record


def read_at_most(path: Path, most: int) -> bytes:
    with path.open("rb") as file:
        data = file.read(most + 1)
    if len(data) > most:
        raise ValueError(f"it is larger than the {most >> 10} KiB that it may take")
    return data


def read_winner(path: Path) -> Winner:
    try:
        data = json.loads(read_at_most(path, MAX_WINNER_BYTES))
        if (data.pop("format"), data.pop("version")) != (FORMAT, VERSION):
            raise ValueError(f"this megac reads version {VERSION} of {FORMAT}")
        return checked(Winner(**data))
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(
            f"Cannot use the tuning record {path} ({error!s:.400}). Delete it, or upgrade megac."
        ) from None
