"""Constraints on what a model may write. llguidance is imported by the first request that has one."""

import copy
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import TYPE_CHECKING, Any, Literal, Self
from weakref import WeakKeyDictionary

from unmoor.errors import RequestError
from unmoor.text.grammar_trial import Outline, compiles_safely, is_small
from unmoor.text.tokenizer import Tokenizer, checked_text

if TYPE_CHECKING:
    import numpy as np
    from llguidance import LLTokenizer
    from llguidance._lib import JsonCompileOptions
    from numpy.typing import NDArray

MAX_GRAMMAR_CHARACTERS = 256 * 1024
# Given free whitespace, a small model can pad its answer until the length limit.
JSON_LAYOUT: "JsonCompileOptions" = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


@dataclass(frozen=True)
class Grammar:
    """Its size is checked here, and its meaning when a `Matcher` compiles it."""

    kind: Literal["json_schema", "regex", "lark"]
    source: str

    def __post_init__(self) -> None:
        if len(checked_text(self.source, "grammar")) > MAX_GRAMMAR_CHARACTERS:
            raise RequestError(f"A grammar or schema may have at most {MAX_GRAMMAR_CHARACTERS} characters.", "grammar")

    @classmethod
    def json_schema(cls, schema: Mapping[str, Any] | str) -> Self:
        try:
            return cls("json_schema", schema if isinstance(schema, str) else json.dumps(schema, ensure_ascii=False))
        except (TypeError, ValueError, RecursionError) as error:
            raise RequestError(f"The schema cannot be written as JSON: {error}.", "grammar") from error

    @classmethod
    def json_object(cls) -> Self:
        return cls.json_schema({"type": "object"})

    @classmethod
    def regex(cls, pattern: str) -> Self:
        return cls("regex", pattern)

    @classmethod
    def choice(cls, options: Sequence[str]) -> Self:
        if isinstance(options, str) or not options or not all(isinstance(option, str) for option in options):
            raise RequestError("A choice needs a list of at least one string.", "grammar")
        return cls.lark("start: " + json.dumps(list(options), ensure_ascii=False, separators=(" | ", ":"))[1:-1])

    @classmethod
    def lark(cls, source: str) -> Self:
        """In llguidance's dialect, which also has `%json {...}` and `<special_token>`."""
        return cls("lark", source)


class Matcher:
    """Follows one continuation through a grammar."""

    def __init__(self, grammar: Grammar, tokenizer: Tokenizer, vocab_size: int, eos_ids: Sequence[int]) -> None:
        import numpy as np
        from llguidance import LLMatcher, LLParserLimits

        try:
            if grammar.kind == "json_schema":
                source = LLMatcher.grammar_from_json_schema(grammar.source, defaults=JSON_LAYOUT)
            elif grammar.kind == "regex":
                source = LLMatcher.grammar_from_regex(grammar.source)
            else:
                source = LLMatcher.grammar_from_lark(grammar.source)
        except ValueError as error:
            raise RequestError(f"The schema is not valid JSON: {error}.", "grammar") from error
        vocabulary, outline = _vocabulary(tokenizer, vocab_size, tuple(eos_ids))
        if not (is_small(grammar.source) or compiles_safely(source, outline)):
            raise RequestError("The grammar is too deep or too costly to compile. Simplify it.", "grammar")
        self._matcher = LLMatcher(vocabulary, source, log_level=0, limits=LLParserLimits(verbose_errors=False))
        self._words = (vocab_size + 31) // 32
        self._use_mask(np.zeros((vocabulary.vocab_size + 31) // 32, np.int32))
        self._check()

    @property
    def finished(self) -> bool:
        """Whether nothing but the end of the text can follow."""
        return self._matcher.is_stopped()

    def allowed(self) -> "NDArray[np.int32]":
        """One bit for each token that may come next. The next call overwrites it."""
        self._matcher.unsafe_compute_mask_ptr(self._address, self._mask.nbytes)
        self._check()
        return self._mask[: self._words]

    def permits(self, token_id: int) -> bool:
        """Whether one token may come next, for far less than a whole mask."""
        return self._matcher.validate_tokens([token_id]) == 1

    def accept(self, token_id: int) -> None:
        self._matcher.consume_token(token_id)
        self._check()

    def copy(self) -> Self:
        other = copy.copy(self)
        other._matcher = self._matcher.deep_copy()
        other._use_mask(self._mask.copy())
        return other

    def _use_mask(self, mask: "NDArray[np.int32]") -> None:
        self._mask, self._address = mask, mask.ctypes.data

    def _check(self) -> None:
        if self._matcher.is_error():
            raise RequestError(f"The grammar cannot be used: {self._matcher.get_error()[:500].strip()}", "grammar")


class _Spellings:
    """A tokenizer in the shape that llguidance reads."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_id: int) -> None:
        self._tokenizer = tokenizer.replace()  # a copy, or the cache below would keep its own key alive
        self.eos_token_id = eos_id
        self.tokens = [tokenizer.token_bytes(token) for token in range(vocab_size)]
        self.tokens += [b""] * (eos_id + 1 - vocab_size)
        self.special_token_ids = sorted(token for token in tokenizer.special_ids if token < vocab_size)
        self._single_bytes = {text[0]: token for token, text in enumerate(self.tokens) if len(text) == 1}
        # Encoding after a line break, and dropping its tokens, avoids the space that is implied before a text.
        self._lead = "\n" if tokenizer.drops_first_space else ""
        self._lead_count = len(tokenizer.encode(self._lead, add_special_tokens=False))

    def outline(self) -> Outline:
        kept = {*self.special_token_ids, *self._single_bytes.values()}
        spellings = tuple((token, self.tokens[token]) for token in kept)
        return Outline(len(self.tokens), self.eos_token_id, tuple(self.special_token_ids), spellings)

    def __call__(self, forced: bytes) -> list[int]:
        """Tokens for text that the grammar forces: the model's usual ones, provided that they spell it exactly."""
        usual = self._tokenizer.encode(self._lead + forced.decode(), add_special_tokens=False)[self._lead_count :]
        special = self._tokenizer.special_ids
        if (
            b"".join(self.tokens[token] for token in usual if token < len(self.tokens) and token not in special)
            == forced
        ):
            return usual
        return [self._single_bytes[byte] for byte in takewhile(self._single_bytes.__contains__, forced)]


_vocabularies: "WeakKeyDictionary[Tokenizer, dict[tuple[int, ...], tuple[LLTokenizer, Outline]]]" = WeakKeyDictionary()


def _vocabulary(tokenizer: Tokenizer, vocab_size: int, eos_ids: tuple[int, ...]) -> "tuple[LLTokenizer, Outline]":
    from llguidance import LLTokenizer, TokenizerWrapper

    built = _vocabularies.setdefault(tokenizer, {})
    key = (vocab_size, *eos_ids)
    if key not in built:
        # llguidance insists on an end token. A model without one gets an id that it cannot choose.
        ends = [token for token in eos_ids if 0 <= token < vocab_size] or [(vocab_size + 31) // 32 * 32]
        spellings = _Spellings(tokenizer, vocab_size, ends[0])
        built[key] = LLTokenizer(TokenizerWrapper(spellings), eos_token=ends), spellings.outline()
    return built[key]
