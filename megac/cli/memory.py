"""The GPU memory that a model needs, from its config alone."""

from dataclasses import dataclass, replace
from math import prod
from typing import Any

from megac.ir import cost
from megac.ir.graph import ITEM_BYTES, Graph
from megac.ir.schedule import Schedule, Weight
from megac.ir.target import MEMORY_BYTES
from megac.schedule.shard import shard

RESERVE = 10**9  # bytes that are set aside for the driver, CUDA's context and the activations


@dataclass(frozen=True)
class Memory:
    """In bytes."""

    weights: int
    copies: int  # of matrices that the kernel cannot read where they lie, or that the schedule packs
    position: int  # of the KV cache, and of tables such as RoPE's
    recurrent: int  # of one sequence's state. Snapshots are taken only if there is room for them.

    def positions(self, target: str) -> int:
        """How many fit beside the weights. The model fits if any do."""
        room = MEMORY_BYTES[target] - RESERVE - self.weights - self.copies - self.recurrent
        return max(0, room // max(1, self.position))


def memory_of(checkpoint: Any, graph: Graph, schedule: Schedule) -> Memory:
    """Of one rank, which runs `graph`."""
    packed = (len(set(w.tensors)) * prod(w.shape) * w.column_bytes for w in schedule.weights if w.packed)
    weights, copies = _sizes(checkpoint.shell, graph) if graph.ranks == 1 else (_share_bytes(graph), 0)
    position = cost.cache_bytes(schedule, 1) + 4 * sum(checkpoint.traced.graph.tables.values())
    return Memory(weights, copies + sum(packed), position, 4 * schedule.recurrent)


def quantize_that_fits(checkpoint: Any, memory: Memory, target: str) -> str | None:
    """The finest one. The shell has no weights, so quantising it only works out shapes."""
    import torch

    from megac.models.load.quantised import FORMATS, left_plain, quantised_model

    stored, graph = checkpoint.stored, checkpoint.stored_graph
    for name, format in FORMATS.items():
        if (format.lossless and stored.dtype != torch.bfloat16) or not left_plain(stored, graph, name):
            continue
        weights, copies = _sizes(quantised_model(stored, graph, name, None, torch.device("cpu")), graph)
        if replace(memory, weights=weights, copies=copies).positions(target):
            return name
    return None


def ranks_that_fit(checkpoint: Any, memory: Memory, ranks: int, target: str) -> int | None:
    """The fewest above `ranks`, among the powers of two."""
    for count in (count for count in (2, 4, 8) if count > ranks):
        if replace(memory, weights=_share_bytes(shard(checkpoint.traced.graph, count)[0]), copies=0).positions(target):
            return count
    return None


def _share_bytes(graph: Graph) -> int:
    weights = (
        Weight("", (), known.shape or (1,), known.dtype, format=known.format) for known in graph.parameters.values()
    )
    return sum(cost.matrix_bytes(weight, prod(weight.shape)) for weight in weights)


def _sizes(shell: Any, graph: Any) -> tuple[int, int]:
    """Of all the weights, and of the copies. A quantised matrix is stored as the kernel reads it, and needs none."""
    from megac.models.load.quantised import footprint
    from megac.quantise.coded import Coded
    from megac.runtime.weights import transposed_views

    plain = {
        name: tensor for name, tensor in shell.named_parameters(remove_duplicate=False) if not isinstance(tensor, Coded)
    }
    views = transposed_views(graph, plain)
    copied = (
        graph.parameters[name] for name, copy in graph.copies.items() if copy.tensor in plain and name not in views
    )
    return footprint(shell.parameters()), sum(prod(copy.shape) * ITEM_BYTES[copy.dtype] for copy in copied)
