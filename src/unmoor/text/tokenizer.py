"""What the rest of Unmoor knows of a tokenizer."""

import codecs
import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Self

from unmoor.errors import RequestError

if TYPE_CHECKING:
    import tokenizers


class Tokenizer(ABC):
    kind: str  # for people
    vocab_size: int
    special_ids: frozenset[int]
    bos_id: int | None = None
    eos_id: int | None = None
    mask_id: int | None = None
    other_roles: Mapping[str, int] = {}  # "pad_token" and the like, by Hugging Face's names
    chat_template: str | None = None
    tool_template: str | None = None  # a few models keep a second template for chats with tools
    adds_special_tokens = False
    drops_first_space = False  # encoding puts a space before a text, so decoding takes one away
    decoding_errors = "replace"  # the codec error handler for bytes that form no character

    def __init__(self) -> None:
        self._spellings: dict[int, bytes] = {}

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """The ids that the model is fed. Special tokens are added as the checkpoint's own framework adds them."""
        return self._encode(checked_text(text), add_special_tokens and self.adds_special_tokens)

    def encode_pair(self, first: str, second: str) -> tuple[list[int], list[int]]:
        """An encoder's ids for two sentences, and the type id of each."""
        return self._encode_pair(checked_text(first), checked_text(second))

    def encode_markup(self, text: str) -> list[int]:
        """The ids of a text that spells out its own special tokens, as a rendered chat template does."""
        return self.encode(text, add_special_tokens=False)

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        skipped = self.special_ids if skip_special_tokens else ()
        spelled = b"".join([self.token_bytes(token) for token in token_ids if token not in skipped])
        text = spelled.decode(errors=self.decoding_errors)
        return text.removeprefix(" ") if self.drops_first_space else text

    def token_bytes(self, token_id: int) -> bytes:
        """What a token adds in the middle of a text. It may be part of a character; for a padding row it is empty."""
        spelling = self._spellings.get(token_id)
        if spelling is None:
            if not 0 <= token_id < self.vocab_size:
                return b""
            spelling = self._spellings[token_id] = self._spell(int(token_id))
        return spelling

    def token_text(self, token_id: int) -> str:
        """The same, to show to people."""
        return self.token_bytes(token_id).decode(errors="replace")

    def with_bos(self, token_ids: list[int], field: str) -> list[int]:
        """The ids, starting with one BOS token. `field` is the setting that asks for it."""
        if self.bos_id is None:
            raise RequestError(f"{field} is set, but this tokenizer has no BOS token.", field)
        return token_ids if token_ids[:1] == [self.bos_id] else [self.bos_id, *token_ids]

    def replace(
        self,
        *,
        adds_special_tokens: bool | None = None,
        bos_id: int | None = None,
        eos_id: int | None = None,
        chat_template: str | None = None,
    ) -> Self:
        """A copy that follows a checkpoint's or a user's rules. None keeps a rule; the vocabulary is shared."""
        other = copy.copy(self)
        if adds_special_tokens is not None:
            other.adds_special_tokens = adds_special_tokens
        if bos_id is not None:
            other.bos_id = bos_id
        if eos_id is not None:
            other.eos_id = eos_id
        if chat_template is not None:
            other.chat_template, other.tool_template = chat_template, None
        return other

    def named_tokens(self) -> dict[str, str]:
        """The text of each token with a role, such as `{"bos_token": "<s>"}`."""
        roles = {**self.other_roles, "bos_token": self.bos_id, "eos_token": self.eos_id, "mask_token": self.mask_id}
        return {role: self._piece(token) for role, token in roles.items() if token is not None}

    @abstractmethod
    def token_id(self, piece: str) -> int | None:
        """The id of one entry of the vocabulary, such as `<|im_end|>`."""

    @abstractmethod
    def to_tokenizers(self) -> "tokenizers.Tokenizer":
        """A new, equal tokenizer in Hugging Face's library."""

    @abstractmethod
    def _encode(self, text: str, add_special_tokens: bool) -> list[int]: ...

    @abstractmethod
    def _encode_pair(self, first: str, second: str) -> tuple[list[int], list[int]]: ...

    @abstractmethod
    def _piece(self, token_id: int) -> str:
        """The token's entry in the vocabulary of `to_tokenizers`."""

    @abstractmethod
    def _spell(self, token_id: int) -> bytes: ...


def checked_text(text: str, field: str = "prompt") -> str:
    if not isinstance(text, str):
        raise RequestError(f"The {field} must be text, not {type(text).__name__}.", field)
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(
                f"The {field} is not valid Unicode: character {error.start} is a lone surrogate. Send it as UTF-8.",
                field,
            ) from None
    return text


def _replace_one_byte(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return "\ufffd", error.start + 1


# SentencePiece writes one U+FFFD for each stray byte, where Python writes one for each broken character.
REPLACE_EACH_BYTE = "unmoor.replace_each_byte"
codecs.register_error(REPLACE_EACH_BYTE, _replace_one_byte)
