"""Runs a graph on this machine's cores. A step is one call into the kernels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unmoor.backends.cpu.batch import Batch
from unmoor.backends.cpu.budget import BUDGET
from unmoor.backends.cpu.library import load_library
from unmoor.backends.cpu.lowering import Lowering, chain_prefetches
from unmoor.backends.cpu.machine import usable_cores
from unmoor.backends.cpu.matrix import float_format, matrix_format
from unmoor.backends.cpu.program import SCRATCH_FLOATS, Program, shared_pool
from unmoor.backends.cpu.sampler import Sampler
from unmoor.backends.cpu.tables import PackedTable, separate_tables, with_copies
from unmoor.backends.cpu.target import BYTE_CACHE, FLOAT8, FLOAT32, Format, Target, padded
from unmoor.backends.protocol import IDLE_TOKENS, BackendOptions, Span
from unmoor.errors import UnmoorError
from unmoor.model.compact_head import with_compact_head
from unmoor.model.graph import HIDDEN, LOGITS, Graph
from unmoor.model.weights import QuantizedTensor

_STEP_TOKENS, _STEP_OUTPUTS = 512, 256
_MOST_THREADS = 1024
_WIDEST = 1 << 17  # sums of so many byte products still fit in 32 bits


class CpuBackend:
    def __init__(self, graph: Graph, options: BackendOptions | None = None, target: Target | None = None) -> None:
        options, target, spec = options or BackendOptions(), target or Target.detect(), graph.spec
        threads = usable_cores() if options.threads is None else options.threads
        if not 0 < threads <= _MOST_THREADS:
            raise UnmoorError(f"threads must be from 1 to {_MOST_THREADS}, not {threads}.")
        _check_sizes(graph, target)
        self.spec, self.block_size = spec, target.panel
        self.max_step_tokens = _STEP_TOKENS if spec.causal else max(_STEP_TOKENS, spec.context_length)
        self.max_step_outputs = _STEP_OUTPUTS if spec.causal else self.max_step_tokens
        cache_format = _cache_format(graph, options, target)
        with BUDGET.loading:
            cache = BUDGET.allot_cache(graph, options, target, cache_format, self.max_step_outputs)
            tables = separate_tables(graph, options, target)
            graph = with_copies(graph, tables)  # no weight is read before the model is known to fit
            self._tables: dict[str, Any] = {name: graph.weights[f"{name}.weight"].read() for name in tables}
            if options.dtype != "float32" and not options.quantize:
                graph = with_compact_head(graph)
            self.pool = shared_pool(load_library(target), threads)
            self._batch = Batch(spec, target, self.max_step_tokens, cache)
            self._build(graph, Lowering(graph, options, self.pool, self._batch, cache))
        self.block_count = cache.block_count
        self.idle_blocks = self.block_count if options.cache_tokens else IDLE_TOKENS // self.block_size

    def _build(self, graph: Graph, lowering: Lowering) -> None:
        body = lowering.body(graph.body)
        whole = body + lowering.lower(graph.head, self._batch.outputs)
        chain_prefetches(whole, self.pool.threads)
        self._body, self.program = Program(self.pool.library, body), Program(self.pool.library, whole)
        self._hidden, self._hidden_padding = np.hsplit(lowering.values[HIDDEN].data, [self.spec.hidden_size])
        self._sampler = (
            Sampler(self.pool, lowering.values[LOGITS], self._batch.outputs.size, self.program) if graph.head else None
        )
        if "tokens" not in self._tables:
            self._tables["tokens"] = PackedTable(graph.weights["tokens.weight"], head=whole[-1])

    def logits(self, spans: Sequence[Span]) -> Sampler:
        if self._sampler is None:
            raise UnmoorError("This checkpoint has no output head, so it gives embeddings but no logits.")
        self._set_up(spans)
        self._sampler.step_is_due = True
        if not self._batch.outputs.size[0]:
            self._sampler.catch_up()
        return self._sampler

    def hidden(self, spans: Sequence[Span]) -> NDArray[np.float32]:
        self._set_up(spans)
        self.pool.run(self._body)
        return np.array(self._hidden[: self._batch.outputs.size[0]])

    def close(self) -> None:
        for name in ("program", "_body", "_hidden", "_hidden_padding", "_sampler", "_tables", "_batch"):
            vars(self).pop(name, None)

    def _set_up(self, spans: Sequence[Span]) -> None:
        if self._sampler:
            self._sampler.catch_up()
        self._batch.fill(spans)
        token_ids = [token for span in spans for token in span.token_ids]
        if min(token_ids) < 0:
            raise IndexError("A token id is negative.")
        rows = self._hidden[: len(token_ids)]
        rows[:] = self._tables["tokens"][token_ids]
        self._hidden_padding[: len(rows)] = 0  # a row that overflowed in an earlier step left NaNs there
        if self.spec.embedding_scale != 1:
            rows *= self.spec.embedding_scale
        if self.spec.token_types:
            rows += self._tables["token_types"][[t for s in spans for t in s.type_ids or [0] * len(s.token_ids)]]
        if self.spec.rotary is None:
            rows += self._tables["positions"][self._batch.step.positions[: len(rows)]]


def _cache_format(graph: Graph, options: BackendOptions, target: Target) -> Format:
    """Attention works in the same numbers as the product before it, unless an option or the checkpoint differs."""
    if options.kv_cache == "fp8" or (graph.spec.cache_scales and options.kv_cache is None):
        return FLOAT8
    if options.dtype == "float32":
        return FLOAT32
    in_bytes = matrix_format(target, options, graph.weights, ["layers.0.k"]).inputs == "i8"
    if in_bytes and graph.spec.causal and options.kv_cache is None:
        return BYTE_CACHE
    keys = graph.weights["layers.0.k.weight"]
    is_rounded = options.quantize or isinstance(keys, QuantizedTensor)
    return float_format(target, options, "bfloat16" if is_rounded else keys.dtype.name)


def _check_sizes(graph: Graph, target: Target) -> None:
    spec = graph.spec
    widest, depth = max(spec.hidden_size, spec.ffn_size, spec.heads * spec.head_size), padded(spec.head_size)
    per_position = 2 * target.tile_rows + 4 / target.panel
    scratch = max(per_position * padded(spec.context_length) + 64 * depth, 2 * padded(spec.vocab_size)) + 4096
    if widest > _WIDEST or scratch > SCRATCH_FLOATS:
        raise UnmoorError(
            "The model's width, vocabulary or context is larger than the CPU back end can hold. "
            f"If it is the context, of {spec.context_length} tokens, lower it with --max-context."
        )
