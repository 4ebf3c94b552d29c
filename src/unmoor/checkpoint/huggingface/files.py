"""The weight files of a folder: safetensors or torch pickles, whole or in shards."""

from collections.abc import Callable
from pathlib import Path

from unmoor.checkpoint.containers.region import Region, damaged
from unmoor.checkpoint.containers.safetensors import load_safetensors
from unmoor.checkpoint.containers.torch_pickle import load_torch
from unmoor.checkpoint.huggingface.config import Config
from unmoor.errors import CheckpointError
from unmoor.model.weights import Tensor

Loader = Callable[[Region], dict[str, Tensor]]


def load_weights(folder: Path, safetensors_stem: str, pickle_stem: str) -> tuple[str, dict[str, Tensor]]:
    """The kind of file, and its tensors."""
    kinds: tuple[tuple[str, str, Loader], ...] = (
        ("safetensors", f"{safetensors_stem}.safetensors", load_safetensors),
        ("PyTorch pickle", f"{pickle_stem}.bin", _load_pickle),
    )
    for kind, name, load in kinds:
        if (folder / name).exists():
            return kind, load(Region.of(folder / name))
        if (index := folder / f"{name}.index.json").exists():
            return kind, _load_shards(index, load)
    raise CheckpointError(
        f"{folder} holds no weights: neither {kinds[0][1]} nor {kinds[1][1]}, nor an index of shards."
    )


def _load_shards(index: Path, load: Loader) -> dict[str, Tensor]:
    shard_of = Config.read(index).get("weight_map", dict)
    if not all(isinstance(shard, str) and Path(shard).name == shard for shard in shard_of.values()):
        raise damaged(str(index), "it names a file outside its folder")
    shards = {shard: load(Region.of(index.parent / shard)) for shard in dict.fromkeys(shard_of.values())}
    return {name: tensor for tensors in shards.values() for name, tensor in tensors.items()}


def _load_pickle(region: Region) -> dict[str, Tensor]:
    state = load_torch(region)
    if not isinstance(state, dict):
        raise damaged(region.name, "it holds no dictionary of tensors")
    return {name: value for name, value in state.items() if isinstance(name, str) and isinstance(value, Tensor)}
