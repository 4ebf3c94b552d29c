"""Find, open and write checkpoints."""

from pathlib import Path
from typing import TYPE_CHECKING

from unmoor.errors import CheckpointError

if TYPE_CHECKING:
    from unmoor.checkpoint.record import Checkpoint


def open_checkpoint(
    source: str | Path,
    tokenizer: str | Path | None = None,
    adapter: str | Path | None = None,
    heads: int | None = None,
    *,
    exact_merge: bool = True,
    fetch_tokenizer: bool = True,
) -> "Checkpoint":
    """Finds or downloads a checkpoint of any format and reads its description, but none of its weights.

    With `exact_merge`, matrices that an adapter changes are float32; without it, they keep their stored type.
    With `fetch_tokenizer`, a tokenizer that the checkpoint only names is taken from the hub.
    """
    from unmoor.checkpoint import opening  # here, so that the catalog and the sources can be had without NumPy

    try:
        return opening.open_source(source, tokenizer, adapter, heads, exact_merge, fetch_tokenizer)
    except OSError as error:  # even asking whether a file exists fails in another user's folder
        raise CheckpointError(f"Cannot read {error.filename or source}: {error.strerror or error}.") from error
