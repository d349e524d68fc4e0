"""Run a model's own forward on fake tensors, and record the aten ops."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx
from transformers import PreTrainedConfig, PreTrainedModel

from megac.errors import MegacError, UnsupportedModelError
from megac.ir.graph import GIVEN_EMBEDDINGS
from megac.models.live.adapters import make_scales_parameters
from megac.models.live.patches import remove_untraceable, traced_code
from megac.models.live.state import attributes
from megac.models.live.twin import twin, widened
from megac.models.live.values import LIBRARIES, Values, home
from megac.models.trace import hooks, stand_ins
from megac.models.trace.branches import Branches
from megac.models.trace.functional import make_functional
from megac.models.trace.rules import op_name

_TRACING = threading.Lock()  # torch's tracer keeps global state


@dataclass(frozen=True)
class Capture:
    """A functional graph. Each node has its module's path in `meta["module"]`."""

    module: fx.GraphModule
    token: fx.Node
    position: fx.Node
    parameters: dict[fx.Node, str]
    buffers: dict[fx.Node, torch.Tensor]
    saved: set[fx.Node]  # those of the buffers that a checkpoint holds
    positions: int  # at which the model takes the branches that were traced
    attending: list[object]  # for each call of attention, the `layer_idx` of its module
    recurring: list[object]  # the same for each convolution and recurrence
    stateful: str | None  # a user's module that changed itself, or what its forward reads, while it ran


class _ModulePaths:
    """Notes which module is running as the tracer adds nodes."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.stack = [type(model).__name__]
        self.changes: dict[int, str] = {}
        for path, module in model.named_modules():
            if path:
                module.register_forward_pre_hook(partial(self._note, path), prepend=True)
                module.register_forward_hook(partial(self._note, None))

    def _note(self, entered: str | None, *_: Any) -> None:
        self.stack = [*self.stack, entered] if entered else self.stack[:-1]
        mode: Any = get_proxy_mode()
        self.changes[len(mode.tracer.graph.nodes)] = self.stack[-1]

    def label(self, graph: fx.Graph) -> None:
        path = self.stack[0]
        for place, node in enumerate(graph.nodes):
            path = node.meta["module"] = self.changes.get(place, path)


@contextmanager
def _quiet() -> Iterator[None]:
    """torch logs a traceback for an op that fails on fake tensors, and then raises too."""
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    before, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = before


def _users_state(shell: torch.nn.Module) -> dict[str, object]:
    values, found = Values(), dict[str, object]()
    for path, module in shell.named_modules():
        code = [type(module).forward, *traced_code(module, not path)]
        if not all(home(function).startswith(LIBRARIES) for function in code):
            found[path or type(shell).__name__] = values(code), attributes(module, values)
    return found


def capture(
    model: PreTrainedModel,
    tokens: int = 1,
    start: int = 0,
    rows: int = 1,
    exported: tuple[int, ...] = (),
    embedded: bool = False,
) -> Capture:
    """Trace an fp32 twin of the model, so that the graph is the reference's and holds no rounding.

    A branch on the position goes the way that it does at `start`. If `embedded`, the model gets `inputs_embeds`.
    """
    hooks.register()
    shell = twin(model, lambda p: widened(p.to("meta")), lambda b: widened(b).cpu())
    for config in (vars(module).get("config") for module in shell.modules()):  # a copied layer has one of its own
        if isinstance(config, PreTrainedConfig):
            config._attn_implementation = config._experts_implementation = hooks.IMPLEMENTATION
    remove_untraceable(shell)
    make_scales_parameters(shell)
    if exported:
        hooks.export_hidden_states(shell, exported)
    stand_ins.install(shell)
    paths, before = _ModulePaths(shell), _users_state(shell)
    parameters = dict(shell.named_parameters(remove_duplicate=False))
    buffers = dict(shell.named_buffers(remove_duplicate=False))
    state = parameters | buffers
    branches = Branches([buffers.get(name) for name in state], tokens, start)

    def step(token: torch.Tensor, position: torch.Tensor, tensors: list[torch.Tensor]) -> torch.Tensor:
        inputs = {"input_ids": token, "position_ids": position, "attention_mask": torch.ones_like(token)}
        if embedded:
            width = shell.get_input_embeddings().weight.shape[1]
            inputs["inputs_embeds"] = hooks.states(inputs.pop("input_ids"), GIVEN_EMBEDDINGS, width)
        given = dict(zip(state, tensors, strict=True))
        options = {"use_cache": False, "return_dict": True}
        with branches:
            return torch.func.functional_call(shell, given, (), inputs | options, tie_weights=False).logits

    with _TRACING, _quiet(), torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
        with FakeTensorMode(allow_non_fake_inputs=True):
            fakes = [torch.empty(t.shape, dtype=t.dtype, device="cpu") for t in state.values()]
            token, position = (torch.empty(rows, tokens, dtype=torch.long, device="cpu") for _ in range(2))
        try:
            module = make_fx(step, tracing_mode="fake", _allow_non_fake_inputs=True)(token, position, fakes)
        except MegacError:
            raise
        except Exception as error:
            cause = (str(error).strip().splitlines() or [""])[0]
            raise UnsupportedModelError(
                f"{paths.stack[-1]} cannot be traced ({type(error).__name__}: {cause:.200}). "
                "It may branch on a tensor's value. Run this model with transformers instead."
            ) from error
    paths.label(module.graph)
    positions = branches.positions() if tokens == rows == 1 else 0
    make_functional(module.graph)
    token_node, position_node, *rest = module.graph.find_nodes(op="placeholder")
    names, modules = dict(zip(rest, state, strict=True)), dict(shell.named_modules())
    saved = {
        f"{path}.{name}".removeprefix(".")
        for path, own in shell.named_modules(remove_duplicate=False)
        for name in own._buffers.keys() - own._non_persistent_buffers_set
    }

    def layers(*ops: str) -> list[object]:
        calls = (node for node in module.graph.nodes if getattr(node.target, "namespace", None) == "megac")
        return [getattr(modules.get(node.meta["module"]), "layer_idx", None) for node in calls if op_name(node) in ops]

    return Capture(
        module,
        token_node,
        position_node,
        {node: name for node, name in names.items() if name in parameters},
        {node: buffers[name] for node, name in names.items() if name in buffers},
        {node for node, name in names.items() if name in saved},
        positions,
        layers("attention"),
        layers("conv", "delta"),
        next((path for path, state in _users_state(shell).items() if state != before.get(path)), None),
    )
