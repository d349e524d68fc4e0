"""Read transformers' processors and criteria into what the kernel can do by itself."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
import transformers as hf

from megac.engine.engine import MOST_ROWS
from megac.engine.sequence import Rules
from megac.generation.call import Call
from megac.generation.prompt import Prompt
from megac.runtime.request import Sampling

_WARPERS = (hf.TemperatureLogitsWarper, hf.TopKLogitsWarper, hf.TopPLogitsWarper, hf.MinPLogitsWarper)
_BIASES = (hf.SequenceBiasLogitsProcessor, hf.NoBadWordsLogitsProcessor)
_ORDER = (
    hf.SequenceBiasLogitsProcessor,
    hf.RepetitionPenaltyLogitsProcessor,
    hf.NoBadWordsLogitsProcessor,  # its bias is minus infinity, so it may as well come before the penalty
    hf.MinLengthLogitsProcessor,
    hf.MinNewTokensLengthLogitsProcessor,
    hf.SuppressTokensLogitsProcessor,
    hf.SuppressTokensAtBeginLogitsProcessor,
    *_WARPERS,
    hf.LogitNormalization,  # which changes no choice
)


@dataclass(frozen=True)
class Settings:
    rules: Rules  # of every sequence, but for its seed and what it has seen
    watched: list[Any]  # the criteria that the host tests while the kernel runs on
    penalised: torch.Tensor | None  # bool, as `input_ids` is shaped: which of them the penalty covers; None for all


def kernel_settings(call: Call, prompt: Prompt, exact: bool, vocabulary: int) -> Settings | str:
    """Or why the call needs transformers' own objects at each token. A subclass may differ, so types must be exact."""
    if output := next(filter(call.wants, ("output_scores", "output_logits")), None):
        return output
    if exact and call.config.do_sample:
        return 'sampling with precision="exact"'
    if prompt.embeddings is not None and any(hasattr(processor, "penalty") for processor in call.processors):
        return "a repetition penalty after inputs_embeds"  # the kernel would count the last of them as a token
    kinds = [type(processor) for processor in call.processors]
    for other in (processor for processor in call.processors if type(processor) not in _ORDER):
        return f"the logits processor {getattr(other, '__name__', type(other).__name__)}"
    if kinds != [kind for kind in _ORDER if kind in kinds]:
        return "logits processors that repeat, or come in another order than transformers' own"
    watched = call.other_criteria
    if len(call.input_ids) > MOST_ROWS and (watched or call.streamer is not None):  # these need all rows at each step
        return f"a streamer or stopping criterion on more than {MOST_ROWS} sequences"

    sampling, length = Sampling(temperature=float(bool(call.config.do_sample))), call.input_ids.shape[1]
    bans, penalised = set(), None
    for p in call.processors:
        unusual = getattr(p, "filter_value", -math.inf) != -math.inf or getattr(p, "min_tokens_to_keep", 1) != 1
        if (ignored := getattr(p, "prompt_ignore_length", None)) is not None:  # a number, or one for each row
            penalised = torch.arange(length, device="cpu") >= torch.as_tensor(ignored).cpu().view(-1, 1)
            # The kernel marks each token that it is fed, so it can leave out padding alone.
            unusual |= len(penalised) not in (1, len(prompt.rows)) or bool(
                (prompt.mask[:, -length:] & ~penalised).any()
            )
        if unusual or (isinstance(p, _WARPERS) and not call.config.do_sample):
            return f"the settings of {type(p).__name__}"
        if hasattr(p, "eos_token_id"):
            least = p.min_length if hasattr(p, "min_length") else p.prompt_length_to_skip + p.min_new_tokens
            sampling = replace(sampling, banned_steps=max(sampling.banned_steps, least - length))
            bans.add(tuple(token for token in p.eos_token_id.flatten().tolist() if 0 <= token < vocabulary))
        names = "penalty", "temperature", "top_k", "top_p", "min_p"
        sampling = replace(sampling, **{name: getattr(p, name) for name in names if hasattr(p, name)})
    if len(bans) > 1:
        return "minimum lengths with different EOS tokens"
    if isinstance(marks := _marks(call, vocabulary), str):
        return marks
    sampling = replace(sampling, top_k=sampling.top_k * (sampling.top_k < vocabulary))
    needed = None if sampling == Sampling() and not any(marks.values()) else sampling
    return Settings(
        Rules(call.new_tokens, call.stops, needed, banned=max(bans, default=()), **marks), watched, penalised
    )


def _marks(call: Call, vocabulary: int) -> dict[str, Any] | str:
    """The fields of `Rules` for the processors that name single tokens."""

    def listed(tokens: torch.Tensor) -> tuple[int, ...]:
        return tuple(int(token) for token in tokens.flatten().tolist() if 0 <= token < vocabulary and token % 1 == 0)

    marks: dict[str, Any] = {"bias": {}}
    for p in call.processors:
        if isinstance(p, _BIASES):
            if any(len(tokens) != 1 or tokens[0] >= vocabulary for tokens in p.sequence_bias):
                return f"{type(p).__name__} on more than single tokens of the vocabulary"
            for (token,), bias in p.sequence_bias.items():
                marks["bias"][token] = marks["bias"].get(token, 0.0) + bias
        elif isinstance(p, hf.SuppressTokensLogitsProcessor):
            marks["suppressed"] = listed(p.suppress_tokens)
        elif isinstance(p, hf.SuppressTokensAtBeginLogitsProcessor):
            if p.begin_index != call.input_ids.shape[1]:
                return f"the settings of {type(p).__name__}"
            marks["not_first"] = listed(p.begin_suppress_tokens)
    return marks
