"""Time the server beside generate() on one compiled model. The load generator has a process of its own."""

import random
import string
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from multiprocessing import get_context
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedModel, PreTrainedTokenizerFast

from megac.compiler.options import prompt_limit
from megac.errors import InputError, MegacError
from megac.generation.adapter import engine_of
from megac.measure import first_token, load
from megac.measure.bench import SPAN, step_seconds
from megac.measure.client import Client
from megac.measure.soak import Soak, soak
from megac.measure.verify import Parity, Rows, random_prompts, verify
from megac.serve.server import serve
from megac.serve.sockets import listen, url_of

_MARGINS = {"fast": 0.25, "exact": 0.002}  # between two logits, that no choice of kernel or prefill overturns
_LEAST_ROOM = 1400  # tokens, for the soak's longest request


@dataclass(frozen=True)
class Serving:
    gpu: str
    positions: tuple[int, int]
    parity: Parity
    generate_ms: dict[str, float]
    server_ms: dict[str, float]
    soak: Soak | None


def bench_serving(
    model: PreTrainedModel, tokenizer: Any, context: int, requests: int, progress: Callable[[str], None]
) -> Serving:
    """Without a tokenizer it makes one up, of the vocabulary's size."""
    schedule = engine_of(model).schedule
    size, room = schedule.vocabulary(), min(schedule.max_context, prompt_limit(model.config) or schedule.max_context)
    if (needed := max(context + 2 * SPAN, _LEAST_ROOM * bool(requests))) > room:
        raise InputError(f"This takes {needed} tokens, and the model has room for {room}.")
    tokenizer = tokenizer or made_up_tokenizer(size)
    progress("checking the timed tokens against the reference")
    if not (parity := verify(model, [random_prompts(model, [context - 1])], SPAN + 1)).holds:
        raise MegacError(f"{parity} A wrong result is not timed.")
    torch.cuda.empty_cache()
    progress("timing generate()")
    own = _generate_seconds(model, context)
    progress("timing the server")
    with ProcessPoolExecutor(1, get_context("spawn")) as process, serving(model, tokenizer) as client:
        served = process.submit(load.timings, client, size, context, SPAN, room).result()
        if requests:
            progress(f"sending {requests} mixed requests")
        words, margin = words_of(tokenizer, size), _MARGINS[schedule.precision]
        soaked = process.submit(soak, client, requests, words, margin).result() if requests else None
    own, served = ({name: 1000 * seconds for name, seconds in found.items()} for found in (own, served))
    return Serving(torch.cuda.get_device_name(model.device), (context, context + SPAN), parity, own, served, soaked)


def _generate_seconds(model: PreTrainedModel, context: int) -> dict[str, float]:
    one, several = random_prompts(model, [context - 1]), random_prompts(model, [context - 1] * load.STREAMS)
    calls: dict[str, tuple[Rows, dict[str, Any]]] = {
        "one stream": (one, {}),
        "top-p": (one, {"do_sample": True, "top_k": 0, **load.TOP_P}),
        "a host processor": (one, {"logits_processor": [lambda _, scores: scores]}),
        f"{load.STREAMS} streams": (several, {}),
    }
    steps = first_token.medians({name: partial(step_seconds, model, *call, SPAN) for name, call in calls.items()}, 3, 1)
    return steps | {"first token": first_token.after_fresh_prompts(model, context, 1, False)["megac"]}


@contextmanager
def serving(model: PreTrainedModel, tokenizer: Any) -> Iterator[Client]:
    """On a free port of the loopback address, from a thread of this process."""
    listener, ready, stop = listen("127.0.0.1", 0), threading.Event(), threading.Event()
    client = Client(url_of(listener), "model")
    with ThreadPoolExecutor(1) as thread:
        server = thread.submit(serve, model, tokenizer, client.model, listener, stop=stop, on_ready=ready.set)
        server.add_done_callback(lambda _: ready.set())
        try:
            ready.wait()
            if server.done():
                server.result()
            yield client
        finally:
            stop.set()
        server.result()


def words_of(tokenizer: Any, size: int) -> dict[int, str]:
    """Some thousands of tokens that are letters wherever they stand."""
    tokens = range(0, min(size, len(tokenizer)), max(1, size // 4096))
    texts = {token: tokenizer.decode([token]) for token in tokens}
    return {t: text for t, text in texts.items() if text.isalpha() and tokenizer.decode([t, t]) == 2 * text}


def made_up_tokenizer(size: int) -> PreTrainedTokenizerFast:
    """The bytes, and then random words: some after a space, and a few with punctuation, which a grammar must parse."""
    numbers, pieces = random.Random(0), dict.fromkeys(sorted(pre_tokenizers.ByteLevel.alphabet()))
    while len(pieces) < size - 1:
        letters = string.punctuation + string.digits if numbers.random() < 0.05 else string.ascii_lowercase
        pieces[numbers.choice(("", "Ġ")) + "".join(numbers.choices(letters, k=numbers.randint(2, 9)))] = None
    inner = Tokenizer(models.BPE({piece: k for k, piece in enumerate(pieces)}, []))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<|end|>")
