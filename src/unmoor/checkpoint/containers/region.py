"""A range of bytes in a file: a whole file, or a member of an archive."""

import io
import math
import mmap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from unmoor.errors import CheckpointError

_LFS_POINTER = b"version https://git-lfs"
_LFS_POINTER_SIZES = range(100, 200)
_SMALLEST_MAPPED = 1 << 16  # a mapping holds a file descriptor, which a bias or a norm is not worth
_MAX_READ_WHOLE = 256 << 20  # an index, a config or a tokenizer; weights are mapped
_MAX_AXES, _MAX_AXIS = 16, 1 << 48
_MALFORMED = (ArithmeticError, AttributeError, EOFError, LookupError, RecursionError, TypeError, ValueError)


def damaged(name: str, detail: object) -> CheckpointError:
    return CheckpointError(f"{name} is truncated or damaged ({detail}). Download or copy it again.")


@contextmanager
def parsing(name: str, *errors: type[Exception]) -> Iterator[None]:
    """Reports data that does not have its format's structure as damage to the file `name`."""
    malformed = _MALFORMED + errors
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"Cannot read {name}: {error.strerror or error}.") from error
    except malformed as error:
        raise damaged(name, f"{type(error).__name__}: {str(error)[:200]}") from error


def checked_sizes(values: Iterable[Any]) -> tuple[int, ...]:
    """A shape, strides or offsets as a file declares them, for use while `parsing`."""
    sizes = tuple(islice(values, _MAX_AXES + 1))
    if len(sizes) > _MAX_AXES or not all(type(size) is int and 0 <= size < _MAX_AXIS for size in sizes):
        raise ValueError(f"a tensor must have at most {_MAX_AXES} axes, with whole sizes from 0 to 2^48")
    return sizes


class OpenFile(Protocol):
    def fileno(self) -> int: ...


@dataclass(frozen=True)
class Region:
    name: str  # for messages
    file: Path | OpenFile
    offset: int
    size: int

    @classmethod
    def of(cls, path: Path) -> "Region":
        with parsing(str(path)):
            if not path.is_file():
                raise CheckpointError(f"{path} is missing, or is not a file.")
            return cls(str(path), path, 0, path.stat().st_size).real()

    def real(self) -> "Region":
        """This region, unless it only stands in for a file that Git has not fetched."""
        if self.size in _LFS_POINTER_SIZES and self.starts_with(_LFS_POINTER):
            raise CheckpointError(f"{self.name} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
        return self

    def slice(self, offset: int, size: int, name: str | None = None) -> "Region":
        if type(offset) is not int or type(size) is not int or not 0 <= offset <= offset + size <= self.size:
            raise damaged(self.name, f"it has {self.size} bytes, but should have {size} bytes at offset {offset}")
        return Region(name or self.name, self.file, self.offset + offset, size)

    def starts_with(self, prefix: bytes) -> bool:
        return self.view()[: len(prefix)] == prefix

    def view(self) -> memoryview:
        """The bytes, mapped for as long as the view or anything made from it lives."""
        if not self.size:
            return memoryview(b"")
        lead = self.offset % mmap.ALLOCATIONGRANULARITY
        with (
            parsing(self.name),
            self.file.open("rb") if isinstance(self.file, Path) else nullcontext(self.file) as file,
        ):
            mapping = mmap.mmap(file.fileno(), lead + self.size, access=mmap.ACCESS_READ, offset=self.offset - lead)
        return memoryview(mapping)[lead:]

    def map(self, dtype: np.dtype[Any], shape: tuple[int, ...], offset: int = 0, align: bool = True) -> NDArray[Any]:
        """A C-order array, unmapped when it is dropped. With `align`, data at an odd address is copied instead."""
        array = np.frombuffer(self.slice(offset, math.prod(shape) * dtype.itemsize).view(), dtype).reshape(shape)
        return array if (array.flags.aligned or not align) and array.nbytes >= _SMALLEST_MAPPED else array.copy()

    def open(self) -> io.RawIOBase:
        return _Reader(self.view())

    def bytes(self, limit: int = _MAX_READ_WHOLE) -> bytes:
        if self.size > limit:
            raise CheckpointError(f"{self.name} has {self.size:,} bytes; the limit for its kind is {limit >> 20} MiB.")
        return self.view().tobytes()


class _Reader(io.RawIOBase):
    """`io.BytesIO` without its copy."""

    def __init__(self, view: memoryview) -> None:
        self._view, self._position = view, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, len(self._view))[whence])
        return self._position

    def read(self, size: int = -1) -> bytes:
        data = self._view[self._position : None if size < 0 else self._position + size].tobytes()
        self._position += len(data)
        return data
