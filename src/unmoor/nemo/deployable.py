"""NeMo's deployables: a model together with its tensors."""

import inspect
import random
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from unmoor.api import Model, load
from unmoor.checkpoint import open_checkpoint
from unmoor.errors import UnmoorError
from unmoor.nemo.inference import InferenceRequest, SamplingParams, complete
from unmoor.nemo.layout import parallel_sizes
from unmoor.nemo.lightning import dtype_of
from unmoor.serve.dialects import tensor_model
from unmoor.serve.hosting.deployable import Tensor, batch, first_value, tensors_of
from unmoor.serve.hosting.foreign_host import answer_together
from unmoor.serve.tensors import Replies, TensorModel, TensorRequest, Tensors

__all__ = ["ITritonDeployable", "MegatronLLMDeployable", "Tensor", "batch", "first_value"]

_OTHER_SPLITS = ("context_parallel_size", "expert_model_parallel_size", "expert_tensor_parallel_size")
# These tune NeMo's speed or memory, or say what Unmoor reads from the checkpoint. None changes an answer.
_HARMLESS = (
    "buffer_size_gb", "enable_cuda_graphs", "enable_flash_decode", "inference_batch_times_seqlen_threshold",
    "legacy_ckpt", "legacy_model_format", "max_batch_size", "micro_batch_size", "model_format", "model_type",
    "sequence_parallel",
)  # fmt: skip


class ITritonDeployable(ABC):
    """What `DeployPyTriton` serves. For streaming, add a generator named `triton_infer_fn_streaming`."""

    @property
    @abstractmethod
    def get_triton_input(self) -> Sequence[Tensor]: ...

    @property
    @abstractmethod
    def get_triton_output(self) -> Sequence[Tensor]: ...

    @abstractmethod
    def triton_infer_fn(self, **inputs: Any) -> Any:
        """Maps a batch of inputs to a dict of outputs."""


class MegatronLLMDeployable(ITritonDeployable):
    """A language model behind NeMo's tensors. Keywords that NeMo lacks, such as `quantize`, go to `unmoor.load`."""

    def __init__(
        self,
        nemo_checkpoint_filepath: str | Path | None = None,
        num_devices: int | None = 1,
        num_nodes: int | None = 1,
        existing_model: Model | None = None,
        *,
        megatron_checkpoint_filepath: str | Path | None = None,
        random_seed: int | None = None,
        **options: Any,
    ) -> None:
        for name in _OTHER_SPLITS:
            if options.pop(name, 1) not in (None, 1):
                raise UnmoorError(f"Unmoor splits a model by tensors and by pipeline only. Set {name} to 1.")
        devices = options.pop("num_gpus", None) or num_devices or 1
        splits = [options.pop(f"{kind}_parallel", 1) for kind in ("tensor", "pipeline")]
        tensor = options.pop("tensor_model_parallel_size", None) or splits[0]
        pipeline = options.pop("pipeline_model_parallel_size", None) or splits[1]
        sizes = parallel_sizes(devices, num_nodes or 1, tensor, pipeline)
        options |= {name: size for name, size in sizes.items() if size > 1}
        options = {name: value for name, value in options.items() if name not in _HARMLESS}
        source = nemo_checkpoint_filepath or megatron_checkpoint_filepath
        if existing_model is None:
            if not source:
                raise UnmoorError("MegatronLLMDeployable needs a checkpoint's path, or existing_model.")
            existing_model = _load(source, **options)
        elif not isinstance(existing_model, Model):
            raise UnmoorError("existing_model must come from unmoor.load. Save any other model, and pass its path.")
        elif options:
            raise UnmoorError(f"{', '.join(options)} cannot change existing_model. Pass it to unmoor.load.")
        self.model = existing_model
        self._seeds = None if random_seed is None else random.Random(random_seed)

    @property
    def get_triton_input(self) -> Sequence[Tensor]:
        return tensors_of(self.tensor_model().signature.inputs)

    @property
    def get_triton_output(self) -> Sequence[Tensor]:
        return tensors_of(self.tensor_model().signature.outputs)

    def triton_infer_fn(self, requests: Sequence[Any] | None = None, /, **inputs: Any) -> Any:
        """Answers PyTriton's list of requests with a list, or one request's arrays with a dict."""
        *_, replies = self._answer(requests or [inputs], streaming=False)
        return replies if requests else replies[0]

    def triton_infer_fn_streaming(self, requests: Sequence[Any] | None = None, /, **inputs: Any) -> Iterator[Any]:
        for replies in self._answer(requests or [inputs], streaming=True):
            yield replies if requests else replies[0]

    def generate(
        self, prompts: Sequence[str], inference_params: SamplingParams | None = None
    ) -> list[InferenceRequest]:
        seed = self._seeds.getrandbits(31) if self._seeds else None
        return complete(self.model, prompts, inference_params or SamplingParams(), seed=seed)

    def tensor_model(self, streaming: bool = False, max_batch_size: int | None = None) -> TensorModel:
        """The model as Unmoor's own server takes it. Stopping that server leaves the model open."""
        return _Lent(tensor_model(self.model, "nemo", streaming, max_batch_size), self._seeds)

    def _answer(self, requests: Sequence[Any], streaming: bool) -> Iterator[list[Tensors]]:
        inputs = [{name: _as_served(array) for name, array in request.items()} for request in requests]
        rows = max(len(array) for request in inputs for array in request.values())  # the host has its own limit
        return answer_together(self.tensor_model(streaming, rows), inputs)


class _Lent(TensorModel):
    def __init__(self, inner: TensorModel, seeds: random.Random | None) -> None:
        self._inner, self._seeds = inner, seeds
        self.signature, self.model = inner.signature, inner.model

    def infer(self, request: TensorRequest) -> Replies:
        if self._seeds and "prompts" in request.inputs and not request.inputs.keys() & {"random_seed", "seed"}:
            seeds = [[self._seeds.getrandbits(31)] for _ in request.inputs["prompts"]]
            request.inputs["random_seed"] = np.array(seeds, np.int64)
        return self._inner.infer(request)

    def close(self) -> None:
        """The deployable's owner may serve the model again."""


def _as_served(array: Any) -> Any:
    array = np.asarray(array)
    array = np.char.encode(array) if array.dtype.kind == "U" else array
    return array.astype(object) if array.dtype.kind == "S" else array


def _load(
    source: str | Path,
    params_dtype: object = None,
    inference_max_seq_length: int | None = None,
    **options: Any,
) -> Model:
    if unknown := options.keys() - inspect.signature(load).parameters.keys():
        raise UnmoorError(f"MegatronLLMDeployable does not support {', '.join(sorted(unknown))}.")
    if params_dtype is not None:
        options["dtype"] = dtype_of(params_dtype)
    if inference_max_seq_length is not None:  # a ceiling, which NeMo's scripts often set above the model's own
        supplied: dict[str, Any] = {name: options.get(name) for name in ("tokenizer", "heads")}
        longest = options.get("max_context") or open_checkpoint(source, **supplied).spec.context_length
        options["max_context"] = min(inference_max_seq_length, longest)
    return load(source, **options)
