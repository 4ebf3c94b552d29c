"""The algorithms as rows of data, and what a user may choose about a run."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from unmoor.engine.request import real_number, whole_number
from unmoor.errors import UnmoorError


@dataclass(frozen=True)
class Algorithm:
    element: Literal["int4", "int8", "fp8"]
    scales: Literal["tensor", "row", "group", "searched"]  # all but "searched" follow the largest magnitude
    inputs: Literal["int8", "fp8"] | None = None
    dynamic: bool = False  # inputs get a scale for each token, rather than one from calibration
    smoothing: Literal["smoothquant", "awq", "balanced"] | None = None


ALGORITHMS = {
    "int4": Algorithm("int4", "searched", smoothing="balanced"),
    "fp8": Algorithm("fp8", "tensor", "fp8"),
    "fp8_dynamic": Algorithm("fp8", "row", "fp8", dynamic=True),
    "int8": Algorithm("int8", "row", "int8"),
    "int8_sq": Algorithm("int8", "row", "int8", smoothing="smoothquant"),
    "int4_awq": Algorithm("int4", "group", smoothing="awq"),
    "w4a8_awq": Algorithm("int4", "group", "fp8", smoothing="awq"),
}
_TAKERS = {
    "bits": ["int4"],
    "group": ["int4", "int4_awq", "w4a8_awq"],
    "smoothing_alpha": ["int8_sq"],
    "input_floor": [name for name, algorithm in ALGORITHMS.items() if algorithm.inputs and not algorithm.dynamic],
}


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How to quantize. docs/quantizing.md explains each field."""

    algorithm: str | None = "int4"  # None only exports
    calibration: str | Path | None = None  # a file or a hub data set; None has the model write its own text
    samples: int | None = None  # the most to use
    sequence_length: int = 512  # the most tokens in a sample
    batch_size: int | None = None  # samples computed at once, which trades memory for speed
    group: int | None = None  # None is 128 for AWQ, and a choice for each matrix for int4
    bits: float = 4.75  # int4's budget for each weight of the blocks, scales and zero points included
    smoothing_alpha: float = 0.5
    kv_cache: bool = False
    input_floor: float = 0.0  # the least scale for static inputs
    fast: bool = False  # calibrate on less text, and skip the pass that measures sensitivity
    seed: int = 0

    def __post_init__(self) -> None:
        if self.algorithm is not None and self.algorithm not in ALGORITHMS:
            raise UnmoorError(f"There is no algorithm {self.algorithm!r}. Choose from {', '.join(ALGORITHMS)} or none.")
        for name in ("samples", "batch_size"):
            if (count := getattr(self, name)) is not None:
                whole_number(name, count, 1)
        if self.group is not None and whole_number("group", self.group, 1) % 32:
            raise UnmoorError(f"A group of {self.group} is not a multiple of 32. Use 32, 64 or 128.")
        whole_number("sequence_length", self.sequence_length, 2)
        whole_number("seed", self.seed, 0, 2**32 - 1)
        real_number("bits", self.bits, 4, 16)
        real_number("smoothing_alpha", self.smoothing_alpha, 0, 1)
        real_number("input_floor", self.input_floor, 0, 1)
        changed = [name for name, value in vars(self).items() if name != "algorithm" and value != getattr(Recipe, name)]
        for name in changed:
            if self.algorithm is None:
                raise UnmoorError(f"The algorithm none only exports, so it cannot take {name}. Leave one of them out.")
            if self.algorithm not in (takers := _TAKERS.get(name, [*ALGORITHMS])):
                raise UnmoorError(f"Only {', '.join(takers)} can take {name}. Leave it out for {self.algorithm}.")
        if self.fast and self.samples and self.algorithm != "int4":
            raise UnmoorError(f"For {self.algorithm}, fast only means fewer samples. Give either fast or samples.")
