"""Make a trace functional: an op that works in place becomes one that does not, where nothing can tell."""

from typing import Any, cast

import torch
from torch import fx

from megac.models.trace.rules import op_name, refusal

_SCATTERS = {"slice": torch.ops.aten.slice_scatter.default, "select": torch.ops.aten.select_scatter.default}


def make_functional(graph: fx.Graph) -> None:
    for node in [node for node in graph.nodes if op_name(node) in ("empty", "new_empty")]:
        _concatenate_pieces(graph, node)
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
            seen_later = any(user > node for alias in aliases[node] for user in alias.users)
            owner = aliases[node][0]  # one of the model's own tensors keeps no state if it is only overwritten whole
            keeps_state = owner.op != "call_function" and (op_name(node) != "copy_" or list(owner.users) != [node])
            if pure is None or keeps_state:
                raise refusal(node, "to change a tensor in place")
            if seen_later:
                _write_back(graph, node, aliases[node])
            node.target, aliases[node] = pure, []
            _fill_by_mask(node)
        if torch.Tag.nondeterministic_seeded in getattr(target, "tags", ()):
            raise refusal(node)
        aliases[node].append(node)
    graph.eliminate_dead_code()


def _write_back(graph: fx.Graph, change: fx.Node, aliases: list[fx.Node]) -> None:
    """A change to a slice makes a new owner. Whatever comes later takes its views of that one."""
    following, view, latest = change.next, change.all_input_nodes[0], change
    renewed: dict[fx.Node, fx.Node] = {}

    def added(like: fx.Node, target: Any, *args: Any) -> fx.Node:
        with graph.inserting_before(following):
            node = graph.call_function(target, args)
        node.meta = like.meta
        return node

    later = {alias: [user for user in alias.users if user > change] for alias in aliases}
    changed, users = view, list(change.users)
    # Tables are made under vmap, which has no rule for a copy, and none that holds for a slice past the end.
    if (
        op_name(change) == "copy_"
        and (source := change.all_input_nodes[-1]).meta["val"].dtype == view.meta["val"].dtype
    ):
        latest = added(view, torch.ops.aten.expand.default, source, list(view.meta["val"].shape))
    while view is not aliases[0] and op_name(view) in _SCATTERS:
        base, side, *place = cast(Any, view.args if view.args[1:] else (*view.args, 0))
        where = (
            slice(*(*place, None, None, None)[:3]).indices(base.meta["val"].shape[side])
            if op_name(view) == "slice"
            else place
        )
        latest, view = added(base, _SCATTERS[op_name(view)], base, latest, side, *where), base
    if view is not aliases[0] or not all(_is_view(alias) for alias in aliases[1:]):
        raise refusal(change, "to change a tensor in place")
    for alias in aliases:
        renewed[alias] = (
            added(alias, alias.target, renewed[alias.all_input_nodes[0]], *alias.args[1:]) if renewed else latest
        )
        for user in later[alias]:
            user.replace_input_with(alias, renewed[alias])
    for user in users:
        user.replace_input_with(change, renewed[changed])


def _concatenate_pieces(graph: fx.Graph, blank: fx.Node) -> None:
    """A new tensor that is first filled slice by slice, along one side, is a concatenation."""
    shape, users, end, pieces = blank.meta["val"].shape, sorted(blank.users), 0, list[Any]()
    for piece in users:
        side, start = (*piece.args[1:3], None, None)[:2]
        copies = [user for user in piece.users if op_name(user) == "copy_" and user.args[0] is piece and not user.users]
        if op_name(piece) != "slice" or len(piece.args) > 4 or list(piece.users) != copies[:1] or not copies:
            return
        if (side, start) != (users[0].args[1], end) or copies[0].all_input_nodes[-1].meta["val"].shape != piece.meta[
            "val"
        ].shape:
            return
        pieces.append(copies[0])
        if (end := end + piece.meta["val"].shape[side]) == shape[side]:
            break
    last = max(pieces, default=None)
    if last is None or end < shape[side] or any(user < last for user in users[len(pieces) :]):
        return
    with graph.inserting_after(last):
        whole = graph.call_function(torch.ops.aten.cat.default, ([copy.args[1] for copy in pieces], side))
    whole.meta = blank.meta
    for node in *pieces, *users[: len(pieces)]:
        graph.erase_node(node)
    blank.replace_all_uses_with(whole)


def _fill_by_mask(node: Any) -> None:
    """`x[mask] = number` is elementwise, which index_put does not show."""
    if op_name(node) == "index_put" and len(node.args) == 3 and len(node.args[1]) == 1:
        x, (mask,), number = node.args
        like = mask.meta["val"]
        if like.dtype is torch.bool and like.shape == x.meta["val"].shape and not number.meta["val"].dim():
            node.target, node.args = torch.ops.aten.where.self, (mask, number, x)


def _is_view(node: fx.Node) -> bool:
    if op_name(node) == "getitem":
        return _is_view(node.all_input_nodes[0])
    return getattr(node.target, "is_view", False) or op_name(node).lstrip("_").startswith("unsafe_")
