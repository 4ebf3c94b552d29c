"""From a checkpoint's files to one mosaic for each tensor of each layer."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, TypeVar

from unmoor.checkpoint.containers.distributed import Distributed
from unmoor.checkpoint.containers.mosaic import Mosaic
from unmoor.checkpoint.containers.region import damaged
from unmoor.checkpoint.megatron.names import STACKED, Name, is_weight, parse_name
from unmoor.checkpoint.megatron.options import Options, unsupported
from unmoor.errors import CheckpointError
from unmoor.model.weights import Tensor

RANK_FOLDER = re.compile(r"(?:mp|tp)_rank_(\d{2,4})(?:_(?:pp_rank_)?(\d{3}))?(?:_(\d{3}))?")
_MAX_PIECES = 1_000_000
_MAX_NESTING = 8

Tensors = dict[Name, Mosaic]
T = TypeVar("T")


def gather_distributed(store: Distributed) -> Tensors:
    pairs: list[tuple[Name, Mosaic]] = []
    pieces = 0
    for key in filter(is_weight, store.names()):
        name, mosaic = parse_name(key), store.tensor(key)
        stacked = [axis for axis in ("layer", "expert") if getattr(name, axis) == STACKED]
        if not 1 <= len(mosaic.shape) - len(stacked) <= 2:
            raise damaged(mosaic.name, f"its shape is {mosaic.shape}")
        pieces += sum(math.prod(tile.tensor.shape[: len(stacked)]) for tile in mosaic.tiles)
        if pieces > _MAX_PIECES:
            raise CheckpointError(
                f"With {mosaic.name}, the weights are in over {_MAX_PIECES:,} pieces, which is the limit."
            )
        parts = [(name, mosaic)]
        for axis in stacked:
            parts = [
                (name._replace(layer=i) if axis == "layer" else name._replace(expert=i), part)
                for name, whole in parts
                for i, part in enumerate(whole.unstack())
            ]
        pairs += parts
    return _unique(pairs)


@dataclass(frozen=True)
class Ranks:
    """The folder of each rank, by its tensor, pipeline and expert index."""

    folders: Mapping[tuple[int, int, int], str]
    tensor: int = 1
    pipeline: int = 1
    expert: int = 1

    @classmethod
    def find(cls, names: Iterable[str], options: Options, place: str) -> "Ranks":
        sizes = [options.count(f"{kind}_model_parallel_size") or 1 for kind in ("tensor", "pipeline", "expert")]
        folders = {}
        for match in filter(None, map(RANK_FOLDER.fullmatch, names)):
            tensor, second, third = (int(number or 0) for number in match.groups())
            only_experts = sizes[1] == 1 and sizes[2] > 1 and not match[3]  # two numbers alone are ambiguous
            folders[(tensor, 0, second) if only_experts else (tensor, second, third)] = match[0]
        sizes = [max(size, *(rank[axis] + 1 for rank in folders)) for axis, size in enumerate(sizes)]
        for rank in product(*(range(min(size, len(folders) + 1)) for size in sizes)):
            if rank not in folders:
                raise CheckpointError(
                    f"{place} is missing the rank folder {_folder_name(rank, sizes, min(folders.values()))}. It was "
                    f"saved with tensor parallel size {sizes[0]} and pipeline size {sizes[1]}. Copy them all."
                )
        if options.get("num_moe_experts") and (options.count("expert_tensor_parallel_size") or sizes[0]) != sizes[0]:
            raise unsupported("expert_tensor_parallel_size, in per-rank files,", options["expert_tensor_parallel_size"])
        return cls(folders, *sizes)

    def gather(self, load: Callable[[str], Sequence[Mapping[str, Tensor]]]) -> Tensors:
        """`load` gives a rank's tensors: one mapping for each of its virtual pipeline chunks."""
        chunks = {rank: [_parsed(chunk) for chunk in load(folder)] for rank, folder in self.folders.items()}
        if len({len(held) for held in chunks.values()}) > 1:
            raise CheckpointError(
                "The rank files hold different numbers of model chunks; they are from different runs."
            )
        tensors: Tensors = {}
        layer_count = 0
        for chunk, stage in product(range(len(chunks[0, 0, 0])), range(self.pipeline)):
            first = chunks[0, stage, 0][chunk]
            local_layers = sorted({name.layer for name in first if name.layer is not None})
            layers: dict[int | None, int] = {local: layer_count + i for i, local in enumerate(local_layers)}
            layer_count += len(layers)
            local_experts = len({name.expert for name in first if name.expert is not None})
            for group in range(self.expert):
                shards = [chunks[rank, stage, group][chunk] for rank in range(self.tensor)]
                if any(shard.keys() != first.keys() for shard in shards):
                    raise CheckpointError("The rank files hold different tensors; they are from different runs.")
                for name in first:
                    expert = None if name.expert is None else group * local_experts + name.expert
                    whole = name._replace(layer=layers.get(name.layer), expert=expert)
                    parts = [shard[name] for shard in shards[: 1 if name.split_axis is None else None]]
                    tensors.setdefault(whole, Mosaic.joined(str(whole), parts, name.split_axis or 0))
        return tensors


def _folder_name(rank: Sequence[int], sizes: Sequence[int], example: str) -> str:
    if example.startswith("tp_rank"):
        return f"tp_rank_{rank[0]:02}_pp_rank_{rank[1]:03}"
    return f"mp_rank_{rank[0]:02}" + "".join(f"_{rank[axis]:03}" for axis in (1, 2) if sizes[axis] > 1)


def model_chunks(saved: Any, place: str) -> list[dict[str, Tensor]]:
    """The weights in a rank's file, flat: under `model`, under `model0`, `model1`..., or in NeMo at the top."""
    if not isinstance(saved, dict):
        raise damaged(place, "it holds no state dict")
    chunks: list[Any] = []
    while f"model{len(chunks)}" in saved:
        chunks.append(saved[f"model{len(chunks)}"])
    return [dict(_flatten(chunk, place)) for chunk in chunks or [saved.get("model", saved)]]


def _flatten(state: Any, place: str) -> Iterator[tuple[str, Tensor]]:
    pending, seen = [("", state)], set()
    while pending:
        key, value = pending.pop()
        if isinstance(value, Tensor) and is_weight(key):
            yield key, value
        elif isinstance(value, dict) and value:
            if id(value) in seen or key.count(".") > _MAX_NESTING:
                raise damaged(place, "its state dict contains itself, or is nested too deeply")
            seen.add(id(value))
            pending += [(f"{key}.{k}".lstrip("."), v) for k, v in reversed(value.items()) if isinstance(k, str)]


def _parsed(chunk: Mapping[str, Tensor]) -> dict[Name, Tensor]:
    return _unique((parse_name(key), tensor) for key, tensor in chunk.items())


def _unique(pairs: Iterable[tuple[Name, T]]) -> dict[Name, T]:
    unique: dict[Name, T] = {}
    for name, value in pairs:
        if name in unique:
            raise CheckpointError(f"The checkpoint has two tensors for {name}, as an encoder-decoder model would.")
        unique[name] = value
    return unique
