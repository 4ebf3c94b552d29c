"""What a user may choose about the files of a quantized model."""

from dataclasses import dataclass
from typing import Literal, get_args

from unmoor.choices import FLOAT_TYPES, DType
from unmoor.errors import UnmoorError
from unmoor.suggestions import unknown_name

Format = Literal["compressed-tensors", "modelopt", "trtllm"]


@dataclass(frozen=True)
class Export:
    format: Format = "compressed-tensors"
    tensor_parallel: int = 1
    pipeline_parallel: int = 1
    dtype: DType | None = None  # of what stays unquantized; None keeps the source's

    def __post_init__(self) -> None:
        if self.format not in get_args(Format):
            raise UnmoorError(unknown_name("format", str(self.format), get_args(Format)))
        if self.dtype not in (None, *FLOAT_TYPES):
            raise UnmoorError(unknown_name("dtype", str(self.dtype), FLOAT_TYPES))
        for kind, size in (("tensor", self.tensor_parallel), ("pipeline", self.pipeline_parallel)):
            if type(size) is not int or size < 1:
                raise UnmoorError(f"The {kind} parallel size must be a whole number of at least 1, not {size!r}.")
            if size > 1 and self.format != "trtllm":
                raise UnmoorError(
                    f"Only the trtllm format has a file for each rank. Leave out the {kind} parallel size: "
                    f"an engine splits a {self.format} checkpoint as it loads it."
                )

    @property
    def holds_smoothing(self) -> bool:
        """Whether a layer may keep a `.smoothing` that is not folded into the layer before it."""
        return self.format != "compressed-tensors"
