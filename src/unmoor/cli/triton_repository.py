"""The Triton CLI's commands on a model repository: import, remove and list."""

import dataclasses
import json
import logging
from pathlib import Path
from typing import Annotated, Literal

import typer

from unmoor.checkpoint.catalog import CATALOG
from unmoor.choices import DialectName
from unmoor.cli.options import Loading, flattened
from unmoor.errors import RepositoryError, UnmoorError
from unmoor.serve.repository.folder import Repository
from unmoor.serve.repository.stored import StoredModel

logger = logging.getLogger(__name__)

ModelName = Annotated[str, typer.Option("--model", "-m", metavar="NAME", help="The model's name.")]
RepositoryPath = Annotated[
    Path | None,
    typer.Option(
        "--repo", "--model-repository", "--model-store", help="The model repository.", show_default="~/models"
    ),
]


@flattened
def import_(
    model: ModelName,
    loading: Loading,
    source: Annotated[
        str | None,
        typer.Option(
            "--source", "-s", help="A path, hf:ID, ngc:ID or a catalog name.", show_default="the model's name"
        ),
    ] = None,
    backend: Annotated[DialectName, typer.Option(help="Whose input and output tensors the model has.")] = "vllm",
    runtime: Annotated[
        Literal["unmoor", "triton"], typer.Option(help="With triton, a stock tritonserver can load the model too.")
    ] = "unmoor",
    repo: RepositoryPath = None,
) -> None:
    """Check a checkpoint and add it to the model repository."""
    from unmoor.serve.repository.importing import import_model

    if source is None and model not in CATALOG:
        raise RepositoryError(f"'{model}' is not a name that `unmoor catalog` lists. Say where it is with --source.")
    defaults = dataclasses.asdict(Loading())
    options = {name: value for name, value in loading.keywords().items() if value != defaults[name]}
    stored = StoredModel(name=model, source=model if source is None else source, dialect=backend, options=options)
    import_model(Repository(repo), stored, for_triton=runtime == "triton")
    logger.info("Imported %s", model)
    list_(repo)


def remove(
    model: Annotated[str, typer.Option("--model", "-m", metavar="NAME", help="The model's name, or all.")],
    repo: RepositoryPath = None,
) -> None:
    """Remove a model from the repository. Its source checkpoint stays."""
    for name in Repository(repo).remove(model):
        logger.info("Removed %s", name)
    list_(repo)


def list_(
    repo: RepositoryPath = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """List the models in the repository, and why any of them cannot be served."""
    repository = Repository(repo)
    entries = [entry for name in repository.names() for entry in _entries(repository, name)]
    if as_json:
        print(json.dumps(entries, indent=2))
        return
    print(repository.path if entries else f"{repository.path} has no models.")
    for entry in entries:
        about = "cannot be served: {error}" if "error" in entry else "version {version}, {backend}, from {source}"
        print("└──" if entry is entries[-1] else "├──", f"{entry['name']}:", about.format_map(entry))


def _entries(repository: Repository, name: str) -> list[dict[str, object]]:
    try:
        return [
            {"name": name, "version": m.version, "backend": m.dialect, "source": m.source, "options": m.options}
            for m in repository.read(name)
        ]
    except UnmoorError as error:
        return [{"name": name, "error": str(error)}]
