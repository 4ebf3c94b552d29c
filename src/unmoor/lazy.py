"""Names that a package imports on first use, so that a command which loads no model starts without NumPy."""

import importlib
from collections.abc import Mapping
from typing import Any


def import_name(package: str, name: str, homes: Mapping[str, str]) -> Any:
    """`homes` gives the module in `package` that defines each name, or that has that name itself."""
    if name not in homes:
        raise AttributeError(f"module {package!r} has no attribute {name!r}")
    module = importlib.import_module(f"{package}.{homes[name]}")
    return module if homes[name] == name else getattr(module, name)
