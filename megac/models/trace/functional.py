"""Make a trace functional: an op that works in place becomes one that does not, where nothing can tell."""

from typing import Any

import torch
from torch import fx

from megac.models.trace.rules import op_name, refusal


def make_functional(graph: fx.Graph) -> None:
    order = {node: place for place, node in enumerate(graph.nodes)}
    aliases: dict[fx.Node, list[fx.Node]] = {}  # the nodes so far that share a node's memory, its owner first
    for node in graph.nodes:
        if op_name(node) == "set_" and node.args[0] is node.args[1]:  # as registering a parametrisation does
            node.replace_all_uses_with(node.all_input_nodes[0])
            graph.erase_node(node)
            continue
        target: Any = node.target
        mutates = getattr(getattr(target, "_schema", None), "is_mutable", False)
        aliases[node] = aliases[node.all_input_nodes[0]] if mutates or _is_view(node) else []
        if mutates:
            packet = getattr(torch.ops.aten, op_name(node).removesuffix("_"), None)
            pure = getattr(packet, target._overloadname, None) if op_name(node).endswith("_") else None
            seen_later = any(order[user] > order[node] for alias in aliases[node] for user in alias.users)
            owner = aliases[node][0]  # one of the model's own tensors keeps no state if it is only overwritten whole
            keeps_state = owner.op != "call_function" and (op_name(node) != "copy_" or list(owner.users) != [node])
            if pure is None or seen_later or keeps_state:
                raise refusal(node, "to change a tensor in place")
            node.target = pure
        if torch.Tag.nondeterministic_seeded in getattr(target, "tags", ()):
            raise refusal(node)
        aliases[node].append(node)
    graph.eliminate_dead_code()


def _is_view(node: fx.Node) -> bool:
    if op_name(node) == "getitem":
        return _is_view(node.all_input_nodes[0])
    return getattr(node.target, "is_view", False) or op_name(node).lstrip("_").startswith("unsafe_")
