"""The one request record that every protocol builds, and the one stream that every protocol reads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from unmoor.text.grammar import Grammar

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """How to continue a prompt. A value out of range raises RequestError, which names the field."""

    max_tokens: int | None = None  # None runs until the model stops or the context is full
    min_tokens: int = 0
    n: int = 1
    temperature: float = 1.0
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    bad_words: Sequence[str] = ()
    grammar: Grammar | None = None
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    include_stop: bool = False  # keep the stop string at the end of the text
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None  # score each new token, and list that many of the likeliest
    prompt_logprobs: int | None = None  # the same for the prompt's tokens
    cache_salt: str | None = None  # requests share cached prefixes only if their salts are equal


@dataclass(frozen=True, slots=True)
class TokenScore:
    token_id: int
    logprob: float | None  # None for a prompt's first token
    top: Sequence[tuple[int, float]] = ()


@dataclass(slots=True)
class Output:
    """A whole continuation, or in a stream, what was added to one since its previous piece."""

    index: int  # prompt number * n + sample number
    text: str
    token_ids: list[int]
    finish_reason: FinishReason | None  # None until the last piece
    logprobs: list[TokenScore] | None
    prompt_token_ids: Sequence[int]  # on every piece
    cached_tokens: int  # how many of those came from the prefix cache; on every piece
    prompt_logprobs: list[TokenScore] | None = None  # on the first piece
