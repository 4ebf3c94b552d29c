"""One file over HTTP: fetched once, resumed after a break, and in its place only when whole."""

import errno
import hashlib
import logging
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import unquote

from unmoor.checkpoint.progress import byte_progress
from unmoor.errors import CheckpointError
from unmoor.paths import cache_folder

logger = logging.getLogger(__name__)

TIMEOUT_SECONDS = 60
ATTEMPTS = 3
_SLOW_BYTES = 50 << 20
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def fetch_url(url: str) -> Path:
    name = re.sub(r"[^\w.-]", "_", unquote(_public(url).rpartition("/")[2]))[-100:].lstrip(".") or "download"
    return download(url, cache_folder("downloads") / hashlib.sha256(url.encode()).hexdigest()[:32] / name)


def download(url: str, target: Path, headers: Mapping[str, str] | None = None, sha256: str | None = None) -> Path:
    if target.exists():
        return target
    import httpx2

    partial, version = (target.with_name(f".{target.name}.{suffix}") for suffix in ("partial", "version"))
    with reporting(url), locked(target):
        for attempts_left in reversed(range(ATTEMPTS)):
            if target.exists():
                break
            try:
                _continue_download(url, partial, version, headers or {})
            except (httpx2.ReadError, httpx2.ReadTimeout, httpx2.RemoteProtocolError):
                if not attempts_left:
                    raise
                continue
            if sha256 and _digest(partial) != sha256:
                partial.unlink()
                raise CheckpointError(f"{_public(url)} arrived with the wrong checksum. Try again.")
            partial.replace(target)
            version.unlink()  # only now, so that a run that ends during the checksum is resumed too
    return target


@contextmanager
def locked(target: Path) -> Iterator[None]:
    """Keeps other processes from fetching `target` at the same time."""
    from filelock import FileLock, Timeout

    target.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(target.with_name(f".{target.name}.lock"))
    try:
        held = lock.acquire(blocking=False)
    except Timeout:
        logger.warning("Waiting for another process that is downloading %s.", target.name)
        held = lock.acquire()
    with held:
        yield


@contextmanager
def reporting(url: str, access_hint: str = "") -> Iterator[None]:
    """Turns failures of the network and the disk into one message."""
    import httpx2

    try:
        yield
    except httpx2.HTTPStatusError as error:
        status = f"{error.response.status_code} {error.response.reason_phrase}"
        raise CheckpointError(f"{_public(url)} answered {status}. Check the name. {access_hint}".strip()) from error
    except (httpx2.HTTPError, httpx2.InvalidURL, OSError) as error:
        full = isinstance(error, OSError) and error.errno in _NO_ROOM
        cause = "the cache's disk is full. Make room, or move it with UNMOOR_CACHE and HF_HOME" if full else error
        raise CheckpointError(
            f"Cannot download {_public(url)}: {cause}. The same command continues where it stopped."
        ) from error


def _continue_download(url: str, partial: Path, version: Path, headers: Mapping[str, str]) -> None:
    """Appends the rest of the file to `partial`, if the server still has the version that it was begun from."""
    import httpx2

    begun_from = version.read_text() if version.exists() and partial.exists() else ""
    # One byte is fetched again, so that the range is valid even if the file was already whole.
    start = max(partial.stat().st_size - 1, 0) if begun_from else 0
    asked = {**headers, "Accept-Encoding": "identity"}
    if start:
        asked |= {"Range": f"bytes={start}-", "If-Range": begun_from}
    with httpx2.stream("GET", url, headers=asked, follow_redirects=True, timeout=TIMEOUT_SECONDS) as response:
        current = response.headers.get("ETag") or response.headers.get("Last-Modified", "")
        continues = response.headers.get("Content-Range", "").startswith(f"bytes {start}-") and current == begun_from
        if start and response.status_code in (206, 416) and not continues:
            version.unlink()
            _continue_download(url, partial, version, headers)
            return
        response.raise_for_status()
        start = start if continues else 0
        length = response.headers.get("Content-Length")
        if not length or int(length) > _SLOW_BYTES:
            logger.info("Fetching %s", _public(url))  # a log gets the progress bar only at the end
        label = f"Downloading {unquote(_public(url).rpartition('/')[2])}"
        with partial.open("ab") as file, byte_progress(label, start + int(length) if length else None, start) as count:
            file.truncate(start)
            version.write_text(current)
            for chunk in response.iter_bytes():
                count(file.write(chunk))
            file.flush()
            os.fsync(file.fileno())


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _public(url: str) -> str:
    """Without the password and the query, which may be a signature."""
    return re.sub(r"(?<=//)[^/]*@|[?#].*", "", url)


def is_plain_path(name: str) -> bool:
    """Whether a file name that a server gave stays inside the folder that it is joined to."""
    return not re.search(r"[\\:\0]", name) and all(part not in ("", ".", "..") for part in name.split("/"))
