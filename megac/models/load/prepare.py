"""A model as it is to be compiled: on its device, in its dtype, and quantised as asked or as its checkpoint is."""

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from megac.errors import InputError
from megac.models import load
from megac.models.live.twin import twin
from megac.models.load.configs import read_config, read_generation_config
from megac.models.load.failures import loading
from megac.models.load.forecast import forecast_shell
from megac.models.load.matrix import Files
from megac.models.load.methods import method_of
from megac.models.load.prequantised import prequantised_model
from megac.models.load.quantised import quantised_model
from megac.models.load.shards import read_tensors
from megac.models.trace import Traced, trace
from megac.quantise.coded import Coded

_CPU = torch.device("cpu")


class Checkpoint:
    """What its config alone tells. Whatever cannot be compiled is refused here, before any weight is fetched."""

    def __init__(
        self, name: load.Name, dtype: torch.dtype | None, quantize: str | None, implied: str | None = None
    ) -> None:
        """`implied` names codes in a given schedule. It stands for `quantize` unless the checkpoint has those."""
        self.name, self.dtype = load.source_of(name), dtype
        self.base, self.adapter = load.find(name)
        self.config: PreTrainedConfig = read_config(self.base)
        self.generation_config = read_generation_config(self.base)
        self.settings = getattr(self.config, "quantization_config", None)
        self.plain = self.stored = load.load_shell(self.config, dtype)  # `stored` is the shell as the files hold it.
        if self.adapter and not self.settings:
            self.adapter.add_to(self.plain)
        self.traced: Traced = trace(self.plain)
        self.graph = self.stored_graph = self.traced.graph  # The second has the names that `stored` has.
        if self.settings:
            with loading(self.base, "config"):
                self.stored = forecast_shell(self.plain, self.graph, method_of(self.settings, str(self.base)))
            if self.adapter:
                self.adapter.add_to(self.stored)
            self.traced = trace(self.stored)
            # A graph does not show how a quantised matrix would be read plain, and the files may have it plain after
            # all. So the unquantised model's graph serves, unless an adapter has renamed the matrices.
            self.stored_graph = self.traced.graph if self.adapter else self.graph
        own = {parameter.format.codes for parameter in self.stored.parameters() if isinstance(parameter, Coded)}
        self.quantize = quantize or (None if implied in own else implied)
        self.shell = self.stored
        if self.quantize:
            self.shell = quantised_model(self.stored, self.stored_graph, self.quantize, None, _CPU)
            self.traced = trace(self.shell)

    def load(self, device: torch.device, as_stored: bool = False) -> PreTrainedModel:
        """Matrices that are to be quantised stay on the CPU until then, mapped from their files.

        With `as_stored`, none is quantised or rearranged.
        """
        if self.settings:
            with loading(self.base, "weights"):
                model = self._prequantised(device)
        else:
            model = load.load_weights(self.base, self.config, self.dtype)
        model.generation_config = self.generation_config
        if self.adapter:
            self.adapter.load_into(model)
        if as_stored:
            return model
        if self.quantize:
            return quantised_model(model, self.stored_graph, self.quantize, None, device)
        return load.with_experts_by_rows(model if self.settings else placed(model, device, None, None))

    def _prequantised(self, device: torch.device) -> PreTrainedModel:
        """Where no dtype is stated, as in gpt-oss's config, the tensors have the last word."""
        files, shell = Files(read_tensors(self.base, self.config), self.base, device), self.plain
        stated = self.dtype or self.config.dtype or self.config.get_text_config().dtype
        if not stated and (found := files.plain_dtype()) != shell.dtype:
            shell = load.load_shell(self.config, found)
        rest = _CPU if self.quantize and not self.adapter else device
        return prequantised_model(shell, self.graph, method_of(self.settings, str(self.base)), files, rest)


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
