"""What quantising cost: a model against its original, both run by transformers in fp32 on the same text."""

from dataclasses import dataclass
from importlib.resources import files
from math import exp

import torch
from transformers import PreTrainedModel

from megac.errors import InputError
from megac.measure.verify import logits_of, reference_of
from megac.runtime.attend import true_fp32
from megac.runtime.memory import room_for

WINDOW = 1024  # tokens of context, at most


@dataclass(frozen=True)
class Loss:
    tokens: int  # that are predicted
    perplexity: float
    original_perplexity: float
    kl: float  # from the original's distribution, in nats a token
    top1_agreement: float

    def __str__(self) -> str:
        return (
            f"Quantising takes the perplexity over {self.tokens} tokens from {self.original_perplexity:.3f} to "
            f"{self.perplexity:.3f} ({self.perplexity / self.original_perplexity - 1:+.2%}). The KL divergence is "
            f"{self.kl:.3g} nats a token, and the best token is the original's at {self.top1_agreement:.1%}."
        )


def sample_text() -> str:
    return (files("megac.measure") / "sample.txt").read_text(encoding="utf-8")


def loss(model: PreTrainedModel, original: PreTrainedModel, tokens: list[int], window: int = WINDOW) -> Loss:
    """The two may lie on different devices. The text is cut into windows, each of which starts afresh."""
    if len(tokens) < 2:
        raise InputError("The text has fewer than two tokens. Give a longer one.")
    sums = torch.zeros(4, dtype=torch.float64)
    with room_for("the fp32 reference", None, model.device, "Verify on a larger GPU."), true_fp32(model.device):
        sides = reference_of(model), reference_of(original)
        for first in range(0, len(tokens) - 1, window - 1):
            row, done = tokens[first : first + window], 1
            for ours, theirs in zip(*(logits_of(side, row[:1], row) for side in sides), strict=True):
                ours, theirs = ours.log_softmax(1), theirs.to(ours.device).log_softmax(1)
                wanted, done = torch.tensor(row[done : done + len(ours)], device=ours.device)[:, None], done + len(ours)
                kl = (theirs.exp() * (theirs - ours)).sum()
                agreeing = (ours.argmax(1) == theirs.argmax(1)).sum()
                sums += torch.stack(
                    [-ours.gather(1, wanted).sum(), -theirs.gather(1, wanted).sum(), kl, agreeing]
                ).cpu()
    own, others, mean_kl, agreement = (sums / (len(tokens) - 1)).tolist()
    return Loss(len(tokens) - 1, exp(own), exp(others), mean_kl, agreement)
