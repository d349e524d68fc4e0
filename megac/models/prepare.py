"""A model as it is to be compiled: on its device, in its dtype, and quantised as asked or as its checkpoint is."""

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from megac.errors import InputError
from megac.models import load
from megac.models.compressed import compressed_model
from megac.models.quantised import quantised_model
from megac.models.trace import Traced, trace
from megac.models.twin import twin

_CPU = torch.device("cpu")


class Checkpoint:
    """What its config alone tells. Whatever cannot be compiled is refused here, before any weight is fetched."""

    def __init__(
        self, name: load.Name, dtype: torch.dtype | None, quantize: str | None, implied: str | None = None
    ) -> None:
        """`implied` stands for `quantize` unless the checkpoint is quantised."""
        self.name, self.dtype = load.source_of(name), dtype
        self.config: PreTrainedConfig = load.load_config(name)
        self.settings = getattr(self.config, "quantization_config", None)
        if self.settings and quantize:
            raise InputError(f"{name} is quantised already. Leave `quantize` out, or start from the original.")
        self.quantize = None if self.settings else quantize or implied
        self.plain = self.shell = load.load_shell(self.config, dtype)
        self.traced: Traced = trace(self.plain)
        self.graph = self.traced.graph  # of the unquantised model
        if self.settings or self.quantize:
            self.shell = self._convert(self.plain, None, _CPU)
            self.traced = trace(self.shell)

    def _convert(self, model: PreTrainedModel, name: load.Source | None, device: torch.device) -> PreTrainedModel:
        if self.quantize:
            return quantised_model(model, self.graph, self.quantize, None, device)
        return compressed_model(model, self.graph, self.settings or {}, name, device)

    def load(self, device: torch.device) -> PreTrainedModel:
        if self.settings:
            with load.loading(self.name, "weights"):
                return self._convert(self.plain, self.name, device)
        model = load.load_pretrained(self.name, self.dtype)  # mapped from its files, on the CPU
        return self._convert(model, None, device) if self.quantize else placed(model, device, None, None)


def placed(
    model: PreTrainedModel, device: torch.device, dtype: torch.dtype | None, quantize: str | None
) -> PreTrainedModel:
    """The model itself where it is already as asked; else a copy."""
    parameters = list(model.parameters())
    if any(parameter.is_meta for parameter in parameters):
        raise InputError("The model has weights on the meta device, or offloaded. Load them all onto one device.")
    if quantize:
        return quantised_model(model, trace(model).graph, quantize, dtype, device)
    if all(parameter.device == device and dtype in (None, parameter.dtype) for parameter in parameters):
        return model
    return twin(model, lambda parameter: parameter.to(device, dtype), lambda buffer: buffer.to(device))
