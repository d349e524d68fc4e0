"""A request as orders for the worker, each with the reader of its tokens."""

import random
from dataclasses import dataclass, replace
from typing import Any

from megac.engine.sequence import Rules
from megac.runtime.request import Sampling
from megac.serve.grammar import Grammars, Guide
from megac.serve.prompts import Prompt, Prompts
from megac.serve.protocol import Asked, Chat, Completion
from megac.serve.reader import Reader
from megac.serve.refusals import ApiError
from megac.serve.worker import Order

_OPENAI_SAMPLING = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
_COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions
_COLDEST = 1e-5  # Logits that are divided by less may overflow, and the choice is as good as greedy.


@dataclass(frozen=True)
class Plan:
    """The `asked.n` choices of a prompt lie next to each other."""

    asked: Asked
    orders: list[Order]
    readers: list[Reader]


class Planner:
    """Its methods may run on several threads at once."""

    def __init__(self, config: Any, tokenizer: Any, processor: Any, vocabulary: int, context: int) -> None:
        """`config` is the checkpoint's generation config."""
        self._tokenizer, self._vocabulary, self.context = tokenizer, vocabulary, context
        self._prompts = Prompts(tokenizer, processor, vocabulary, context)
        dialect = self._prompts.dialect
        ends = config.eos_token_id if isinstance(config.eos_token_id, list | tuple) else [config.eos_token_id]
        ends = [*ends, tokenizer.eos_token_id, *(dialect.stops if dialect else ())]
        self._stops = tuple(dict.fromkeys(end for end in ends if end is not None and 0 <= end < vocabulary))
        self._grammars = Grammars(tokenizer, vocabulary, self._stops, dialect)
        self._plain_grammars = Grammars(tokenizer, vocabulary, self._stops, None) if dialect else self._grammars
        self.token_bytes = self._grammars.token_bytes
        stored = {name: value for name in _OPENAI_SAMPLING if (value := getattr(config, name, None)) is not None}
        self._defaults = _OPENAI_SAMPLING | stored | ({"temperature": 0.0} if config.do_sample is False else {})

    def plan(self, asked: Asked) -> Plan:
        if isinstance(asked, Chat):
            return self._chat(asked)
        assert isinstance(asked, Completion)
        orders, schema = [], asked.response_format.enforced()
        for prompt in map(self._prompts.plain, asked.prompt):
            guide = None if schema is None else self._plain_grammars.guide(prompt.tokens, schema, None, "none", True)
            orders += self._orders(asked, prompt, guide, asked.logprobs, max(_COMPLETION_TOKENS, asked.min_tokens))
        return Plan(asked, orders, [Reader(self._tokenizer, order.prompt, asked.stop) for order in orders])

    def _chat(self, asked: Chat) -> Plan:
        choice = asked.tool_choice
        # A model that is shown no tools calls none, and one that writes a call all the same has it read as text.
        tools = [tool.model_dump(exclude_none=True) for tool in asked.tools if choice.type != "none"] or None
        prompt = self._prompts.chat(asked, tools)
        forced = choice.model_dump(exclude_none=True) if choice.function else choice.type
        schema = asked.response_format.enforced()
        guide = self._grammars.guide(prompt.tokens, schema, tools, forced, asked.parallel_tool_calls)
        orders = self._orders(asked, prompt, guide, asked.top_logprobs if asked.logprobs else None, self.context)
        readers = [Reader(self._tokenizer, prompt.tokens, asked.stop, self._prompts.dialect, tools) for _ in orders]
        return Plan(asked, orders, readers)

    def _orders(
        self, asked: Asked, prompt: Prompt, guide: Guide | None, top_logprobs: int | None, usual_length: int
    ) -> list[Order]:
        for name in ("min_tokens", "ignore_eos"):
            if guide and getattr(asked, name):
                raise ApiError(
                    f"{name} cannot hold, since a grammar decides where this reply ends. Leave it out.", name
                )
        sampling, stops = self._sampling(asked), () if asked.ignore_eos else self._stops
        rules = Rules(
            self._new_tokens(asked, len(prompt.tokens), usual_length),
            stops,
            seen=prompt.tokens if sampling.penalty != 1 else [],
            banned=stops if asked.min_tokens else (),
            bias=self._bias(asked),
            top_logprobs=top_logprobs,
        )
        seed = random.getrandbits(63) if asked.seed is None else asked.seed
        orders = []
        for k in range(asked.n):
            # The kernel adds a multiple of the token's id to the seed, so seeds in any simple series would share noise.
            hashed = random.Random(f"{seed} {k}").getrandbits(63)
            own = replace(sampling, seed=hashed) if sampling.temperature else sampling
            own_rules = replace(rules, sampling=own, guide=guide and guide.copy())
            orders.append(Order(prompt.tokens, own_rules, prompt.media))
        return orders

    def _new_tokens(self, asked: Asked, prompt_length: int, usual: int) -> int:
        room = self.context - prompt_length
        count = asked.max_tokens or min(usual, room)
        if count > room:
            cause = f"The prompt has {prompt_length} tokens, so the context of {self.context} has room for {room} more"
            name = "max_completion_tokens" if isinstance(asked, Chat) and asked.max_completion_tokens else "max_tokens"
            raise ApiError(f"{cause}. Lower {name}, or leave it out.", name, code="context_length_exceeded")
        if asked.min_tokens > count:
            raise ApiError(f"min_tokens is above the {count} tokens that the reply may have. Lower it.", "min_tokens")
        return count

    def _sampling(self, asked: Asked) -> Sampling:
        given = {name: value for name in self._defaults if (value := getattr(asked, name)) is not None}
        chosen = self._defaults | given
        greedy = Sampling(
            penalty=chosen["repetition_penalty"],
            banned_steps=asked.min_tokens,
            frequency=asked.frequency_penalty,
            presence=asked.presence_penalty,
        )
        if chosen["temperature"] < _COLDEST or chosen["top_p"] == 0:
            return greedy
        top_k = int(chosen["top_k"]) if 0 < chosen["top_k"] < self._vocabulary else 0
        return replace(
            greedy, temperature=chosen["temperature"], top_k=top_k, top_p=chosen["top_p"], min_p=chosen["min_p"]
        )

    def _bias(self, asked: Asked) -> dict[int, float]:
        for key in asked.logit_bias:
            if not (key.isdecimal() and len(key) < 10 and int(key) < self._vocabulary):
                message = (
                    f"logit_bias has the key {key!r:.40}. Its keys are token ids from 0 to {self._vocabulary - 1}."
                )
                raise ApiError(message, "logit_bias")
        return {int(key): value for key, value in asked.logit_bias.items() if value}
