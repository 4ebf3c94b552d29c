"""What this machine can do at best: dot products that never leave the registers, and plain reads of memory."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from numba import njit

from unmoor.backends.cpu.kernels.language import LANES, TARGET, TILE_ROWS
from unmoor.backends.cpu.kernels.pointer import cast, load, prefetch, splat_words, store, zero_sums
from unmoor.backends.cpu.kernels.vector import dot
from unmoor.backends.cpu.machine import Arena, usable_cores
from unmoor.backends.cpu.target import INT8

DOT_ROUNDS = 5_000_000
READ_BYTES = 1 << 30


@dataclass(frozen=True)
class Limits:
    int8_ops: float
    bf16_flops: float
    bytes_per_second: float


def dot_loop(form):
    inputs, weights = form.inputs, form.weights

    @njit(nogil=True)
    def loop(address):
        x = cast(address, inputs)
        sums = zero_sums(x, cast(address, weights), TILE_ROWS)
        w, words = load(cast(address + 1024, weights), 2), splat_words(x, sums)
        for _ in range(DOT_ROUNDS):
            sums = dot(sums, w, words)
        store(cast(address + 2048, "f32"), sums, 2 * LANES)

    return loop, DOT_ROUNDS * 2 * TILE_ROWS * LANES * form.packing * 2


@njit(nogil=True)
def read(address, size):
    words = cast(address, "i32")
    sums = load(words)
    for offset in range(0, size // 4, 16):
        prefetch(address + 4 * offset + 8192)
        sums += load(words + offset)
    store(words, sums)


def best_rate(function, buffers, work, *arguments):
    def once():
        start = time.perf_counter()
        list(threads.map(lambda buffer: function(buffer.ctypes.data, *arguments), buffers))
        return work * len(buffers) / (time.perf_counter() - start)

    with ThreadPoolExecutor(len(buffers)) as threads:
        return max(once() for _ in range(12))


def measure():
    cores = usable_cores()
    buffers = Arena().zeros((cores, READ_BYTES // cores // 4096 * 4096), np.uint8)
    buffers[:] = 0x3C
    bandwidth = best_rate(read, buffers, buffers.shape[1], buffers.shape[1])
    rates = [best_rate(loop, buffers, work) for loop, work in map(dot_loop, (INT8, TARGET.bfloat16))]
    return Limits(*rates, bandwidth)


if __name__ == "__main__":
    limits = measure()
    print(f"int8 {limits.int8_ops / 1e9:.0f} GOPS, bfloat16 {limits.bf16_flops / 1e9:.0f} GFLOPS,", end=" ")
    print(f"memory {limits.bytes_per_second / 1e9:.1f} GB/s")
