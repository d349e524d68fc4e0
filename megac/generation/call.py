"""One call of the decoding loop, as transformers has prepared it."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from transformers import EosTokenCriteria, GenerationConfig, MaxLengthCriteria

from megac.models.live.patches import STOCK
from megac.models.live.values import home


@dataclass(frozen=True)
class Call:
    input_ids: torch.Tensor
    processors: Any
    criteria: Any
    config: GenerationConfig
    streamer: Any

    @property
    def new_tokens(self) -> int:
        """At most. transformers always makes one, and only compares with its limit, so that may be any number."""
        limit = min(float(self.criteria.max_length or self.config.max_length), 2.0**53)
        return max(1, math.ceil(limit) - self.input_ids.shape[1])

    @property
    def may_stop_early(self) -> bool:
        return any(type(criterion) is not MaxLengthCriteria for criterion in self.criteria)

    @property
    def stops(self) -> tuple[int, ...]:
        ends = (criterion for criterion in self.criteria if type(criterion) is EosTokenCriteria)
        return tuple(token for criterion in ends for token in criterion.eos_token_id.flatten().tolist())

    @property
    def other_criteria(self) -> list[Any]:
        """Than those which `new_tokens` and `stops` stand for. A subclass may differ, so types must be exact."""
        return [
            criterion for criterion in self.criteria if type(criterion) not in (MaxLengthCriteria, EosTokenCriteria)
        ]

    @property
    def runs_users_code(self) -> bool:
        """Between the tokens."""
        given = (*self.processors, *self.criteria)
        stock = all(home(each).startswith(STOCK) and not hasattr(each, "_prefix_allowed_tokens_fn") for each in given)
        return not stock or not (self.streamer is None or home(self.streamer).startswith(STOCK))

    def mask(self, arguments: dict[str, Any]) -> torch.Tensor | None:
        """From 5.18 on, transformers drops a mask that is all ones and notes its length."""
        mask, length = arguments.get("attention_mask"), getattr(self.config, "_mask_length", None)
        return torch.ones(len(self.input_ids), length, device="cpu") if mask is None and length else mask

    @property
    def pad(self) -> int | None:
        """What a finished row gets, or None if it goes on."""
        ends = any(hasattr(criterion, "eos_token_id") for criterion in self.criteria)
        return int(self.config._pad_token_tensor) if ends else None

    def wants(self, output: str) -> bool:
        return bool(self.config.return_dict_in_generate and getattr(self.config, output))


@dataclass(frozen=True)
class Result:
    sequences: torch.Tensor
    scores: tuple[torch.Tensor, ...] | None = None
    logits: tuple[torch.Tensor, ...] | None = None
