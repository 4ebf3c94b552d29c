"""A tensor that is stored in pieces: the chunks of a distributed checkpoint, or one shard from each rank."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from unmoor.checkpoint.containers.arrays import STRIP_BYTES, StripedTensor
from unmoor.checkpoint.containers.region import damaged
from unmoor.errors import CheckpointError
from unmoor.model.weights import Tensor


class Tile(NamedTuple):
    corner: tuple[int, ...]
    tensor: Tensor


@dataclass(frozen=True)
class Mosaic:
    name: str  # for messages
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    tiles: Sequence[Tile]

    @classmethod
    def joined(cls, name: str, shards: Sequence[Tensor], axis: int) -> "Mosaic":
        first = shards[0]
        if axis >= len(first.shape) or any((s.shape, s.dtype) != (first.shape, first.dtype) for s in shards):
            raise CheckpointError(f"The shards of {name} do not fit together. The rank files are from different runs.")

        def along(position: int, others: Sequence[int]) -> tuple[int, ...]:
            return (*others[:axis], position, *others[axis + 1 :])

        size, origin = first.shape[axis], [0] * len(first.shape)
        tiles = [Tile(along(rank * size, origin), shard) for rank, shard in enumerate(shards)]
        return cls(name, along(len(shards) * size, first.shape), first.dtype, tiles)

    def unstack(self) -> list["Mosaic"]:
        """One mosaic for each index of the first axis, made of only the tiles that reach it."""
        tiles: list[list[Tile]] = [[] for _ in range(self.shape[0])]
        for corner, tensor in self.tiles:
            for index in range(tensor.shape[0]):
                tiles[corner[0] + index].append(Tile(corner[1:], _index(tensor, index)))
        return [Mosaic(self.name, self.shape[1:], self.dtype, part) for part in tiles]

    def rows(self, ranges: Sequence[range] | None = None) -> Tensor:
        """The given rows in order, or all of them. Reading touches only the tiles that hold some."""
        wanted = [range(self.shape[0])] if ranges is None else ranges
        shape = (sum(map(len, wanted)), *self.shape[1:])

        def read() -> NDArray[Any]:
            return np.require(self._gather(wanted, self._tile_reader()), requirements=["C_CONTIGUOUS", "ALIGNED"])

        def strips() -> Iterator[NDArray[Any]]:
            read_tile, step = self._tile_reader(), 1 + STRIP_BYTES // (math.prod(shape[1:]) * self.dtype.itemsize or 1)
            for rows in wanted:
                for start in range(0, len(rows), step):
                    yield self._gather([rows[start : start + step]], read_tile)

        def window(rows: range, columns: range) -> Tensor:
            starts = accumulate(map(len, wanted), initial=0)
            kept = [run[max(0, rows.start - s) : max(0, rows.stop - s)] for run, s in zip(wanted, starts, strict=False)]
            return self._columns(columns).rows(kept)

        return StripedTensor(shape, self.dtype, read, strips, window)

    def _columns(self, columns: range) -> "Mosaic":
        tiles = []
        for (top, left), tensor in self.tiles:
            if held := range(max(0, columns.start - left), min(tensor.shape[1], columns.stop - left)):
                tiles.append(Tile((top, left + held.start - columns.start), _narrow(tensor, held)))
        return Mosaic(self.name, (self.shape[0], len(columns)), self.dtype, tiles)

    def _tile_reader(self) -> Callable[[int], NDArray[Any]]:
        self._check_cover()
        return cache(lambda index: self.tiles[index].tensor.read())

    def _gather(self, wanted: Sequence[range], read_tile: Callable[[int], NDArray[Any]]) -> NDArray[Any]:
        """A view, where one tile holds them all."""
        shape, result = (sum(map(len, wanted)), *self.shape[1:]), None
        for index, (corner, tensor) in enumerate(self.tiles):
            for source, target in _moves(wanted, corner[0], corner[0] + tensor.shape[0]):
                if (part := read_tile(index)[source]).shape == shape:
                    return part
                result = np.empty(shape, self.dtype) if result is None else result
                columns = [slice(start, start + size) for start, size in zip(corner[1:], part.shape[1:], strict=True)]
                result[target, *columns] = part
        assert result is not None
        return result

    def _check_cover(self) -> None:
        """Boxes cover a box exactly once if and only if their corners, with alternating signs, add up to its own."""
        boxes = [(1, corner, tensor.shape) for corner, tensor in self.tiles]
        signs: Counter[tuple[int, ...]] = Counter()
        for sign, corner, shape in [*boxes, (-1, (0,) * len(self.shape), self.shape)]:
            for ends in product((0, 1), repeat=len(shape)):
                point = tuple(start + end * size for start, end, size in zip(corner, ends, shape, strict=True))
                signs[point] += sign * (-1) ** sum(ends)
        if any(signs.values()):
            raise damaged(self.name, "its chunks overlap or leave gaps")


def check_tiles(mosaic: Mosaic) -> Mosaic:
    """Refuses a declared shape that the tiles do not fill, before anything is allocated for it."""
    inside = all(
        type(start) is type(size) is type(limit) is int and 0 <= start < start + size <= limit
        for corner, tensor in mosaic.tiles
        for start, size, limit in zip(corner, tensor.shape, mosaic.shape, strict=True)
    )
    if not inside or not 0 < sum(math.prod(tile.tensor.shape) for tile in mosaic.tiles) == math.prod(mosaic.shape):
        raise damaged(mosaic.name, "its chunks do not add up to its shape")
    return mosaic


def _index(tensor: Tensor, index: int) -> Tensor:
    return Tensor(tensor.shape[1:], tensor.dtype, lambda: tensor.read()[index])


def _narrow(tensor: Tensor, columns: range) -> Tensor:
    return Tensor((tensor.shape[0], len(columns)), tensor.dtype, lambda: tensor.read()[:, columns.start : columns.stop])


def _moves(ranges: Sequence[range], start: int, stop: int) -> list[tuple[slice, slice]]:
    """For a tile that holds rows `start` to `stop`, which of its rows go where among the wanted ones."""
    moves = []
    for rows, position in zip(ranges, accumulate(map(len, ranges), initial=0), strict=False):
        first, last = bisect_left(rows, start), bisect_left(rows, stop)
        if held := rows[first:last]:
            source = slice(held.start - start, held.stop - start, held.step)
            moves.append((source, slice(position + first, position + last)))
    return moves
