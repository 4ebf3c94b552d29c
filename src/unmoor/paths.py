"""Where Unmoor keeps what it can make or fetch again."""

import os
from pathlib import Path


def cache_folder(kind: str) -> Path:
    """The folder for one kind of cached file. It may not exist yet."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "unmoor"
    return Path(os.environ.get("UNMOOR_CACHE") or default) / kind
