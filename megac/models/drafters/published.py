"""What the published drafters share: checks against the target, and their tensors."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from math import inf
from typing import Any

import torch
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from megac.errors import InputError, UnsupportedModelError
from megac.ir.speculation import MOST_DRAFTS, Method
from megac.models.load.configs import check_sizes
from megac.models.load.failures import LOADING, loading

Tensors = Mapping[str, torch.Tensor]

_KINDS = {
    bool: "true or false",
    int: "an integer",
    float: "a finite number",
    list: "a list of integers",
    dict: "an object",
}
_MOST_WINDOW = (1 << 31) - 1


@dataclass(frozen=True)
class Built:
    """A drafter on the target's device, in the target's dtype."""

    follow: PreTrainedModel
    draft: PreTrainedModel
    token_map: torch.Tensor | None = None
    mask_token: int = 0
    block_rows: int = MOST_DRAFTS + 1


class Published(ABC):
    """A drafter's config, read against the target's. Whatever does not fit is refused before any weight is fetched."""

    method: Method
    config: PreTrainedConfig  # of its layers
    reads: list[int]  # the target's hidden states, as transformers numbers them, in the drafter's order

    def __init__(self, name: str, data: dict[str, Any], target: PreTrainedConfig) -> None:
        self.name, self.data, self.target = name, data, target.get_text_config(decoder=True)
        if data.get("quantization_config"):
            raise UnsupportedModelError(f"The drafter {name} is quantised. Give the unquantised original.")
        with loading(name, "config"), torch.device("meta"):
            self.read_config()
            LlamaRotaryEmbedding(self.config)  # raises for a RoPE that transformers does not know
            self.shapes = {name: list(tensor.shape) for name, tensor in self.modules().state_dict().items()}

    @abstractmethod
    def read_config(self) -> None: ...

    @abstractmethod
    def modules(self) -> torch.nn.Module:
        """Its layers, with a tensor for each of `shapes`."""

    @abstractmethod
    def build(self, tensors: Tensors | None, target: PreTrainedModel) -> Built:
        """From what `checked` gave. With no tensors, its weights are random."""

    @property
    def exported(self) -> tuple[int, ...]:
        return tuple(sorted(set(self.reads)))

    def misfit(self, cause: str) -> InputError:
        return InputError(
            f"The drafter {self.name} does not fit this model: {cause}. Take one that was trained for it."
        )

    def typed(self, data: dict[str, Any], key: str, kind: type, default: Any = None) -> Any:
        """A wrong setting would only lower the acceptance, unnoticed: "false" counts as true."""
        if (value := data.get(key)) is None:
            return default
        fits = (type(value) in (int, float) and abs(value) < inf) if kind is float else type(value) is kind
        if not fits or (kind is list and any(type(number) is not int for number in value)):
            raise InputError(f"{self.name} has {key}={value!r:.60} in its config. Make it {_KINDS[kind]}.")
        return value

    def layer_config(self, data: dict[str, Any], kind: str) -> PreTrainedConfig:
        if kind not in ("llama", "qwen3"):
            raise UnsupportedModelError(
                f"{self.name} has {kind!r:.40} layers, and megac takes those of llama and qwen3."
            )
        check_sizes(data, self.name)
        for key in ("num_attention_heads", "num_key_value_heads", "head_dim"):
            if (size := self.typed(data, key, int, 1)) < 1:
                raise InputError(f"{self.name} has {key}={size} in its config. Make it 1 or more.")
        own = {key: value for key, value in copy.deepcopy(data).items() if key not in ("model_type", "auto_map")}
        config = AutoConfig.for_model(kind, **own | {"attn_implementation": "eager"})
        if config.vocab_size != self.target.vocab_size:
            raise self.misfit(f"it has a vocabulary of {config.vocab_size}, and the model {self.target.vocab_size}")
        for key, where in (("rope_theta", config.rope_parameters), ("rms_norm_eps", vars(config))):
            if self.typed(where, key, float, 0) <= 0:
                raise InputError(f"{self.name} needs {key} above 0 in its config.")
        slides = "sliding_attention" in (getattr(config, "layer_types", None) or ())
        if slides and not 1 <= self.typed(vars(config), "sliding_window", int, 0) <= _MOST_WINDOW:
            raise InputError(
                f"{self.name} has sliding layers, so its config needs use_sliding_window=true and a "
                f"sliding_window from 1 to {_MOST_WINDOW}."
            )
        return config

    def check_reads(self, reads: list[int], width: int) -> list[int]:
        layers = self.target.num_hidden_layers
        if not 1 <= len(reads) <= 64:
            raise InputError(f"{self.name} must list 1 to 64 layers of the target by number, not {reads!r:.60}.")
        if not 0 <= min(reads) <= max(reads) <= layers:
            raise self.misfit(f"it reads the hidden states {reads}, and the model has {layers} layers")
        if width != self.target.hidden_size:
            raise self.misfit(f"it reads hidden states of size {width}, and the model's have {self.target.hidden_size}")
        return reads

    def checked(self, tensors: Tensors) -> Tensors:
        """Under the names that `build` takes. The target need not be loaded yet."""
        return self.matched(tensors, self.shapes)

    def matched(self, tensors: Tensors, shapes: dict[str, list[int]]) -> Tensors:
        """Every tensor must have a place, and every place a tensor. Old files also hold RoPE's frequencies."""
        drafter = f"The drafter {self.name}"
        if missing := shapes.keys() - tensors.keys():
            raise InputError(f"{drafter} lacks the tensor {min(missing)}. Fetch or save it again.")
        if unused := {name for name in tensors.keys() - shapes.keys() if not name.endswith("rotary_emb.inv_freq")}:
            raise UnsupportedModelError(f"{drafter} has {min(unused):.200}, for which its config has no place.")
        for name, shape in shapes.items():
            if (found := list(tensors[name].shape)) != shape:
                raise InputError(
                    f"{drafter} has {name} of {found}, and its config calls for {shape}. "
                    "Check that the config is its own."
                )
            if tensors[name].is_meta:
                raise InputError(f"{drafter} has weights on the meta device, or offloaded. Load them all.")
            if not tensors[name].is_floating_point():
                raise UnsupportedModelError(
                    f"{drafter} has {name} in {tensors[name].dtype}. Give the unquantised original."
                )
        return {name: tensors[name] for name in shapes}

    def dtype_of(self, tensors: Tensors, name: str, target: PreTrainedModel) -> torch.dtype:
        return target.dtype if tensors[name].is_floating_point() else tensors[name].dtype

    def filled(self, tensors: Tensors | None, target: PreTrainedModel) -> Any:
        """Its modules on the target's device and as `dtype_of` says, with these tensors or with seeded random ones."""
        device = target.device
        with LOADING, torch.random.fork_rng([device] if device.type == "cuda" else []):
            generator = (
                torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
            )
            generator.manual_seed(0)
            with device if tensors is None else torch.device("meta"):
                modules = self.modules().requires_grad_(False)
        tensors = tensors or modules.state_dict()
        placed = {
            name: tensors[name].detach().to(device, self.dtype_of(tensors, name, target)).contiguous()
            for name in self.shapes
        }
        modules.load_state_dict(placed, assign=True)
        return modules


def window_of(config: PreTrainedConfig, layer: int) -> int:
    kinds = getattr(config, "layer_types", None)
    return (config.sliding_window or 0) if kinds and kinds[layer] == "sliding_attention" else 0
