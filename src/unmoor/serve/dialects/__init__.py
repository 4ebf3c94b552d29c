"""A language model as tensors, in the vocabulary of each Triton back end whose clients Unmoor serves."""

from typing import TYPE_CHECKING

from unmoor.errors import UnmoorError
from unmoor.serve.dialects.encoder import Encoder
from unmoor.serve.dialects.nemo import Nemo
from unmoor.serve.dialects.table import Dialect
from unmoor.serve.dialects.tensorrtllm import TensorRtLlm
from unmoor.serve.dialects.vllm import Vllm
from unmoor.serve.tensors import Signature, TensorModel

if TYPE_CHECKING:
    from unmoor.api import Model

_DIALECTS: dict[str, type[Dialect]] = {dialect.backend: dialect for dialect in (Vllm, TensorRtLlm, Nemo)}


def dialect_signature(
    backend: str, decoupled: bool | None = None, max_batch_size: int | None = None, encoder: bool = False
) -> Signature:
    """None is the dialect's default."""
    return _dialect(backend, encoder).describe(decoupled, max_batch_size)


def tensor_model(
    model: "Model", backend: str = "vllm", decoupled: bool | None = None, max_batch_size: int | None = None
) -> TensorModel:
    """An encoder has its own tensors, whatever the back end."""
    dialect = _dialect(backend, not model.spec.causal)
    return dialect(model, dialect.describe(decoupled, max_batch_size))


def _dialect(backend: str, encoder: bool) -> type[Dialect]:
    if backend not in _DIALECTS:
        raise UnmoorError(f"Unknown back end {backend!r}; choose from {', '.join(_DIALECTS)}.")
    return Encoder if encoder else _DIALECTS[backend]
