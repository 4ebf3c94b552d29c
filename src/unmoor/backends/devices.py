"""Where a model runs. Torch is imported only to ask about a GPU that is there."""

import logging
import os
import re
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from unmoor.errors import UnmoorError

logger = logging.getLogger(__name__)

_DRIVER_FILES = (Path("/dev/nvidiactl"), Path("/dev/dxg"))  # on Linux, and under WSL
_OLDEST_GPU = (8, 0)
_INSTALL = "Install Unmoor with its torch extra."


@dataclass(frozen=True)
class Placement:
    device: str  # "cpu", "torch:cpu", or "cuda:N" for the first of this machine's GPUs to use
    tensor_parallel: int = 1
    pipeline_parallel: int = 1

    @property
    def ranks(self) -> int:
        return self.tensor_parallel * self.pipeline_parallel

    def device_of(self, local_rank: int) -> str:
        """Torch's name for the device of one of this machine's ranks."""
        kind, _, first = self.device.partition(":")
        return f"cuda:{int(first) + local_rank}" if kind == "cuda" else "cpu"


@dataclass(frozen=True)
class Launch:
    """This process's place among those that torchrun started."""

    rank: int
    ranks: int
    local_rank: int
    local_ranks: int

    @classmethod
    def current(cls) -> "Launch | None":
        names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
        if not all(name in os.environ for name in names):
            return None
        launch = cls(*(int(os.environ[name]) for name in names))
        return launch if launch.ranks > 1 else None


def place(device: str = "auto", tensor_parallel: int = 1, pipeline_parallel: int = 1) -> Placement:
    """Resolves `auto`, and refuses what this machine cannot do."""
    if not isinstance(device, str) or not re.fullmatch(r"auto|cpu|torch:cpu|cuda(:[0-9]{1,4})?", device):
        raise UnmoorError(f"Unmoor knows no device {device!r}. Use auto, cpu, cuda, cuda:N or torch:cpu.")
    for name, size in {"tensor_parallel": tensor_parallel, "pipeline_parallel": pipeline_parallel}.items():
        if type(size) is not int or size < 1:
            raise UnmoorError(f"{name} must be a positive whole number, not {size!r}.")
    ranks = local_ranks = tensor_parallel * pipeline_parallel
    if ranks > 1 and (launch := Launch.current()):
        if launch.ranks != ranks:
            raise UnmoorError(
                f"torchrun started {launch.ranks} processes, but tensor parallel {tensor_parallel} and pipeline "
                f"parallel {pipeline_parallel} make {ranks} ranks. The two must be equal."
            )
        local_ranks = launch.local_ranks
    if device == "auto":
        device = "cuda" if has_gpu() else "cpu" if ranks == 1 else "torch:cpu"
    if device == "cpu" and ranks > 1:
        raise UnmoorError("Device 'cpu' runs in one process, on all the cores. To split a model, use torch:cpu.")
    if device == "torch:cpu" and not find_spec("torch"):
        raise UnmoorError(f"{'Splitting a model' if ranks > 1 else 'Device torch:cpu'} needs PyTorch. {_INSTALL}")
    if device.startswith("cuda"):
        first = int(device.partition(":")[2] or 0)
        if obstacle := _gpu_obstacle(first, local_ranks):
            raise UnmoorError(f"Unmoor cannot run on device {device!r}. {obstacle}")
        device = f"cuda:{first}"
    return Placement(device, tensor_parallel, pipeline_parallel)


def has_gpu() -> bool:
    """Whether `auto` means a GPU."""
    if not _has_driver():
        return False
    if obstacle := _gpu_obstacle(0, 1):
        logger.info("Using the CPU. %s", obstacle)
    return obstacle is None


def _has_driver() -> bool:
    return any(path.exists() for path in _DRIVER_FILES)


def _gpu_obstacle(first: int, count: int) -> str | None:
    if not _has_driver():
        return "This machine has no NVIDIA GPU. Use auto or cpu."
    if not find_spec("torch"):
        return f"A GPU needs PyTorch. {_INSTALL}"
    import torch

    if not torch.version.cuda or not find_spec("triton"):
        return "A GPU needs a CUDA build of PyTorch, with Triton. Install one."
    present = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if first + count > present:
        return (
            f"The model needs {count} GPU{'s' * (count > 1)} from cuda:{first} on, and PyTorch sees {present}. "
            "Check the parallel sizes, the driver and CUDA_VISIBLE_DEVICES."
        )
    for index in range(first, first + count):
        if torch.cuda.get_device_capability(index) < _OLDEST_GPU:
            return f"{torch.cuda.get_device_name(index)} is older than Ampere, which the GPU kernels need."
    return None
