"""Compare a compiled model with the reference: the same weights in transformers, in fp32 with eager attention."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from transformers import DynamicCache, GenerationConfig, PreTrainedModel

from megac.engine.drafter import Drafting
from megac.engine.lockstep import lockstep
from megac.engine.sequence import Rules
from megac.engine.session import open_session
from megac.generation.adapter import engine_and_weights, engine_of, uncompiled_model
from megac.generation.leading import everywhere
from megac.generation.past import name_in_forward
from megac.ir.speculation import TARGET_PROGRAMS
from megac.models.live.twin import reference_of, twin
from megac.models.trace.hooks import PROBED_POSITIONS
from megac.runtime.attend import true_fp32
from megac.runtime.memory import room_for
from megac.runtime.speculation import token_logits

FAST_RATIO = 1.25  # of transformers' own RMS error in the model's dtype
EXACT_TIE = 1e-4  # of the logits' range: tokens this close to the reference's best count as a tie
EXACT_RMS = 1e-3  # of the logits' range: far above fp32's noise, and a guard against right tokens by luck
CHUNK = 256  # tokens that transformers is fed at a time

Rows = list[list[int]]
_Generation = tuple[list[int], list[int], torch.Tensor, bool]

_SETTINGS = {name for name in vars(GenerationConfig()) if not name.startswith(("_", "transformers_"))}

PROMPTS = (
    "The capital of France is",
    "def fibonacci(n):\n    ",
    "Once upon a time, in a village at the edge of a great forest, there lived",
    "Q: What is 17 times 3?\nA:",
    "The three primary colours are red, yellow and blue. Mixing the first two gives",
)


@dataclass(frozen=True)
class Parity:
    promise: str  # "fast" or "exact"
    holds: bool
    positions: int
    agreeing: int  # positions at which the best token is the reference's
    ties: int  # other positions, at which the reference's own best tokens tie
    rms_error: float
    allowed_rms_error: float
    greedy: bool  # whether generate() chose the best of the logits that were compared

    def __str__(self) -> str:
        return (
            f'The "{self.promise}" promise {"holds" if self.holds else "IS BROKEN"}: over {self.positions} positions '
            f"the logits' RMS error is {self.rms_error:.3g} (allowed: {self.allowed_rms_error:.3g}), and the best "
            f"token is the reference's at {self.agreeing}" + (f", with {self.ties} ties" if self.ties else "")
        ) + ("." if self.greedy else ". generate() did not follow its own logits.")


def random_prompts(model: PreTrainedModel, lengths: list[int], seed: int = 0) -> Rows:
    generator, size = torch.Generator().manual_seed(seed), engine_of(model).schedule.vocabulary()
    return [torch.randint(size, (length,), generator=generator).tolist() for length in lengths]


def greedy(model: PreTrainedModel, prompts: Rows | torch.Tensor, new_tokens: int, **settings: Any) -> Any:
    """The public generate(), with none of the checkpoint's settings: greedy, unless `settings` say otherwise."""
    return model.generate(**greedy_arguments(model, prompts, new_tokens) | settings)


