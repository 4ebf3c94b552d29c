"""Checks a checkpoint, and enters it in a repository. The checkpoint stays where it is."""

from dataclasses import replace
from typing import Any

from unmoor.backends.devices import place
from unmoor.checkpoint import open_checkpoint
from unmoor.checkpoint.sources import is_local, locate
from unmoor.errors import RepositoryError
from unmoor.serve.repository.folder import Repository
from unmoor.serve.repository.stored import SOURCE_OPTIONS, StoredModel

_PLACING = ("device", "tensor_parallel", "pipeline_parallel")


def import_model(repository: Repository, model: StoredModel, for_triton: bool = False) -> None:
    """Downloads what is remote, but reads no weights. `for_triton` adds what Triton's Python backend needs."""
    repository.check_new_name(model.name)
    place(**{key: model.options[key] for key in _PLACING if key in model.options})
    anchored: dict[str, Any] = {
        name: _anchored(model.options[name]) for name in SOURCE_OPTIONS if name in model.options
    }
    model = replace(model, source=_anchored(model.source), options={**model.options, **anchored})
    checkpoint = open_checkpoint(model.source, heads=model.options.get("heads"), **anchored)
    checkpoint.load_tokenizer()
    if model.options.get("max_context", 0) > checkpoint.spec.context_length:
        raise RepositoryError(f"--max-context is above the model's own {checkpoint.spec.context_length} tokens.")
    if for_triton:
        from unmoor.serve.hosting.triton_backend import python_model_files

        repository.add(model, python_model_files(model.name, model.dialect, checkpoint.spec))
    else:
        repository.add(model)


def _anchored(source: str) -> str:
    """The server may start in any folder."""
    return str(locate(source).absolute()) if is_local(source) else source
