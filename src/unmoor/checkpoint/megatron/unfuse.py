"""From Megatron's fused and padded matrices to the graph's: each is a choice of rows, made when it is read."""

from collections.abc import Iterator
from dataclasses import dataclass

from unmoor.checkpoint.containers.mosaic import Mosaic
from unmoor.checkpoint.lora import merge_lora
from unmoor.checkpoint.megatron.gather import Tensors
from unmoor.checkpoint.megatron.names import Name
from unmoor.checkpoint.megatron.options import Options
from unmoor.choices import FLOAT_TYPES
from unmoor.errors import CheckpointError
from unmoor.model.spec import Spec
from unmoor.model.weights import Tensor


@dataclass(frozen=True)
class Lora:
    tensors: Tensors
    scale: float
    exact: bool


@dataclass(frozen=True)
class Fusion:
    """How the rows of fused matrices are ordered."""

    ranks: int = 1  # per-rank files repeat the order in each rank's shard
    version: float = 3  # Megatron's checkpoint_version
    chunked: bool = False  # a distributed checkpoint


def unfuse(tensors: Tensors, spec: Spec, options: Options, fusion: Fusion, lora: Lora | None) -> dict[str, Tensor]:
    _check_biases(tensors, options)
    weights: dict[str, Tensor] = {}
    for name in tensors:
        if name != Name("head", "weight") or not spec.tied_embeddings:
            weights |= {str(name._replace(role=role)): part for role, part in _parts(name, tensors, spec, fusion)}
    if lora:
        _merge(weights, lora, spec)
    return weights


def _merge(weights: dict[str, Tensor], lora: Lora, spec: Spec) -> None:
    """An update's rows are those of `lora_out`, so splitting that matrix splits the update."""
    for name in lora.tensors:
        down, up = name._replace(parameter="lora_in"), name._replace(parameter="lora_out")
        if name not in (down, up) or down not in lora.tensors or up not in lora.tensors:
            raise CheckpointError(f"The adapter has a tensor, {name}, that is not one of a pair of LoRA matrices.")
        for role, part in _parts(up, lora.tensors, spec, Fusion(chunked=True)) if name == up else ():
            if (key := str(name._replace(role=role, parameter="weight"))) not in weights:
                raise CheckpointError(f"The adapter changes {key}, which the model lacks. It belongs to another model.")
            weights[key] = merge_lora(weights[key], lora.tensors[down].rows(), part, lora.scale, key, lora.exact)


def _parts(name: Name, tensors: Tensors, spec: Spec, fusion: Fusion) -> Iterator[tuple[str, Tensor]]:
    mosaic = tensors[name]
    if mosaic.dtype.name not in FLOAT_TYPES:
        raise CheckpointError(f"{mosaic.name} is stored as {mosaic.dtype}; Unmoor reads {', '.join(FLOAT_TYPES)}.")
    match name.role:
        case "qkv":
            _expect_rows(mosaic, (spec.heads + 2 * spec.kv_heads) * spec.head_size)
            yield from zip("qkv", map(mosaic.rows, _qkv_rows(spec, fusion)), strict=True)
        case "fc1" if not spec.gated:
            yield "up", mosaic.rows()
        case "fc1" if name._replace(role="up") in tensors:
            yield "gate", mosaic.rows()
        case "fc1":
            _expect_rows(mosaic, 2 * spec.ffn_size)
            size = spec.ffn_size // (_ranks_in_chunks(name, tensors) if fusion.chunked else fusion.ranks)
            yield from zip(("gate", "up"), map(mosaic.rows, _blocks(2 * spec.ffn_size, size, size)), strict=True)
        case "tokens" | "head":
            yield name.role, mosaic.rows([range(min(spec.vocab_size, mosaic.shape[0]))])
        case role:
            yield role, mosaic.rows()


def _qkv_rows(spec: Spec, fusion: Fusion) -> list[list[range]]:
    size, total = spec.head_size, (spec.heads + 2 * spec.kv_heads) * spec.head_size
    if fusion.version >= 2:  # each group's queries, then its key, then its value
        return _blocks(total, spec.heads // spec.kv_heads * size, size, size)
    if spec.heads != spec.kv_heads or spec.heads % fusion.ranks:
        raise CheckpointError(f"A version {fusion.version} checkpoint cannot have these head counts. Check --heads.")
    if fusion.version >= 1:  # [heads, size, 3]
        return [[range(part, total, 3)] for part in range(3)]
    return _blocks(total, *[total // fusion.ranks // 3] * 3)  # [3, heads, size] in each rank's shard


def _blocks(total: int, *sizes: int) -> list[list[range]]:
    """The rows of each part, when parts of these sizes repeat in turn."""
    if not all(sizes) or total % sum(sizes):
        raise CheckpointError(f"A fused matrix of {total} rows does not divide evenly among its ranks.")
    starts = [sum(sizes[:part]) for part in range(len(sizes))]
    return [
        [range(row, row + size) for row in range(start, total, sum(sizes))]
        for start, size in zip(starts, sizes, strict=True)
    ]


def _ranks_in_chunks(name: Name, tensors: Tensors) -> int:
    """A distributed checkpoint puts all gates first by saving two chunks for each rank.

    Early writers did so for the weight alone. A bias or adapter with one chunk for each rank is still in rank order.
    """
    chunks = len(tensors[name].tiles)
    if name.parameter == "bias" and (weight := tensors.get(name._replace(parameter="weight"))):
        return chunks if len(weight.tiles) == 2 * chunks else 1
    if name.parameter == "lora_out":
        return chunks if len(tensors[name._replace(parameter="lora_in")].tiles) == chunks else 1
    return 1


def _expect_rows(mosaic: Mosaic, rows: int) -> None:
    if mosaic.shape[0] != rows:
        raise CheckpointError(
            f"{mosaic.name} has {mosaic.shape[0]} rows, but the model's config implies {rows}. "
            "A rank is missing, or the two belong to different models."
        )


def _check_biases(tensors: Tensors, options: Options) -> None:
    """The graph runs without any bias, so it would not notice that one is lost."""
    biased = {name.role for name in tensors if name.parameter == "bias" and name.layer is not None}
    if options.flag("add_bias_linear"):
        biased |= {"qkv", "attention_out", "fc1", "gate", "up", "down"}
    if options.flag("add_qkv_bias"):
        biased.add("qkv")
    for name in tensors:
        if name.role in biased and (bias := name._replace(parameter="bias")) not in tensors:
            raise CheckpointError(f"The checkpoint lacks {bias}, which its model has.")
