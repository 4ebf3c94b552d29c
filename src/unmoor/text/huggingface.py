"""Tokenizers that run on Hugging Face's library: its own files, and Megatron's GPT-2 and BERT vocabularies."""

import json
import re
from collections.abc import Mapping
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

from unmoor.text.byte_level import bytes_of
from unmoor.text.loading import TOOL_TEMPLATE_FILE
from unmoor.text.tokenizer import REPLACE_EACH_BYTE, Tokenizer

_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_BERT_ROLES = {f"{role}_token": f"[{role.upper()}]" for role in ("unk", "sep", "pad", "cls", "mask")}
_GPT2_ROLES = dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>")
_LLAMA_ROLES = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_BYTE_PIECE = re.compile("<0x([0-9A-F]{2})>")
_LONG_TEXT = 1000  # characters from which encoding is worth letting go of the interpreter's lock


class HuggingFaceTokenizer(Tokenizer):
    adds_special_tokens = True

    def __init__(self, backend: tokenizers.Tokenizer, roles: Mapping[str, int], kind: str) -> None:
        super().__init__()
        backend.no_padding()
        backend.no_truncation()
        self._backend = backend
        self._added = backend.get_added_tokens_decoder()
        self.kind = kind
        self.vocab_size = max(backend.get_vocab_size(with_added_tokens=False), max(self._added, default=0) + 1)
        self.special_ids = frozenset(token for token, added in self._added.items() if added.special)
        self.other_roles = roles
        self.bos_id = roles.get("bos_token", roles.get("cls_token"))
        self.eos_id = roles.get("eos_token", roles.get("sep_token"))
        self.mask_id = roles.get("mask_token")

        self._byte_level = self._join("Ġ") == " "
        self._byte_fallback = self._join("<0x41>") == "A"
        self.drops_first_space = self._join("a", "▁a") == self._join("a") + " " + self._join("▁a")
        if self._byte_fallback:
            self.decoding_errors = REPLACE_EACH_BYTE

    def token_id(self, piece: str) -> int | None:
        return self._backend.token_to_id(piece)

    def to_tokenizers(self) -> tokenizers.Tokenizer:
        description = json.loads(self._backend.to_str())
        if not self.adds_special_tokens:
            description["post_processor"] = None
        return tokenizers.Tokenizer.from_str(json.dumps(description))

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        if len(text) < _LONG_TEXT:
            return self._backend.encode(text, add_special_tokens=add_special_tokens).ids
        return self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def _encode_pair(self, first: str, second: str) -> tuple[list[int], list[int]]:
        encoding = self._backend.encode(first, second, add_special_tokens=self.adds_special_tokens)
        return encoding.ids, encoding.type_ids

    def _piece(self, token_id: int) -> str:
        return self._backend.id_to_token(token_id) or ""

    def _spell(self, token_id: int) -> bytes:
        piece = self._backend.id_to_token(token_id)
        if piece is None:
            return b""
        if self._byte_level:
            return piece.encode() if token_id in self._added else bytes_of(piece)
        if self._byte_fallback and (byte := _BYTE_PIECE.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        return self._join("a", piece).removeprefix(self._join("a")).encode()

    def _join(self, *pieces: str) -> str:
        decoder = self._backend.decoder
        return decoder.decode(list(pieces)) if decoder else " ".join(pieces)


def from_files(files: Mapping[str, bytes], kind: str) -> Tokenizer:
    config = json.loads(files.get("tokenizer_config.json", b"{}"))
    if "added_tokens_decoder" not in config:  # which took over from these two files
        config |= json.loads(files.get("special_tokens_map.json", b"{}"))
        added = json.loads(files.get("added_tokens.json", b"{}"))
        config["added_tokens_decoder"] = {token: {"content": text} for text, token in added.items()}
    family = config.get("tokenizer_class") or json.loads(files.get("config.json", b"{}")).get("model_type", "")
    family = family.lower().removesuffix("fast").removesuffix("tokenizer")

    if "tokenizer.json" in files:
        backend = tokenizers.Tokenizer.from_str(files["tokenizer.json"].decode("utf-8-sig"))
    elif "tokenizer.model" in files:
        from unmoor.text.sentencepiece import SentencePieceTokenizer

        original = SentencePieceTokenizer(files["tokenizer.model"])
        backend, config = original.to_tokenizers(), {"add_bos_token": True, **original.named_tokens(), **config}
    elif "vocab.txt" in files:
        backend = _wordpiece(files["vocab.txt"], config)
    else:
        backend = _byte_level_bpe(files["vocab.json"], files["merges.txt"], family, config)
    if family == "llama" and getattr(backend.model, "byte_fallback", False):
        _use_llama_spaces(backend, config)

    roles = _add_tokens(backend, _default_roles(backend, family) | config)
    if "tokenizer.json" not in files:
        backend.post_processor = _post_processor(backend, roles, config)
    tokenizer = HuggingFaceTokenizer(backend, roles, kind)
    templates = _chat_templates(files, config)
    tokenizer.chat_template, tokenizer.tool_template = templates.get("default"), templates.get("tool_use")
    return tokenizer


def _lines(content: bytes) -> list[str]:
    # Not splitlines: vocabularies hold tokens such as U+2028.
    return content.decode("utf-8-sig").replace("\r\n", "\n").rstrip("\n").split("\n")


def _wordpiece(vocab: bytes, config: Mapping[str, Any]) -> tokenizers.Tokenizer:
    vocabulary = {piece: token for token, piece in enumerate(_lines(vocab))}
    unknown = _text_of(config.get("unk_token") or "[UNK]")
    if unknown not in vocabulary:
        raise ValueError(f"its vocabulary has no {unknown}")
    backend = tokenizers.Tokenizer(models.WordPiece(vocabulary, unk_token=unknown))
    backend.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=config.get("tokenize_chinese_chars", True),
        strip_accents=config.get("strip_accents"),
        lowercase=config.get("do_lower_case", True),
    )
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    return backend


