"""Open, run and serve NeMo, Megatron and Hugging Face language models on any machine."""

from typing import TYPE_CHECKING, Any

from unmoor.errors import CheckpointError, EngineError, NotFoundError, OverloadedError, RequestError, UnmoorError
from unmoor.lazy import import_name

if TYPE_CHECKING:
    from unmoor.api import Model, load
    from unmoor.engine.request import Output, Settings
    from unmoor.text.grammar import Grammar

__all__ = [
    "CheckpointError",
    "EngineError",
    "Grammar",
    "Model",
    "NotFoundError",
    "Output",
    "OverloadedError",
    "RequestError",
    "Settings",
    "UnmoorError",
    "load",
]

_HOMES = {
    "Grammar": "text.grammar",
    "Model": "api",
    "Output": "engine.request",
    "Settings": "engine.request",
    "load": "api",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        from importlib.metadata import version

        return version(__name__)
    return import_name(__name__, name, _HOMES)
