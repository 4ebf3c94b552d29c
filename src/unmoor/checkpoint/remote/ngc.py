"""Models in NVIDIA's NGC registry, named as its own client names them: `ORG[/TEAM]/NAME:VERSION`."""

import os
import re
from pathlib import Path
from urllib.parse import quote

from unmoor.checkpoint.remote.downloads import TIMEOUT_SECONDS, download, is_plain_path, locked, reporting
from unmoor.errors import CheckpointError
from unmoor.paths import cache_folder

_WORD = r"\w[\w.+-]*"
_NAME = re.compile(rf"({_WORD})(?:/({_WORD}))?/({_WORD}):({_WORD})(?:/(.+))?")
_KEY_HINT = "A private model needs a personal key (nvapi-...) in NGC_API_KEY."


def fetch_ngc(name: str) -> Path:
    """A whole version, or the one file of it that follows the version."""
    if not (match := _NAME.fullmatch(name)) or (match[5] and not is_plain_path(match[5])):
        raise CheckpointError(f"ngc:{name} is not of the form ngc:ORG[/TEAM]/NAME:VERSION[/FILE].")
    org, team, model, version, file = match.groups()
    folder = cache_folder("ngc") / org / (team or "no-team") / model / version
    if file:
        return download(ngc_file_url(name), folder / file)
    complete = folder.with_name(f".{version}.complete")
    if complete.exists() and folder.exists():
        return folder

    owner = f"org/{org}/team/{team}" if team else f"org/{org}"
    key = os.environ.get("NGC_API_KEY") or os.environ.get("NGC_CLI_API_KEY", "")
    # Only personal keys are bearer tokens. With a key of the older kind, public models still open as a guest.
    headers = {"Authorization": f"Bearer {key}"} if key.startswith("nvapi-") else {}
    listing = f"{_api()}/{f'{owner}/models' if headers else f'models/{owner}'}/{model}/{version}/files"
    with reporting(listing, _KEY_HINT), locked(folder):
        if not (complete.exists() and folder.exists()):
            complete.unlink(missing_ok=True)
            for path, url in _signed_urls(listing, headers).items():
                download(url, folder / path)
            complete.touch()
    return folder


def ngc_file_url(name: str) -> str:
    """The public address of `ORG[/TEAM]/NAME:VERSION/FILE`."""
    model, _, rest = name.partition(":")
    version, _, file = rest.partition("/")
    return f"{_api()}/models/{model}/versions/{version}/files/{quote(file)}"


def _api() -> str:
    host = os.environ.get("NGC_CLI_API_URL") or "api.ngc.nvidia.com"
    return f"{host.rstrip('/') if '://' in host else f'https://{host}'}/v2"


def _signed_urls(listing: str, headers: dict[str, str]) -> dict[str, str]:
    import httpx2

    urls: dict[str, str] = {}
    page, pages = 0, 1
    while page < pages:
        response = httpx2.get(
            listing, params={"page-number": page}, headers=headers, follow_redirects=True, timeout=TIMEOUT_SECONDS
        )
        try:
            body = response.raise_for_status().json()
            urls |= zip(body["filepath"], body["urls"], strict=True)
            page, pages = page + 1, int((body.get("paginationInfo") or {}).get("totalPages", 1))
        except (ValueError, KeyError, TypeError) as error:
            raise CheckpointError(f"{listing} did not answer with a list of files.") from error
    if not urls or not all(map(is_plain_path, urls)):
        raise CheckpointError(f"{listing} lists no files, or one whose path leaves the model's folder.")
    return urls
