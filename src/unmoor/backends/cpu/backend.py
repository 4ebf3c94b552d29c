"""Runs a graph on this machine's cores. A step is one call into the kernels."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from unmoor.backends.cpu.batch import Batch
from unmoor.backends.cpu.cache import Cache, token_bytes
from unmoor.backends.cpu.library import load_library
from unmoor.backends.cpu.lowering import Lowering, chain_prefetches
from unmoor.backends.cpu.machine import Arena, free_memory, usable_cores
from unmoor.backends.cpu.matrix import float_format, matrix_format
from unmoor.backends.cpu.program import SCRATCH_FLOATS, Program, shared_pool
from unmoor.backends.cpu.sampler import Sampler
from unmoor.backends.cpu.target import BYTE_CACHE, FLOAT8, FLOAT32, Format, Target, padded
from unmoor.backends.protocol import IDLE_TOKENS, BackendOptions, Span
from unmoor.backends.sizing import Sizing
from unmoor.errors import UnmoorError
from unmoor.model.compact_head import with_compact_head
from unmoor.model.graph import HIDDEN, LOGITS, Graph
from unmoor.model.weights import QuantizedTensor

_STEP_TOKENS, _STEP_OUTPUTS = 512, 256
_CACHE_SHARE = 0.5  # of the memory that the weights leave free
_MOST_THREADS = 1024
_WIDEST = 1 << 17  # sums of so many byte products still fit in 32 bits


class CpuBackend:
    def __init__(self, graph: Graph, options: BackendOptions | None = None, target: Target | None = None) -> None:
        options, target, spec = options or BackendOptions(), target or Target.detect(), graph.spec
        threads = usable_cores() if options.threads is None else options.threads
        if not 0 < threads <= _MOST_THREADS:
            raise UnmoorError(f"threads must be from 1 to {_MOST_THREADS}, not {threads}.")
        _check_sizes(graph, target)
        if options.dtype != "float32" and not options.quantize:
            graph = with_compact_head(graph)
        cache_format = _cache_format(graph, options, target)
        self.spec, self.block_size = spec, target.panel
        self.max_step_tokens = _STEP_TOKENS if spec.causal else max(_STEP_TOKENS, spec.context_length)
        self.max_step_outputs = _STEP_OUTPUTS if spec.causal else self.max_step_tokens
        self.block_count = self._count_blocks(graph, options, target, cache_format)
        self.idle_blocks = self.block_count if options.cache_tokens else IDLE_TOKENS // self.block_size

        library = load_library(target)
        self.pool = shared_pool(library, threads)
        self._batch = Batch(Arena(), spec, target, self.max_step_tokens, self.block_count)
        lowering = Lowering(graph, options, self.pool, self._batch, Cache(spec, target, cache_format, self.block_count))
        body = lowering.body(graph.body)
        whole = body + lowering.lower(graph.head, self._batch.outputs)
        chain_prefetches(whole, threads)
        self._body, self.program = Program(library, body), Program(library, whole)
        self._hidden, self._hidden_padding = np.hsplit(lowering.values[HIDDEN].data, [spec.hidden_size])
        self._sampler = (
            Sampler(self.pool, lowering.values[LOGITS], self._batch.outputs.size, self.program) if graph.head else None
        )
        tables = ("tokens", "positions", "token_types")
        self._tables = {
            name: graph.weights[f"{name}.weight"].read() for name in tables if f"{name}.weight" in graph.weights
        }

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

    def _count_blocks(self, graph: Graph, options: BackendOptions, target: Target, cache_format: Format) -> int:
        spec, free = graph.spec, free_memory()
        weights, per_token = _packed_bytes(graph, options, target), token_bytes(spec, target, cache_format)
        sizing = Sizing(options, _CACHE_SHARE, "Free some memory")
        sizing.check_weights(weights, free)
        if not spec.causal:
            return self.max_step_tokens  # enough for a step of the shortest sequences
        useful_tokens = _STEP_OUTPUTS * padded(spec.context_length)
        return sizing.count_blocks(free - weights, per_token, self.block_size, useful_tokens)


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


def _packed_bytes(graph: Graph, options: BackendOptions, target: Target) -> int:
    matrices = {name.removesuffix(".weight"): t.shape for name, t in graph.weights.items() if len(t.shape) == 2}
    return sum(
        shape[0] * matrix_format(target, options, graph.weights, [name]).column_bytes(padded(shape[1]))
        for name, shape in matrices.items()
        if name.startswith(("layers", "head"))
    )


def _check_sizes(graph: Graph, target: Target) -> None:
    spec = graph.spec
    widest, depth = max(spec.hidden_size, spec.ffn_size, spec.heads * spec.head_size), padded(spec.head_size)
    per_position = 2 * target.tile_rows + 2 * (1 + depth / target.panel) / target.panel
    scratch = max(per_position * padded(spec.context_length) + 64 * depth, 2 * padded(spec.vocab_size)) + 4096
    if widest > _WIDEST or scratch > SCRATCH_FLOATS:
        raise UnmoorError("The model's width, context or vocabulary is larger than the CPU back end can hold.")
