"""All that differs between a CPU and a GPU. The rest of the back end is the same code on both."""

import contextlib
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from unmoor.backends.cpu.machine import free_memory
from unmoor.backends.torch.arrays import from_numpy
from unmoor.backends.torch.plain import Kernels

_capturing = threading.Lock()  # a process may capture one graph at a time, and free no memory meanwhile


class Device:
    """The CPU."""

    cache_share = 0.5  # of the memory that the weights and a step leave free
    is_checked = False  # whether loading compares its kernels and recordings with plain torch
    place = torch.device("cpu")
    kernels = Kernels()

    def current(self) -> AbstractContextManager[Any]:
        """Entered around all work, by whichever thread does it."""
        return contextlib.nullcontext()

    def free_memory(self) -> int:
        return free_memory()

    def upload(self, array: NDArray[Any]) -> Tensor:
        """Queues a copy behind the work so far, without waiting for it."""
        return from_numpy(array)

    def download(self, tensor: Tensor) -> Callable[[], NDArray[Any]]:
        """Queues a copy. The function waits for that copy, and not for the work queued after it."""
        return tensor.clone().numpy

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        """Makes work cheap to repeat. It must take its inputs from fixed buffers, and never wait for a result."""
        return work

    def release(self) -> None:
        """Hands back the memory of tensors that have been dropped."""


class Gpu(Device):
    cache_share = 0.9
    is_checked = True

    def __init__(self, name: str) -> None:
        from unmoor.backends.torch.kernels.launching import TritonKernels

        self.place = torch.device(name)
        self.kernels = TritonKernels(native_fp8=torch.cuda.get_device_capability(name) >= (8, 9))
        self._pool = torch.cuda.graph_pool_handle()
        self._recording_stream = torch.cuda.Stream(self.place)

    def current(self) -> AbstractContextManager[Any]:
        return torch.cuda.device(self.place)

    def free_memory(self) -> int:
        self.release()
        return torch.cuda.mem_get_info(self.place)[0]

    def upload(self, array: NDArray[Any]) -> Tensor:
        # Torch does not reuse pinned memory until the copies from it have run.
        return from_numpy(array).pin_memory().to(self.place, non_blocking=True)

    def download(self, tensor: Tensor) -> Callable[[], NDArray[Any]]:
        copy = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor, non_blocking=True)
        copied = torch.cuda.current_stream().record_event()

        def wait() -> NDArray[Any]:
            copied.synchronize()
            return copy.numpy()

        return wait

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        # A capture can neither compile kernels nor set up cuBLAS and NCCL, so the work first runs on the same stream.
        self._recording_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._recording_stream):
            work()
        graph = torch.cuda.CUDAGraph()
        # Other threads, such as another model's engine or NCCL's watchdog, may use CUDA meanwhile.
        with _capturing, torch.cuda.graph(graph, self._pool, self._recording_stream, capture_error_mode="thread_local"):
            work()
        return graph.replay

    def release(self) -> None:
        if _capturing.acquire(blocking=False):  # a capture starts by doing the same
            try:
                torch.cuda.empty_cache()
            finally:
                _capturing.release()


def open_device(name: str) -> Device:
    return Device() if name == "cpu" else Gpu(name)
