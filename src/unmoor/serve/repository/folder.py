"""A model repository in Triton's layout: a folder per model, which holds config.pbtxt and a folder per version."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from unmoor.errors import NotFoundError, RepositoryError
from unmoor.serve.repository.stored import DESCRIPTION, VLLM_ARGUMENTS, StoredModel, mentioned_paths, read_version
from unmoor.text_files import read_text

if TYPE_CHECKING:
    from unmoor.serve.registry import Versions

CONFIG = "config.pbtxt"
ALL = "all"
_NEW_NAME = re.compile(r"\w[\w.+-]{0,127}", re.ASCII)
_VERSION = re.compile(r"0|[1-9][0-9]*")


class Repository:
    """Every method looks at the disk afresh. Making one creates nothing."""

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self.path = Path(path or "~/models").expanduser().absolute()

    def names(self) -> list[str]:
        """The models. A folder with no config and no version is somebody's other work, and is left alone."""
        with _reporting(f"list {self.path}"):
            entries = self.path.iterdir() if self.path.exists() else ()
            return sorted(entry.name for entry in entries if _is_model(entry))

    def read(self, name: str) -> list[StoredModel]:
        """The versions of a model that its version policy selects, oldest first."""
        folder = self._folder(name)
        with _reporting(f"read {folder}"):
            config = _read_config(folder)
            versions = [read_version(folder / str(number)) for number in _selected_versions(folder, config)]
        has_policy = config.HasField("model_transaction_policy")
        return [
            replace(
                version,
                max_batch_size=config.max_batch_size or None,
                decoupled=config.model_transaction_policy.decoupled if has_policy else None,
            )
            for version in versions
        ]

    def versions(self, name: str, memory_share: float) -> "Versions":
        """What the server asks of a repository."""
        versions = self.read(name)
        return {stored.version: partial(stored.serve, memory_share / len(versions)) for stored in versions}

    def check_new_name(self, name: str) -> None:
        if not _NEW_NAME.fullmatch(name) or name.lower() == ALL:
            raise RepositoryError(
                f"A model cannot be named '{name}'. Use letters, digits and '_.+-', and any word but '{ALL}'."
            )
        if os.path.lexists(folder := self.path / name):
            remedy = f", or run: unmoor remove -m {name}" if _is_model(folder) else "."
            raise RepositoryError(f"{folder} exists. Choose another name{remedy}")

    def add(self, model: StoredModel, files: Mapping[str, str] | None = None) -> None:
        """Writes a model whole or not at all. `files`, by relative path, replace the plain config.pbtxt."""
        self.check_new_name(model.name)
        files = {**(files or {CONFIG: 'backend: "unmoor"\n'}), f"{model.version}/{DESCRIPTION}": model.description()}
        with _reporting(f"write to {self.path}"), self._scratch() as scratch:
            for relative, text in files.items():
                path = scratch / model.name / relative
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("w", encoding="utf-8") as file:
                    file.write(text)
                    file.flush()
                    os.fsync(file.fileno())
            (scratch / model.name).rename(self.path / model.name)

    def remove(self, name: str) -> list[str]:
        """Removes one model, or with `all` every one, and gives their names. A link goes, but never its target."""
        names = self.names() if name.lower() == ALL else [name]
        folders = [self._folder(name) for name in names]
        with _reporting(f"remove from {self.path}"):
            self._protect_sources([folder for folder in folders if not folder.is_symlink()])
            for folder in folders:
                with self._scratch() as scratch:
                    folder.rename(scratch / folder.name)
        return names

    def local_sources(self) -> Iterator[Path]:
        """Every checkpoint, tokenizer and adapter on this machine that some version of some model loads."""
        for name in self.names():
            for number in _versions(self.path / name):
                yield from mentioned_paths(self.path / name / str(number))

    def _protect_sources(self, folders: list[Path]) -> None:
        doomed = {folder.resolve() for folder in folders}
        for source in self.local_sources():
            if doomed.intersection((source.resolve(), *source.resolve().parents)):
                raise RepositoryError(f"Removing would delete the checkpoint {source}. Move it elsewhere first.")

    def _folder(self, name: str) -> Path:
        if not name or Path(name).name != name or not _is_model(self.path / name):
            raise NotFoundError(f"{self.path} has no model named '{name}'. `unmoor list` shows its models.")
        return self.path / name

    @contextmanager
    def _scratch(self) -> Iterator[Path]:
        """A hidden folder on the same file system, so that a model comes or goes in one rename."""
        self.path.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=".unmoor-", dir=self.path))
        try:
            yield scratch
        finally:
            shutil.rmtree(scratch)


@contextmanager
def _reporting(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RepositoryError(f"Cannot {action}: {error.strerror}.") from error


def _is_model(folder: Path) -> bool:
    if folder.name.startswith(".") or not os.path.isdir(folder) or not os.access(folder, os.R_OK | os.X_OK):  # noqa: PTH112
        return False
    files = (folder / str(number) / file for number in _versions(folder) for file in (DESCRIPTION, VLLM_ARGUMENTS))
    return (folder / CONFIG).exists() or any(file.exists() for file in files)


def _versions(folder: Path) -> list[int]:
    return sorted(int(entry.name) for entry in folder.iterdir() if _VERSION.fullmatch(entry.name) and entry.is_dir())


def _read_config(folder: Path) -> Any:
    from google.protobuf import text_format
    from tritonclient.grpc.model_config_pb2 import ModelConfig

    path = folder / CONFIG
    try:
        config = text_format.Parse(read_text(path) if path.exists() else "", ModelConfig())
    except text_format.ParseError as error:
        raise RepositoryError(f"{path} is not a valid model config: {error}") from error
    if config.name not in ("", folder.name):
        raise RepositoryError(f"{path} names the model '{config.name}', but its folder is '{folder.name}'.")
    backend = config.backend or config.platform
    if backend not in ("", "unmoor", "vllm") and not any(folder.glob(f"*/{DESCRIPTION}")):
        raise RepositoryError(
            f"'{folder.name}' needs Triton's {backend} backend. Unmoor serves language models from their checkpoints: "
            f"import this one's with `unmoor import -m NAME -s SOURCE`."
        )
    return config


def _selected_versions(folder: Path, config: Any) -> list[int]:
    present, policy = _versions(folder), config.version_policy
    if policy.HasField("specific"):
        selected = sorted(set(policy.specific.versions))
        if missing := set(selected).difference(present):
            raise RepositoryError(f"{folder / CONFIG} asks for version {min(missing)}, which has no folder.")
    else:
        selected = present if policy.HasField("all") else present[-(policy.latest.num_versions or 1) :]
    if not selected:
        raise RepositoryError(f"{folder} has no version to serve. It needs a folder such as {folder / '1'}.")
    return selected
