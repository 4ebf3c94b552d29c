"""One version of a model in a repository: the file that describes it, as Unmoor or the Triton CLI wrote it."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from unmoor.choices import DIALECT_NAMES
from unmoor.errors import RepositoryError, UnmoorError
from unmoor.text_files import read_text

if TYPE_CHECKING:
    from unmoor.api import Model
    from unmoor.serve.tensors import TensorModel

DESCRIPTION = "unmoor.json"
VLLM_ARGUMENTS = "model.json"
FORMAT = 1  # raise it when an older release would misread the file, and keep reading every earlier format
SOURCE_OPTIONS = ("tokenizer", "adapter")

OPTION_TYPES: Mapping[str, type] = {
    **dict.fromkeys((*SOURCE_OPTIONS, "dtype", "quantize", "kv_cache", "device", "chat_template"), str),
    **dict.fromkeys(("threads", "tensor_parallel", "pipeline_parallel", "heads", "cache_tokens", "max_context"), int),
    "speculate": bool,
}

_VLLM_COUNTS = {
    "tensor_parallel_size": "tensor_parallel",
    "pipeline_parallel_size": "pipeline_parallel",
    "max_model_len": "max_context",
}
_VLLM_DTYPES = {"half": "float16", "float": "float32"}
# These tune vLLM's speed, memory or logs, or name where it keeps files. None of them changes an answer.
_VLLM_HARMLESS = frozenset(
    {
        "async_scheduling", "block_size", "compilation_config", "cpu_offload_gb", "disable_custom_all_reduce",
        "disable_log_requests", "disable_log_stats", "distributed_executor_backend", "download_dir",
        "enable_chunked_prefill", "enable_log_requests", "enable_prefix_caching", "enforce_eager",
        "gpu_memory_utilization", "guided_decoding_backend", "max_context_len_to_capture", "max_logprobs",
        "max_num_batched_tokens", "max_num_seqs", "max_parallel_loading_workers", "max_seq_len_to_capture",
        "num_gpu_blocks_override", "num_scheduler_steps", "preemption_mode", "served_model_name", "swap_space",
        "trust_remote_code", "use_tqdm_on_load", "use_v2_block_manager", "worker_use_ray",
    }
)  # fmt: skip
# These change answers, and are accepted only at the values that ask for nothing special.
_VLLM_NEUTRAL: Mapping[str, tuple[object, ...]] = {
    "data_parallel_size": (1,),
    "enable_lora": (False,),
    "generation_config": ("auto",),
    "kv_cache_dtype": ("auto",),
    "load_format": ("auto", "pt", "safetensors"),
    "seed": (0,),
    "skip_tokenizer_init": (False,),
    "task": ("auto", "generate"),
    "tokenizer_mode": ("auto", "slow"),
}


@dataclass(frozen=True, kw_only=True)
class StoredModel:
    """How to load one version of a model, and how to present it to clients."""

    name: str
    version: int = 1
    source: str
    dialect: str = "vllm"
    options: Mapping[str, Any] = field(default_factory=dict)  # keywords of `unmoor.load`
    max_batch_size: int | None = None  # None leaves it to the dialect, as it does for `decoupled`
    decoupled: bool | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.source, str) or not self.source:
            raise RepositoryError(f"Model '{self.name}' names no source checkpoint.")
        if self.dialect not in DIALECT_NAMES:
            raise RepositoryError(f"'{self.dialect}' is not a backend. Choose from {', '.join(DIALECT_NAMES)}.")
        for option, value in self.options.items():
            if option not in OPTION_TYPES:
                raise RepositoryError(f"Model '{self.name}' sets '{option}', not one of {', '.join(OPTION_TYPES)}.")
            if type(value) is not OPTION_TYPES[option]:
                kind = {int: "a whole number", str: "text", bool: "true or false"}[OPTION_TYPES[option]]
                raise RepositoryError(f"Model '{self.name}' sets '{option}' to {value!r}; it must be {kind}.")

    def load(self, memory_share: float = 1.0) -> "Model":
        from unmoor.api import load

        return load(self.source, **self.options, memory_share=memory_share)

    def serve(self, memory_share: float) -> "TensorModel":
        from unmoor.serve.dialects import tensor_model

        return tensor_model(self.load(memory_share), self.dialect, self.decoupled, self.max_batch_size)

    def description(self) -> str:
        """The text of its `unmoor.json`."""
        fields = {"format": FORMAT, "source": self.source, "backend": self.dialect, "options": dict(self.options)}
        return json.dumps(fields, indent=2) + "\n"


def read_version(folder: Path) -> StoredModel:
    """Reads a folder such as `~/models/gpt2/1`."""
    if (folder / DESCRIPTION).exists():
        return _read_description(folder)
    if (folder / VLLM_ARGUMENTS).exists():
        return _read_vllm_arguments(folder)
    raise RepositoryError(f"{folder} holds neither {DESCRIPTION} nor {VLLM_ARGUMENTS}. Import the model again.")


def mentioned_paths(folder: Path) -> list[Path]:
    """The files and folders that a version's description names, even if the rest of it cannot be served."""
    sources = []
    for file in (DESCRIPTION, VLLM_ARGUMENTS):
        with suppress(UnmoorError):
            fields = _read_object(folder / file)
            fields |= fields["options"] if isinstance(fields.get("options"), dict) else {}
            sources += [fields.get(key) for key in ("source", "model", *SOURCE_OPTIONS)]
    paths = [os.path.expanduser(text.removeprefix("local:")) for text in sources if isinstance(text, str)]  # noqa: PTH111
    return [Path(path).absolute() for path in paths if os.path.exists(path)]  # noqa: PTH110


