"""Making a folder appear whole or not at all."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from unmoor.errors import CheckpointError


def check_replaceable(out: Path) -> None:
    if Path.cwd().is_relative_to(out.resolve()):
        raise CheckpointError(f"{out} is or holds the working folder, so it cannot be replaced. Name a new folder.")
    if out.is_mount():
        raise CheckpointError(f"{out} is a mount point, so it cannot be replaced. Name a new folder inside it.")


@contextmanager
def staged_folder(out: Path) -> Iterator[Path]:
    """Gives an empty folder, which replaces `out` if the block ends without an error."""
    out = out.resolve()
    check_replaceable(out)
    # The name is fixed, so that the next run clears what a killed one left.
    stage = out.with_name(f".{out.name}.partial")
    new, old = stage / "new", stage / "old"
    try:
        stage.mkdir(parents=True, exist_ok=True)
        with FileLock(stage / "lock", blocking=False):
            try:
                _undo_half_a_swap(new, old, out)
                for leftover in (new, old):
                    shutil.rmtree(leftover, ignore_errors=True)
                new.mkdir()
                yield new
                if out.exists():
                    out.rename(old)
                new.rename(out)
            finally:
                _undo_half_a_swap(new, old, out)
                shutil.rmtree(stage, ignore_errors=True)
    except Timeout as error:
        raise CheckpointError(f"Another process is writing {out}.") from error
    except OSError as error:
        raise CheckpointError(f"Cannot write {out}: {error.strerror or error}. It is as it was.") from error


def _undo_half_a_swap(new: Path, old: Path, out: Path) -> None:
    """No call replaces one folder by another, so a run can end between the two renames."""
    if new.exists() and old.exists() and not out.exists():
        old.rename(out)
