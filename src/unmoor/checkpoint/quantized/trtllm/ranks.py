"""Which of our layers make each of TensorRT-LLM's, and which part of it each rank holds."""

import math
from dataclasses import dataclass
from typing import Literal

from unmoor.checkpoint.huggingface.family import Family
from unmoor.checkpoint.huggingface.layout import stored_name
from unmoor.errors import CheckpointError
from unmoor.model.graph import TABLES, weight_shapes
from unmoor.model.spec import Spec

Axis = Literal[0, 1] | None  # along which tensor parallelism cuts a weight

_AXES: dict[str, Axis] = {
    **dict.fromkeys(("q", "k", "v", "gate", "up", "head", *TABLES), 0),
    **dict.fromkeys(("attention_out", "down"), 1),
}


@dataclass(frozen=True)
class Place:
    """One of TensorRT-LLM's layers."""

    name: str  # each stage numbers its blocks from 0
    stage: int
    axis: Axis
    members: list[list[str]]  # for each expert, or just once, our layers in the order of their rows

    @property
    def stacked(self) -> bool:
        return ".experts." in self.members[0][0]


@dataclass(frozen=True)
class Ranks:
    spec: Spec
    tensor: int
    pipeline: int

    def __post_init__(self) -> None:
        spec = self.spec
        if spec.layers % self.pipeline:
            raise CheckpointError(
                f"{spec.layers} layers cannot be split evenly into {self.pipeline} pipeline stages. "
                f"Choose a pipeline parallel size that divides {spec.layers}."
            )
        if not splits_evenly(spec, self.tensor):
            raise CheckpointError(
                f"A tensor parallel size of {self.tensor} does not split {spec.heads} heads, {spec.kv_heads} key-value "
                f"heads and an MLP of {spec.ffn_size} evenly. Choose from {', '.join(map(str, tensor_sizes(spec)))}."
            )

    def file(self, stage: int, rank: int) -> str:
        return f"rank{stage * self.tensor + rank}.safetensors"

    def share(self, layer: str, size: int, rank: int) -> range:
        """Of `size` rows or columns. A table's last share may run past its end, and is padded."""
        if layer.endswith((".k", ".v")) and self.spec.kv_heads < self.tensor:  # several ranks hold the same head
            start = rank * self.spec.kv_heads // self.tensor * self.spec.head_size
            return range(start, start + self.spec.head_size)
        each = math.ceil(size / self.tensor)
        return range(rank * each, (rank + 1) * each)

    def block(self, number: int) -> tuple[int, int]:
        """A block's stage, and its number there."""
        return divmod(number, self.spec.layers // self.pipeline)

    def places(self, family: Family) -> list[Place]:
        spec = self.spec
        found: dict[tuple[int, str], Place] = {}
        for layer in weight_shapes(spec):
            stage, expert, local = 0 if layer in TABLES else self.pipeline - 1, 0, layer
            role = layer.rpartition(".")[2]
            if layer.startswith("layers."):
                _, number, *experts, _ = layer.split(".")
                stage, index = self.block(int(number))
                expert = int(experts[1]) if experts else 0
                in_fc = role == "up" and (spec.experts or not spec.gated)
                local = f"layers.{index}.{'gate' if in_fc else role}"
            name = stored_name(family, spec, local)
            members = found.setdefault((stage, name), Place(name, stage, _AXES.get(role), [])).members
            if expert == len(members):
                members.append([])
            members[expert].insert(0 if role == "up" else len(members[expert]), layer)  # an expert's is up, then gate
        return list(found.values())


def splits_evenly(spec: Spec, size: int) -> bool:
    return not (spec.heads % size or spec.ffn_size % size or (spec.kv_heads % size and size % spec.kv_heads))


def tensor_sizes(spec: Spec) -> list[int]:
    return [size for size in range(1, min(spec.heads, 64) + 1) if splits_evenly(spec, size)]
