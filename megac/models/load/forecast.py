"""What a quantised checkpoint's settings say of its matrices, before any weight is fetched."""

import torch
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from megac.errors import UnsupportedModelError
from megac.ir.graph import Graph
from megac.models.load.layout import Layout
from megac.models.load.methods.base import Method, Module, Scheme
from megac.models.load.quantised import head_of, routers, uses, with_parameters
from megac.quantise.coded import Coded, Use


def forecast_shell(shell: PreTrainedModel, graph: Graph, method: Method) -> PreTrainedModel:
    """The model that the settings describe, without weights. `graph` is the unquantised shell's."""
    ways, schemes = uses(graph), forecast(shell, graph, method)

    def make(name: str, like: torch.Tensor) -> torch.Tensor:
        if name not in schemes:
            return like
        return Coded.empty(schemes[name].format, ways[name], tuple(like.shape), like.dtype, like.device)

    return with_parameters(shell, make, schemes, torch.device("cpu"))


def codable(graph: Graph, method: Method) -> dict[str, Use]:
    """The parameters that keep their codes if they are quantised. A router does only if the settings target it."""
    plain = set() if method.binding else routers(graph)
    return {name: use for name, use in uses(graph).items() if name not in plain}


def forecast(shell: PreTrainedModel, graph: Graph, method: Method) -> dict[str, Scheme]:
    """The settings may name a module as the model does, or as transformers saves it. One expert stands for all."""
    ways, head, schemes = codable(graph, method), head_of(graph), dict[str, Scheme]()
    samples = {key: shell.get_parameter(key).detach()[: 1 if use.stack else None] for key, use in ways.items()}
    saved = Layout(shell, revert_weight_conversion(shell, samples), method.name)
    for name in ways:
        keys = saved.keys(name, 1)[0] if saved.holds(name) else [name]
        modules = [module_of(saved, name, key, name == head) for key in keys]
        if all(map(method.expects, modules)) and (scheme := one_scheme(method, modules, keys)):
            schemes[name] = scheme
    return schemes


def module_of(layout: Layout, name: str, key: str, head: bool = False) -> Module:
    """The one that holds `key`, which is all or some of the parameter `name`."""
    module, apart = layout.model.get_submodule(name.rpartition(".")[0]), layout.holds(name) and name not in layout.whole
    kind = "Linear" if apart or isinstance(module, torch.nn.Linear) else type(module).__name__
    paths = sorted({each.rpartition(".")[0] for each in (key, layout.renamed(key))})
    return Module(tuple(paths), kind, head, layout.wanted[name].dim() == 3)


def one_scheme(method: Method, modules: list[Module], keys: list[str]) -> Scheme | None:
    scheme, *others = set(map(method.scheme, modules))
    if others:
        raise fused_differently(method, keys)
    return scheme


def fused_differently(method: Method, keys: list[str]) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"{method.name} quantises {' and '.join(keys)} differently, and megac fuses them. Quantise both alike."
    )
