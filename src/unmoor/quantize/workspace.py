"""The folder that holds a run's results as they are made, so that they leave memory and outlive an interruption."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from unmoor.errors import UnmoorError

logger = logging.getLogger(__name__)


class Workspace:
    """Named records, each of tensors and plain data, and each saved whole or not at all."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def __contains__(self, name: str) -> bool:
        return (self.folder / name).exists()

    def save(self, name: str, record: Any) -> None:
        partial = self.folder / "partial"
        try:
            _write(record, partial)
            partial.replace(self.folder / name)
        except OSError as error:
            partial.unlink(missing_ok=True)
            raise UnmoorError(
                f"Cannot write in {self.folder.parent}: {error.strerror}. The same command continues where it stopped."
            ) from error

    def load(self, name: str) -> Any:
        """The tensors are on the CPU, mapped from the file."""
        return torch.load(self.folder / name, "cpu", weights_only=True, mmap=True)

    def remove(self, name: str) -> None:
        (self.folder / name).unlink(missing_ok=True)


def _write(record: Any, path: Path) -> None:
    with path.open("wb") as file:
        try:
            torch.save(record, file)
        except RuntimeError as error:  # in closing its archive, torch hides a full disk or a Ctrl-C
            raise error.__context__ or error from None


@contextmanager
def workspace_for(out: Path, identity: str) -> Iterator[Workspace]:
    """The folder stays if the run fails, and the next run of the same identity takes it up."""
    out = out.resolve()
    root = out.with_name(f".{out.name}.work")
    try:
        root.mkdir(parents=True, exist_ok=True)
        lock = FileLock(root / "lock").acquire(blocking=False)
    except Timeout:
        raise UnmoorError(f"Another process is quantizing to {out}.") from None
    except OSError as error:
        raise UnmoorError(f"Cannot write beside {out}: {error.strerror}. Name another output path.") from None
    with lock:
        for folder in root.glob("run-*"):
            if folder.name == f"run-{identity}":
                logger.info("Resuming from %s.", root)
            else:
                logger.info("Starting afresh: the unfinished run in %s had another model, text or settings.", root)
                shutil.rmtree(folder)
        (root / f"run-{identity}").mkdir(exist_ok=True)
        yield Workspace(root / f"run-{identity}")
    shutil.rmtree(root)
