"""Repositories of the Hugging Face hub, kept in the cache that transformers uses too."""

import glob
import json
import logging
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Literal

from unmoor.checkpoint.remote.downloads import TIMEOUT_SECONDS, download, is_plain_path, reporting
from unmoor.errors import CheckpointError

logger = logging.getLogger(__name__)

# A "tokenizer" may be that of a checkpoint in the repository; "tokenizer files" never bring any weights.
Purpose = Literal["model", "tokenizer", "tokenizer files", "adapter"]

_NAME = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:/([^@]+))?(?:@(.+))?")
_SETTINGS = (
    r"(generation_config|modules|sentence_bert_config|config_sentence_transformers|\d+_Pooling/config"
    r"|hf_quant_config|unmoor_quantization)\.json"
)
_SHARD = r"(-\d+-of-\d+)"
# Of each list, the first pattern that matches anything gives the files.
_HUGGINGFACE_WEIGHTS = (
    r"model\.safetensors",
    rf"model{_SHARD}\.safetensors|model\.safetensors(\.index\.json|{_SHARD}\.safetensors)",
    rf"pytorch_model{_SHARD}?\.bin(\.index\.json)?",
    r"rank\d+\.safetensors|nemo_context/.*",
)
_MEGATRON_WEIGHTS = (
    r".*\.nemo",
    r"(context|weights)/.*",
    r"(iter_\d+|release)/.*|latest_checkpointed_iteration\.txt",
)
_ADAPTER_WEIGHTS = (r"adapter_model\.safetensors", r"adapter_model\.bin")


def fetch_hub(name: str, purpose: Purpose) -> Path:
    """`OWNER/NAME[/FILE][@REVISION]`. A repository that is in the cache is used as it is, without the network."""
    if not (match := _NAME.fullmatch(name)) or not all(is_plain_path(part) for part in match.groups() if part):
        raise CheckpointError(f"hf:{name} is not of the form hf:OWNER/NAME[/FILE][@REVISION].")
    repository, file, revision = match[1], match[2], match[3] or "main"

    from huggingface_hub import constants

    storage = Path(constants.HF_HUB_CACHE) / f"models--{repository.replace('/', '--')}"
    reference = storage / "refs" / revision
    snapshot = storage / "snapshots" / (reference.read_text().strip() if reference.is_file() else revision)
    listing = [file] if file else _saved_listing(snapshot)
    if found := _cached(name, snapshot, listing, file, purpose):
        return found
    try:
        return _download(name, repository, revision, storage, file, purpose)
    except CheckpointError as error:
        # Without a listing, nothing tells whether another program's download is whole.
        present = [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()]
        if listing or not (found := _cached(name, snapshot, present, file, purpose)):
            raise
        logger.warning("%s Using the files that are in the cache.", error)
        return found


def _saved_listing(snapshot: Path) -> list[str]:
    """All the files of a commit, as huggingface_hub noted them. A snapshot alone may hold any part of them."""
    with suppress(OSError, ValueError, KeyError):
        return list(json.loads((snapshot.parents[1] / "trees" / f"{snapshot.name}.json").read_bytes())["files"])
    return []


def _cached(name: str, snapshot: Path, listing: Collection[str], file: str | None, purpose: Purpose) -> Path | None:
    with suppress(CheckpointError):
        wanted = _wanted(name, listing, file, purpose)
        if all((snapshot / path).exists() for path in wanted):
            return _entrance(snapshot, wanted, file)
    return None


def _entrance(snapshot: Path, wanted: list[str], file: str | None) -> Path:
    return snapshot / wanted[0] if file or wanted[0].endswith(".nemo") else snapshot


def _wanted(name: str, listing: Collection[str], file: str | None, purpose: Purpose) -> list[str]:
    """The files to download: one copy of the weights, and what describes them."""
    from unmoor.text.loading import HUGGINGFACE_FILES, has_tokenizer

    def first_of(*patterns: str) -> list[str]:
        matches = ([path for path in listing if re.fullmatch(pattern, path)] for pattern in patterns)
        return next(filter(None, matches), [])

    described = [path for path in listing if path in HUGGINGFACE_FILES]
    if file:
        wanted = first_of(re.escape(file))
    elif purpose.startswith("tokenizer") and has_tokenizer(listing):
        wanted = described
    elif purpose == "tokenizer files":
        wanted = []
    elif purpose == "adapter" and (weights := first_of(*_ADAPTER_WEIGHTS)):
        wanted = ["adapter_config.json", *weights]
    elif purpose == "model" and "config.json" in listing and (weights := first_of(*_HUGGINGFACE_WEIGHTS)):
        wanted = [*described, *first_of(_SETTINGS), *weights]
    else:
        wanted = first_of(*_MEGATRON_WEIGHTS)
        if len(wanted) > 1 and wanted[0].endswith(".nemo"):
            raise CheckpointError(f"hf:{name} holds {', '.join(wanted)}. Choose one, as in hf:OWNER/NAME/{wanted[0]}.")
    if not wanted:
        is_adapter = purpose == "model" and "adapter_config.json" in listing
        remedy = " It is an adapter: name its base model, and pass this as --adapter." if is_adapter else ""
        raise CheckpointError(f"hf:{name} holds no {file or f'{purpose} in a format that Unmoor reads'}.{remedy}")
    return wanted


def _download(name: str, repository: str, revision: str, storage: Path, file: str | None, purpose: Purpose) -> Path:
    import huggingface_hub as hub
    from huggingface_hub import errors
    from huggingface_hub.utils import build_hf_headers, disable_progress_bars  # type: ignore[attr-defined]

    with reporting(f"hf:{name}"):
        try:
            api = hub.HfApi()
            commit = api.model_info(repository, revision=revision, timeout=TIMEOUT_SECONDS).sha
            tree = api.list_repo_tree(repository, recursive=True, revision=commit)
            files = {entry.path: entry.lfs for entry in tree if isinstance(entry, hub.RepoFile)}
            wanted = _wanted(name, list(filter(is_plain_path, files)), file, purpose)
            # huggingface_hub starts an interrupted file afresh, in a thread that Ctrl-C has to wait for.
            # So the files are put in its cache, for it to link.
            for path in wanted:
                url, large = hub.hf_hub_url(repository, path, revision=commit), files.get(path)
                if re.fullmatch(r"[0-9a-f]{40,64}", blob := hub.get_hf_file_metadata(url).etag or ""):
                    download(url, storage / "blobs" / blob, build_hf_headers(), large.sha256 if large else None)
            with disable_progress_bars():
                patterns = [*map(glob.escape, wanted)]
                snapshot = hub.snapshot_download(repository, revision=revision, allow_patterns=patterns)
        except errors.GatedRepoError as error:
            raise CheckpointError(f"hf:{name} is gated. Accept its terms on the hub, and set HF_TOKEN.") from error
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.HFValidationError) as error:
            raise CheckpointError(f"The hub has no {name}. Check the name; if it is private, set HF_TOKEN.") from error
        except errors.OfflineModeIsEnabled as error:
            raise CheckpointError(f"hf:{name} is not wholly in the cache, and HF_HUB_OFFLINE is set.") from error
    return _entrance(Path(snapshot), wanted, file)