def _byte_level_bpe(vocab: bytes, merges: bytes, family: str, config: Mapping[str, Any]) -> tokenizers.Tokenizer:
    pairs = [line.split(" ") for line in _lines(merges) if line and not line.startswith("#version")]
    backend = tokenizers.Tokenizer(models.BPE(json.loads(vocab), [(left, right) for left, right in pairs]))
    to_bytes = pre_tokenizers.ByteLevel(
        add_prefix_space=bool(config.get("add_prefix_space")), use_regex=not family.startswith("qwen")
    )
    backend.pre_tokenizer, backend.decoder = to_bytes, decoders.ByteLevel()
    if family.startswith("qwen"):
        backend.normalizer = normalizers.NFC()
        split = pre_tokenizers.Split(Regex(_QWEN_PATTERN), "isolated")
        backend.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    return backend


def _use_llama_spaces(backend: tokenizers.Tokenizer, config: Mapping[str, Any]) -> None:
    """For Llama, transformers decides where a space is implied from the settings, whatever the model file says."""
    scheme = "never" if config.get("add_prefix_space") is False else "always" if config.get("legacy") else "first"
    backend.normalizer = normalizers.Sequence([])
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)


def _default_roles(backend: tokenizers.Tokenizer, family: str) -> dict[str, str]:
    if isinstance(backend.model, models.WordPiece):
        usual = _BERT_ROLES
    elif family.startswith("qwen"):
        usual = {"eos_token": "<|endoftext|>"}
    else:
        usual = {"llama": _LLAMA_ROLES, "gpt2": _GPT2_ROLES, "": _GPT2_ROLES}.get(family, {})
    return {role: text for role, text in usual.items() if backend.token_to_id(text) is not None}


def _text_of(token: str | Mapping[str, Any]) -> str:
    return token if isinstance(token, str) else str(token["content"])


def _add_tokens(backend: tokenizers.Tokenizer, config: Mapping[str, Any]) -> dict[str, int]:
    """Adds the tokens that the settings name, and returns the id for each role."""
    flags = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")
    named = {role: _text_of(config[role]) for role in _ROLES if config.get(role)}
    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens") or []
    specials = dict.fromkeys([*named.values(), *map(_text_of, extra.values() if isinstance(extra, dict) else extra)])

    present = {token.content: token for token in backend.get_added_tokens_decoder().values()}
    listed = sorted(config["added_tokens_decoder"].items(), key=lambda entry: int(entry[0]))
    missing = [entry for _, entry in listed if entry["content"] not in present]
    backend.add_tokens([AddedToken(**{flag: entry[flag] for flag in flags if flag in entry}) for entry in missing])

    present = {token.content: token for token in backend.get_added_tokens_decoder().values()}
    backend.add_special_tokens([present.get(text, text) for text in specials])
    return {role: token for role, text in named.items() if (token := backend.token_to_id(text)) is not None}


def _post_processor(
    backend: tokenizers.Tokenizer, roles: Mapping[str, int], config: Mapping[str, Any]
) -> processors.PostProcessor:
    tokens = {role: (str(backend.id_to_token(token)), token) for role, token in roles.items()}
    if isinstance(backend.model, models.WordPiece):
        return processors.BertProcessing(tokens["sep_token"], tokens["cls_token"])
    before, after = (
        [tokens[role]] if config.get(f"add_{role}") and role in tokens else [] for role in ("bos_token", "eos_token")
    )
    first, second = ([*(text for text, _ in before), part, *(text for text, _ in after)] for part in ("$A", "$B"))
    return processors.TemplateProcessing(first, first + [f"{text}:1" for text in second], before + after)


def _chat_templates(files: Mapping[str, bytes], config: Mapping[str, Any]) -> dict[str, str]:
    names = {"default": "chat_template.jinja", "tool_use": TOOL_TEMPLATE_FILE}
    if saved := {use: files[name].decode("utf-8-sig") for use, name in names.items() if name in files}:
        return saved
    stored = config.get("chat_template") or []
    return {"default": stored} if isinstance(stored, str) else {entry["name"]: entry["template"] for entry in stored}
