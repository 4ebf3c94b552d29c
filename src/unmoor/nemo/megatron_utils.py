"""NeMo's `megatron_utils`: its pretrained Megatron models, and their vocabularies."""

from dataclasses import dataclass

from unmoor.checkpoint.catalog import CATALOG, MEGATRON_LM, Vocabulary
from unmoor.checkpoint.remote.ngc import ngc_file_url
from unmoor.checkpoint.sources import locate
from unmoor.errors import CheckpointError


class UnknownModelError(CheckpointError, ValueError):
    """Also the ValueError that NeMo raises."""


@dataclass(frozen=True)
class PretrainedModelInfo:
    pretrained_model_name: str
    description: str
    location: str


def get_megatron_lm_models_list() -> list[str]:
    """The names that the functions for vocabularies take."""
    return list(MEGATRON_LM)


def list_available_models() -> list[PretrainedModelInfo]:
    """The pretrained BERT models that are published as `.nemo` files."""
    return [
        PretrainedModelInfo(name, entry.description, ngc_file_url(entry.source.removeprefix("ngc:")))
        for name, entry in CATALOG.items()
        if entry.source and entry.source.endswith(".nemo")
    ]


def get_megatron_vocab_file(pretrained_model_name: str) -> str:
    """The path of the vocabulary, which is downloaded if need be."""
    return str(locate(_vocabulary(pretrained_model_name).vocab))


def get_megatron_merges_file(pretrained_model_name: str) -> str | None:
    """The path of a GPT model's merges; None for any other name."""
    merges = _vocabulary(pretrained_model_name).merges if "gpt" in pretrained_model_name.lower() else None
    return merges and str(locate(merges))


def get_megatron_tokenizer(pretrained_model_name: str) -> str:
    """The name of the matching Hugging Face tokenizer."""
    return _vocabulary(pretrained_model_name).tokenizer_name


def _vocabulary(name: str) -> Vocabulary:
    if not ((entry := MEGATRON_LM.get(name)) and entry.vocabulary):
        raise UnknownModelError(f"{name!r} is not a Megatron-LM model. Choose from {', '.join(MEGATRON_LM)}.")
    return entry.vocabulary
