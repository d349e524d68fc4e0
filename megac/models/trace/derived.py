"""The parts of a trace that depend on the parameters alone and are too large to repeat for each token.

DoRA's norms are such, and the matrices that some adapters and parametrisations build. torch itself evaluates them, once
for each state of the weights, and the kernel reads the results as it reads any other weight.
"""

from collections.abc import Mapping
from itertools import chain
from typing import Any

import torch
from torch import fx

from megac.models.trace.capture import Capture
from megac.models.trace.replay import replay
from megac.models.trace.rules import MAX_VECTOR, MOVEMENTS, RULES, TRANSPOSITIONS, op_name

_MATRIX_PLACE = {"mm": 1, "addmm": 2, "experts": 1, "embedding": 0}  # among each op's arguments
# Schedules were stored before these had rules. On parameters alone they are still derived, as those schedules expect.
_LATER_RULES = {"expm1", "log1p", "gt", "lt", "where", "masked_fill", "logical_not", "max", "gather", "scatter"}
_LATER_RULES |= {"copy", "slice_scatter", "select_scatter"}


class Derived:
    def __init__(self, capture: Capture) -> None:
        self._capture = capture
        nodes, by_token = list(capture.module.graph.nodes), followers(capture, capture.token)
        folded = _folded(capture, by_token)
        self.live = {nodes[-1]}  # what the logits need, short of what only goes into a derived tensor
        for node in reversed(nodes):
            if node in self.live and node not in folded:
                self.live.update(node.all_input_nodes)
        used = [node for node in nodes if node in self.live and node in folded]
        # What the translator has worked out from buffers, or for each token.
        self.constants: dict[str, torch.Tensor] = {}
        self.names = {node: f"{node.meta['module']}.derived{k}" for k, node in enumerate(used)}

    def shapes(self) -> dict[str, torch.Tensor]:
        """Each as a tensor on the meta device."""
        return {name: torch.empty(node.meta["val"].shape, device="meta") for node, name in self.names.items()}

    def parameters(self) -> list[str]:
        """The model's own that they are made from."""
        needed = set(self.names)
        for node in reversed(self._capture.module.graph.nodes):
            if node in needed:
                needed.update(node.all_input_nodes)
        return [name for node, name in self._capture.parameters.items() if node in needed]

    @torch.inference_mode(False)  # they outlive the call
    @torch.no_grad()
    def compute(self, weights: Mapping[str, torch.Tensor], device: torch.device) -> dict[str, torch.Tensor]:
        """In fp32. Parameters are widened for one derived tensor at a time, which bounds the memory."""
        capture = self._capture

        def given(node: fx.Node) -> torch.Tensor:
            if node in capture.buffers:
                return capture.buffers[node].to(device)
            return weights[capture.parameters[node]].detach().float()

        results = ((name, replay(node, given, capture.module, device)) for node, name in self.names.items())
        found = chain(results, self.constants.items())
        return {name: torch.empty(x.shape, dtype=torch.float32, device=device).copy_(x) for name, x in found}


def followers(capture: Capture, *inputs: fx.Node) -> set[fx.Node]:
    """These, and every node that depends on one of them."""
    found = set(inputs)
    for node in capture.module.graph.nodes:
        if found.intersection(node.all_input_nodes):
            found.add(node)
    return found


def _folded(capture: Capture, by_token: set[fx.Node]) -> set[fx.Node]:
    """What the translator cannot take, among the nodes that are the same for every token."""
    varying, learned = by_token | followers(capture, capture.position), followers(capture, *capture.parameters)
    folded: set[fx.Node] = set()
    for node in capture.module.graph.nodes:
        inputs, name = node.all_input_nodes, op_name(node)
        fixed = node in learned and node not in varying and node.op == "call_function"
        if fixed and name not in TRANSPOSITIONS and (_is_beyond(node) or folded.intersection(map(_upright, inputs))):
            folded.add(node)
        elif name in _MATRIX_PLACE and (node in by_token or (name == "embedding" and node in learned)):
            matrix: Any = node.args[_MATRIX_PLACE[name]]
            either_order = name in ("mm", "addmm")  # a product takes [in, out] too
            readable = _upright(matrix) in capture.parameters and (either_order or matrix.meta["val"].is_contiguous())
            if matrix not in varying and not readable:
                folded.add(_upright(matrix) if either_order else matrix)
    return folded


def _upright(node: fx.Node) -> fx.Node:
    """The node that this one only transposes, or this one."""
    transposes = node.op == "call_function" and op_name(node) in TRANSPOSITIONS
    return _upright(node.all_input_nodes[0]) if transposes else node


def _is_beyond(node: Any) -> bool:
    """Whether the op graph has no form for it."""
    name = op_name(node)
    if name in ("getitem", "embedding"):
        return False
    if name in ("mm", "addmm", "bmm"):
        return name == "bmm" or len(node.meta["val"]) > 1
    large = any(arg.meta["val"].numel() > MAX_VECTOR for arg in node.all_input_nodes if "val" in arg.meta)
    return large or name in _LATER_RULES or (name not in RULES and name not in MOVEMENTS)
