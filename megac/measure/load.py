"""The load generator's timings: one stream and eight, with and without a sampler, a grammar or a long prompt."""

import random
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from statistics import median
from threading import Event

from megac.measure.client import Client, Json, text_of

STREAMS, LONG_PROMPT = 8, 16384
TOP_P = {"temperature": 1.0, "top_p": 0.9}

_REPEATS = 7
_SETTLED = 24  # tokens, by which all the streams have joined, and before which none leaves


def _people(name: Json) -> Json:
    """A response format that cannot end within the tokens that are timed."""
    fields = {"name": name, "age": {"type": "integer", "minimum": 0, "maximum": 120}}
    person = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    schema = {"type": "array", "minItems": 100, "items": person}
    return {"type": "json_schema", "json_schema": {"name": "people", "schema": schema}}


def timings(client: Client, vocabulary: int, context: int, span: int, room: int) -> dict[str, float]:
    """Seconds, for the `span` positions from `context`. Every prompt is new, so none is cached."""
    numbers = random.Random(0)

    def request(length: int, tokens: int) -> Json:
        prompt = [numbers.randrange(vocabulary) for _ in range(length)]
        return {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "temperature": 0}

    def times(body: Json) -> list[float]:
        return [seconds for seconds, choice in client.stream(body) if text_of(choice) or choice["finish_reason"]]

    def one(**settings: object) -> float:
        found = times(request(context - 1, span + 1) | settings)
        return (found[-1] - found[0]) / span

    def together() -> float:
        """A token that is part of a character has no event, so this errs on the slow side."""
        bodies = [request(max(context - 1 - _SETTLED, 1), span + 1 + 2 * _SETTLED) for _ in range(STREAMS)]
        with ThreadPoolExecutor(STREAMS) as threads:
            streams = [found[_SETTLED:-_SETTLED] for found in threads.map(times, bodies)]
        return median((found[-1] - found[0]) / (len(found) - 1) for found in streams)

    timers: dict[str, Callable[[], float]] = {
        "one stream": one,
        "top-p": lambda: one(**TOP_P),
        "a JSON grammar": lambda: one(response_format=_people({"type": "string"}), ignore_eos=False),
        "with maxLength": lambda: one(response_format=_people({"type": "string", "maxLength": 40}), ignore_eos=False),
        f"{STREAMS} streams": together,
        "first token": lambda: times(request(context, 2))[0],
    }
    rounds = [[timer() for timer in timers.values()] for _ in range(2 + _REPEATS)][2:]
    found = {name: median(own) for name, own in zip(timers, zip(*rounds, strict=True), strict=True)}
    if room > LONG_PROMPT:
        stalls = (_stall(client, request(context, LONG_PROMPT - context), request(LONG_PROMPT, 1)) for _ in range(2))
        found["longest stall"] = max(stalls)
    return found


def _stall(client: Client, running: Json, long: Json) -> float:
    """The longest wait for a token in a running stream, while the server takes a long prompt."""
    arrivals, answered = [], Event()
    with ThreadPoolExecutor(1) as thread:
        for _ in client.stream(running):
            arrivals.append(time.perf_counter())
            if len(arrivals) == _SETTLED:
                (reply := thread.submit(client.whole, long)).add_done_callback(lambda _: answered.set())
            if answered.is_set():
                break
        reply.result()
    return max(after - before for before, after in pairwise(arrivals))
