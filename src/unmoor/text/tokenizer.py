"""What the rest of Unmoor knows of a tokenizer."""

from abc import ABC, abstractmethod
from collections.abc import Sequence


class Tokenizer(ABC):
    vocab_size: int
    bos_id: int | None
    eos_id: int | None
    mask_id: int | None
    special_ids: frozenset[int]
    chat_template: str | None

    @abstractmethod
    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """The ids that the model is fed. Special tokens are added as the checkpoint's own framework adds them."""

    @abstractmethod
    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = True) -> str: ...

    @abstractmethod
    def token_bytes(self, token_id: int) -> bytes:
        """What a token adds in the middle of a text. It may be part of a character."""
