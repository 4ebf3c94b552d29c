"""The tokenizer that a checkpoint holds or names.

A recorded path is from the training machine. Its file is looked for in the checkpoint, and nowhere else on this one.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from unmoor.checkpoint.containers.tree import Tree
from unmoor.checkpoint.megatron.locate import Place
from unmoor.checkpoint.megatron.options import Options, brief, unsupported
from unmoor.checkpoint.record import Supplied
from unmoor.checkpoint.sources import locate, open_tokenizer
from unmoor.errors import CheckpointError
from unmoor.text import loading
from unmoor.text.tokenizer import Tokenizer

# Source, description and size. The size is needed to cut the padding, and `inspect` must not wait for a download.
_STOCK_GPT2 = ("megatron-gpt-345m", "GPT-2 BPE (stock vocabulary)", 50257)
_STOCK_CASED = ("megatron-bert-cased", "WordPiece (stock cased vocabulary)", 28996)
_STOCK_UNCASED = ("megatron-bert-uncased", "WordPiece (stock uncased vocabulary)", 30522)
_STOCK = {
    **dict.fromkeys(("GPT2BPETokenizer", "megatron-gpt-345m", "gpt2"), _STOCK_GPT2),
    **dict.fromkeys(("BertWordPieceCase", "megatron-bert-cased", "megatron-bert-345m-cased"), _STOCK_CASED),
    **dict.fromkeys(("BertWordPieceLowerCase", "megatron-bert-uncased", "megatron-bert-345m-uncased"), _STOCK_UNCASED),
}
_NEMO2_LIBRARIES = {
    "SentencePieceTokenizer": "sentencepiece",
    "TiktokenTokenizer": "tiktoken",
    "AutoTokenizer": "huggingface",
}
_MEGATRON_LIBRARIES = {
    **dict.fromkeys(("SentencePieceTokenizer", "GPTSentencePieceTokenizer", "Llama2Tokenizer"), "sentencepiece"),
    **dict.fromkeys(("GPT2BPETokenizer", "BertWordPieceLowerCase", "BertWordPieceCase"), "megatron"),
    "HuggingFaceTokenizer": "huggingface",
    "TikTokenizer": "tiktoken",
}
# Megatron-LM names its two split patterns. The second is NeMo's, which is the default.
_TIKTOKEN_PATTERNS = {
    "v1": r"[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+",
    "v2": "",
}
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_ROLES = ("bos_token", "eos_token", "pad_token", "mask_token", "sep_token", "cls_token", "unk_token")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """A tokenizer as a config describes it."""

    folders: Sequence[Tree]
    library: str
    name: str = ""  # a type, a hub name or a folder
    model: str = ""
    vocab: str = ""
    merges: str = ""
    special_tokens: dict[str, str] = field(default_factory=dict)  # by role, or by their own text
    adds_special_tokens: bool | None = False  # for a decoder; None leaves it to the tokenizer
    settings: Options = field(default_factory=Options)


@dataclass(frozen=True)
class Vocabulary:
    load: Callable[[], Tokenizer]
    description: str | None = None
    size: int | None = None


def from_nemo1(config: Options, tree: Tree) -> Recipe:
    return Recipe(
        folders=[tree],
        library=config.text("library") or "megatron",
        name=config.text("type") or config.text("tokenizer_name"),
        model=config.text("model") or config.text("tokenizer_model"),
        vocab=config.text("vocab_file"),
        merges=config.text("merge_file"),
        special_tokens=_special_tokens(config),
        settings=config,
    )


def from_nemo2(config: Options, context: Tree) -> Recipe:
    kind = config.text("_target_").rpartition(".")[2]
    return Recipe(
        folders=[context],
        library=_NEMO2_LIBRARIES.get(kind) or config.text("library") or kind,  # or a call to get_nmt_tokenizer
        name=config.text("pretrained_model_name") or config.text("model_name"),
        model=config.text("model_path") or config.text("tokenizer_model"),
        vocab=config.text("vocab_file"),
        merges=config.text("merges_file"),
        special_tokens=_special_tokens(config),
        adds_special_tokens=None if config.flag("include_special_tokens") else False,
        settings=config,
    )


def from_megatron(args: Options, place: Place) -> Recipe:
    kind = args.text("tokenizer_type")
    library = _MEGATRON_LIBRARIES.get(kind, kind)
    adds: bool | None = None
    if library == "sentencepiece":
        # Llama2Tokenizer added BOS until one class, with this option, replaced all the SentencePiece ones.
        adds = kind == "Llama2Tokenizer" and "tokenizer_sentencepiece_legacy" not in args
    elif args.flag("tokenizer_hf_no_include_special_tokens") or not args.flag(
        "tokenizer_hf_include_special_tokens", True
    ):
        adds = False
    return Recipe(
        folders=[place.tree.under("tokenizer"), place.tree, *filter(None, [place.run])],
        library=library,
        name=args.text("tokenizer_model") if library == "huggingface" else kind,
        model=args.text("tokenizer_model"),
        vocab=args.text("vocab_file"),
        merges=args.text("merge_file"),
        special_tokens=_special_tokens(args),
        adds_special_tokens=adds,
        settings=args.plus(
            pattern=args.get("tiktoken_pattern"),
            num_special_tokens=args.get("tiktoken_num_special_tokens"),
            ignore_extra_whitespaces=args.get("tokenizer_sentencepiece_ignore_extra_whitespaces"),
        ),
    )


def _special_tokens(config: Options) -> dict[str, str]:
    tokens: dict[Any, Any] = {role: config.get(role) for role in _ROLES}
    for key in ("special_tokens", "additional_special_tokens", "tiktoken_special_tokens"):
        given = config.get(key)
        for role, value in given.items() if isinstance(given, dict) else [(key, given)]:
            tokens |= {t: t for t in value if isinstance(t, str)} if isinstance(value, list) else {role: value}
    return {role: token for role, token in tokens.items() if isinstance(token, str)}


def open_vocabulary(recipe: Recipe, supplied: Supplied, encoder: bool) -> Vocabulary:
    """Never fails for want of a tokenizer: that is reported when it is loaded, so that the rest can be inspected."""

    def adjusted(tokenizer: Tokenizer) -> Tokenizer:
        keep = encoder or recipe.adds_special_tokens is None
        return tokenizer if keep else tokenizer.replace(adds_special_tokens=bool(recipe.adds_special_tokens))

    stock = None if recipe.vocab or recipe.special_tokens else _STOCK.get(recipe.name)
    if supplied.tokenizer is None and stock:
        source, description, size = stock
        return Vocabulary(cache(lambda: adjusted(open_tokenizer(source))), description, size)
    try:
        files = supplied.tokenizer or _complete(_load(recipe, supplied.fetch_tokenizer), recipe)
        tokenizer = adjusted(_with_settings(files, recipe))
    except CheckpointError as error:
        message = f"{error} Pass --tokenizer with a folder that holds its files, or with hf:OWNER/NAME."

        def refuse() -> Tokenizer:
            raise CheckpointError(message)

        return Vocabulary(refuse)
    return Vocabulary(lambda: tokenizer, tokenizer.kind, tokenizer.vocab_size)


def _load(recipe: Recipe, fetch: bool) -> Tokenizer:
    def read(recorded: str) -> bytes:
        for folder in recipe.folders:
            for name in _local_names(recorded):
                if name in folder and not folder.names(name):
                    return folder.file(name).bytes()
        raise CheckpointError(f"The checkpoint does not hold its tokenizer's file {brief(recorded)}.")

    settings = recipe.settings
    if recipe.library == "sentencepiece" or recipe.name == "GPTSentencePieceTokenizer":
        tokenizer = loading.sentencepiece_tokenizer(read(recipe.model), recipe.special_tokens or None)
        if not settings.flag("ignore_extra_whitespaces", True) and tokenizer.encode("x  y") == tokenizer.encode("x y"):
            raise unsupported("its tokenizer's ignore_extra_whitespaces", False)
        return tokenizer
    if recipe.library == "tiktoken":
        pattern = settings.text("pattern")
        return loading.tiktoken_tokenizer(
            read(recipe.vocab or recipe.model),
            vocab_size=settings.count("vocab_size") or 131072,
            special_count=settings.count("num_special_tokens") or 1000,
            pattern=_TIKTOKEN_PATTERNS.get(pattern, pattern) or None,
            special_tokens=list(recipe.special_tokens.values()) or None,
        )
    if recipe.library not in ("huggingface", "megatron", ""):
        raise unsupported("its tokenizer", recipe.library)
    if recipe.library == "huggingface" and (files := _huggingface_files(recipe)) is not None:
        return loading.huggingface_tokenizer(files)
    if recipe.vocab and recipe.merges:
        return loading.gpt2_tokenizer(read(recipe.vocab), read(recipe.merges))
    if recipe.vocab:
        return loading.wordpiece_tokenizer(read(recipe.vocab), "LowerCase" in recipe.name or "uncased" in recipe.name)
    return _from_hub(recipe, fetch)


def _huggingface_files(recipe: Recipe) -> dict[str, bytes] | None:
    for folder in recipe.folders:
        for inner in [*map(folder.under, _local_names(recipe.name)), folder]:
            if loading.has_tokenizer(inner.names()):
                return {name: inner.file(name).bytes() for name in loading.HUGGINGFACE_FILES if name in inner}
    return None


def _from_hub(recipe: Recipe, fetch: bool) -> Tokenizer:
    named = f", only its name, {brief(recipe.name)}" if recipe.name else ""
    missing = f"The checkpoint holds no tokenizer{named}."
    if not (fetch and recipe.library == "huggingface" and _HUB_NAME.fullmatch(recipe.name)):
        raise CheckpointError(missing)
    try:
        return loading.load_tokenizer(locate(f"hf:{recipe.name}", "tokenizer files"))
    except CheckpointError as error:
        raise CheckpointError(f"{missing} {error}") from error


def _local_names(recorded: str) -> list[str]:
    name = recorded.removeprefix("nemo:").rstrip("/")
    return [name, name.rpartition("/")[2]] if name else []


def _complete(tokenizer: Tokenizer, recipe: Recipe) -> Tokenizer:
    for token in recipe.special_tokens.values():
        if tokenizer.token_id(token) is None:
            raise CheckpointError(f"The checkpoint adds the token {brief(token)} to its tokenizer's files.")
    return tokenizer


def _with_settings(tokenizer: Tokenizer, recipe: Recipe) -> Tokenizer:
    """What the config says overrules the files, also where the user supplied them."""
    ids = {role: tokenizer.token_id(token) for role, token in recipe.special_tokens.items()}
    template = recipe.settings.get("chat_template")
    return tokenizer.replace(
        bos_id=ids.get("bos_token"),
        eos_id=ids.get("eos_token"),
        chat_template=template if isinstance(template, str) else None,
    )
