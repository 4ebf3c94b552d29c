"""Reads the user's calibration text, from a file or a data set on the Hugging Face hub."""

import importlib.util
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from unmoor.checkpoint.remote.downloads import reporting
from unmoor.errors import UnmoorError
from unmoor.text_files import json_lines, read_text

Document = str | list[Mapping[str, Any]]  # text, or a chat's messages

DATA_SETS = {
    "cnn_dailymail": "hf:abisee/cnn_dailymail/3.0.0/train-00000-of-00003.parquet",
    "wikitext": "hf:Salesforce/wikitext/wikitext-103-v1/train-00000-of-00002.parquet",
}
FIELDS = ("text", "messages", "article", "content")
PARQUET_ROWS = 20_000  # far more than a run samples from
MOST_BYTES = 200_000_000  # of any other file, which is read whole


def read_documents(source: str | Path) -> list[Document]:
    """A data set's name wins over a file of that name, which is `./name`."""
    name = DATA_SETS.get(source, source) if isinstance(source, str) else source
    path = _download(name) if isinstance(name, str) and name.startswith("hf:") else Path(name).expanduser()
    if not path.exists():
        raise UnmoorError(f"{source} does not exist. Give a file, hf:OWNER/NAME[/FILE], {' or '.join(DATA_SETS)}.")
    documents = [_document(record, f"{place} of {path}") for place, record in _records(path)]
    if source == "wikitext":  # whose rows are lines
        documents = ["".join(map(str, documents))]
    if not (documents := [found for found in documents if (found.strip() if isinstance(found, str) else found)]):
        raise UnmoorError(
            f"{source} holds no text. Give some, or leave the calibration out to have the model write it."
        )
    return documents


def _records(path: Path) -> list[tuple[str, Any]]:
    if (suffix := path.suffix.lower()) == ".parquet":
        return [(f"Row {number}", row) for number, row in enumerate(_parquet_rows(path), 1)]
    if path.stat().st_size > MOST_BYTES:
        raise UnmoorError(f"{path} is over {MOST_BYTES // 10**6} MB. Give a part of it: a run uses less than 1 MB.")
    if suffix not in (".json", ".jsonl", ".ndjson"):
        return [("The text", read_text(path))]
    try:
        whole = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        if getattr(error, "msg", None) != "Extra data" and read_text(path).strip():
            raise UnmoorError(f"{path} is not JSON: {error}.") from None
        # There is a record on each line, as in NeMo's .json files too.
        return [(f"Line {number}", record) for number, record in json_lines(path)]
    listed = isinstance(whole, list) and not _is_chat(whole)
    return [(f"Item {number}", item) for number, item in enumerate(whole if listed else [whole], 1)]


def _parquet_rows(path: Path) -> list[Any]:
    if not importlib.util.find_spec("pyarrow"):
        raise UnmoorError("Reading Parquet needs PyArrow. Install it with: pip install 'unmoor[torch]'")
    import pyarrow
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path) as file:
            return next((batch.to_pylist() for batch in file.iter_batches(PARQUET_ROWS)), [])
    except pyarrow.ArrowException as error:
        raise UnmoorError(f"{path} cannot be read as Parquet: {error}") from None


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(turn, Mapping) and "role" in turn for turn in value)


def _document(record: Any, place: str) -> Document:
    """A table's empty cells are null, and a row of them is a blank document."""
    if isinstance(record, Mapping):
        named = {key.strip().lower(): value for key, value in record.items()}
        if values := [named[key] for key in FIELDS if key in named]:
            record = next(filter(None, values), "")
    if isinstance(record, str) or (isinstance(record, list) and _is_chat(record)):
        return record
    raise UnmoorError(f'{place} has no text. Write it as {{"text": "..."}} or {{"messages": [{{"role": ...}}]}}.')


def _download(name: str) -> Path:
    import huggingface_hub as hub
    from huggingface_hub import errors

    if not (match := re.fullmatch(r"hf:([^/]+/[^/]+)(?:/(.+))?", name)):
        raise UnmoorError(f"{name} is not of the form hf:OWNER/NAME[/FILE].")
    repository, file = match.groups()
    with reporting(name):
        try:
            if file is None:
                files = sorted(hub.list_repo_files(repository, repo_type="dataset"))
                file = next((path for path in files if re.search(r"train.*\.(parquet|jsonl?|txt)$", path)), None)
            if file is None:
                raise UnmoorError(f"{name} has no training file of Parquet, JSON or text. Name one, as {name}/FILE.")
            return Path(hub.hf_hub_download(repository, file, repo_type="dataset"))
        except (errors.HfHubHTTPError, errors.EntryNotFoundError, errors.HFValidationError, ConnectionError) as error:
            raise UnmoorError(
                f"The data set {name} cannot be downloaded ({type(error).__name__}). Check its name and HF_TOKEN, "
                "give a file, or leave the calibration out to have the model write its own text."
            ) from error
