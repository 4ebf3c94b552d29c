"""One device's part of a model: its weights, its cache, and the fixed buffers through which steps pass."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from unmoor.backends.protocol import BackendOptions
from unmoor.backends.sharding import shard
from unmoor.backends.sizing import Sizing
from unmoor.backends.torch import sampler
from unmoor.backends.torch.batch import DECODE_SIZES, Batch, Packer, Shape, Step
from unmoor.backends.torch.checking import STEP_TOLERANCE, TRIAL_TOKENS, CheckedKernels, compare, trial_steps
from unmoor.backends.torch.device import Device
from unmoor.backends.torch.matrix import rounded_on_load
from unmoor.backends.torch.network import Network, head_is_table
from unmoor.backends.torch.peers import Peers
from unmoor.backends.torch.plain import Cache
from unmoor.model.graph import Attention, Graph
from unmoor.model.weights import QuantizedTensor

_BLOCK_SIZE, _STEP_TOKENS = 32, 2048


class Rank:
    def __init__(self, whole: Graph, options: BackendOptions, device: Device, peers: Peers) -> None:
        graph = shard(whole, peers.share, functools.partial(rounded_on_load, options, device.place))
        spec, place = graph.spec, device.place
        if options.kv_cache == "fp8" and not spec.cache_scales:
            spec = replace(spec, cache_scales=((1.0, 1.0),) * spec.layers)
        self._device, self._peers, self._spec = device, peers, spec
        self.block_size = _BLOCK_SIZE if spec.causal else 1
        self.max_step_tokens = _STEP_TOKENS if spec.causal else max(_STEP_TOKENS, spec.context_length)
        self.max_step_outputs = DECODE_SIZES[-1] if spec.causal else self.max_step_tokens

        dtype = getattr(torch, options.dtype or whole.weights["tokens.weight"].dtype.name)
        sizing = Sizing(options, device.cache_share, "Use --tensor-parallel or --device cpu")
        sizing.check_weights(_weight_bytes(graph, options), device.free_memory() // peers.neighbours)
        self._network = Network(graph, place, dtype, options.dtype is not None, device.kernels, peers)
        self.states = torch.zeros(self.max_step_tokens, spec.hidden_size, device=place)
        self.logits = torch.empty(self.max_step_outputs, spec.vocab_size if graph.head else 0, device=place)
        layers = [op.layer for op in graph.body if isinstance(op, Attention)]
        self.block_count = peers.least(self._count_blocks(sizing, len(layers)), place)
        spare_block = max(self.block_count, TRIAL_TOKENS // self.block_size)
        self._allocate_caches(layers, (spare_block + 1) * self.block_size)

        recordable = spec.causal and spec.head == "lm" and not spec.experts
        self.packer = Packer(spec, self.block_size, spare_block, self.max_step_outputs if spec.causal else 0)
        self._buffer = torch.zeros(self.packer.capacity(self.max_step_tokens), dtype=torch.int32, device=place)
        self._recorded: dict[Shape, Callable[[], None]] = {}
        if device.is_checked:
            self._start_checked(recordable)
        elif recordable:
            self._record()

    def run(self, step: Step, fed: Tensor | None = None) -> None:
        """Queues a step, whose result goes to `logits` or `states`. Rank 0's `fed` replaces the first token ids."""
        batch = self._upload(step)
        if fed is not None:
            self._buffer[: len(fed)].copy_(fed)
            self._peers.copy_leader(self._buffer[: len(fed)])
        states = self.states[: step.shape.tokens]
        self._peers.receive(states)
        if replay := self._recorded.get(step.shape):
            replay()
        else:
            self._compute(batch)
        self._peers.send(states)

    def close(self) -> None:
        self._recorded.clear()  # these refer to the rank, and would keep it until the next collection

    def _upload(self, step: Step) -> Batch:
        self._buffer[: len(step.numbers)].copy_(self._device.upload(step.numbers))
        return Batch(self._buffer, step.shape, self.block_size)

    def _compute(self, batch: Batch) -> None:
        shape = batch.shape
        states = self._network.body(batch, self.states[: shape.tokens])
        if not self._peers.share.is_last:
            self.states[: shape.tokens] = states
        elif not shape.headed:
            self.states[: shape.outputs] = states.index_select(0, batch.rows)
        elif shape.outputs:
            self.logits[: shape.outputs] = self._network.head(batch, states.index_select(0, batch.rows))

    def _record(self) -> None:
        """The largest first, so that the others fit in the memory that it took."""
        for size in reversed(DECODE_SIZES):
            batch = self._upload(self.packer.padding(size))
            self._recorded[batch.shape] = self._device.record(functools.partial(self._compute, batch))

    def _start_checked(self, recordable: bool) -> None:
        trials = [
            self.packer.pack(spans, self._spec.head != "none") for spans in trial_steps(self._spec, self.block_size)
        ]
        self._network.kernels = CheckedKernels(self._device.kernels)
        for step in trials:
            self.run(step)
        self._network.kernels = self._device.kernels
        if recordable:  # the last trial is a decode step, and the cache still holds what came before it
            direct = self._result_of(trials[-1])
            self._record()
            compare("a recorded decode step", self._result_of(trials[-1]), direct, STEP_TOLERANCE)

    def _result_of(self, step: Step) -> Tensor:
        output = self.logits if self._peers.share.is_last else self.states
        output.zero_()
        self.run(step)
        return output[: step.shape.tokens].clone()

    def _count_blocks(self, sizing: Sizing, layers: int) -> int:
        spec = self._spec
        if not spec.causal:
            return 2 * self.max_step_tokens
        widest = max(2 * spec.ffn_size, 3 * spec.heads * spec.head_size, 2 * spec.hidden_size)
        values = 4 * self.max_step_tokens * widest * self._network.dtype.itemsize  # this layer's, and the last one's
        left = self._device.free_memory() // self._peers.neighbours - values - sampler.working_bytes(self.logits)
        token_bytes = 2 * layers * spec.kv_heads * spec.head_size * self._cache_dtype().itemsize
        useful_tokens = self.max_step_outputs * (spec.context_length + self.block_size)
        return sizing.count_blocks(left, token_bytes, self.block_size, useful_tokens)

    def _cache_dtype(self) -> torch.dtype:
        return torch.uint8 if self._spec.cache_scales else self._network.dtype

    def _allocate_caches(self, layers: list[int], slots: int) -> None:
        """An encoder never looks back at a layer's keys and values, so its layers share one layer's room."""
        spec = self._spec
        shape = (2, slots, spec.kv_heads, spec.head_size)
        count = len(layers) if spec.causal else 1
        data = [torch.empty(shape, dtype=self._cache_dtype(), device=self._device.place) for _ in range(count)]
        for index, layer in enumerate(layers):
            scales = spec.cache_scales[layer] if spec.cache_scales else None
            self._network.caches[layer] = Cache(data[index % count], scales)


def _weight_bytes(graph: Graph, options: BackendOptions) -> float:
    needed = 0.0
    for name, tensor in graph.weights.items():
        if isinstance(tensor, QuantizedTensor):
            size = (0.5 if tensor.scheme.element == "int4" else 1) + 4 / (tensor.scheme.group or tensor.shape[1])
        elif name == "tokens.weight" and head_is_table(graph):
            size = 0
        else:
            size = getattr(torch, options.dtype or tensor.dtype.name).itemsize
        needed += size * math.prod(tensor.shape)
    return needed
