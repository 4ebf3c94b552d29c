"""NeMo's tiktoken vocabularies: reserved ids first, then the ranked tokens."""

import base64
import json
from collections.abc import Sequence

import tiktoken
import tokenizers
from tokenizers import Regex, decoders, models, pre_tokenizers

from unmoor.errors import RequestError
from unmoor.text.bare import BareTokenizer, merges_of
from unmoor.text.byte_level import piece_of

_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORDS = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
NEMO_PATTERN = _WORDS + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_ROLES = {"<unk>": "unk_token", "<s>": "bos_token", "</s>": "eos_token", "<mask>": "mask_token", "<pad>": "pad_token"}


class TiktokenTokenizer(BareTokenizer):
    kind = "tiktoken"

    def __init__(
        self, vocab: bytes, vocab_size: int, special_count: int, pattern: str | None, special_tokens: Sequence[str]
    ) -> None:
        entries = json.loads(vocab)[: vocab_size - special_count]
        self._ranks = {base64.b64decode(entry["token_bytes"]): entry["rank"] + special_count for entry in entries}
        self.vocab_size = special_count + len(entries)
        # The library panics on either fault, and only when a text runs into it.
        if list(self._ranks.values()) != list(range(special_count, self.vocab_size)):
            raise ValueError("its ranks do not count up from 0")
        if any(bytes([byte]) not in self._ranks for byte in range(256)):
            raise ValueError("it lacks a token for some byte")
        self._pattern = pattern or NEMO_PATTERN
        self._encoding = tiktoken.Encoding(
            "nemo", pat_str=self._pattern, mergeable_ranks=self._ranks, special_tokens={}
        )
        names = [*special_tokens, *(f"<SPECIAL_{token}>" for token in range(len(special_tokens), special_count))]
        specials = {text: token for token, text in enumerate(names)}
        super().__init__(specials, {role: specials[text] for text, role in _ROLES.items() if text in specials})

    def token_id(self, piece: str) -> int | None:
        return self._specials.get(piece, self._ranks.get(piece.encode()))

    def _encode_plain(self, text: str) -> list[int]:
        try:
            return self._encoding.encode(text, disallowed_special=())  # encode_ordinary would panic instead of raising
        except ValueError as error:
            raise RequestError(
                "The prompt has too long a run of one kind of character. Shorten it.", "prompt"
            ) from error

    def _piece(self, token_id: int) -> str:
        return self._special_texts.get(token_id) or piece_of(self.token_bytes(token_id))

    def _spell(self, token_id: int) -> bytes:
        if token_id in self._special_texts:
            return self._special_texts[token_id].encode()
        return self._encoding.decode_single_token_bytes(token_id)

    def _convert(self) -> tokenizers.Tokenizer:
        ranked = {piece_of(spelling): token for spelling, token in self._ranks.items()}
        model = models.BPE({**ranked, **self._specials}, merges_of(ranked, ranked), ignore_merges=True)
        converted = tokenizers.Tokenizer(model)
        converted.pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.Split(Regex(self._pattern), "isolated"),
                pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
            ]
        )
        converted.decoder = decoders.ByteLevel()
        return converted
