"""What opening a checkpoint takes, and what it gives."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from unmoor.model.spec import Spec
from unmoor.model.weights import Weights
from unmoor.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Supplied:
    """What the user adds to a checkpoint that does not record it, and how the caller wants it opened."""

    tokenizer: Tokenizer | None = None  # --tokenizer
    heads: int | None = None  # --heads
    exact_merge: bool = True  # see `open_checkpoint`
    fetch_tokenizer: bool = True


@dataclass(frozen=True)
class Pooling:
    """How hidden states become one embedding."""

    mode: Literal["mean", "first", "last", "max"]
    normalize: bool = True
    max_tokens: int | None = None
    refusal: str | None = None  # why there can be no embeddings; the model is good for everything else


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """An opened checkpoint. No weight has been read yet."""

    format: str  # for people: "NeMo 1 (zarr)"
    spec: Spec
    weights: Weights
    load_tokenizer: Callable[[], Tokenizer]  # raises CheckpointError, naming --tokenizer, if there is none
    tokenizer_description: str | None  # for people: "SentencePiece"; None if the user has to supply one
    tensor_parallel: int | None = 1  # as saved; None if the format does not tell
    pipeline_parallel: int | None = 1
    generation_config: Mapping[str, Any] = field(default_factory=dict)  # with Hugging Face's keys
    provenance: Mapping[str, Any] = field(default_factory=dict)  # how Unmoor quantized it
    pooling: Pooling | None = None
    extra_weights: Weights = field(default_factory=dict)  # BERT's "pooler" and "binary_head", kept for conversion
