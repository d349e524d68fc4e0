"""Which settings to try next. It follows from the log alone, so a search resumes where it was."""

from collections.abc import Iterator
from itertools import chain, combinations
from typing import Any

from megac.compiler.records import Trial
from megac.compiler.settings import DEFAULTS, Settings, changed
from megac.tuning.space import Space

_GAIN, _HARMLESS = 0.997, 1.004  # of the time before a change


def key(settings: Settings) -> tuple:
    return tuple(changed(settings, {}).items())


def scores(trials: list[Trial], first: Settings) -> dict[tuple, float]:
    """Times relative to the first incumbent's. They are chains of ratios, so the GPU's drift cancels."""
    found, incumbent = {key(first): 1.0}, 1.0
    for trial in trials:
        if trial.ms and trial.incumbent_ms:
            score = incumbent * trial.ms / trial.incumbent_ms
            found |= {} if trial.schedule else {key(trial.settings): score}
            incumbent = score if trial.kept else incumbent
    return found


def proposals(
    space: Space, incumbent: Settings, timed: dict[tuple, float], pending: list[Settings]
) -> Iterator[Settings]:
    """The likeliest first: all known gains at once; single changes, by their known effect; then pairs."""
    effects: dict[tuple[str, Any], float] = {}
    for settings in pending:  # their effect will soon be known
        effects |= {(name, settings.get(name, DEFAULTS[name])): _HARMLESS for name in space}
    for items, score in timed.items():
        settings = dict(items)
        for name in space:
            before = timed.get(key(changed(settings, {name: incumbent.get(name)})))
            effects |= {(name, settings.get(name, DEFAULTS[name])): score / before} if before else {}
    moves = [(rank, name, value) for name, values in space.items() for rank, value in enumerate(values)]
    moves = [move for move in moves if move[2] != incumbent.get(move[1], DEFAULTS[move[1]])]
    ranked = [move[1:] for move in sorted(moves, key=lambda move: (effects.get(move[1:], _GAIN), move[0]))]
    gains = dict(reversed([move for move in ranked if effects.get(move, 1) < _GAIN]))
    pairs = combinations([move for move in ranked if effects.get(move, 1) < _HARMLESS][:8], 2)
    for changes in chain([gains], (dict([move]) for move in ranked), map(dict, pairs)):
        yield changed(incumbent, changes)
