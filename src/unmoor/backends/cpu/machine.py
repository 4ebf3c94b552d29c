"""The cores and memory that this process may use, inside a container too."""

import math
import mmap
import os
import resource
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from numpy.typing import DTypeLike, NDArray

from unmoor.backends.cpu.target import padded

CGROUP = Path("/sys/fs/cgroup")
_HUGE_PAGE = 2 << 20
_REGION = 64 << 20


def _limits(*files: str) -> list[int]:
    """The numbers in these control-group files, or none if one is missing or sets no limit."""
    try:
        return [int(word) for name in files for word in (CGROUP / name).read_text().split()]
    except (OSError, ValueError):
        return []


def usable_cores() -> int:
    """A second thread on one core would share its vector units, so only physical cores count."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores = min(allowed, psutil.cpu_count(logical=False) or allowed)
    quota = _limits("cpu.max") or _limits("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    return max(1, min(cores, quota[0] // quota[1])) if quota and quota[0] > 0 else cores


def free_memory() -> int:
    limit = _limits("memory.max") or _limits("memory/memory.limit_in_bytes")
    own, address_space = psutil.Process().memory_info(), resource.getrlimit(resource.RLIMIT_AS)[0]
    left = [psutil.virtual_memory().available, *(most - own.rss for most in limit)]
    return min(left if address_space == resource.RLIM_INFINITY else [*left, address_space - own.vms])


class Arena:
    """Zeroed arrays on cache lines and huge pages. They take memory only as they are written."""

    def __init__(self) -> None:
        self._free = np.empty(0, np.uint8)

    def zeros(self, shape: int | tuple[int, ...], dtype: DTypeLike = np.float32) -> NDArray[Any]:
        size = (shape if isinstance(shape, int) else math.prod(shape)) * np.dtype(dtype).itemsize
        if padded(size) > len(self._free):
            region = mmap.mmap(-1, padded(max(size, _REGION), _HUGE_PAGE) + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
            if hasattr(mmap, "MADV_HUGEPAGE") and Path("/sys/kernel/mm/transparent_hugepage").exists():
                region.madvise(mmap.MADV_HUGEPAGE)
            self._free = np.frombuffer(region, np.uint8)
            self._free = self._free[-self._free.ctypes.data % _HUGE_PAGE :]
        taken, self._free = self._free[:size], self._free[padded(size) :]
        return taken.view(dtype).reshape(shape)

    def copy(self, array: NDArray[Any], size: int = 0) -> NDArray[Any]:
        """A vector, padded with zeros."""
        result = self.zeros(padded(max(size, len(array))), array.dtype)
        result[: len(array)] = array
        return result
