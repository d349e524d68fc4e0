"""One call of the decoding loop, as transformers has prepared it."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import GenerationConfig


@dataclass(frozen=True)
class Call:
    input_ids: torch.Tensor
    processors: Any
    criteria: Any
    config: GenerationConfig
    streamer: Any

    @property
    def new_tokens(self) -> int:
        """At most. transformers always makes one."""
        return max(1, (self.criteria.max_length or self.config.max_length) - self.input_ids.shape[1])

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
