"""Where Unmoor keeps what it can make or fetch again."""

import os
from pathlib import Path

from unmoor.errors import UnmoorError


def cache_folder(kind: str) -> Path:
    """The folder for one kind of cached file. It may not exist yet."""
    if chosen := os.environ.get("UNMOOR_CACHE"):
        return Path(chosen, kind)
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "unmoor", kind)
    except RuntimeError:
        raise UnmoorError("This user has no home folder to cache files in. Set UNMOOR_CACHE to a folder.") from None
