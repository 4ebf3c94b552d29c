"""One device's part of a model: its weights, its cache, and the fixed buffers through which steps pass."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from unmoor.backends.protocol import BackendOptions
from unmoor.backends.sharding import shard
from unmoor.backends.torch.batch import DECODE_SIZES, Batch, Packer, Shape, Step
from unmoor.backends.torch.checking import TRIAL_TOKENS, CheckedKernels, compare, trial_steps
from unmoor.backends.torch.device import Device
from unmoor.backends.torch.matrix import rounded_on_load
from unmoor.backends.torch.network import Network
from unmoor.backends.torch.peers import Peers
from unmoor.backends.torch.plain import Cache
from unmoor.errors import UnmoorError
from unmoor.model.graph import Attention, Graph
from unmoor.model.weights import QuantizedTensor

_BLOCK_SIZE, _STEP_TOKENS = 32, 2048
_SAMPLING_BYTES = 48  # for each logit of a step, at most: sorting takes the most


class Rank:
    def __init__(self, whole: Graph, options: BackendOptions, device: Device, peers: Peers) -> None:
        graph = shard(whole, peers.share, functools.partial(rounded_on_load, options.quantize, device.place))
        spec, place = graph.spec, device.place
        if options.kv_cache == "fp8" and not spec.cache_scales:
            spec = replace(spec, cache_scales=((1.0, 1.0),) * spec.layers)
        self._device, self._peers, self._spec = device, peers, spec
        self.block_size = _BLOCK_SIZE if spec.causal else 1
        self.max_step_tokens = _STEP_TOKENS if spec.causal else max(_STEP_TOKENS, spec.context_length)
        self.max_step_outputs = DECODE_SIZES[-1] if spec.causal else self.max_step_tokens

        dtype = getattr(torch, options.dtype or whole.weights["tokens.weight"].dtype.name)
        _check_room(graph, options, device.free_memory() // peers.neighbours)
        self._network = Network(graph, place, dtype, options.dtype is not None, device.kernels, peers)
        self.states = torch.zeros(self.max_step_tokens, spec.hidden_size, device=place)
        self.logits = torch.empty(self.max_step_outputs, spec.vocab_size if graph.head else 0, device=place)
        layers = [op.layer for op in graph.body if isinstance(op, Attention)]
        self.block_count = peers.least(self._count_blocks(options, len(layers)), place)
        spare_block = max(self.block_count, TRIAL_TOKENS // self.block_size)
        self._allocate_caches(layers, (spare_block + 1) * self.block_size)

        recordable = spec.causal and spec.head == "lm" and not spec.experts
        self.packer = Packer(spec, self.block_size, spare_block, self.max_step_outputs if spec.causal else 0)
        self._buffer = torch.zeros(self.packer.capacity(self.max_step_tokens), dtype=torch.int32, device=place)
        self._recorded: dict[Shape, Callable[[], None]] = {}
        trials = [self.packer.pack(spans, spec.head != "none") for spans in trial_steps(spec, self.block_size)]
        if device.is_checked:
            self._check_kernels(trials)
        if recordable:
            self._record()
            if device.is_checked:
                self._check_replay(trials)

    def run(self, step: Step, fed: Tensor | None = None) -> None:
        """Queues a step, whose result goes to `logits` or `states`. Rank 0's `fed` replaces the first token ids."""
        self._buffer[: len(step.numbers)].copy_(self._device.upload(step.numbers))
        if fed is not None:
            self._buffer[: len(fed)].copy_(fed)
            self._peers.copy_leader(self._buffer[: len(fed)])
        states = self.states[: step.shape.tokens]
        self._peers.receive(states)
        if replay := self._recorded.get(step.shape):
            replay()
        else:
            self._compute(Batch(self._buffer, step.shape, self.block_size))
        self._peers.send(states)

    def close(self) -> None:
        self._recorded.clear()  # these refer to the rank, and would keep it until the next collection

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
            padding = self.packer.padding(size)
            self._buffer[: len(padding.numbers)].copy_(self._device.upload(padding.numbers))
            batch = Batch(self._buffer, padding.shape, self.block_size)
            self._recorded[padding.shape] = self._device.record(functools.partial(self._compute, batch))

    def _check_kernels(self, trials: list[Step]) -> None:
        self._network.kernels = CheckedKernels(self._device.kernels)
        for step in trials:
            self.run(step)
        self._network.kernels = self._device.kernels

    def _check_replay(self, trials: list[Step]) -> None:
        """The last trial is a decode step. The cache still holds what came before it."""
        step, recorded, results = trials[-1], self._recorded, []
        output = self.logits if self._peers.share.is_last else self.states
        for self._recorded in ({}, recorded):
            output.zero_()
            self.run(step)
            results.append(output[: step.shape.tokens].clone())
        compare("a recorded decode step", results[1], results[0])

    def _count_blocks(self, options: BackendOptions, layers: int) -> int:
        spec = self._spec
        if not spec.causal:
            return 2 * self.max_step_tokens
        widest = max(2 * spec.ffn_size, 3 * spec.heads * spec.head_size, spec.hidden_size)
        working = 16 * self.max_step_tokens * widest + _SAMPLING_BYTES * self.logits.numel()
        room = max(0, self._device.free_memory() // self._peers.neighbours - working)
        per_token = 2 * layers * spec.kv_heads * spec.head_size * self._cache_dtype().itemsize
        if options.cache_tokens is None:
            affordable = int(self._device.cache_share * options.memory_share * room) // per_token
            blocks = min(
                affordable // self.block_size, self.max_step_outputs * (spec.context_length // _BLOCK_SIZE + 1)
            )
            if not blocks:
                raise UnmoorError(f"The weights leave no memory for the KV cache. {_remedy(options)}")
            return blocks
        if not 0 < options.cache_tokens <= room // per_token:
            raise UnmoorError(f"cache_tokens must be from 1 to {room // per_token}, which fills the free memory.")
        return math.ceil(options.cache_tokens / self.block_size)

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


def _check_room(graph: Graph, options: BackendOptions, free: int) -> None:
    needed = 0.0
    for name, tensor in graph.weights.items():
        if isinstance(tensor, QuantizedTensor):
            size = (0.5 if tensor.scheme.element == "int4" else 1) + 5 / (tensor.scheme.group or tensor.shape[1])
        elif name == "head.weight" and graph.spec.tied_embeddings and "tokens.weight" in graph.weights:
            size = 0
        else:
            size = getattr(torch, options.dtype or tensor.dtype.name).itemsize
        needed += size * math.prod(tensor.shape)
    if needed > free:
        raise UnmoorError(
            f"The weights need {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB is free. {_remedy(options)}"
        )


def _remedy(options: BackendOptions) -> str:
    split = "split the model with --tensor-parallel"
    return (
        f"Free some memory, or {split}." if options.quantize == "int4" else f"Try --quantize int8 or int4, or {split}."
    )
