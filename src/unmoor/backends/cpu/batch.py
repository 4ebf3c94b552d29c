"""Writes a step's spans into the tables that the kernels read. Nothing reaches a kernel without being checked here."""

from collections.abc import Sequence

import numpy as np

from unmoor.backends.cpu.cache import Cache
from unmoor.backends.cpu.machine import Arena
from unmoor.backends.cpu.records import Rows, Step
from unmoor.backends.cpu.target import Target
from unmoor.backends.protocol import Span
from unmoor.model.spec import Spec


class Batch:
    def __init__(self, spec: Spec, target: Target, capacity: int, cache: Cache) -> None:
        self.spec, self.target, self.capacity, self.cache = spec, target, capacity, cache
        arena = Arena()
        self.group = spec.heads // spec.kv_heads
        self._counts = arena.zeros((4, 1), np.int64)
        token_count, output_count, self.run_count, self.tile_count = self._counts
        everyone, ones = arena.copy(np.arange(capacity, dtype=np.int32)), arena.copy(np.ones(capacity, np.float32))
        self.tokens = Rows(token_count, everyone, ones)
        self.wanted = Rows(output_count, arena.zeros(capacity, np.int32), ones)
        self.outputs = Rows(output_count, everyone, ones)  # the wanted rows, once they are moved to the top
        self.runs = arena.zeros(capacity, np.int32)  # see the kernels `remember` and `attend`
        self.tiles = arena.zeros(capacity * self.group, np.int32)
        most_blocks = capacity * (-(-spec.context_length // target.panel) if spec.causal else 1)
        self.step = Step(*(np.zeros(size, np.int32) for size in (capacity, capacity, capacity, most_blocks)))

    def fill(self, spans: Sequence[Span]) -> None:
        block_size, tile_rows, group = self.target.panel, self.target.tile_rows, self.group
        positions: list[int] = []
        tables: list[int] = []
        ends: list[int] = []
        blocks: list[int] = []
        wanted: list[int] = []
        runs: list[int] = []
        tiles: list[int] = []
        for span in spans:
            first, count, start = len(positions), len(span.token_ids), span.start
            end, needed = first + count, -(-(start + count) // block_size)
            if not (0 <= start < start + count <= self.spec.context_length and 0 <= span.outputs <= count):
                raise ValueError(f"A span of {count} tokens at {start}, with {span.outputs} outputs, is out of range.")
            if start and not self.spec.causal:
                raise ValueError("An encoder's span is its whole sequence.")
            if needed > len(span.blocks):
                raise ValueError(f"A span needs {needed} cache blocks and has {len(span.blocks)}.")
            positions += range(start, start + count)
            tables += [len(blocks)] * count
            ends += [end] * count
            blocks += span.blocks[:needed]
            wanted += range(end - span.outputs, end)
            if count * group <= tile_rows:
                tiles.append(2 * first * group + 1)
            else:
                tiles += range(2 * first * group, 2 * end * group, 2 * tile_rows)
                runs += first, *range(first + block_size - start % block_size, end, block_size)
        if not 0 < len(positions) <= self.capacity:
            raise ValueError(f"A step takes 1 to {self.capacity} tokens, not {len(positions)}.")
        if min(blocks) < 0 or (highest := max(blocks)) >= self.cache.block_count:
            raise ValueError(f"The cache has only {self.cache.block_count} blocks.")
        if highest >= self.cache.touched:
            self.cache.touched = highest + 1
        tables_to_fill = (*self.step, self.wanted.numbers, self.runs, self.tiles)
        for table, entries in zip(tables_to_fill, (positions, tables, ends, blocks, wanted, runs, tiles), strict=True):
            table[: len(entries)] = entries
        self._counts[:, 0] = len(positions), len(wanted), len(runs), len(tiles)
