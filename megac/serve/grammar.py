"""Masks of the tokens that keep a reply within its grammar, computed by llguidance."""

import re
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from megac.errors import InputError
from megac.serve.conversation import Tool
from megac.serve.dialects import Dialect
from megac.serve.schemas import MOST_SCHEMA_BYTES
from megac.serve.syntax import Syntax

_LIMITS = LLParserLimits(verbose_errors=False)
_STACK_BYTES = 1024 * MOST_SCHEMA_BYTES  # of addresses. Only the pages that are reached take memory.
_STACK_LOCK = threading.Lock()
# Sets of tokens that a mask can take whole. Those of short text are for a string that is near its maxLength.
_SLICES = [*LLTokenizer.general_slices(), *(rf'[^"\\\x00-\x1F\x7F]{{1,{most}}}' for most in (2, 4, 6))]


class Guide:
    """One sequence's place in its grammar."""

    def __init__(self, matcher: LLMatcher, tokens: int, vocabulary: int) -> None:
        self._matcher, self._tokens, self._vocabulary = matcher, tokens, vocabulary
        self._buffer = np.zeros(-(-tokens // 32), np.uint32)  # llguidance writes a bit for each of its `tokens`.
        self._place = self._buffer.ctypes.data, self._buffer.nbytes
        self._mask = self._buffer[: -(-vocabulary // 32)]

    def allowed(self) -> np.ndarray:
        """Token t is bit t % 32 of word t // 32. The next call overwrites the array."""
        self._matcher.unsafe_compute_mask_ptr(*self._place)
        if self._matcher.is_error():
            raise InputError(f"The grammar cannot go on ({_cause(self._matcher.get_error())}). Simplify the schema.")
        if self._vocabulary < self._tokens:
            self._mask[-1] &= 0xFFFFFFFF >> (-self._vocabulary % 32)
            if not self._mask.any():
                raise InputError("The grammar needs a token that the model's vocabulary lacks. Change the schema.")
        return self._mask

    def take(self, token: int) -> None:
        """A token that was not allowed makes the next `allowed` raise."""
        self._matcher.consume_token(token)

    def copy(self) -> "Guide":
        return Guide(self._matcher.deep_copy(), self._tokens, self._vocabulary)


class Grammars:
    """Makes the guides of one model. Building it takes up to a second or two."""

    def __init__(self, tokenizer: Any, vocabulary: int, stops: Sequence[int], dialect: Dialect | None) -> None:
        self._tokenizer, self._vocabulary, self._dialect = tokenizer, vocabulary, dialect
        self._tokens: LLTokenizer | None = None
        self._special: dict[str, int] = {}
        self._obstacle = "" if stops else "it has no token that ends a reply"
        try:
            self._tokens, self._special = _tokens_of(tokenizer, vocabulary, tuple(stops))
        except (AttributeError, ValueError) as error:  # The model can still serve every request without a grammar.
            self._obstacle = f"llguidance cannot read its tokenizer ({_cause(str(error))})"

    def guide(
        self,
        prompt: list[int],
        schema: dict[str, Any] | None,
        tools: list[Tool] | None,
        tool_choice: str | dict[str, Any],
        parallel: bool,
    ) -> Guide | None:
        """None if the request leaves the reply free."""
        syntax = Syntax(self._dialect, self._special)
        grammar = syntax.reply(prompt, schema, tools or [], tool_choice, parallel)
        if grammar is None:
            return None
        if self._obstacle or not self._tokens:
            raise InputError(
                f"This model cannot follow a grammar: {self._obstacle}. Leave out response_format and tool_choice."
            )
        # Where only one text can follow, llguidance allows only the token that the tokenizer would begin it with. That
        # must not be one that the model lacks, or a special one.
        if self._vocabulary < self._tokens.vocab_size or syntax.spells_special:
            grammar += '\n%llguidance {"no_forcing": true}'
        matcher = _compiled(self._tokens, grammar)
        if matcher.is_error():
            raise InputError(
                f"The schema of {syntax.owner(matcher.get_error())} cannot be enforced: {_cause(matcher.get_error())}. "
                "Remove or rewrite that part."
            )
        guide = Guide(matcher, self._tokens.vocab_size, self._vocabulary)
        guide.allowed()  # The first mask is the slowest, and this is not yet the engine's thread.
        return guide

    def token_bytes(self, token: int) -> bytes:
        """A special token gives its name, and a row of the logits that is no token gives nothing."""
        if self._tokens and token < self._tokens.vocab_size and not self._tokens.is_special_token(token):
            return self._tokens.decode_bytes([token])
        return self._tokenizer.decode([token]).encode()


@lru_cache(maxsize=2)
def _tokens_of(tokenizer: Any, vocabulary: int, stops: tuple[int, ...]) -> tuple[LLTokenizer, dict[str, int]]:
    """llguidance's view of a tokenizer, and the tokens that it takes as special: also every added one like <name>."""
    size = max(vocabulary, max(tokenizer.get_vocab().values()) + 1)
    tokens = LLTokenizer(
        tokenizer.backend_tokenizer.to_str(), n_vocab=size, eos_token=list(stops) or None, slices=_SLICES
    )
    return tokens, {
        name: token for name, token in tokenizer.get_added_vocab().items() if tokens.is_special_token(token)
    }


def _compiled(tokens: LLTokenizer, grammar: str) -> LLMatcher:
    """Compiles on a thread whose stack no schema within the size limit can fill.

    llguidance recurses along chains of $ref. A thousand definitions that each hold the next overflow a usual stack,
    and that kills the process.
    """
    with ThreadPoolExecutor(1) as pool:
        with _STACK_LOCK:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                matcher = pool.submit(LLMatcher, tokens, grammar, log_level=0, limits=_LIMITS)
            finally:
                threading.stack_size(usual)
        return matcher.result()


def _cause(message: str) -> str:
    """llguidance's message without its places in the grammar, which the user never saw."""
    message = re.split(r"\n *\d+ \| |\n<state>|\n<non-verbose|<backtrace>|; either increase|\. Enable '", message)[0]
    message = re.sub(r"at \d+\(\d+\): |failed to compile JSON schema: ", "", message)
    return " ".join(message.split())[:300]
