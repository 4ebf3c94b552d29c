"""Tokenizers from the bytes of their files, which are often members of an archive.

Each library is imported only when a tokenizer needs it, since start-up time counts.
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from unmoor.errors import CheckpointError
from unmoor.text.tokenizer import Tokenizer

_VOCABULARIES = ({"tokenizer.json"}, {"tokenizer.model"}, {"vocab.txt"}, {"vocab.json", "merges.txt"})
_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja")
TOOL_TEMPLATE_FILE = "additional_chat_templates/tool_use.jinja"
HUGGINGFACE_FILES = (*sorted(set().union(*_VOCABULARIES)), *_SETTINGS, TOOL_TEMPLATE_FILE, "config.json")
_EXPECTED = "tokenizer.json, a SentencePiece .model, vocab.txt, or vocab.json with merges.txt"


def has_tokenizer(names: Iterable[str]) -> bool:
    present = set(names)
    return any(needed <= present for needed in _VOCABULARIES)


def huggingface_tokenizer(files: Mapping[str, bytes], kind: str = "Hugging Face") -> Tokenizer:
    """From those of `HUGGINGFACE_FILES` that a folder holds. It adds the special tokens that transformers adds."""
    from unmoor.text.huggingface import from_files

    if not has_tokenizer(files):
        raise CheckpointError(f"There is no tokenizer ({_EXPECTED}). Supply one with --tokenizer.")
    with _reading(kind, *files.values()):
        return from_files(files, kind)


def gpt2_tokenizer(vocab: bytes, merges: bytes) -> Tokenizer:
    return huggingface_tokenizer({"vocab.json": vocab, "merges.txt": merges}, "GPT-2 BPE")


def wordpiece_tokenizer(vocab: bytes, lower_case: bool) -> Tokenizer:
    config = json.dumps({"do_lower_case": lower_case}).encode()
    return huggingface_tokenizer({"vocab.txt": vocab, "tokenizer_config.json": config}, "BERT WordPiece")


def sentencepiece_tokenizer(model: bytes, special_tokens: Mapping[str, str] | Sequence[str] | None = None) -> Tokenizer:
    """`special_tokens` are those of NeMo's legacy mode. No BOS is added."""
    from unmoor.text.sentencepiece import SentencePieceTokenizer

    with _reading("SentencePiece", model):
        return SentencePieceTokenizer(model, special_tokens or ())


def tiktoken_tokenizer(
    vocab: bytes,
    vocab_size: int = 131072,
    special_count: int = 1000,
    pattern: str | None = None,
    special_tokens: Sequence[str] | None = None,
) -> Tokenizer:
    """The file holds none of the other arguments, whose defaults are NeMo's. No BOS is added."""
    from unmoor.text.tiktoken import TiktokenTokenizer

    with _reading("tiktoken", vocab):
        return TiktokenTokenizer(vocab, vocab_size, special_count, pattern, special_tokens or ("<unk>", "<s>", "</s>"))


def load_tokenizer(path: Path) -> Tokenizer:
    """From a folder, or from the main file of a tokenizer of any kind."""
    try:
        return _from_folder(path) if path.is_dir() else _from_file(path)
    except OSError as error:
        raise CheckpointError(f"Cannot read the tokenizer file {error.filename}: {error.strerror}.") from error


def _from_folder(folder: Path) -> Tokenizer:
    files = {name: (folder / name).read_bytes() for name in HUGGINGFACE_FILES if (folder / name).is_file()}
    if has_tokenizer(files) and ("tokenizer.json" in files or files.keys() & {*_SETTINGS, "config.json"}):
        return huggingface_tokenizer(files)
    # Megatron and NeMo put a prefix on these names, as in gpt2-vocab.json.
    found = [path for pattern in ("*.model", "*vocab*.txt", "*vocab*.json") for path in sorted(folder.glob(pattern))]
    if not found:
        raise CheckpointError(f"{folder} holds no tokenizer. Expected {_EXPECTED}.")
    if len(found) > 1:
        raise CheckpointError(f"{folder} holds several vocabularies. Name one, such as {found[0]}.")
    return _from_file(found[0])


def _from_file(path: Path) -> Tokenizer:
    content = path.read_bytes()
    if path.name == "tokenizer.json":
        return _from_folder(path.parent)
    if path.suffix == ".txt":
        return wordpiece_tokenizer(content, lower_case=not _has_capitals(content))
    if path.suffix != ".json":
        return sentencepiece_tokenizer(content)
    with _reading("JSON", content):
        parsed = json.loads(content)
        if isinstance(parsed, list):
            return tiktoken_tokenizer(content)
        if isinstance(parsed.get("model"), dict):
            return huggingface_tokenizer({"tokenizer.json": content})
    named_alike = path.with_name(path.stem.replace("vocab", "merges") + ".txt")
    merges = named_alike if named_alike.is_file() else min(path.parent.glob("*merges*.txt"), default=named_alike)
    return gpt2_tokenizer(content, merges.read_bytes())


def _has_capitals(vocab: bytes) -> bool:
    """A bare WordPiece vocabulary tells in no other way whether its model saw lower case only."""
    return any(piece.isalpha() and not piece.islower() for piece in vocab.split())


@contextmanager
def _reading(kind: str, *contents: bytes) -> Iterator[None]:
    if any(content.startswith(b"version https://git-lfs") for content in contents):
        raise CheckpointError(f"A file of the {kind} tokenizer is a Git LFS pointer. Fetch it with `git lfs pull`.")
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:  # the tokenizers library raises nothing narrower
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error).strip()
        raise CheckpointError(
            f"The {kind} tokenizer is damaged or of another kind ({cause}). Supply a good one with --tokenizer."
        ) from error
