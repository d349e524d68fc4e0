"""Text to token ids. What cannot fit the context is refused before all of it is tokenised."""

from typing import Any

from megac.cli.shared import Recipe
from megac.errors import InputError
from megac.ir import serial

Messages = list[dict[str, str]]

_PIECE = 1 << 15  # characters that are counted at a time
_SEAM = 64  # more tokens than a cut between two pieces can add


def surely_more(tokenizer: Any, text: str, tokens: int) -> bool:
    """Whether the text has more tokens than this. It may miss a text that has only a few more.

    A tokenizer takes hundreds of bytes for each character, so the text is counted piece by piece. A cut changes only
    the tokens near it, and the last piece is left to the exact count that follows.
    """
    count = 0
    for end in range(_PIECE, len(text), _PIECE):
        count += max(0, len(tokenizer(text[end - _PIECE : end], add_special_tokens=False).input_ids) - _SEAM)
        if count > tokens:
            return True
    return False


class Prompter:
    """A model's tokenizer and its longest prompt. Neither needs the weights."""

    def __init__(self, recipe: Recipe) -> None:
        from megac.compiler import options
        from megac.models import load

        source = recipe.source()
        trained = options.prompt_limit(load.load_config(source))
        self.tokenizer = load.load_tokenizer(source)
        context = options.parse_context(recipe.max_context)
        context = serial.load(recipe.schedule).max_context if recipe.schedule else context
        self.most = context - 1
        self.why = f"max_context={context} leaves no room for a new one. Shorten it, or raise --max-context."
        if context == options.UNLIMITED_CONTEXT and trained and trained < context:
            self.most = trained
            self.why = f"the model's limit is {trained}. Shorten it, or give a larger --max-context to go past that."

    def plain(self, text: str) -> Any:
        self._refuse_long(text)
        return self._fitting(self.tokenizer(text, return_tensors="pt").input_ids)

    def chat(self, messages: Messages) -> Any:
        from jinja2 import TemplateError

        apply = self.tokenizer.apply_chat_template
        try:
            if sum(len(message["content"]) for message in messages) > _PIECE:  # A template may drop some of them.
                self._refuse_long(apply(messages, add_generation_prompt=True, tokenize=False))
            ids = apply(messages, add_generation_prompt=True, return_tensors="pt", return_dict=True).input_ids
        except TemplateError as error:
            raise InputError(f"The model's chat template fails on these messages: {error}") from None
        return self._fitting(ids)

    def _refuse_long(self, text: str) -> None:
        if surely_more(self.tokenizer, text, self.most):
            raise InputError(f"The prompt has more than {self.most} tokens, and {self.why}")

    def _fitting(self, ids: Any) -> Any:
        if ids.shape[1] > self.most:
            raise InputError(f"The prompt has {ids.shape[1]} tokens, and {self.why}")
        return ids
