"""Decide which nodes are stored in buffers. Every other node is recomputed inside the op that uses it."""

from megac.ir.graph import Constant, Conv, Delta, Elementwise, Graph, Heads, Join, MatVec, Source, Sum, Top, View

# A place where a node is recomputed: the stored node that it serves, and the columns of the
# product whose input it is part of (0 elsewhere).
_Use = tuple[int, int]


def stored_nodes(graph: Graph, forced: set[int]) -> dict[int, tuple[int, ...]]:
    """Each stored node, in order, with the MatVecs that its op computes: none unless it is a product."""
    nodes, depths = graph.nodes, node_depths(graph)
    products = _epilogues(graph, depths)
    varies = _varies_with_token(graph)
    stored: dict[int, tuple[int, ...]] = {}
    uses: list[set[_Use]] = [set() for _ in nodes]
    for place in reversed(range(len(nodes))):
        node, operation = nodes[place], nodes[place].operation
        if not uses[place] and place != len(nodes) - 1:
            continue
        if place in products or place in forced or isinstance(operation, Heads | Conv | Delta | Top):
            cut = True
        elif isinstance(operation, Sum):
            cut = node.size > 1 or operation.reduced or any(columns != operation.width for _, columns in uses[place])
        else:
            # What several phases need is stored, or the residual stream would be rebuilt from the start.
            shared = len({depths[root] for root, _ in uses[place]}) > 1
            cut = shared and varies[place] and not isinstance(operation, View)
        if cut or place == len(nodes) - 1:
            stored[place] = products.get(place, ())
            uses[place] = {(place, 0)}
        if isinstance(operation, MatVec):
            uses[place] = {(root, nodes[node.args[0]].size * (operation.blocks == 1)) for root, _ in uses[place]}
        for arg in node.args:
            uses[arg] |= uses[place]
    return dict(sorted(stored.items()))


def node_depths(graph: Graph) -> list[int]:
    """How many products, attentions, recurrent ops and routes lie on the longest path to each node."""
    depths: list[int] = []
    for node in graph.nodes:
        deepens = isinstance(node.operation, MatVec | Heads | Conv | Delta | Top)
        depths.append(max((depths[arg] for arg in node.args), default=0) + deepens)
    return depths


def _varies_with_token(graph: Graph) -> list[bool]:
    varies: list[bool] = []
    for node in graph.nodes:
        match node.operation:
            case Source(space):
                varies.append(space == "embedding")
            case Constant() | Elementwise() | View() | Join() | Sum():
                varies.append(any(varies[arg] for arg in node.args))
            case _:
                varies.append(True)
    return varies


def _epilogues(graph: Graph, depths: list[int]) -> dict[int, tuple[int, ...]]:
    """Extend each MatVec, or pair that shares an input, over the elementwise work that only it feeds."""
    nodes = graph.nodes
    users: list[set[int]] = [set() for _ in nodes]
    cones: dict[int, frozenset[int]] = {}
    for place in reversed(range(len(nodes))):
        for arg in nodes[place].args if users[place] or place == len(nodes) - 1 else ():
            users[arg].add(place)
    for place, node in enumerate(nodes):
        if not users[place] and place != len(nodes) - 1:
            continue
        latest = [arg for arg in node.args if depths[arg] == depths[place]]
        if isinstance(node.operation, MatVec):
            cones[place] = frozenset([place])
        elif isinstance(node.operation, Elementwise) and all(arg in cones for arg in latest):
            cones[place] = frozenset([place]).union(*(cones[arg] for arg in latest))

    products: dict[int, tuple[int, ...]] = {}
    taken: set[int] = set()
    for place, cone in reversed(cones.items()):
        dots = {n: op.weight for n in sorted(cone) if isinstance(op := nodes[n].operation, MatVec)}
        alike = len({(nodes[n].args, nodes[n].size, graph.parameters[weight]) for n, weight in dots.items()}) == 1
        closed = all(users[n] <= cone and n not in graph.exports for n in cone - {place})
        if len(dots) <= 2 and alike and closed and not taken & cone:
            products[place] = tuple(dots)
            taken |= cone
    return products
