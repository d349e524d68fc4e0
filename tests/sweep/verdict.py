"""One model type against its reference."""

import re
import traceback
import warnings
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import megac
from tests.ranks import threads
from tests.sweep import build

TOLERANCE = 2e-5  # of the logits' range

MATCHES, REFUSED, UNBUILDABLE = "matches", "refused", "unbuildable"
WRONG, CRASHED, HANDED_OVER, UNTESTED = FAILURES = "wrong", "crashed", "handed over", "untested"


@dataclass(frozen=True)
class Verdict:
    kind: str
    detail: str


def judge(model_type, ranks=1):
    try:
        model = build.tiny_model(model_type)
        expected = build.decode(build.reference(model_type))
    except build.TooLargeError as error:
        return Verdict(UNTESTED, str(error))
    except Exception as error:
        return Verdict(UNBUILDABLE, _described(error))

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            decoded = _decoded(model, ranks)
        except megac.UnsupportedModelError as error:
            return Verdict(REFUSED, str(error))
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            return Verdict(CRASHED, f"{_described(error)} (at {Path(frame.filename).name}:{frame.lineno})")
    for warning in caught:
        if re.search("megac.*transformers", str(warning.message)):
            return Verdict(HANDED_OVER, str(warning.message))
    return _compare(*decoded, *expected)


def _decoded(model, ranks):
    def decode(rank=None):
        return build.decode(megac.compile(model, precision="exact", process_group=rank))

    if ranks == 1:
        return decode()
    with mock.patch("megac.api.ranks_of", lambda rank: rank):
        return threads.on_each(threads.team(ranks), decode)[0]


def _compare(tokens, logits, expected_tokens, expected_logits):
    if tokens != expected_tokens:
        return Verdict(WRONG, f"tokens {tokens}, not {expected_tokens}")
    if logits.shape != expected_logits.shape:
        return Verdict(WRONG, f"logits of shape {list(logits.shape)}, not {list(expected_logits.shape)}")
    error = float((logits - expected_logits).abs().max() / (expected_logits.max() - expected_logits.min()))
    return Verdict(MATCHES if error <= TOLERANCE else WRONG, f"logits within {error:.1e} of their range")


def _described(error):
    return f"{type(error).__name__}: {' '.join(str(error).split()):.300}"
