"""A model that is spread over ranks: what one rank keeps of it."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import PreTrainedModel

from megac.errors import InputError
from megac.ir import serial
from megac.ir.graph import Graph, Parameter
from megac.ir.schedule import Schedule
from megac.models.live.absent import Absent
from megac.models.live.adapters import named_scales
from megac.models.live.twin import twin
from megac.models.load.quantised import quantised_model
from megac.models.trace import Traced, trace
from megac.quantise import rounding
from megac.quantise.coded import Coded, tensors_of
from megac.quantise.lossless import lossless
from megac.runtime.ranks import Ranks
from megac.runtime.shares import share_of
from megac.runtime.weights import copy_weights
from megac.schedule.shard import shard

_CPU = torch.device("cpu")
_SAMPLED = 64  # numbers of each weight


@dataclass(frozen=True)
class _Held:
    """Takes the place of a trace's derived weights: all of a rank's weights were made from the model's, once."""

    constants: dict[str, torch.Tensor]

    def parameters(self) -> list[str]:
        return []

    def compute(self, weights: Mapping[str, torch.Tensor], device: torch.device) -> dict[str, torch.Tensor]:
        return self.constants


def shell_of(whole: PreTrainedModel, dtype: torch.dtype | None, quantize: str | None) -> PreTrainedModel:
    """The model without its weights, in the dtype and the formats that it is to run in."""
    if any(parameter.is_meta for parameter in whole.parameters()):
        raise InputError(
            "The model has weights on the meta device, or offloaded. Load them all, on the CPU if need be."
        )
    shell = twin(whole, lambda parameter: parameter.to("meta", dtype), lambda buffer: buffer)
    return quantised_model(shell, trace(shell).graph, quantize, None, _CPU) if quantize else shell


def for_rank(
    whole: PreTrainedModel, shell: PreTrainedModel, traced: Traced, ranks: Ranks, device: torch.device
) -> Traced:
    """`traced` is the shell's. One weight at a time is made whole, so the device needs little room beyond its share."""
    graph, shares = shard(traced.graph, ranks.count)
    given = dict(whole.named_parameters(remove_duplicate=False)) | named_scales(whole)
    forms = dict(shell.named_parameters(remove_duplicate=False)) | named_scales(shell)
    sources = {name: given[name].detach().to(forms[name].dtype) for name in traced.derived.parameters()}
    derived = traced.derived.compute(sources, whole.device)

    def whole_weight(name: str, is_shared: bool) -> torch.Tensor:
        source = traced.graph.copies[name].tensor if name in traced.graph.copies else name
        tensor, form = derived.get(source, given.get(source)), forms.get(source)
        assert tensor is not None
        if isinstance(form, Coded):
            return _coded(name, tensor, form, device, is_shared)
        tensor = tensor.detach().to((tensor if form is None else form).dtype)
        return tensor if source == name else copy_weights(_only(traced.graph, name), {source: tensor})[name]

    held = {}
    for name in [*graph.parameters, *traced.tables.lookups.values()]:
        if share := shares.get(name):
            held[name] = share_of(
                whole_weight(share.parameter, True), share, graph.parameters[name], ranks.rank, device
            )
        else:
            held[name] = whole_weight(name, False).to(device, copy=True).contiguous()
    made: Any = _Held(held)
    return replace(traced, graph=graph, derived=made, sources=dict[str, Parameter]())


def _only(graph: Graph, copy: str) -> Graph:
    return replace(graph, copies={copy: graph.copies[copy]})


def _coded(name: str, tensor: torch.Tensor, form: Coded, device: torch.device, is_shared: bool) -> torch.Tensor:
    """In its stored form. Rounding takes the whole matrix, so that the codes are those of one device."""
    if isinstance(tensor, Coded):
        return tensor.to(device, form.dtype).stored()  # type: ignore[attr-defined]
    if not form.format.lossless:
        return rounding.quantised(name, tensor, form.format, form.use, form.dtype, device).stored()
    if is_shared and form.stored_shape == (plain := tensor.mT if form.use.transposed else tensor).shape:
        return plain
    return lossless(tensor, form.use, device).stored()


def check_alike(whole: PreTrainedModel, schedule: Schedule, ranks: Ranks) -> None:
    """A few bytes of each weight tell two checkpoints apart, or two random initialisations."""
    firsts = (part.detach()[(0,) * (part.dim() - 1)] for p in whole.parameters() for part in tensors_of(p)[:1])
    samples = [bytes(first.reshape(-1)[:_SAMPLED].cpu().contiguous().view(torch.uint8).numpy()) for first in firsts]
    own = zlib.crc32(b"".join(samples)), zlib.crc32(serial.dumps(schedule).encode())
    for what, found in zip(("weights", "schedules"), zip(*ranks.meet("the model", own), strict=True), strict=True):
        if len(set(found)) > 1:
            raise InputError(f"The ranks have different {what}. All must compile one model, with the same options.")


def without_weights(shell: PreTrainedModel, device: torch.device) -> PreTrainedModel:
    return twin(shell, lambda parameter: Absent(parameter, device), lambda buffer: buffer.to(device))


def lender(whole: PreTrainedModel, shell: PreTrainedModel, device: torch.device) -> PreTrainedModel:
    """The same, but for the embedding and the head, which a trained drafter borrows. Each rank has a whole drafter."""
    model = without_weights(shell, device)
    moved: dict[int, torch.nn.Parameter] = {}
    embeddings = whole.get_input_embeddings(), model.get_input_embeddings()
    heads = whole.get_output_embeddings(), model.get_output_embeddings()
    for source, own in embeddings, heads:
        for name, parameter in source.named_parameters():
            if id(parameter) not in moved:
                moved[id(parameter)] = torch.nn.Parameter(parameter.detach().to(device, shell.dtype), False)
            path, _, attribute = name.rpartition(".")
            setattr(own.get_submodule(path), attribute, moved[id(parameter)])
    return model
