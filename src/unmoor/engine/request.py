"""The one request record that every protocol builds, and the one stream that every protocol reads."""

import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, Literal

from unmoor.backends.protocol import MOST_LOGPROBS
from unmoor.errors import RequestError
from unmoor.text.grammar import Grammar

FinishReason = Literal["stop", "length"]

MAX_SEQUENCES = 2048  # in one request to a server: prompts times n, or texts to embed
MAX_TEXT_LENGTH = 1024  # of a stop string, a bad word or a salt
MAX_BAD_WORDS_LENGTH = 16384  # of all together; they are tokenized for each request, and looked for at each token

_WHOLE_RANGES = {
    "max_tokens": (0, 2**63 - 1),
    "min_tokens": (0, 2**63 - 1),
    "n": (1, 128),
    "top_k": (0, 2**63 - 1),
    "seed": (-(2**63), 2**64 - 1),
    "logprobs": (0, MOST_LOGPROBS),
    "prompt_logprobs": (0, MOST_LOGPROBS),
}
_REAL_RANGES = {
    "temperature": (0, 1000),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "presence_penalty": (-100, 100),
    "frequency_penalty": (-100, 100),
}
_MOST_ITEMS = {"stop": 64, "bad_words": 1024, "stop_token_ids": 1024, "logit_bias": 2**16}
_OPTIONAL = {"max_tokens", "seed", "logprobs", "prompt_logprobs", "grammar", "cache_salt"}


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

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None or name not in _OPTIONAL:
                object.__setattr__(self, name, _checked(name, value))
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError(f"min_tokens is {self.min_tokens}, above max_tokens, {self.max_tokens}.", "min_tokens")
        if sum(map(len, self.bad_words)) > MAX_BAD_WORDS_LENGTH:
            raise RequestError(f"bad_words may have at most {MAX_BAD_WORDS_LENGTH} characters in all.", "bad_words")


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

    def extend(self, piece: "Output") -> None:
        """Adds the same continuation's next piece."""
        self.text += piece.text
        self.token_ids += piece.token_ids
        self.finish_reason = piece.finish_reason
        if self.logprobs is not None:
            self.logprobs += piece.logprobs or ()


def _checked(name: str, value: Any) -> Any:
    """A setting in plain types, copied so that the caller cannot change it while the engine reads it."""
    if name in _WHOLE_RANGES:
        return whole_number(name, value, *_WHOLE_RANGES[name])
    if name in _REAL_RANGES:
        return real_number(name, value, *_REAL_RANGES[name])
    match name:
        case "stop" | "bad_words":
            return tuple(_text(name, text) for text in _items(name, [value] if isinstance(value, str) else value))
        case "stop_token_ids":
            return tuple(whole_number(name, token, 0) for token in _items(name, value))
        case "logit_bias":
            _require(isinstance(value, Mapping), name, "a mapping from token ids to numbers", value)
            pairs = _items(name, list(value.items()))
            return {whole_number(name, token, 0): real_number(name, bias, -100, 100) for token, bias in pairs}
        case "cache_salt":
            return _text(name, value)
        case "grammar":
            _require(isinstance(value, Grammar), name, "an unmoor.Grammar", value)
        case _:
            _require(isinstance(value, bool), name, "true or false", value)
    return value


def whole_number(name: str, value: Any, low: int, high: int = 2**63 - 1) -> int:
    wanted = f"a whole number from {low} " + ("up" if high == 2**63 - 1 else f"to {high}")
    _require(_is_number(value, Integral) and low <= value <= high, name, wanted, value)
    return int(value)


def real_number(name: str, value: Any, low: float, high: float) -> float:
    _require(_is_number(value, Real) and low <= value <= high, name, f"a number from {low} to {high}", value)
    return float(value)


def _is_number(value: Any, kind: type) -> bool:
    return type(value) is int or (isinstance(value, kind) and not isinstance(value, bool))


def _text(name: str, value: Any) -> Any:
    fits = isinstance(value, str) and 0 < len(value) <= MAX_TEXT_LENGTH
    _require(fits, name, f"text of 1 to {MAX_TEXT_LENGTH} characters", value)
    return value


def _items(name: str, value: Any) -> Any:
    _require(isinstance(value, list | tuple | set | frozenset | range), name, "a list", value)
    if len(value) > _MOST_ITEMS[name]:
        raise RequestError(f"{name} has {len(value)} items; the limit is {_MOST_ITEMS[name]}.", name)
    return value


def _require(holds: bool, name: str, wanted: str, value: Any) -> None:
    if not holds:
        raise RequestError(f"{name} takes {wanted}, not {reprlib.repr(value)}.", name)
