"""Unpickling that imports nothing: a name is either one that the caller provides, or a placeholder that does nothing.

Real checkpoints pickle whatever their training script had at hand, so a list of allowed names would reject them.
"""

import io
import pickle
import struct
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

_MAX_TUPLE_DEPTH, _MAX_NESTED_ITEMS = 32, 100_000

File = io.RawIOBase | io.BytesIO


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


def _hashable(value: tuple[Any, ...]) -> tuple[Any, ...]:
    """Hashing a tuple visits every tuple in it with no limit, so a few bytes could crash or hang the interpreter."""
    level, items = [value], 0
    for _ in range(_MAX_TUPLE_DEPTH):
        if not (level := [item for parent in level for item in parent if isinstance(item, tuple)]):
            return value
        if (items := items + sum(map(len, level))) > _MAX_NESTED_ITEMS:
            break
    raise ValueError(f"a tuple nests over {_MAX_TUPLE_DEPTH} levels or {_MAX_NESTED_ITEMS} items")


def _checking_tuples(load: Callable[[Any], None]) -> Callable[[Any], None]:
    def checked(unpickler: Any) -> None:
        load(unpickler)
        _hashable(unpickler.stack[-1])

    return checked


_CONTAINERS: Mapping[str, Callable[..., Any]] = {
    "collections.OrderedDict": _Dict,
    "torch.Size": lambda sizes: _hashable(tuple(sizes)),
}
_TUPLE_OPCODES = pickle.TUPLE + pickle.TUPLE1 + pickle.TUPLE2 + pickle.TUPLE3
# The first allocates whatever its length field says, and the others share what they load with the whole process.
_REFUSED_OPCODES = pickle.BYTEARRAY8 + pickle.EXT1 + pickle.EXT2 + pickle.EXT4


class _Unpickler(pickle._Unpickler):
    """The one written in Python. The C one has no hooks, and allocates whatever a length or a memo index says."""

    dispatch = {  # noqa: RUF012
        opcode: _checking_tuples(load) if opcode in _TUPLE_OPCODES else load
        for opcode, load in pickle._Unpickler.dispatch.items()
        if opcode not in _REFUSED_OPCODES
    }

    def __init__(self, file: File, functions: Mapping[str, Callable[..., Any]]) -> None:
        super().__init__(file, encoding="latin1")
        self._functions = {**_CONTAINERS, **functions}

    def find_class(self, module: str, name: str) -> Any:
        # A pickle can set attributes on whatever it is given, so it gets only objects that nothing else uses.
        if function := self._functions.get(f"{module}.{name}"):
            return lambda *args: function(*args)
        return type("Inert", (Inert,), {"name": f"{module}.{name}"})


def unpickle(
    file: File,
    functions: Mapping[str, Callable[..., Any]] | None = None,
    persistent_load: Callable[[Any], Any] | None = None,
) -> Any:
    """The next pickle in a file whose `read` allocates only what is there. Raises ValueError if it is malformed."""
    unpickler = _Unpickler(file, functions or {})
    if persistent_load:
        unpickler.persistent_load = persistent_load  # type: ignore[method-assign, assignment]
    try:
        return unpickler.load()
    except (pickle.UnpicklingError, struct.error, AssertionError, EOFError, LookupError, MemoryError) as error:
        raise ValueError(f"not a pickle, or one that ends early: {error!r}") from error
