"""How a command's first rank leads the others, which know only the model: it tells them which function to call."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, Concatenate, ParamSpec, cast

from transformers import PreTrainedModel

from megac.errors import MegacError
from megac.generation.adapter import engine_of
from megac.runtime.ranks import T

P = ParamSpec("P")


def everywhere(model: Any, function: Callable[Concatenate[Any, P], T], *args: P.args, **own: P.kwargs) -> T:
    """Call a function here, and have the ranks that `follow` do the same. They get the positional arguments alone."""
    ranks = engine_of(model).backend.ranks
    ranks.tell((function, args))
    with ranks.together():
        return function(model, *args, **own)


def follow(model: PreTrainedModel) -> None:
    """Until the first rank sends None. That one hears of any error here, and reports it."""
    ranks = engine_of(model).backend.ranks
    while order := ranks.tell(cast(Any, None)):
        function, args = order
        with suppress(MegacError), ranks.together():
            function(model, *args)
