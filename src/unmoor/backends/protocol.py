"""All that the engine knows of a back end."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from unmoor.choices import DType, KvCache, Quantize
from unmoor.errors import EngineError
from unmoor.model.spec import Spec

MOST_LOGPROBS = 20  # likeliest tokens that a pick may ask for
IDLE_TOKENS = 8192  # of unused prefixes, in host memory that the user has not set aside for the cache


@dataclass(frozen=True)
class BackendOptions:
    dtype: DType | None = None  # None keeps the stored weights
    quantize: Quantize | None = None
    threads: int | None = None  # None uses the cores that this process may use
    cache_tokens: int | None = None  # room in the KV cache; None sizes it from free memory
    memory_share: float = 1.0  # of that default room, where several models share a machine
    kv_cache: KvCache | None = None  # None follows the weights, or the checkpoint's cache scales

    def element_for(self, layer: str) -> Quantize | None:
        """What `quantize` makes of a layer. Routers are left, and the head keeps 8 bits: errors there cost the most."""
        if self.quantize is None or layer.endswith("router"):
            return None
        return "int8" if layer.startswith("head") else self.quantize


@dataclass(slots=True)
class Span:
    """Consecutive tokens of one sequence, to compute in this step. An encoder's span is its whole sequence."""

    token_ids: Sequence[int]
    start: int  # the first token's position; the tokens before it are in the KV cache already
    blocks: Sequence[int]  # the cache blocks that hold the sequence, at least up to the span's end
    outputs: int  # how many of the span's last tokens need a row of output
    type_ids: Sequence[int] | None = None


@dataclass(slots=True)
class Adjustment:
    """Changes to a few logits. Each of `ids` is distinct; its logit is first weakened and then offset."""

    ids: NDArray[np.int32]
    weaken: NDArray[np.float32]  # divides a positive logit and multiplies a negative one
    offsets: NDArray[np.float32]  # -inf bans the token


@dataclass(slots=True)
class Pick:
    """How to choose a token from one row of logits. The filters apply in this order."""

    adjustment: Adjustment | None = None
    allowed: NDArray[np.int32] | None = None  # bit t % 32 of word t // 32 says whether token t may be chosen
    temperature: float = 0.0  # 0 takes the largest logit, and the lowest id among equals
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0
    random: float = 0.0  # uniform in [0, 1); the only source of chance
    logprobs: int | None = None  # report the chosen token's log-probability, and that many of the likeliest tokens'
    forced: int | None = None  # choose this token, as when a prompt is scored


@dataclass(slots=True)
class Choice:
    """Log-probabilities are the model's own, before any adjustment, temperature or filter."""

    token_id: int  # -1 if every token was banned, or the logits are not numbers
    logprob: float | None = None
    top: Sequence[tuple[int, float]] = ()


class Logits(Protocol):
    """The rows of output that a step's spans asked for, in order. They are valid until the next step."""

    def choose(self, picks: Sequence[Pick]) -> list[Choice]:
        """One choice for each row. The logits stay as they are, so a step may choose again."""

    def numpy(self) -> NDArray[np.float32]:
        """A copy, `[rows, vocabulary]`."""


class Backend(Protocol):
    """Runs one step at a time, for one thread."""

    spec: Spec
    block_size: int  # tokens in a block of the KV cache
    block_count: int  # memory is committed only as blocks are first written, so reuse the ones used before
    idle_blocks: int  # how many are worth committing only to keep prefixes that nothing is using
    max_step_tokens: int  # the most tokens in one step; for an encoder, at least its context length
    max_step_outputs: int  # the most rows of logits in one step; for an encoder, `max_step_tokens`

    def logits(self, spans: Sequence[Span]) -> Logits:
        """Runs a step. No span may read a block that another span of the same step writes."""

    def hidden(self, spans: Sequence[Span]) -> NDArray[np.float32]:
        """Runs a step without the head, and returns the final hidden states, `[rows, hidden size]`."""

    def close(self) -> None:
        """Frees the memory and the threads."""


@runtime_checkable
class RunsAhead(Protocol):
    """A back end whose device can run a step while the host is still settling the one before."""

    def choose_and_continue(
        self, picks: Sequence[Pick], rows: Sequence[int], spans: Sequence[Span]
    ) -> tuple[list[Choice], Logits]:
        """Chooses from the last step's logits, and starts a step whose spans' one token each is that of a row."""


@runtime_checkable
class Watchable(Protocol):
    """A back end that can fail between steps."""

    def watch(self, report: Callable[[EngineError], None]) -> None:
        """Calls `report` from another thread when it does."""
