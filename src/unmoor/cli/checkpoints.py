"""`unmoor inspect`, `unmoor convert` and `unmoor catalog`."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from unmoor.checkpoint import open_checkpoint
from unmoor.cli.options import AdapterOption, HeadsOption, Source, TokenizerOption
from unmoor.errors import UnmoorError

logger = logging.getLogger(__name__)

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def inspect(
    source: Source,
    as_json: AsJson = False,
    tokenizer: TokenizerOption = None,
    adapter: AdapterOption = None,
    heads: HeadsOption = None,
) -> None:
    """Tell what a checkpoint is and how much memory it needs, without loading its weights."""
    from unmoor.checkpoint.summary import describe, summarize

    checkpoint = open_checkpoint(source, tokenizer, adapter, heads, exact_merge=False, fetch_tokenizer=False)
    if as_json:
        print(json.dumps(summarize(checkpoint), indent=2))
    else:
        _print_columns(list(describe(checkpoint).items()))


def convert(
    source: Source,
    out: Annotated[Path, typer.Argument(help="The folder to write.", show_default=False)],
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a model that is already in OUT.")] = False,
    tokenizer: TokenizerOption = None,
    adapter: AdapterOption = None,
    heads: HeadsOption = None,
) -> None:
    """Write a checkpoint as a Hugging Face folder that stock transformers loads."""
    from unmoor.checkpoint.huggingface import writing
    from unmoor.checkpoint.sources import locate

    writing.check_destination(out, overwrite)  # before any download
    inputs = [locate(source), *([locate(adapter, "adapter")] if adapter else [])]
    if any(path.resolve().is_relative_to(out.resolve()) for path in inputs):
        raise UnmoorError(f"Replacing {out} would delete the checkpoint that is being converted. Name another folder.")
    match = writing.convert(open_checkpoint(source, tokenizer, adapter, heads), out, overwrite)
    logger.info("Wrote %s, with %s.", match.family.model_type, "; ".join(match.changes) or "the weights unchanged")
    print(out)


def catalog(as_json: AsJson = False) -> None:
    """List the models that can be named without a path or an address."""
    from unmoor.checkpoint.catalog import CATALOG

    rows = [(name, entry.description, entry.source) for name, entry in CATALOG.items()]
    if as_json:
        print(json.dumps([dict(zip(("name", "description", "source"), row, strict=True)) for row in rows], indent=2))
    else:
        _print_columns([(name, description, source or "for --tokenizer") for name, description, source in rows])


def _print_columns(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
