"""NeMo's counts of devices, as `unmoor.load`'s keywords."""

import logging
from typing import Any

from unmoor.backends.devices import Launch, has_gpu
from unmoor.errors import UnmoorError
from unmoor.nemo.lightning import Trainer

logger = logging.getLogger(__name__)


def parallel_sizes(devices: int, nodes: int, tensor: int, pipeline: int) -> dict[str, int]:
    """`devices` is for each node. With no tensor parallel size, it takes the devices that the pipeline leaves."""
    if any(type(count) is not int or count < 1 for count in (devices, nodes, tensor, pipeline)):
        raise UnmoorError("The numbers of devices and nodes, and the parallel sizes, must be positive whole numbers.")
    _check_nodes(nodes)
    if (total := devices * nodes) > 1:
        tensor = max(1, total // pipeline) if tensor == 1 else tensor
        if tensor * pipeline != total:
            raise UnmoorError(
                f"Tensor parallel {tensor} and pipeline parallel {pipeline} use {tensor * pipeline} devices, but "
                f"num_devices (--num_gpus) and num_nodes give {total}. For several copies, use serve --replicas."
            )
    return {"tensor_parallel": tensor, "pipeline_parallel": pipeline}


def trainer_placement(trainer: Trainer) -> dict[str, Any]:
    """Scripts written for GPUs also run without one. One process is then the fastest, and gives the same result."""
    tensor, pipeline = trainer.strategy.tensor_model_parallel_size, trainer.strategy.pipeline_model_parallel_size
    on_cpu, split = trainer.accelerator == "cpu", (tensor, pipeline) != (1, 1)
    if not (split and Launch.current()) and (on_cpu or not has_gpu()):
        if split:
            logger.info("Computing in one process on the CPU. The parallel layout does not change the result.")
        return {"device": "cpu"}
    if split:
        _check_nodes(trainer.num_nodes)
    device = "torch:cpu" if on_cpu else "auto"
    if isinstance(ids := trainer.devices, list) and ids and not on_cpu and has_gpu():
        if ids != list(range(ids[0], ids[0] + len(ids))):
            raise UnmoorError(f"devices must be consecutive, not {ids}. Choose others with CUDA_VISIBLE_DEVICES.")
        device = f"cuda:{ids[0]}"
    return {"device": device, "tensor_parallel": tensor, "pipeline_parallel": pipeline}


def _check_nodes(nodes: int) -> None:
    if nodes > 1 and not Launch.current():
        raise UnmoorError(f"num_nodes is {nodes}. Start the program on each of the nodes with torchrun.")
