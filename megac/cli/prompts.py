"""Text to token ids. What cannot fit the context is refused before all of it is tokenised."""

from typing import Any

from megac.cli.shared import Recipe
from megac.errors import InputError
from megac.ir import serial
from megac.serve.lengths import PIECE, surely_more

Messages = list[dict[str, str]]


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
            if sum(len(message["content"]) for message in messages) > PIECE:  # A template may drop some of them.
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