def greedy_arguments(model: PreTrainedModel, prompts: Rows | torch.Tensor, new_tokens: int) -> dict[str, Any]:
    ids, defaults = torch.as_tensor(prompts, device=model.device), GenerationConfig._get_default_generation_params()
    own = (model.generation_config.to_diff_dict().keys() & _SETTINGS) - {"pad_token_id", "max_new_tokens"}
    plain = {name: defaults.get(name) for name in own} | {"max_length": None, "max_new_tokens": new_tokens}
    return plain | {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def continuation(model: PreTrainedModel, prompt: list[int], new_tokens: int) -> list[int]:
    return greedy(model, [prompt], new_tokens)[0].tolist()


def verify(
    model: PreTrainedModel, batches: list[Rows], new_tokens: int, whole: PreTrainedModel | None = None
) -> Parity:
    """Generate from each batch of prompts, feed the same tokens to transformers, and compare at every new position.

    With fp32 weights the two precisions are one, and transformers has no rounding error to compare
    with, so the "exact" promise is checked. A model that is spread over ranks needs the `whole` one.
    """
    exact = engine_of(model).dtype is torch.float32
    original, switch = whole or uncompiled_model(model), engine_of(model).traced.tables.switch
    if whole or engine_of(model).traced.graph.copies:  # transformers' default for experts fails on odd sizes too
        original = twin(original, lambda tensor: tensor, lambda tensor: tensor)
        original.set_experts_implementation("eager")
    positions = agreeing = ties = 0
    squares = own_squares = ranges = 0.0
    follows = True
    with room_for("the fp32 reference", None, model.device, "Verify on a larger GPU."), true_fp32(model.device):
        reference = reference_of(original)
        for prompt, tokens, logits, same_tokens in _generations(model, batches, new_tokens):
            follows, logits = follows and same_tokens, logits.to(original.device)
            baseline = None if exact else logits_of(original, prompt, tokens, switch)
            for expected in logits_of(reference, prompt, tokens, switch):
                ours, logits = logits[: len(expected)], logits[len(expected) :]
                chosen, spread = ours.argmax(1), expected.amax(1) - expected.amin(1)
                same = chosen == expected.argmax(1)
                close = expected.amax(1) - expected.gather(1, chosen[:, None])[:, 0] <= EXACT_TIE * spread
                positions, agreeing, ties = (
                    positions + len(ours),
                    agreeing + int(same.sum()),
                    ties + int((close & ~same).sum()),
                )
                squares, ranges = squares + _squares(ours, expected), ranges + float(spread.sum())
                own_squares += _squares(next(baseline), expected) if baseline else 0
    error = (squares / positions) ** 0.5
    allowed = EXACT_RMS * ranges / positions if exact else FAST_RATIO * (own_squares / positions) ** 0.5
    holds = follows and math.isfinite(error) and error <= allowed and (not exact or agreeing + ties == positions)
    return Parity("exact" if exact else "fast", holds, positions, agreeing, ties, error, allowed, follows)


def _generations(model: PreTrainedModel, batches: list[Rows], new_tokens: int) -> Iterator[_Generation]:
    for prompts in batches:
        yield from everywhere(model, _generate, prompts, new_tokens)


def _generate(model: PreTrainedModel, prompts: Rows, new_tokens: int) -> list[_Generation]:
    """Each prompt; its tokens; their logits, from a second run; and whether that chose the same tokens.

    The second run takes a launch a token. With a drafter both runs speculate, with drafts of the greatest length.
    """
    if (drafter := engine_of(model).drafter) and len(prompts) == 1:
        (whole,) = greedy(model, prompts, new_tokens, num_assistant_tokens_schedule="constant").tolist()
        tokens, logits = _in_rounds(model, prompts[0], new_tokens, Drafting(drafter, fixed=True))
        return [(prompts[0], whole, logits, tokens == whole and tokens[-new_tokens:] == logits.argmax(1).tolist())]
    whole = greedy(model, prompts, new_tokens).tolist()
    stepped = greedy(model, prompts, new_tokens, output_logits=True, return_dict_in_generate=True, use_cache=False)
    return [
        (prompt, whole[k], torch.stack([step[k] for step in stepped.logits]), stepped.sequences[k].tolist() == whole[k])
        for k, prompt in enumerate(prompts)
    ]


@torch.no_grad()
def _in_rounds(
    model: PreTrainedModel, prompt: list[int], new_tokens: int, drafting: Drafting
) -> tuple[list[int], torch.Tensor]:
    """The tokens, and the logits from which the speculating kernel chose the new ones."""
    found = []
    with open_session(*engine_and_weights(model)) as session:
        sequence = session.add(prompt, Rules(new_tokens, drafting=drafting))
        while not sequence.finished:
            if rounds := session.rounds(sequence):
                with rounds.launch(keep_logits=TARGET_PROGRAMS) as (flight, made):
                    taken = list(made)
                found.append(token_logits(flight, taken))
                for new in taken:
                    sequence.append(new.token)
            else:
                with lockstep(session) as steps:
                    found.append(steps.logits())
                    steps.take(found[-1].argmax(1)[None], goes_on=False)
    return sequence.tokens, torch.cat(found)


def _squares(logits: torch.Tensor, expected: torch.Tensor) -> float:
    """The sum over positions of the mean squared error. transformers' overflows count as infinite errors."""
    return float((logits - expected).square().mean(1).sum().nan_to_num(torch.inf, torch.inf))


def logits_of(
    model: PreTrainedModel, prompt: list[int], tokens: list[int], switch: int = PROBED_POSITIONS
) -> Iterator[torch.Tensor]:
    """The logits that lead to each token after the prompt. In chunks, or the scores would outgrow the GPU.

    A model that changes its RoPE at position `switch` does so for all that it is given at once. So the positions from
    there on get a run of their own, whose first chunk reaches that far.
    """
    ids, wanted, end = torch.tensor([tokens[:-1]], device=model.device), len(prompt) - 1, len(tokens) - 1
    for first, stop, head in (wanted, min(switch, end), 0), (max(wanted, switch), end, switch + 1):
        cache = DynamicCache(config=model.config)
        edges = {0, *range(head, first, CHUNK), *range(max(head, first), stop, CHUNK), stop} if first < stop else ()
        for start, until in pairwise(sorted(edges)):
            logits = model(input_ids=ids[:, start:until], use_cache=True, **{name_in_forward(model): cache}).logits[0]
            if until > first:
                yield logits[max(0, first - start) :].float()
