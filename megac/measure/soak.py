"""Many clients at once, some of which leave or send nonsense. Every other request has an answer that can be checked."""

import json
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from itertools import islice, takewhile

from megac.errors import MegacError
from megac.measure.client import Client, Json, text_of

CLIENTS = 64

_KNOWN, _MOST_TOKENS, _PARTS = 48, 16, 10
# The grammar allows up to 41 characters of white space in each of the four gaps of {"id":1234}. A random model may
# write all 175 characters one token at a time.
_SCHEMA_TOKENS = 200
_MALFORMED = (
    b'{"prompt": [1, 2',
    b'{"prompt": "a", "temperature": -1}',
    b'{"prompt": [999999999]}',
    b'{"prompt": "a", "max_tokens": 999999999}',
    b'{"prompt": "a", "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": 5}}}}',
    b"[" * 5000,
    b"\xff\xfe\x00",
)


@dataclass(frozen=True)
class Soak:
    requests: dict[str, int]  # of each kind
    wrong: list[str]  # what was wrong with each that failed
    gpu_bytes: list[float | None]  # that the server held after each tenth of the requests
    main_bytes: list[float | None]


def soak(client: Client, count: int, words: dict[int, str], margin: float) -> Soak:
    """`words` are tokens with their text. Logits that differ by `margin` keep their order in every kernel."""
    mix, tenths = (
        _Mix(client, words, margin),
        [range(k * count // _PARTS, (k + 1) * count // _PARTS) for k in range(_PARTS)],
    )
    results, gpu, main = list[tuple[str, str | None]](), [], []
    with ThreadPoolExecutor(CLIENTS) as threads:
        for numbers in tenths:
            results += threads.map(mix.run, numbers)
            gpu.append(client.metric("megac_gpu_reserved_bytes"))
            main.append(client.metric("process_resident_memory_bytes"))
    return Soak(
        dict(Counter(kind for kind, _ in results)), [f"{kind}: {why}" for kind, why in results if why], gpu, main
    )


class _Mix:
    """Each kind of request is a method, which returns what it got and what it should have."""

    def __init__(self, client: Client, words: dict[int, str], margin: float) -> None:
        self._client, self._words, self._tokens = client, words, list(words)
        numbers = random.Random(0)
        self._openings = [numbers.choices(self._tokens, k=length) for length in (0, 20, 100, 300)]
        self._known: list[tuple[Json, str]] = []
        for _ in range(20 * _KNOWN):
            if len(self._known) < _KNOWN:
                self._learn(self._prompt(numbers), margin)
        if not self._known:
            raise MegacError("This model's best tokens are all near ties, so its replies cannot be checked.")
        self._kinds = [self.dropped, self.malformed, self.schema, *[self.known] * 4, *[self.signed] * 3]

    def _prompt(self, numbers: random.Random) -> list[int]:
        return numbers.choice(self._openings) + numbers.choices(self._tokens, k=numbers.choice((1, 5, 40)))

    def _learn(self, prompt: list[int], margin: float) -> None:
        """What the server answers when it is alone, up to the first near tie."""
        body = {"prompt": prompt, "max_tokens": _MOST_TOKENS, "temperature": 0, "ignore_eos": True}
        tops = self._client.whole(body | {"logprobs": 2})["choices"][0]["logprobs"]["top_logprobs"]
        if clear := len(list(takewhile(lambda top: max(top.values()) - min(top.values()) > margin, tops))):
            body["max_tokens"] = clear
            self._known.append((body, text_of(self._client.whole(body)["choices"][0])))

    def run(self, number: int) -> tuple[str, str | None]:
        kind = self._kinds[number % len(self._kinds)]
        try:
            got, expected = kind(random.Random(number))
        except (MegacError, OSError, ValueError) as error:
            return kind.__name__, repr(error)
        return kind.__name__, None if got == expected else f"{got!r} in place of {expected!r}"

    def _texts(self, body: Json, numbers: random.Random) -> list[str]:
        """Of each choice, streamed or whole."""
        streamed, texts = numbers.random() < 0.5, [""] * body.get("n", 1)
        for choice in (c for _, c in self._client.stream(body)) if streamed else self._client.whole(body)["choices"]:
            texts[choice["index"]] += text_of(choice)
        return texts

    def known(self, numbers: random.Random) -> tuple[object, object]:
        """Another sequence's cache would change it."""
        body, text = numbers.choice(self._known)
        return self._texts(body | ({"logprobs": 1} if numbers.random() < 0.05 else {}), numbers), [text]

    def signed(self, numbers: random.Random) -> tuple[object, object]:
        """Its bias leaves it one token of its own."""
        token, count, n = numbers.choice(self._tokens), numbers.randint(1, _MOST_TOKENS), numbers.choice((1, 1, 1, 2))
        body = {"prompt": self._prompt(numbers), "max_tokens": count, "n": n, "logit_bias": {token: 100}}
        sampling = {"temperature": 1, "top_p": numbers.choice((0.5, 1)), "frequency_penalty": numbers.choice((0, 0.5))}
        return self._texts(body | sampling, numbers), [self._words[token] * count] * n

    def schema(self, numbers: random.Random) -> tuple[object, object]:
        value = {"id": numbers.randrange(10**4)}
        schema = {"type": "json_schema", "json_schema": {"name": "own", "schema": {"const": value}}}
        body = {"prompt": self._prompt(numbers), "max_tokens": _SCHEMA_TOKENS, "response_format": schema}
        return json.loads(self._texts(body, numbers)[0]), value

    def dropped(self, numbers: random.Random) -> tuple[object, object]:
        body, wanted = {"prompt": self._prompt(numbers), "max_tokens": 1000, "ignore_eos": True}, numbers.randint(1, 4)
        with closing(self._client.stream(body)) as stream:
            return len(list(islice(stream, wanted))), wanted

    def malformed(self, numbers: random.Random) -> tuple[object, object]:
        status, body = self._client.post("/v1/completions", numbers.choice(_MALFORMED))
        return (status, list(body)), (400, ["error"])
