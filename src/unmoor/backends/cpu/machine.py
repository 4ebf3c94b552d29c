"""The cores and memory that this process may use, inside a container too."""

import contextlib
import ctypes
import itertools
import math
import mmap
import os
import platform
import resource
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from numpy.typing import DTypeLike, NDArray

from unmoor.backends.cpu.target import padded
from unmoor.errors import UnmoorError

CGROUP, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# A group's limit and its use, in versions 2 and 1, by the prefix of their names in memory.stat.
_MEMORY_FILES = {"": ("memory.max", "memory.current"), "total_": ("memory.limit_in_bytes", "memory.usage_in_bytes")}
_HUGE_PAGE = 2 << 20
_REGION = 64 << 20


def _words(file: Path) -> list[str]:
    try:
        return file.read_text().split()
    except OSError:
        return []


def _numbers(group: Path, *files: str) -> list[int]:
    """The numbers in a control group's files, or none if they are missing or set no limit."""
    words = [word for name in files for word in _words(group / name)]
    return list(map(int, words)) if all(map(str.isdigit, words)) else []


def _groups(controller: str) -> Iterator[Path]:
    """This process's control groups and those above them, in versions 1 and 2. Any of them may set a limit."""
    for _, controllers, path in (line.split(":", 2) for line in _words(MEMBERSHIP) if line.count(":") > 1):
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (CGROUP / (controllers and controller) / group for group in (own, *own.parents))


def usable_cores() -> int:
    """A second thread on one core would share its vector units, so only physical cores count."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores = [allowed, psutil.cpu_count(logical=False) or allowed]
    for group in _groups("cpu"):
        if quota := _numbers(group, "cpu.max") or _numbers(group, "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            cores.append(quota[0] // quota[1])
    return max(1, min(cores))


def free_memory() -> int:
    left = [psutil.virtual_memory().available]
    for group in _groups("memory"):
        for prefix, files in _MEMORY_FILES.items():
            if len(sizes := _numbers(group, *files)) == 2:
                counts = dict(itertools.pairwise(_words(group / "memory.stat")))
                cached_files = sum(int(counts.get(prefix + kind, 0)) for kind in ("active_file", "inactive_file"))
                left.append(sizes[0] - sizes[1] + cached_files)
    if (address_space := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        left.append(address_space - psutil.Process().memory_info().vms)
    return max(0, min(left))


def trim_heap() -> None:
    """glibc keeps freed memory that lies between blocks in use, which after much large work is gigabytes."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


class Arena:
    """Zeroed arrays on cache lines and huge pages. They take memory only as they are written."""

    def __init__(self) -> None:
        self._free = np.empty(0, np.uint8)

    def zeros(self, shape: int | tuple[int, ...], dtype: DTypeLike = np.float32) -> NDArray[Any]:
        size = (shape if isinstance(shape, int) else math.prod(shape)) * np.dtype(dtype).itemsize
        if padded(size) > len(self._free):
            self._free = _map(padded(max(size, _REGION), _HUGE_PAGE))
        taken, self._free = self._free[:size], self._free[padded(size) :]
        return taken.view(dtype).reshape(shape)

    def copy(self, array: NDArray[Any]) -> NDArray[Any]:
        """A vector, padded with zeros."""
        result = self.zeros(padded(len(array)), array.dtype)
        result[: len(array)] = array
        return result


def _map(size: int) -> NDArray[np.uint8]:
    """At least that many bytes, starting on a huge page."""
    try:
        region = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise UnmoorError(f"Cannot reserve {size / 1e9:.2f} GB more for the model: {error.strerror}.") from error
    with contextlib.suppress(AttributeError, OSError):  # not every system has huge pages
        region.madvise(mmap.MADV_HUGEPAGE)
    data = np.frombuffer(region, np.uint8)
    return data[-data.ctypes.data % _HUGE_PAGE :]
