"""A model's architecture as plain data, whatever format it was saved in."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from unmoor.errors import CheckpointError

Activation = Literal["gelu", "gelu_tanh", "silu", "relu", "relu2"]
_SMALLEST_FACTOR, _LARGEST_FACTOR = 1e-30, 1e30


@dataclass(frozen=True)
class Llama3Scaling:
    """Slows the low rotary frequencies, to reach past the context that the model was first trained on."""

    factor: float = 8.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_context: int = 8192


@dataclass(frozen=True)
class Rotary:
    """Rotary positions, on the first `channels` channels of each head."""

    channels: int
    base: float = 10000.0
    interleaved: bool = False  # pair channel 2i with 2i + 1, rather than i with i + channels / 2
    position_divisor: float = 1.0
    llama3: Llama3Scaling | None = None

    def frequencies(self) -> NDArray[np.float32]:
        """Radians per position for each pair of channels."""
        frequencies = self.base ** -(np.arange(0, self.channels, 2) / self.channels)
        if scaling := self.llama3:
            turns = scaling.original_context * frequencies / (2 * math.pi)
            band = scaling.high_freq_factor - scaling.low_freq_factor
            kept = np.clip((turns - scaling.low_freq_factor) / band, 0, 1)
            frequencies = frequencies * (kept + (1 - kept) / scaling.factor)
        return np.asarray(frequencies / self.position_divisor, np.float32)


@dataclass(frozen=True)
class Experts:
    """A mixture of `count` MLPs, of which a softmax router picks `active` for each token."""

    count: int
    active: int
    renormalize: bool  # make the picked experts' shares add up to one


@dataclass(frozen=True, kw_only=True)
class Spec:
    """Everything that decides a model's arithmetic, but for its weights."""

    family: str  # for people to read; no arithmetic depends on it
    vocab_size: int  # without padding rows
    context_length: int
    hidden_size: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    ffn_size: int

    causal: bool = True  # an encoder's tokens also see the tokens after them
    # "parallel" feeds attention and the MLP the same input; "post_norm" normalizes after each residual sum.
    block: Literal["pre_norm", "post_norm", "parallel"] = "pre_norm"
    shared_norm: bool = False  # a parallel block has one norm for both branches

    norm: Literal["layer", "rms"] = "layer"
    norm_eps: float = 1e-5
    norm_plus_one: bool = False  # norms multiply by 1 + weight
    qk_norm: bool = False

    rotary: Rotary | None = None  # None means a learned table of positions
    windows: tuple[int | None, ...] = ()  # per layer, how many tokens a token sees, itself included; () is no limit
    attention_scale: float | None = None  # None means 1 / sqrt(head_size)
    cache_scales: tuple[tuple[float, float], ...] = ()  # per layer, the scales of keys and values cached as FP8

    activation: Activation = "gelu"
    gated: bool = False
    experts: Experts | None = None

    embedding_scale: float = 1.0
    embedding_norm: bool = False
    token_types: int = 0
    # "masked_lm" is dense, activation and norm ahead of the output matrix; "none" gives hidden states only.
    head: Literal["lm", "masked_lm", "none"] = "lm"
    head_activation: Activation = "gelu"
    tied_embeddings: bool = False

    def __post_init__(self) -> None:
        sizes = ("vocab_size", "context_length", "hidden_size", "layers", "heads", "kv_heads", "head_size", "ffn_size")
        for name in sizes:
            if not _is_size(size := getattr(self, name)):
                raise CheckpointError(f"The checkpoint gives {name} as {size!r}; it must be a positive whole number.")
        for name, value in self._factors().items():
            if not _SMALLEST_FACTOR <= value <= _LARGEST_FACTOR:
                raise CheckpointError(f"The checkpoint gives {name} as {value!r}; it must be a positive float32.")
        if not 0 <= self.norm_eps <= _LARGEST_FACTOR:
            raise CheckpointError(f"The checkpoint gives the norms' epsilon as {self.norm_eps!r}, which cannot be.")
        if self.heads % self.kv_heads:
            raise CheckpointError(f"{self.heads} attention heads cannot share {self.kv_heads} key-value heads evenly.")
        if self.rotary and (self.rotary.channels % 2 or not 0 < self.rotary.channels <= self.head_size):
            raise CheckpointError(f"Rotary positions cannot turn {self.rotary.channels} of {self.head_size} channels.")
        if self.experts and not 0 < self.experts.active <= self.experts.count:
            raise CheckpointError(f"A router cannot pick {self.experts.active} of {self.experts.count} experts.")
        if self.experts and self.block == "post_norm":
            raise CheckpointError("A mixture of experts in a post-norm block is not supported.")
        if self.cache_scales and len(self.cache_scales) != self.layers:
            raise CheckpointError(
                f"The checkpoint has cache scales for {len(self.cache_scales)} of {self.layers} layers."
            )
        if len(self.windows) not in (0, self.layers) or not all(w is None or _is_size(w) for w in self.windows):
            raise CheckpointError(f"{self.windows} is not one attention window for each of {self.layers} layers.")

    def _factors(self) -> dict[str, float]:
        factors = {"the embedding scale": self.embedding_scale, "the attention scale": self.attention_scale or 1}
        if rotary := self.rotary:
            factors |= {"the rotary base": rotary.base, "the rotary scaling factor": rotary.position_divisor}
        return factors


def _is_size(value: object) -> bool:
    return type(value) is int and 0 < value < 2**31
