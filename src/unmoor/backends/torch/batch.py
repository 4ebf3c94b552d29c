"""A step as one array of integers: built on the host, sent to the other ranks, and copied to a fixed buffer."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from unmoor.backends.protocol import Span
from unmoor.model.spec import Spec

DECODE_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)  # decode steps are padded to one of these
LONGEST_DECODE = 16  # tokens in a span of a decode step: one, and its drafts
TILE_FIELDS = 5  # first row, tokens, first position, start of its block table, length of its sequence
_COLUMNS = 5  # token ids, positions, cache slots, type ids, rows of output


class Shape(NamedTuple):
    """All that the work of a step depends on, but for the contents of the buffer."""

    tokens: int
    tiles: int  # runs of one sequence's tokens, which attend together
    outputs: int
    decoding: bool = False  # each token is a tile, and has a row of output
    headed: bool = True

    @classmethod
    def decode(cls, size: int) -> "Shape":
        return cls(size, size, size, decoding=True)

    def sections(self) -> list[int]:
        """Where each column starts, then the tiles and the block tables. Triton compiles anew for odd addresses."""
        sizes = [self.tokens] * _COLUMNS + [self.tiles * TILE_FIELDS]
        return list(accumulate((size + -size % 4 for size in sizes), initial=0))


class Step(NamedTuple):
    shape: Shape
    numbers: NDArray[np.int32]


class Batch:
    """Views of the buffer."""

    def __init__(self, buffer: Tensor, shape: Shape, block_size: int) -> None:
        *starts, tiles, tables = shape.sections()
        self.shape, self.block_size = shape, block_size
        self.token_ids, self.positions, self.slots, self.type_ids, rows = (buffer[s : s + shape.tokens] for s in starts)
        self.rows = rows[: shape.outputs]
        self.tiles = buffer[tiles : tiles + shape.tiles * TILE_FIELDS].view(-1, TILE_FIELDS)
        self.tables = buffer[tables:]
        self.turns: Tensor | None = None  # [tokens, 2, pairs]: the cosines and sines of the rotary angles


def tile_rows(spec: Spec, decoding: bool) -> int:
    """Rows of an attention tile. Each is one token's query head, among those that share a key-value head."""
    return max(16 if decoding else 64, 1 << (spec.heads // spec.kv_heads - 1).bit_length())


@dataclass(frozen=True)
class Packer:
    spec: Spec
    block_size: int
    spare_block: int  # takes the keys and values of padding
    most_decoded: int

    def capacity(self, tokens: int) -> int:
        table = -(-self.spec.context_length // self.block_size) if self.spec.causal else 1
        return Shape(tokens, tokens, tokens).sections()[-1] + 1 + tokens * table

    def padding(self, size: int) -> Step:
        """A decode step that touches only the spare block."""
        return self.pack([Span([0], 0, [self.spare_block], 1)] * size)

    def pack(self, spans: Sequence[Span], headed: bool = True) -> Step:
        lengths = [len(span.token_ids) for span in spans]
        count, size = sum(lengths), self.block_size
        decoding = headed and count <= self.most_decoded and max(lengths) <= LONGEST_DECODE
        per_tile = 1 if decoding else tile_rows(self.spec, False) // (self.spec.heads // self.spec.kv_heads)
        token_ids: list[int] = []
        type_ids: list[int] = []
        positions: list[int] = []
        rows: list[int] = []
        tiles: list[int] = []
        tables, table_starts = [self.spare_block], []
        for span, length in zip(spans, lengths, strict=True):
            row, end = len(token_ids), span.start + length
            for done in range(0, length, per_tile):
                tiles += row + done, min(per_tile, length - done), span.start + done, len(tables), end
            token_ids += span.token_ids
            type_ids += span.type_ids or [0] * length
            positions += range(span.start, end)
            rows += range(row + length - span.outputs, row + length)
            table_starts += [len(tables)] * length
            tables += span.blocks[: -(-end // size)]
        if decoding:
            shape = Shape.decode(DECODE_SIZES[bisect.bisect_left(DECODE_SIZES, count)])
            for row in range(count, shape.tokens):
                tiles += row, 1, 0, 0, 1
        else:
            shape = Shape(count, len(tiles) // TILE_FIELDS, len(rows), headed=headed)
        starts = shape.sections()
        numbers = np.zeros(starts[-1] + len(tables), np.int32)
        numbers[starts[-1] :] = tables
        blocks, offsets = np.divmod(np.array(positions, np.int32), size)
        slots = np.full(shape.tokens, self.spare_block * size)
        slots[:count] = numbers[starts[-1] + np.array(table_starts, np.int32) + blocks] * size + offsets
        columns: list[list[int] | NDArray[np.int64]] = [token_ids, positions, slots, type_ids, rows, tiles]
        for start, column in zip(starts, columns, strict=False):
            numbers[start : start + len(column)] = column
        return Step(shape, numbers)
