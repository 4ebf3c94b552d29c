"""From a source, which is a path, `hf:ID`, `ngc:ID`, a URL or a catalog name, to files on this machine."""

import difflib
import os
from pathlib import Path
from typing import TYPE_CHECKING

from unmoor.checkpoint.catalog import CATALOG
from unmoor.checkpoint.remote.downloads import fetch_url
from unmoor.checkpoint.remote.hub import Purpose, fetch_hub
from unmoor.checkpoint.remote.ngc import fetch_ngc
from unmoor.errors import CheckpointError

if TYPE_CHECKING:
    from unmoor.text.tokenizer import Tokenizer


def is_local(source: str | Path) -> bool:
    """A catalog name wins over a folder of that name, which is `./name` or `local:name`."""
    return isinstance(source, Path) or not (
        source in CATALOG or source.startswith(("hf:", "ngc:", "http://", "https://"))
    )


def locate(source: str | Path, purpose: Purpose = "model") -> Path:
    """The file or folder, downloaded if need be. `purpose` decides which files of a repository are wanted."""
    text = str(source)
    if is_local(source):
        return _existing(text.removeprefix("local:"))
    if entry := CATALOG.get(text):
        if entry.source is None:
            raise CheckpointError(f"{text} is a vocabulary with no weights. Use it as --tokenizer {text}.")
        return locate(entry.source, purpose)
    scheme, _, name = text.partition(":")
    if scheme == "hf":
        return fetch_hub(name, purpose)
    return fetch_ngc(name) if scheme == "ngc" else fetch_url(text)


def open_tokenizer(source: str | Path) -> "Tokenizer":
    """The tokenizer in a file or folder, or that of another checkpoint."""
    from unmoor.checkpoint import open_checkpoint
    from unmoor.text import loading

    entry = None if is_local(source) else CATALOG.get(str(source))
    if entry and (vocabulary := entry.vocabulary):
        vocab = locate(vocabulary.vocab).read_bytes()
        if vocabulary.merges:
            return loading.gpt2_tokenizer(vocab, locate(vocabulary.merges).read_bytes())
        return loading.wordpiece_tokenizer(vocab, vocabulary.lower_case)
    path = locate(source, "tokenizer")
    if path.suffix == ".nemo" or (path / "context").is_dir():
        return open_checkpoint(path).load_tokenizer()
    return loading.load_tokenizer(path)


def _existing(text: str) -> Path:
    path = os.path.expanduser(text)  # noqa: PTH111 - Path's raises for an unknown user
    if os.path.exists(path):  # noqa: PTH110 - Path's raises for a name that is too long
        return Path(path)
    if close := difflib.get_close_matches(text, CATALOG, n=1, cutoff=0.8):
        remedy = f"Did you mean {close[0]}?"
    elif text.count("/") == 1 and text[0].isalnum() and not text.endswith(".nemo"):
        remedy = f"For a model on the Hugging Face hub, write hf:{text}."
    else:
        remedy = "Give a path, hf:ID, ngc:ID, a URL, or a name that `unmoor catalog` lists."
    raise CheckpointError(f"{text!r} does not exist. {remedy}")
