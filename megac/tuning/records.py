"""What tuning keeps: for each model, GPU, precision, batch and context, a log of trials and the winner."""

import hashlib
import json
import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, fields, replace
from math import log2, prod
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout

from megac.codegen.cache import write_whole
from megac.errors import InputError
from megac.ir import serial
from megac.ir.graph import ITEM_BYTES, Graph, Heads
from megac.ir.schedule import Schedule
from megac.ir.target import TARGETS, Target
from megac.tuning.job import Job
from megac.tuning.space import Settings, check_settings

FORMAT, VERSION = "megac-tuning", 1
LOG, PLOT, WINNER = "log.jsonl", "progress.png", "winner.json"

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


def untuned(graph: Graph, target: Target, precision: str, batch: int, context: int) -> Winner:
    """The defaults, as the winner of a study that has none yet."""
    heads = [node.operation for node in graph.nodes if isinstance(node.operation, Heads)]
    weights = sorted((name, known.shape, known.dtype) for name, known in graph.parameters.items())
    # The digest names stored folders, so it lists its fields: one that a class gains later must not change it.
    formats = sorted((name, f.codes, f.group, f.zeros) for name, p in graph.parameters.items() if (f := p.format))
    model = digest(json.dumps([weights + formats, [(h.heads, h.kv_heads, h.head_size, h.window) for h in heads]]))
    size, layers = sum(prod(shape) * ITEM_BYTES[dtype] for _, shape, dtype in weights), max(1, len(heads))
    sizes = [size / layers, layers, *((heads[0].heads, heads[0].kv_heads, heads[0].head_size) if heads else (1, 1, 1))]
    return Winner(model, [round(log2(n), 2) for n in sizes], target.name, target.sms, precision, batch, context)


def stored_winners(model: str = "*") -> list[tuple[Winner, Path]]:
    """Each with its folder. One that cannot be read is passed over with a warning, and left as it is."""
    found = []
    for path in sorted(tuning_dir().glob(f"{model}-*/{WINNER}")):
        try:
            found.append((_read_winner(path), path.parent))
        except InputError as error:
            log.warning("megac: %s", error)
    return found


def _read_winner(path: Path) -> Winner:
    try:
        data = json.loads(path.read_bytes())
        if (data.pop("format"), data.pop("version")) != (FORMAT, VERSION):
            raise ValueError(f"this megac reads version {VERSION} of {FORMAT}")
        winner = Winner(**data)
        check_settings(winner.settings)
        winner.distance(winner), winner.gpu.lower(), Path(winner.schedule or "")
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"Cannot use the tuning record {path} ({error}). Delete it, or upgrade megac.") from None
    return winner


class Study:
    """One folder of records."""

    def __init__(self, blank: Winner) -> None:
        gpu = re.sub(r"[^a-z0-9]+", "-", blank.gpu.lower())
        self.folder = (
            tuning_dir() / f"{blank.model}-{gpu}-{blank.sms}-{blank.precision}-b{blank.batch}-c{blank.context}"
        )
        self.blank = blank

    @staticmethod
    def of(job: Job, context: int) -> "Study":
        """For a named target, it is that of a live GPU of the name, if there is one."""
        blank = untuned(job.graph, job.target, job.precision, job.variant.batch, context)
        for winner, _ in stored_winners(blank.model) if job.target.name in TARGETS else ():
            if winner.runs_on(job.target) and (study := Study(replace(blank, gpu=winner.gpu))).winner() == winner:
                return study
        return Study(blank)

    @contextmanager
    def held(self) -> Iterator[None]:
        lock = FileLock(self.folder / "lock", timeout=0)
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise InputError(f"Another megac is tuning in {self.folder}. Wait for it to end.") from None
        except OSError as error:
            raise InputError(f"Cannot write to {self.folder}: {error.strerror}. Set MEGAC_TUNING_DIR.") from None
        try:
            yield
        finally:
            lock.release()

    def winner(self) -> Winner:
        return _read_winner(self.folder / WINNER) if (self.folder / WINNER).exists() else self.blank

    def crown(self, winner: Winner) -> None:
        write_whole(self.folder / WINNER, json.dumps({"format": FORMAT, "version": VERSION, **asdict(winner)}).encode())

    def trials(self) -> list[Trial]:
        """A damaged line, or one that another version wrote, is passed over."""
        path, trials = self.folder / LOG, []
        for line in path.read_bytes().splitlines() if path.exists() else ():
            try:
                data: dict[str, Any] = json.loads(line)
                if data["version"] == VERSION and check_settings(data["settings"]) is not None:
                    trial = Trial(**{known.name: data[known.name] for known in fields(Trial)})
                    trials += [trial] if all(ms is None or ms > 0 for ms in (trial.ms, trial.incumbent_ms)) else []
            except (ValueError, KeyError, TypeError):
                continue
        return trials

    def add(self, trial: Trial) -> None:
        with (self.folder / LOG).open("a+b") as file:
            file.seek(max(0, file.tell() - 1))
            torn = file.read(1) not in (b"", b"\n")
            file.write(b"\n" * torn + json.dumps({"version": VERSION, **asdict(trial)}).encode() + b"\n")

    def keep_schedule(self, schedule: Schedule) -> str:
        text = serial.dumps(schedule)
        write_whole(self.folder / (name := f"schedule-{digest(text)}.json"), text.encode())
        return name

    def nearest(self, count: int) -> list[Winner]:
        others = [winner for winner, folder in stored_winners() if folder != self.folder and winner.settings]
        return sorted(others, key=self.blank.distance)[:count]
