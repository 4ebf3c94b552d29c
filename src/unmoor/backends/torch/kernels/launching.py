"""Gives each Triton kernel its tiles and its grid. These depend on shapes alone, so a launch can be recorded.

Every tile fits in 99 KB of shared memory, which is all that some GPUs have.
"""

import math

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from unmoor.backends.torch.batch import Batch, tile_rows
from unmoor.backends.torch.functional import Lookup
from unmoor.backends.torch.grids import LIMITS
from unmoor.backends.torch.kernels import attention, matmul, rows
from unmoor.backends.torch.matrix import Compressed
from unmoor.backends.torch.plain import Cache, Kernels
from unmoor.model.graph import Activate, Attention
from unmoor.model.spec import Spec

_ELEMENTS = 1024  # that a program of a row kernel takes, unless a row is longer
_BUSY_WARPS = 1536  # enough to fill the largest GPUs. A small step is cut into parts to come near it
_MOST_KEY_PARTS, _MOST_DEPTH_PARTS = 32, 8


class TritonKernels(Kernels):
    """Every tensor is contiguous. `native_fp8` says that the GPU converts and multiplies FP8 itself."""

    def __init__(self, native_fp8: bool) -> None:
        self._native_fp8 = native_fp8

    def norm(
        self, spec: Spec, lookup: Lookup, name: str, x: Tensor, addend: Tensor | None, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        total, out = x if addend is None else torch.empty_like(x), torch.empty_like(x, dtype=dtype)
        settings = _norm_settings(spec, x.shape[1])
        rows.norm[cdiv(len(x), settings["ROWS"]),](
            x, addend, total, out, *_norm_weights(lookup, name), len(x), float(spec.norm_eps), **settings
        )
        return total, out

    def activate(self, op: Activate, x: Tensor) -> Tensor:
        out = x.new_empty(len(x), x.shape[1] // (1 + op.gated))
        rows.activate[cdiv(out.numel(), _ELEMENTS),](
            x, out, len(x), WIDTH=out.shape[1], FUNCTION=op.function, GATED=int(op.gated), SIZE=_ELEMENTS
        )
        return out

    def store(self, spec: Spec, lookup: Lookup, op: Attention, x: Tensor, batch: Batch, cache: Cache) -> Tensor:
        queries, settings = x.new_empty(len(x), spec.heads, spec.head_size), _norm_settings(spec, spec.head_size)
        norms = [part for name in op.qk_norms for part in _norm_weights(lookup, name)] if op.qk_norms else [None] * 4
        scales = map(float, cache.scales) if cache.scales else (None, None)
        rows.store[cdiv(x.numel() // spec.head_size, settings["ROWS"]),](
            x, queries, *cache.data, batch.slots, batch.turns, *norms, len(x), float(spec.norm_eps), *scales,
            HEADS=spec.heads, KV_HEADS=spec.kv_heads, PAIRS=spec.rotary.channels // 2 if spec.rotary else 0,
            INTERLEAVED=bool(spec.rotary and spec.rotary.interleaved), **settings,
        )  # fmt: skip
        return queries

    def attend(self, spec: Spec, op: Attention, q: Tensor, batch: Batch, cache: Cache) -> Tensor:
        shape, width, columns = batch.shape, spec.head_size, max(16, next_power_of_2(spec.head_size))
        out = results = q.new_empty(len(q), spec.heads * width)
        most = min(_MOST_KEY_PARTS, cdiv(spec.context_length, 128)) if shape.decoding else 1
        tile = _key_tile(columns, q.dtype)
        parts, log_sums = min(most, _parts_to_fill(tile, shape.tiles * spec.kv_heads)), None
        if parts > 1:
            results = q.new_empty((len(q), spec.heads, parts, width), dtype=torch.float32)
            log_sums = results.new_empty(results.shape[:-1])
        key_scale, value_scale = cache.scales or (1.0, 1.0)
        attention.attend[shape.tiles, spec.kv_heads, parts](
            q, *cache.data, results, log_sums, batch.tiles, batch.tables,
            min(op.window or spec.context_length, spec.context_length), float(op.scale * key_scale), float(value_scale),
            KV_HEADS=spec.kv_heads, GROUP=spec.heads // spec.kv_heads, WIDTH=width, BLOCK_SIZE=batch.block_size,
            CAUSAL=spec.causal, NATIVE_FP8=self._native_fp8, ROWS=tile_rows(spec, shape.decoding), COLUMNS=columns,
            **tile,
        )  # fmt: skip
        if parts > 1:
            attention.merge[len(q) * spec.heads,](
                results, log_sums, out, parts, WIDTH=width, PARTS=_MOST_KEY_PARTS, COLUMNS=columns
            )
        return out

    def row_scales(self, x: Tensor, element: str) -> Tensor:
        out, largest = x.new_empty((len(x), 1), dtype=torch.float32), float(LIMITS[element][1])
        rows.row_scales[len(x),](x, out, WIDTH=x.shape[1], LARGEST=largest, SIZE=4 * _ELEMENTS, num_warps=8)
        return out

    def multiply(
        self, weight: Compressed, bias: Tensor | None, x: Tensor, input_scales: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        x = x.to(dtype) if input_scales is None else self._round_inputs(weight, x, input_scales, dtype)
        slabs, outputs, tokens = len(weight.codes), weight.outputs, len(x)
        tile = _product_tile(tokens, x.dtype)
        grid = cdiv(tokens, tile["TOKENS"]), cdiv(outputs, tile["OUTPUTS"])
        parts = min(_MOST_DEPTH_PARTS, _parts_to_fill(tile, math.prod(grid)), cdiv(slabs, 4))
        out = x.new_empty((tokens, outputs), dtype=dtype)
        results = out if parts == 1 else x.new_empty((parts, tokens, outputs), dtype=torch.float32)
        matmul.multiply[(*grid, parts)](
            x, input_scales, weight.codes, weight.scales, weight.zeros, bias, results, tokens, outputs, weight.depth,
            ELEMENT=weight.scheme.element, SCALES=weight.scales_per_slab,
            PER_ROW=0 if input_scales is None else input_scales.stride(0), NATIVE_FP8=self._native_fp8, **tile,
        )  # fmt: skip
        if parts > 1:
            matmul.add_parts[cdiv(out.numel(), _ELEMENTS),](
                results, out, out.numel(), parts, PARTS=_MOST_DEPTH_PARTS, SIZE=_ELEMENTS
            )
        return out

    def _round_inputs(self, weight: Compressed, x: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
        """To bytes, where the GPU can multiply those by the codes as they are."""
        assert weight.scheme.inputs
        element = weight.scheme.inputs.element
        if element == weight.scheme.element and not weight.scales_per_slab:
            dtype = torch.int8 if element == "int8" else torch.uint8 if self._native_fp8 else dtype
        out = torch.empty_like(x, dtype=dtype)
        rows.round_inputs[cdiv(x.numel(), _ELEMENTS),](
            x, scales, out, len(x), WIDTH=x.shape[1], ELEMENT=element, PER_ROW=scales.stride(0), SIZE=_ELEMENTS
        )
        return out


def _parts_to_fill(tile: dict[str, int], programs: int) -> int:
    return math.ceil(_BUSY_WARPS / (tile["num_warps"] * programs))


def _key_tile(columns: int, dtype: torch.dtype) -> dict[str, int]:
    if dtype == torch.float32:  # without tensor cores, a larger one overflows the registers
        return {"KEYS": 16, "num_warps": 8, "num_stages": 1}
    return {"KEYS": 64 if columns <= 128 else 32, "num_warps": 4, "num_stages": 2}


def _product_tile(tokens: int, dtype: torch.dtype) -> dict[str, int]:
    is_widened = dtype.itemsize > 1
    if dtype == torch.float32 or (is_widened and tokens <= 16):
        # Four warps would take Hopper's larger instruction, which is waited for each time if weights are in registers.
        return {"TOKENS": 8 if tokens <= 8 else 16, "OUTPUTS": 32, "num_warps": 2, "num_stages": 4}
    if tokens <= 16:
        return {"TOKENS": 16, "OUTPUTS": 64, "num_warps": 4, "num_stages": 4}
    if tokens <= 64:
        return {"TOKENS": 64, "OUTPUTS": 64, "num_warps": 4, "num_stages": 3}
    return {"TOKENS": 128, "OUTPUTS": 128, "num_warps": 8, "num_stages": 2 if is_widened else 3}


def _norm_settings(spec: Spec, width: int) -> dict[str, int]:
    columns = next_power_of_2(width)
    return {
        "WIDTH": width,
        "CENTRED": int(spec.norm == "layer"),
        "PLUS_ONE": int(spec.norm_plus_one),
        "ROWS": max(1, _ELEMENTS // columns),
        "COLUMNS": columns,
        "num_warps": 4 if columns <= 2048 else 8,
    }


def _norm_weights(lookup: Lookup, name: str) -> tuple[Tensor | None, Tensor | None]:
    return lookup(f"{name}.weight"), lookup(f"{name}.bias")
