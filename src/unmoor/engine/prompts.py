"""Turns what callers give as prompts into token ids that are safe to hand to kernels, which check no bounds."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

from unmoor.errors import RequestError
from unmoor.text.tokenizer import Tokenizer

Prompt = str | Sequence[int]
Prompts = Prompt | Sequence[Prompt]

# Far above any real text's average. A text too long even at this rate is refused without being tokenized.
CHARACTERS_PER_TOKEN = 128


def listed(prompts: Prompts) -> list[Any]:
    """One prompt, as text or as ids, becomes a list of one."""
    if (items := _as_list(prompts)) is None:
        return [prompts]
    return [items] if items and isinstance(items[0], Integral) else items


def _as_list(values: Any) -> list[Any] | None:
    """None for what is no sequence. A mapping, such as a tokenizer's result, would pass for the list of its keys."""
    if hasattr(values, "tolist"):  # an array or a tensor
        values = values.tolist()
    return list(values) if isinstance(values, Iterable) and not isinstance(values, str | bytes | Mapping) else None


def checked_ids(values: Any, count: int, field: str) -> list[int]:
    if (ids := _as_list(values)) is None:
        raise RequestError(f"{field} takes a list of ids, not {type(values).__name__}.", field)
    if kinds := set(map(type, ids)) - {int}:
        if wrong := [kind for kind in kinds if kind is bool or not issubclass(kind, Integral)]:
            raise RequestError(f"The ids in {field} must be whole numbers, not {wrong[0].__name__}.", field)
        ids = list(map(int, ids))
    if not ids:
        raise RequestError(f"The {field} is empty; the model needs at least one token.", field)
    if min(ids) < 0 or max(ids) >= count:
        outside = next(value for value in ids if not 0 <= value < count)
        raise RequestError(f"The {field} has id {outside}, but the model's ids go from 0 to {count - 1}.", field)
    return ids


class PromptReader:
    """`room` is the longest that a sequence can be, new tokens included."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, context_length: int, cache_tokens: int) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self.room = min(context_length, cache_tokens)
        self._limit = (
            f"the model's context holds {context_length} tokens. Shorten it"
            if context_length <= cache_tokens
            else f"the KV cache holds {cache_tokens} tokens. Shorten it, or raise --cache-tokens"
        )

    def read(self, prompt: Any, field: str, new_tokens: int = 0) -> list[int]:
        if isinstance(prompt, str):
            if len(prompt) > self.room * CHARACTERS_PER_TOKEN:
                raise RequestError(f"The {field} has {len(prompt)} characters, but {self._limit}.", field)
            prompt = self._tokenizer.encode(prompt)
        ids = checked_ids(prompt, self._vocab_size, field)
        if len(ids) + new_tokens > self.room:
            more = f" and needs room for {new_tokens} more" if len(ids) <= self.room else ""
            raise RequestError(f"The {field} has {len(ids)} tokens{more}, but {self._limit}.", field)
        return ids

    def read_all(self, prompts: list[Any], field: str, new_tokens: int = 0) -> list[list[int]]:
        read: list[list[int]] = []
        for prompt in prompts:
            try:
                read.append(self.read(prompt, field, new_tokens))
            except RequestError as error:
                which = f" It is {field} {len(read) + 1} of {len(prompts)}." if len(prompts) > 1 else ""
                raise RequestError(f"{error}{which}", field) from None
        return read

    def truncated(self, text: str, length: int) -> list[int]:
        """A text's first tokens, inside the special ones that the tokenizer puts around any text."""
        ids = self._tokenizer.encode(text[: length * CHARACTERS_PER_TOKEN])
        if len(ids) <= length:
            return ids
        closing = [token for token in self._tokenizer.encode("")[-1:] if token == ids[-1]]
        return ids[: length - len(closing)] + closing
