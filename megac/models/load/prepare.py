"""A model as it is to be compiled: on its device, in its dtype, and quantised as asked or as its checkpoint is."""

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from megac.errors import InputError
from megac.models import load
from megac.models.live.twin import twin
from megac.models.load.compressed import compressed_model, compressed_shell
from megac.models.load.configs import read_config, read_generation_config
from megac.models.load.failures import loading
from megac.models.load.quantised import quantised_model
from megac.models.trace import Traced, trace

_CPU = torch.device("cpu")


class Checkpoint:
    """What its config alone tells. Whatever cannot be compiled is refused here, before any weight is fetched."""

    def __init__(
        self, name: load.Name, dtype: torch.dtype | None, quantize: str | None, implied: str | None = None
    ) -> None:
        """`implied` stands for `quantize` unless the checkpoint is quantised."""
        self.name, self.dtype = load.source_of(name), dtype
        self.base, self.adapter = load.find(name)
        self.config: PreTrainedConfig = read_config(self.base)
        self.generation_config = read_generation_config(self.base)
        self.settings = getattr(self.config, "quantization_config", None)
        if self.settings and quantize:
            raise InputError(f"{name} is quantised already. Leave `quantize` out, or start from the original.")
        self.quantize = None if self.settings else quantize or implied
        self.plain = self.shell = load.load_shell(self.config, dtype)
        if self.adapter and not self.settings:
            self.adapter.add_to(self.plain)
        self.traced: Traced = trace(self.plain)
        self.graph = self.traced.graph  # of the unquantised model
        if self.quantize:
            self.shell = quantised_model(self.plain, self.graph, self.quantize, None, _CPU)
        elif self.settings:
            with loading(self.base, "config"):
                self.shell = compressed_shell(self.plain, self.graph, self.settings)
            if self.adapter:
                self.adapter.add_to(self.shell)
        if self.shell is not self.plain:
            self.traced = trace(self.shell)

    def load(self, device: torch.device) -> PreTrainedModel:
        if self.settings:
            with loading(self.base, "weights"):
                model = compressed_model(self.plain, self.graph, self.settings, self.base, device)
        else:
            model = load.load_weights(self.base, self.config, self.dtype)  # mapped from its files, on the CPU
        model.generation_config = self.generation_config
        if self.adapter:
            self.adapter.load_into(model)
        if self.quantize:
            return quantised_model(model, self.graph, self.quantize, None, device)
        return model if self.settings else load.with_experts_by_rows(placed(model, device, None, None))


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
