"""Turns the graph's ops into kernel calls over preallocated buffers, fusing norms and activations into the matmuls."""

from collections.abc import Sequence

import numpy as np

from unmoor.backends.cpu import records
from unmoor.backends.cpu.batch import Batch
from unmoor.backends.cpu.cache import Cache
from unmoor.backends.cpu.machine import Arena
from unmoor.backends.cpu.matrix import matrix_format, pack, read_vector
from unmoor.backends.cpu.program import ONCE, Call, Pool
from unmoor.backends.cpu.records import Rows, Value
from unmoor.backends.cpu.target import FLOAT8, FLOAT8_GAIN, SIZES, padded
from unmoor.backends.protocol import BackendOptions
from unmoor.model.graph import Activate, Attention, Embed, Graph, Linear, Mixture, Norm, Op
from unmoor.model.weights import input_treatment

# Most rows in a task. A taller band shares each read of a panel more widely, until its inputs outgrow a core's cache.
# They exceed a power of two so that the streams that join a chunk of a prompt need no band of their own.
_TALL_BAND, _SHORT_BAND, _BAND_BYTES = 288, 144, 576 << 10
_NO_NORM = records.Norm(records.NO_NORM, 0.0, ONCE, ONCE)


class Lowering:
    def __init__(self, graph: Graph, options: BackendOptions, pool: Pool, batch: Batch, cache: Cache) -> None:
        self.spec, self.weights, self.options = graph.spec, graph.weights, options
        self.pool, self.target, self.batch, self.cache = pool, pool.library.target, batch, cache
        self.values: dict[str, Value] = {}
        self._arena, self._buffers = Arena(), Arena()
        deepest = padded(max(self.spec.hidden_size, self.spec.ffn_size, self.spec.heads * self.spec.head_size))
        rows = padded(batch.capacity)
        self._tiles = [self._buffers.zeros(size) for size in (rows * deepest, rows, rows)]
        self._turns = self._rotary_tables()

    def body(self, ops: Sequence[Op]) -> list[Call]:
        """After the last attention no row depends on another, so only the rows that are wanted go on."""
        split = 1 + max(i for i, op in enumerate(ops) if isinstance(op, Attention))
        calls = [Call("turn", None, records.Turn(self._turns, self.batch.step), self.batch.tokens.size)]
        calls += self.lower(ops[:split], self.batch.tokens)
        calls += [Call("select", None, records.Select(self.values[x], self.batch.wanted)) for x in _inputs(ops[split:])]
        return calls + self.lower(ops[split:], self.batch.outputs)

    def lower(self, ops: Sequence[Op], rows: Rows) -> list[Call]:
        calls: list[Call] = []
        fused_norm = None
        for index, op in enumerate(ops):
            following = ops[index + 1 : index + 3]
            match op:
                case Embed():  # the host copies the rows in
                    self._value(op.out, self.spec.hidden_size)
                case Norm() if _only_feeds(op, following):
                    fused_norm = op
                case Norm():
                    out = self._value(op.out, self.spec.hidden_size)
                    record = records.Normalize(self.values[op.x], out, rows, self._norm(op.name))
                    calls.append(Call("normalize", None, record, rows.size))
                case Linear():
                    activate = following[0] if following and isinstance(following[0], Activate) else None
                    calls += self._linear(op, fused_norm, activate, rows, rows)
                    fused_norm = None
                case Attention():
                    calls += self._attention(op)
                case Mixture():
                    calls += self._mixture(op, rows)
        return calls

    def _value(self, name: str, width: int) -> Value:
        if name not in self.values:
            stride = padded(width) + 80  # room to read past the last head; an odd number of cache lines
            self.values[name] = Value(self._buffers.zeros((self.batch.capacity, stride)), stride, width)
        return self.values[name]

    def _norm(self, name: str) -> records.Norm:
        weight = read_vector(self.weights, f"{name}.weight", 0) + np.float32(self.spec.norm_plus_one)
        bias = read_vector(self.weights, f"{name}.bias", len(weight))
        kind = records.LAYER_NORM if self.spec.norm == "layer" else records.RMS_NORM
        return records.Norm(kind, float(self.spec.norm_eps), self._arena.copy(weight), self._arena.copy(bias))

    def _linear(self, op: Linear, norm: Norm | None, activate: Activate | None, take: Rows, put: Rows) -> list[Call]:
        """Reads the rows `take`. The result is added to the rows `put`, or else written from the top."""
        form = matrix_format(self.target, self.options, self.weights, op.names)
        gated = activate is not None and activate.gated
        matrix, bias, width, run = pack(self.pool, self._arena, form, self.weights, op.names, gated)
        x, out = self.values[(norm or op).x], self._value((activate or op).out, width)
        inputs, scales, sums = self._tiles
        tiles = records.Tiles(inputs, scales, sums, matrix.depth + (run and padded(8 * matrix.depth // run)), run)
        norm_record = self._norm(norm.name) if norm else _NO_NORM
        prepare = records.Prepare(x, tiles, take, norm_record, matrix.depth, *self._input_treatment(op.names))
        band = _TALL_BAND if _TALL_BAND * matrix.depth * SIZES[form.inputs] <= _BAND_BYTES else _SHORT_BAND
        upcoming = matrix.data.ctypes.data + matrix.data.strides[0] * np.arange(1, matrix.panels + 1)
        function = records.ACTIVATIONS.index(activate and activate.function)
        multiply = records.Multiply(tiles, matrix, bias, out, put, band, upcoming, function, gated, op.add)
        return [
            Call("prepare", form, prepare, take.size),
            Call("multiply", form, multiply, put.size, band, matrix.panels),
        ]

    def _input_treatment(self, names: Sequence[str]) -> tuple[records.Pointer, int, float]:
        smoothing, rounding = input_treatment(self.weights, names)
        factors = 0 if smoothing is None else self._arena.copy(smoothing)
        if rounding is None:
            return factors, 0, 0.0
        return factors, records.ROUNDINGS.index(rounding.element), float(rounding.scale or 0)

    def _mixture(self, op: Mixture, rows: Rows) -> list[Call]:
        assert self.spec.experts
        count, capacity = len(op.experts), self.batch.capacity
        sizes, numbers = self._arena.zeros((count, 1), np.int64), self._arena.zeros((count, capacity), np.int32)
        routed = Rows(sizes, numbers, self._arena.zeros((count, capacity)))
        active, renormalize = self.spec.experts.active, self.spec.experts.renormalize
        calls = [
            Call("route", None, records.Route(self.values[op.scores], rows, routed, capacity, active, renormalize))
        ]
        for (up, activate, down), own in zip(op.experts, map(Rows, *routed), strict=True):
            calls += self._linear(up, None, activate, own, own)
            from_top = rows._replace(size=own.size)
            calls += self._linear(Linear(down.x, op.out, down.names, add=True), None, None, from_top, own)
        return calls

    def _attention(self, op: Attention) -> list[Call]:
        spec, batch, cache = self.spec, self.batch, self.cache
        q_norm, k_norm = map(self._norm, op.qk_norms) if op.qk_norms else (_NO_NORM, _NO_NORM)
        scales = spec.cache_scales[op.layer] if spec.cache_scales else (1.0, 1.0)
        key_unit, value_unit = (float(FLOAT8_GAIN * scale) if cache.form == FLOAT8 else 1.0 for scale in scales)
        attend = records.Attend(
            x=self.values[op.x],
            out=self._value(op.out, spec.heads * spec.head_size),
            step=batch.step,
            turns=self._turns,
            items=batch.tiles,
            item_count=batch.tile_count,
            cache=cache.layer(op.layer),
            like=ONCE,
            block_stride=cache.block_stride,
            head_stride=cache.head_stride,
            heads=spec.heads,
            kv_heads=spec.kv_heads,
            head_size=spec.head_size,
            depth=cache.depth,
            q_norm=q_norm,
            k_norm=k_norm,
            scale=float(op.scale),
            key_unit=key_unit,
            value_unit=value_unit,
            window=op.window or spec.context_length,
            causal=spec.causal,
        )
        remember = attend._replace(items=batch.runs, item_count=batch.run_count)
        return [
            Call("remember", cache.form, remember, batch.run_count, parts=spec.kv_heads),
            Call("attend", cache.form, attend, batch.tile_count, parts=spec.kv_heads),
        ]

    def _rotary_tables(self) -> records.Turns:
        stride, distance = self.cache.depth, 0
        frequencies, sides = self._arena.zeros((2, stride))
        if rotary := self.spec.rotary:
            distance = 1 if rotary.interleaved else rotary.channels // 2
            lower = np.arange(rotary.channels // 2) * (2 if rotary.interleaved else 1)
            frequencies[lower], sides[lower], sides[lower + distance] = rotary.frequencies(), 1, -1
        cos, sin = self._buffers.zeros((2, self.batch.capacity, stride))
        return records.Turns(cos, sin, frequencies, sides, distance, stride)


def _only_feeds(norm: Norm, following: Sequence[Op]) -> bool:
    """Whether a norm's result is used by the next op, a linear layer, and by nothing else."""
    match following:
        case [Linear(x=norm.out), Attention() | Activate()] | [Linear(x=norm.out)]:
            return norm.out != norm.x
    return False


def _inputs(ops: Sequence[Op]) -> set[str]:
    """The values that these ops read before they write them."""
    needed: set[str] = set()
    for op in reversed(ops):
        if not isinstance(op, Embed):
            adds = isinstance(op, Mixture) or (isinstance(op, Linear) and op.add)
            needed = (needed | {op.out} if adds else needed - {op.out}) | {op.x}
    return needed


def chain_prefetches(calls: Sequence[Call], threads: int) -> None:
    """Has each thread, on its last panel of one matmul, fetch its first panel of the next."""
    products = [call.record for call in calls if isinstance(call.record, records.Multiply)]
    for product, following in zip(products, products[1:] + products[:1], strict=True):
        for thread in range(threads):
            last = product.matrix.panels * (thread + 1) // threads - 1
            product.upcoming[last] = following.matrix.data[following.matrix.panels * thread // threads].ctypes.data
