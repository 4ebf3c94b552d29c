"""Text files that people write: prompts, templates and data sets."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from unmoor.errors import UnmoorError


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UnmoorError(f"{path} is not UTF-8 text (see byte {error.start}). Save it as UTF-8.") from None
    except OSError as error:
        raise UnmoorError(f"{path} cannot be read: {error.strerror}.") from None


def numbered_lines(path: Path) -> list[tuple[int, str]]:
    """The lines that are not blank, each with its number."""
    return [(number, line) for number, line in enumerate(read_text(path).split("\n"), 1) if line.strip()]


def json_lines(path: Path) -> Iterator[tuple[int, Any]]:
    for number, line in numbered_lines(path):
        try:
            yield number, json.loads(line)
        except (ValueError, RecursionError) as error:
            raise UnmoorError(f"Line {number} of {path} is not JSON: {getattr(error, 'msg', error)}.") from None


def read_records(path: Path, field: str) -> list[dict[str, Any]]:
    """JSON lines, each an object with text under `field`."""
    records = []
    for number, record in json_lines(path):
        if not isinstance(record, dict) or not isinstance(record.get(field), str):
            raise UnmoorError(f'Line {number} of {path} must be an object such as {{"{field}": "Some text"}}.')
        records.append(record)
    return records
