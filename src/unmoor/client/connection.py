"""What can be asked of a Triton-style server, over either protocol."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self

from unmoor.client.address import Address

if TYPE_CHECKING:
    from numpy.typing import NDArray

Tensors = dict[str, "NDArray[Any]"]  # text is an object array of str
CONTROL_TIMEOUT = 30.0  # seconds; loading and inference may take as long as they need


class Connection(ABC):
    """Every failure is a ServerError."""

    address: Address

    @abstractmethod
    def health(self) -> dict[str, bool]:
        """Whether the server is `live` and `ready`."""

    @abstractmethod
    def config(self, model: str) -> dict[str, Any]:
        """As the protocol gives it: over gRPC, dims are strings and defaults are absent."""

    @abstractmethod
    def load(self, model: str) -> None: ...

    @abstractmethod
    def unload(self, model: str) -> None: ...

    @abstractmethod
    def infer(self, model: str, inputs: Tensors, decoupled: bool = False) -> Iterator[Tensors]:
        """The outputs of each response. A decoupled model may give any number of them."""

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def connect(address: Address) -> Connection:
    """Imports only the protocol that is used, since either takes a good part of a short command's time."""
    if address.protocol == "grpc":
        from unmoor.client.over_grpc import GrpcConnection

        return GrpcConnection(address)
    from unmoor.client.over_http import HttpConnection

    return HttpConnection(address)


def is_decoupled(config: Mapping[str, Any]) -> bool:
    return bool(config.get("model_transaction_policy", {}).get("decoupled"))
