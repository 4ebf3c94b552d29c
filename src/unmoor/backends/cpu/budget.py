"""The memory that the models in this process share."""

import os
import threading
from weakref import WeakSet

from unmoor.backends.cpu.cache import Cache, token_bytes
from unmoor.backends.cpu.machine import free_memory
from unmoor.backends.cpu.matrix import matrix_format
from unmoor.backends.cpu.tables import separate_tables
from unmoor.backends.cpu.target import Format, Target, padded
from unmoor.backends.protocol import IDLE_TOKENS, BackendOptions
from unmoor.backends.sizing import Sizing
from unmoor.model.graph import TABLES, Graph

_CACHE_SHARE = 0.5  # of the memory that the weights and the other caches leave


class Budget:
    """Memory counts as used only once it is written, so the system cannot tell what other models are about to take."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.loading = threading.Lock()  # models load in turn, so that each sees the weights of those before it
        self._caches: WeakSet[Cache] = WeakSet()

    def allot_cache(self, graph: Graph, options: BackendOptions, target: Target, form: Format, rows: int) -> Cache:
        """Refuses a model that does not fit. A step has at most `rows` sequences."""
        spec, sizing = graph.spec, Sizing(options, _CACHE_SHARE, "Free some memory")
        free, weights = free_memory(), _weight_bytes(graph, options, target)
        sizing.check_weights(weights, free)
        blocks = rows  # an encoder needs them for one step only
        if spec.causal:
            blocks = sizing.count_blocks(
                free - weights,
                token_bytes(spec, target, form),
                target.panel,
                useful_tokens=rows * padded(spec.context_length),
                promised=sum(cache.untouched_bytes for cache in self._caches),
                least_tokens=min(padded(spec.context_length), IDLE_TOKENS),
            )
        self._caches.add(cache := Cache(spec, target, form, blocks))
        return cache


BUDGET = Budget()
os.register_at_fork(after_in_child=BUDGET.reset)


def _weight_bytes(graph: Graph, options: BackendOptions, target: Target) -> int:
    tables = separate_tables(graph, options, target)

    def row_bytes(name: str, width: int) -> int:
        if name in TABLES:
            return width * graph.weights[f"{name}.weight"].dtype.itemsize if name in tables else 0
        return matrix_format(target, options, graph.weights, [name]).column_bytes(padded(width))

    matrices = {name.removesuffix(".weight"): t.shape for name, t in graph.weights.items() if len(t.shape) == 2}
    return sum(height * row_bytes(name, width) for name, (height, width) in matrices.items())
