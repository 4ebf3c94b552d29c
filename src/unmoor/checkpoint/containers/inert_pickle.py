"""Unpickling that imports nothing: a name is either one that the caller provides, or a placeholder that does nothing.

Real checkpoints pickle whatever their training script had at hand, so a list of allowed names would reject them.
"""

import io
import pickle
import pickletools
import re
from collections.abc import Callable, Mapping
from typing import Any, ClassVar


class Inert:
    """Stands in for an instance of the class `name`. The subclass itself stands in for a class, function or dtype."""

    name: ClassVar[str]
    args: tuple[Any, ...] = ()
    state: Any = None

    def __new__(cls, /, *args: Any, **kwargs: Any) -> "Inert":
        self = object.__new__(cls)
        self.args = args
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __call__(self, /, *args: Any, **kwargs: Any) -> "Inert":
        return self

    def __repr__(self) -> str:
        return self.name

    __setitem__ = append = extend = add = __call__


def dotted_name(value: object) -> str | None:
    """The name of the class, function or dtype that a placeholder stands in for."""
    return value.name if isinstance(value, type) and issubclass(value, Inert) else None


class _Dict(dict[Any, Any]):
    def __setstate__(self, state: Any) -> None:
        """A state dict carries version numbers here."""


_CONTAINERS: Mapping[str, Callable[..., Any]] = {"collections.OrderedDict": _Dict, "torch.Size": tuple}


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, functions: Mapping[str, Callable[..., Any]]) -> None:
        super().__init__(io.BytesIO(data), encoding="latin1")
        self._functions = {**_CONTAINERS, **functions}

    def find_class(self, module: str, name: str) -> Any:
        # A pickle can set attributes on whatever it is given, so it gets only objects that nothing else uses.
        if function := self._functions.get(f"{module}.{name}"):
            return lambda *args: function(*args)
        return type("Inert", (Inert,), {"name": f"{module}.{name}"})


def unpickle(
    data: memoryview,
    functions: Mapping[str, Callable[..., Any]] | None = None,
    persistent_load: Callable[[Any], Any] | None = None,
) -> tuple[Any, int]:
    """The first pickle in `data`, and its length. Raises ValueError if it is malformed."""
    length = _measure(data)
    unpickler = _Unpickler(data[:length].tobytes(), functions or {})
    if persistent_load:
        unpickler.persistent_load = persistent_load  # type: ignore[method-assign]
    try:
        return unpickler.load(), length
    except (pickle.UnpicklingError, MemoryError) as error:
        raise ValueError(error) from error


def _plain_opcodes() -> re.Pattern[bytes]:
    """Matches a run of opcodes whose arguments have no length field."""
    by_size: dict[int, bytes] = {}
    for opcode in pickletools.opcodes:
        size = opcode.arg.n if opcode.arg else 0
        if size >= 0 and opcode.name not in ("STOP", "LONG_BINPUT", "EXT1", "EXT2", "EXT4"):
            by_size[size] = by_size.get(size, b"") + re.escape(opcode.code.encode("latin1"))
    fixed = [b"[%s].{%d}" % (codes, size) for size, codes in sorted(by_size.items())]
    small_memo_index, lines = rb"r..[\x00-\x7f]\x00", rb"[ci][^\n]*+\n[^\n]*+\n|[ILF][^\n]*+\n"
    return re.compile(b"(?:%s)*+" % b"|".join([*fixed, small_memo_index, lines]), re.DOTALL)


_PLAIN_OPCODES = _plain_opcodes()
_LENGTH_FIELD_SIZES = dict.fromkeys(b"UC\x8a\x8c", 1) | dict.fromkeys(b"TBX\x8b", 4) | dict.fromkeys(b"\x8d\x8e\x96", 8)


def _measure(data: memoryview) -> int:
    """Where the pickle ends. The unpickler allocates whatever a length or memo index says, so they are checked here."""
    position = 0
    while (run := _PLAIN_OPCODES.match(data, position)) and (position := run.end()) < len(data):
        if data[position] == pickle.STOP[0]:
            return position + 1
        if (size := _LENGTH_FIELD_SIZES.get(data[position])) is None:
            raise ValueError(f"not a pickle at byte {position}")
        position = min(len(data), position + 1 + size + int.from_bytes(data[position + 1 :][:size], "little"))
    raise ValueError("the pickle ends early")
