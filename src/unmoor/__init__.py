"""Open, run and serve NeMo, Megatron and Hugging Face language models on any machine."""

import importlib
from typing import TYPE_CHECKING, Any

from unmoor.errors import CheckpointError, EngineError, NotFoundError, OverloadedError, RequestError, UnmoorError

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

# Imported on first use, so that a command that loads no model starts without NumPy.
_HOMES = {
    "Grammar": "text.grammar",
    "Model": "api",
    "Output": "engine.request",
    "Settings": "engine.request",
    "load": "api",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version(__name__)
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
