"""The `generate()` adapter. transformers prepares the arguments, and its decoding loop becomes one launch."""

import copy
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from transformers import EosTokenCriteria, GenerationConfig, MaxLengthCriteria, PreTrainedModel

from megac.errors import InputError, MegacError
from megac.ir.schedule import Schedule
from megac.runtime.executor import Decoded, Executor, Request

# Settings that would change the result without adding a logits processor or a stopping criterion.
_OFF = (
    *("do_sample", "return_dict_in_generate", "output_scores", "output_logits", "output_attentions"),
    *("output_hidden_states", "token_healing", "cache_implementation", "cache_config", "prefill_chunk_size"),
    *("compile_config", "stop_strings"),
)


@dataclass(frozen=True)
class Engine:
    schedule: Schedule
    executor: Executor

    def __deepcopy__(self, memo: dict) -> "Engine":
        return self  # it holds no weights, and takes one call at a time


def _unsupported(what: str, advice: str = "Leave it out, or use the original model for this call.") -> InputError:
    return InputError(f"megac's generate() decodes one sequence greedily, and does not support {what}. {advice}")


class _Compiled:
    """Comes before the model's own class, in a subclass of the same name."""

    _megac: Engine

    def generate(
        self: Any, inputs: torch.Tensor | None = None, generation_config: GenerationConfig | None = None, **kwargs: Any
    ) -> torch.Tensor:
        if inputs is not None and kwargs.get("input_ids") is not None:
            raise InputError("The prompt is given twice, as `inputs` and as `input_ids`.")
        named, mask = kwargs.pop("input_ids", None), kwargs.pop("attention_mask", None)
        prompt = named if inputs is None else inputs
        try:
            _check_settings(*self._prepare_generation_config(generation_config, **kwargs))
            _check_prompt(prompt, mask)
            assert prompt is not None
            masks = {} if mask is None else {"attention_mask": mask.to(self.device)}
            result = super().generate(prompt.to(self.device, torch.long), generation_config, **masks, **kwargs)  # type: ignore[misc]
        except MegacError:
            raise
        except ValueError as error:  # transformers' own checks of the settings
            raise InputError(str(error)) from error
        return result.to(prompt.device)

    def _sample(
        self: Any,
        input_ids: torch.Tensor,
        logits_processor: list,
        stopping_criteria: list,
        generation_config: GenerationConfig,
        attention_mask: torch.Tensor | None = None,
        **_: Any,
    ) -> torch.Tensor:
        others = [c for c in stopping_criteria if type(c) not in (MaxLengthCriteria, EosTokenCriteria)]
        for extra in [*logits_processor, *others][:1]:
            advice = "Switch off the setting that asks for it; the model's generation_config may hold it."
            raise _unsupported(type(extra).__name__, advice)
        if attention_mask is not None and not all(attention_mask[0].tolist()):
            raise _unsupported("padding", "Remove the pad tokens, or pass an attention_mask of ones to attend to them.")
        stops = [
            token for c in stopping_criteria if isinstance(c, EosTokenCriteria) for token in c.eos_token_id.tolist()
        ]
        decoded = decode(self, Request(input_ids[0].tolist(), generation_config.max_length, tuple(stops)))
        return torch.tensor([decoded.tokens], dtype=torch.long, device=input_ids.device)


def _check_settings(config: GenerationConfig, others: dict[str, Any]) -> None:
    for name in (name for name, given in others.items() if given is not None and given is not False):
        raise _unsupported(f"the argument `{name}`")
    for name in (name for name in _OFF if getattr(config, name, None)):
        raise _unsupported(f"`{name}`", f"Pass {name}={False if getattr(config, name) is True else None}.")
    if (mode := config.get_generation_mode()) != "greedy_search":
        raise _unsupported(mode.value.replace("_", " "))


def _check_prompt(prompt: object, mask: object) -> None:
    if prompt is None or (isinstance(prompt, torch.Tensor) and not prompt.numel()):
        raise InputError("The prompt is empty. Give at least one token.")
    if not isinstance(prompt, torch.Tensor) or prompt.dim() != 2 or prompt.dtype not in (torch.int64, torch.int32):
        raise InputError('input_ids must be an integer tensor of shape [1, length]. Tokenize with return_tensors="pt".')
    if len(prompt) > 1:
        raise _unsupported(f"a batch of {len(prompt)}", "Generate the sequences one at a time.")
    if mask is not None and (not isinstance(mask, torch.Tensor) or mask.shape != prompt.shape):
        raise InputError("attention_mask must be a tensor of the shape of input_ids.")


@cache
def _compiled_class(original: type) -> type:
    if issubclass(original, _Compiled):
        return original
    return type(original.__name__, (_Compiled, original), {"__module__": original.__module__})


def compiled_model(model: PreTrainedModel, engine: Engine) -> PreTrainedModel:
    """A second model object over the same submodules, and so the same weights."""
    kind: Any = type(model)
    compiled: Any = object.__new__(_compiled_class(kind))
    vars(compiled).update({name: copy.copy(v) if isinstance(v, dict | set) else v for name, v in vars(model).items()})
    vars(compiled).pop("generate", None)  # a checkpoint's custom generate() would bypass the kernel
    compiled.generation_config = copy.deepcopy(model.generation_config)
    compiled._megac = engine
    return compiled


def uncompiled_model(model: PreTrainedModel) -> PreTrainedModel:
    """The same weights under transformers' own generate()."""
    original: Any = object.__new__(next(kind for kind in type(model).__mro__ if not issubclass(kind, _Compiled)))
    vars(original).update({name: value for name, value in vars(model).items() if name != "_megac"})
    return original


def schedule_of(model: PreTrainedModel) -> Schedule:
    return model._megac.schedule


def decode(model: PreTrainedModel, request: Request) -> Decoded:
    return model._megac.executor.decode(dict(model.named_parameters(remove_duplicate=False)), request)
