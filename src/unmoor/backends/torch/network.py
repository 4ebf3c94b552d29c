"""A graph's weights on a device, and the walk over its ops."""

from collections.abc import Sequence

import torch
from torch import Tensor

from unmoor.backends.torch import functional
from unmoor.backends.torch.batch import Batch
from unmoor.backends.torch.matrix import Matrix, load_matrices, read
from unmoor.backends.torch.peers import Peers
from unmoor.backends.torch.plain import Cache, Kernels
from unmoor.model.graph import HIDDEN, LOGITS, Activate, Attention, Embed, Graph, Linear, Mixture, Norm, Op
from unmoor.model.weights import QuantizedTensor


class Network:
    """Hidden states are float32, and the other values are `dtype`. With `convert`, the weights become `dtype` too."""

    def __init__(
        self, graph: Graph, place: torch.device, dtype: torch.dtype, convert: bool, kernels: Kernels, peers: Peers
    ) -> None:
        self.spec, self.dtype, self.kernels = graph.spec, dtype, kernels
        self.caches: dict[int, Cache] = {}
        self._body, self._head, self._peers = graph.body, graph.head, peers
        ops = [*graph.body, *graph.head]
        ops += [part for op in ops if isinstance(op, Mixture) for expert in op.experts for part in expert]
        linears, weights = [op.names for op in ops if isinstance(op, Linear)], graph.weights
        self._matrices = {names: load_matrices(weights, names, place, dtype if convert else None) for names in linears}
        loaded = {name for names in linears for name in names}
        self._tensors: dict[str, Tensor] = {}
        for name, tensor in weights.items():
            if name == "tokens.weight" and head_is_table(graph):
                table = self._matrices["head",][0].weight
                assert isinstance(table, Tensor)
                self._tensors[name] = table
            elif name.rpartition(".")[0] not in loaded:
                is_table = len(tensor.shape) == 2
                self._tensors[name] = read(tensor, place, (dtype if convert else None) if is_table else torch.float32)
        self._frequencies = torch.from_numpy(self.spec.rotary.frequencies()).to(place) if self.spec.rotary else None

    def body(self, batch: Batch, states: Tensor) -> Tensor:
        """`states` come from the stage before, if there is one."""
        if self._frequencies is not None:
            angles = batch.positions[:, None] * self._frequencies
            batch.turns = torch.stack([angles.cos(), angles.sin()], 1)
        return self._run(self._body, {HIDDEN: states}, batch)[HIDDEN]

    def head(self, batch: Batch, states: Tensor) -> Tensor:
        logits = self._run(self._head, {HIDDEN: states}, batch)[LOGITS]
        return self._peers.side_by_side(logits)[:, : self.spec.vocab_size]

    def _run(self, ops: Sequence[Op], values: dict[str, Tensor], batch: Batch) -> dict[str, Tensor]:
        """What ops add to the hidden states waits for the next norm, which adds it in the same pass."""
        spec, kernels, lookup = self.spec, self.kernels, self._tensors.get
        owed: Tensor | None = None
        for op in ops:
            match op:
                case Embed():
                    values[op.out] = self._embed(batch)
                case Norm():
                    addend, owed = None if owed is None else self._peers.summed(owed), None
                    dtype = torch.float32 if op.out == HIDDEN else self.dtype
                    values[op.x], values[op.out] = kernels.norm(spec, lookup, op.name, values[op.x], addend, dtype)
                case Linear(add=False):
                    values[op.out] = self._linear(op, values[op.x])
                case Linear() | Mixture():
                    y = self._linear(op, values[op.x]) if isinstance(op, Linear) else self._mix(op, values, batch)
                    owed = y if owed is None else owed + y
                case Attention():
                    cache = self.caches[op.layer]
                    queries = kernels.store(spec, lookup, op, values[op.x], batch, cache)
                    values[op.out] = kernels.attend(spec, op, queries, batch, cache)
                case Activate():
                    values[op.out] = kernels.activate(op, values[op.x])
        if owed is not None:
            values[HIDDEN] = values[HIDDEN] + self._peers.summed(owed)
        return values

    def _embed(self, batch: Batch) -> Tensor:
        table, share = self._tensors["tokens.weight"], self._peers.share
        if share.parts == 1:
            x = table.index_select(0, batch.token_ids).float()
        else:
            ids = batch.token_ids - share.part * len(table)
            held = ids.clamp(0, len(table) - 1)
            x = self._peers.summed(table.index_select(0, held).float().masked_fill((held != ids)[:, None], 0))
        return functional.finish_embedding(self.spec, self._tensors.get, x, batch.positions, batch.type_ids)

    def _linear(self, op: Linear, x: Tensor) -> Tensor:
        divided = op.add or op.out == "expert"  # each rank has only some of the inputs
        results = [self._multiply(matrix, x, divided) for matrix in self._matrices[op.names]]
        return results[0] if len(results) == 1 else torch.cat(results, 1)

    def _multiply(self, matrix: Matrix, x: Tensor, divided: bool) -> Tensor:
        weight = matrix.weight
        if matrix.smoothing is not None:
            x = torch.mul(x, matrix.smoothing, out=torch.empty_like(x))  # in one kernel, and in the type of `x`
        if isinstance(weight, Tensor):
            return torch.nn.functional.linear(x.to(weight.dtype), weight, matrix.bias).to(self.dtype)
        scales = None
        if matrix.input_scale is not None:
            scales = matrix.input_scale.expand(len(x), 1)
        elif rounding := weight.scheme.inputs:
            scales = self.kernels.row_scales(x, rounding.element)
            scales = self._peers.largest(scales) if divided else scales
        return self.kernels.multiply(weight, matrix.bias, x, scales, self.dtype)

    def _mix(self, op: Mixture, values: dict[str, Tensor], batch: Batch) -> Tensor:
        """The host learns how many tokens each expert has, so a step with experts cannot be recorded."""
        assert self.spec.experts
        x = values[op.x]
        shares, picked = functional.route(self.spec.experts, values[op.scores])
        counts = picked.flatten().bincount(minlength=len(op.experts)).tolist()
        result = torch.zeros_like(x, dtype=torch.float32)
        for expert, chosen in zip(op.experts, picked.flatten().argsort(stable=True).split(counts), strict=True):
            if len(chosen):
                rows = chosen // self.spec.experts.active
                y = self._run(expert, {op.x: x[rows]}, batch)["expert"]
                result.index_add_(0, rows, y * shares.flatten()[chosen, None])
        return result


def head_is_table(graph: Graph) -> bool:
    head = graph.weights.get("head.weight")
    return graph.spec.tied_embeddings and head is not None and not isinstance(head, QuantizedTensor)
