"""A prefill for prompts that come as embeddings, in place of tokens."""

import torch
from torch.nn.functional import pad

from megac.errors import UnsupportedModelError
from megac.ir.graph import GIVEN_EMBEDDINGS, Graph
from megac.ir.ops import operands
from megac.runtime.kv import UNKNOWN, KVCache
from megac.runtime.prefill import Hidden, Prefill
from megac.runtime.weights import Tensors
from megac.schedule.head import prefill_ops


class EmbeddedPrefill:
    """It shares the usual one's caches, weights and tables, and leaves the head the same inputs."""

    def __init__(self, usual: Prefill, graph: Graph, embedded: Graph) -> None:
        ops, heads = prefill_ops(embedded), prefill_ops(graph)[-1:]
        own, theirs = ([load.name for load in operands(op) if load.space != "weight"] for op in (ops[-1], heads[0]))
        alike = embedded.tables.items() - graph.tables.items() == {
            (GIVEN_EMBEDDINGS, embedded.tables.get(GIVEN_EMBEDDINGS))
        }
        alike &= embedded.parameters.items() <= graph.parameters.items() and len(own) == len(theirs)
        if not alike or any(load.space == "embedding" for op in (*ops, *heads) for load in operands(op)):
            raise UnsupportedModelError("Its layers need the token ids, or differ from those that take token ids.")
        self.width = embedded.tables[GIVEN_EMBEDDINGS]
        self._prefill, self._names = usual.with_ops(ops, embedded), dict(zip(own, theirs, strict=True))

    def forget_graphs(self) -> None:
        self._prefill.forget_graphs()

    def run(self, weights: Tensors, tables: Tensors, cache: KVCache, embeddings: torch.Tensor) -> Hidden:
        """Append a position to the cache for each line of the embeddings."""
        given = {**tables, GIVEN_EMBEDDINGS: pad(embeddings.float(), (0, 0, len(cache.tokens) + cache.shift, 0))}
        (hidden,) = self._prefill.run(weights, given, [(cache, [UNKNOWN] * len(embeddings))])
        return {self._names[name]: value for name, value in hidden.items()}