def _read_object(path: Path) -> dict[str, Any]:
    try:
        fields = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise RepositoryError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(fields, dict):
        raise RepositoryError(f"{path} must hold one JSON object.")
    return _without_nulls(fields)


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


def _read_description(folder: Path) -> StoredModel:
    path = folder / DESCRIPTION
    fields = _read_object(path)
    if type(fields.get("format")) is not int:
        raise RepositoryError(f'{path} does not give its format as a number. Write "format": {FORMAT}.')
    if (written := fields.pop("format")) != FORMAT:
        raise RepositoryError(f"{path} has format {written}, and this release reads format {FORMAT}. Upgrade Unmoor.")
    source, dialect, options = fields.pop("source", ""), fields.pop("backend", "vllm"), fields.pop("options", {})
    if fields:
        raise RepositoryError(f"{path} has {', '.join(fields)}; it takes format, source, backend and options.")
    if not isinstance(options, dict):
        raise RepositoryError(f"The options in {path} must be a JSON object.")
    return StoredModel(
        name=folder.parent.name,
        version=int(folder.name),
        source=source,
        dialect=str(dialect).lower(),
        options=_without_nulls(options),
    )


def _read_vllm_arguments(folder: Path) -> StoredModel:
    path = folder / VLLM_ARGUMENTS
    arguments = _read_object(path)
    options = {ours: arguments.pop(key) for key, ours in _VLLM_COUNTS.items() if type(arguments.get(key)) is int}
    if (dtype := str(arguments.pop("dtype", "auto"))) != "auto":
        options["dtype"] = _VLLM_DTYPES.get(dtype, dtype)
    if (device := str(arguments.pop("device", "auto"))) != "auto":
        options["device"] = device
    if "model" not in arguments:
        raise RepositoryError(f'{path} names no "model".')
    model, revision = arguments.pop("model"), arguments.pop("revision", None)
    if "tokenizer" in arguments or "tokenizer_revision" in arguments:
        tokenizer = arguments.pop("tokenizer", model)
        options["tokenizer"] = _vllm_source(str(tokenizer), arguments.pop("tokenizer_revision", None))
    refused = [
        f"{key}={json.dumps(value)}"
        for key, value in arguments.items()
        if key not in _VLLM_HARMLESS and value not in _VLLM_NEUTRAL.get(key, ())
    ]
    if refused:
        raise RepositoryError(f"{path} sets {', '.join(refused)}, which Unmoor cannot honour. Change or remove it.")
    source = _vllm_source(str(model), revision)
    return StoredModel(name=folder.parent.name, version=int(folder.name), source=source, options=options)


def _vllm_source(name: str, revision: str | None) -> str:
    """vLLM takes a name for a path if a checkpoint is there, and otherwise for an id on the Hugging Face hub."""
    if name.startswith(("/", ".")) or Path(name, "config.json").exists():
        return f"local:{name}"
    return f"hf:{name}@{revision}" if revision else f"hf:{name}"
