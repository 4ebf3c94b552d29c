"""Help for a mistyped name."""

import difflib
from collections.abc import Collection


def unknown_name(kind: str, name: str, known: Collection[str]) -> str:
    """A message that offers the closest known name, or else all of them."""
    closest = difflib.get_close_matches(name, known, n=1)
    remedy = f"Did you mean {closest[0]}?" if closest else f"Choose from {', '.join(known)}."
    return f"There is no {kind} called {name!r}. {remedy}"
