"""The special tokens of tokenizers whose library neither adds them nor finds them in a text."""

import re
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping

import tokenizers
from tokenizers.processors import TemplateProcessing

from unmoor.text.tokenizer import Tokenizer, checked_text


class BareTokenizer(Tokenizer):
    def __init__(self, specials: Mapping[str, int], roles: Mapping[str, int], matched: Iterable[str] = ()) -> None:
        """`matched` are the special tokens that count as such in a plain prompt too."""
        super().__init__()
        self._specials = specials
        self._special_texts = {token: text for text, token in specials.items()}
        self._split_prompt, self._split_markup = _splitter(matched), _splitter(specials)
        self.special_ids = frozenset(specials.values())
        self.other_roles = roles
        self.bos_id, self.eos_id, self.mask_id = map(roles.get, ("bos_token", "eos_token", "mask_token"))

    def encode_markup(self, text: str) -> list[int]:
        return self._encode_parts(self._split_markup(checked_text(text)))

    def to_tokenizers(self) -> tokenizers.Tokenizer:
        converted = self._convert()
        converted.add_special_tokens([tokenizers.AddedToken(text, normalized=False) for text in self._specials])
        if self.adds_special_tokens:
            opening, closing = self._frame()
            before, after = ([converted.id_to_token(token) for token in part] for part in (opening, closing))
            single = [*before, "$A", *after]
            converted.post_processor = TemplateProcessing(
                single=single,
                pair=[*single, *(f"{text}:1" for text in ["$B", *after])],
                special_tokens=list(zip(before + after, opening + closing, strict=True)),
            )
        return converted

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        opening, closing = self._frame() if add_special_tokens else ([], [])
        return opening + self._encode_parts(self._split_prompt(text)) + closing

    def _encode_pair(self, first: str, second: str) -> tuple[list[int], list[int]]:
        head = self._encode(first, self.adds_special_tokens)
        tail = self._encode(second, False) + (self._frame()[1] if self.adds_special_tokens else [])
        return head + tail, [0] * len(head) + [1] * len(tail)

    def _frame(self) -> tuple[list[int], list[int]]:
        """What goes before and after a text."""
        if "cls_token" in self.other_roles and "sep_token" in self.other_roles:
            return [self.other_roles["cls_token"]], [self.other_roles["sep_token"]]
        return [] if self.bos_id is None else [self.bos_id], []

    def _encode_parts(self, parts: list[str]) -> list[int]:
        token_ids = self._encode_plain(parts[0])
        for special, plain in zip(parts[1::2], parts[2::2], strict=True):
            token_ids += [self._specials[special], *self._encode_plain(plain)]
        return token_ids

    @abstractmethod
    def _encode_plain(self, text: str) -> list[int]: ...

    @abstractmethod
    def _convert(self) -> tokenizers.Tokenizer:
        """The same vocabulary and rules in Hugging Face's library, less the handling of special tokens."""


def any_of(texts: Iterable[str]) -> str:
    """A regular expression for the longest of these that matches."""
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True)))


def merges_of(pieces: Iterable[str], vocabulary: Mapping[str, int]) -> list[tuple[str, str]]:
    """Hugging Face's BPE ranks pairs, where the others rank what a pair makes. `pieces` come best first."""
    return [
        (piece[:cut], piece[cut:])
        for piece in pieces
        for cut in range(1, len(piece))
        if piece[:cut] in vocabulary and piece[cut:] in vocabulary
    ]


def _splitter(specials: Iterable[str]) -> Callable[[str], list[str]]:
    """Cuts a text into plain parts with one special token between each two."""
    pattern = any_of(specials)
    return re.compile(f"({pattern})").split if pattern else lambda text: [text]
