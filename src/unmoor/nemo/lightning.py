"""The part of `nemo.lightning` that inference scripts use.

The devices, the tensor and pipeline parallel sizes and the precision are honoured. Options about training, and other
kinds of parallelism, change no result, and are taken and left unused.
"""

from typing import Any

from unmoor.choices import DType
from unmoor.errors import UnmoorError

_DTYPES: dict[str, DType] = {
    **dict.fromkeys(("float32", "fp32", "32", "32-true"), "float32"),
    **dict.fromkeys(("bfloat16", "bf16", "bf16-mixed", "bf16-true"), "bfloat16"),
    **dict.fromkeys(("float16", "fp16", "16", "16-mixed", "16-true"), "float16"),
}


def dtype_of(precision: object) -> DType | None:
    """Unmoor's name for a torch dtype or a Lightning precision."""
    name = str(precision).lower().removeprefix("torch.")
    if precision is not None and name not in _DTYPES:
        raise UnmoorError(f"The precision {precision} is not supported. Use float32, bfloat16 or float16.")
    return _DTYPES.get(name)


class MegatronStrategy:
    def __init__(
        self,
        tensor_model_parallel_size: int = 1,
        pipeline_model_parallel_size: int = 1,
        *,
        context_parallel_size: int = 1,
        expert_model_parallel_size: int = 1,
        sequence_parallel: bool = False,
        init_model_parallel: bool = True,
        **training_options: Any,
    ) -> None:
        self.tensor_model_parallel_size = tensor_model_parallel_size
        self.pipeline_model_parallel_size = pipeline_model_parallel_size
        self.context_parallel_size = context_parallel_size
        self.expert_model_parallel_size = expert_model_parallel_size
        self.sequence_parallel = sequence_parallel
        self.init_model_parallel = init_model_parallel


class MegatronMixedPrecision:
    def __init__(
        self, precision: str, params_dtype: str | None = None, *, fp8: str | None = None, **training_options: Any
    ) -> None:
        if fp8:
            raise UnmoorError(f"fp8={fp8!r} is not supported. Leave it out, to compute in the given precision.")
        self.params_dtype = dtype_of(params_dtype or precision)


class Trainer:
    def __init__(
        self,
        *,
        accelerator: str = "auto",
        devices: int | list[int] | str = 1,
        num_nodes: int = 1,
        strategy: MegatronStrategy | None = None,
        plugins: MegatronMixedPrecision | list[Any] | None = None,
        precision: str | None = None,
        **training_options: Any,
    ) -> None:
        self.accelerator, self.devices, self.num_nodes = accelerator, devices, num_nodes
        self.strategy = strategy or MegatronStrategy()
        listed = plugins if isinstance(plugins, list) else [plugins]
        chosen = (plugin.params_dtype for plugin in listed if isinstance(plugin, MegatronMixedPrecision))
        self.params_dtype = next(chosen, dtype_of(precision))
