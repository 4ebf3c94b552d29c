"""Unpickling that imports nothing: a name is either one that the caller provides, or a placeholder that does nothing.

Real checkpoints pickle whatever their training script had at hand, so a list of allowed names would reject them.
"""

import io
import pickle
import struct
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

from unmoor.checkpoint.containers.region import checked_sizes

_MAX_TUPLE_DEPTH, _MAX_KEY_LENGTH = 32, 4096
_ITEMS_PER_BYTE, _ITEM_ALLOWANCE = 4, 1_000_000
_ITEMS_IN_A_CLASS = 200  # by its memory
_SIZED = (tuple, list, dict, set, frozenset, str, bytes)

File = io.RawIOBase | io.BytesIO


class Inert:
    """Stands in for an instance of the class `name`. The subclass itself stands in for a class, function or dtype."""

    name: ClassVar[str] = "a key that is not text"  # for this class itself; see `_key`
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


def _key(value: object) -> str | Inert:
    """Unmoor looks up nothing but text. Numbers and tuples can be slow to hash, or all collide, so they never are."""
    if isinstance(value, str) and len(value) > _MAX_KEY_LENGTH:
        raise ValueError(f"a key has over {_MAX_KEY_LENGTH} characters")
    return value if isinstance(value, str | Inert) else Inert(value)


class _Dict(dict[Any, Any]):
    def __init__(self, pairs: Iterable[Any] = ()) -> None:
        super().__init__((_key(key), value) for key, value in pairs)

    def __setstate__(self, state: Any) -> None:
        """A state dict carries version numbers here."""


_CONTAINERS: Mapping[str, Callable[..., Any]] = {"collections.OrderedDict": _Dict, "torch.Size": checked_sizes}
_REFUSED_OPCODES = (
    pickle.BYTEARRAY8  # allocates whatever its length field says
    + pickle.PUT  # hashes a number of any size; protocol 0 alone has it, which torch.save cannot use
    + (pickle.EXT1 + pickle.EXT2 + pickle.EXT4)  # share what they load with the whole process
)
_TUPLE_OPCODES = pickle.TUPLE + pickle.TUPLE1 + pickle.TUPLE2 + pickle.TUPLE3
_COPYING_OPCODES = pickle.REDUCE + pickle.NEWOBJ + pickle.NEWOBJ_EX + pickle.BUILD + pickle.STACK_GLOBAL
# Where on the stack an opcode finds the values that it hashes.
_KEYS = {
    pickle.SETITEM[0]: slice(-2, -1),
    **dict.fromkeys(pickle.SETITEMS + pickle.DICT, slice(0, None, 2)),
    **dict.fromkeys(pickle.ADDITEMS + pickle.FROZENSET, slice(None)),
}


def _metered(opcode: int, load: Callable[[Any], None]) -> Callable[[Any], None]:
    """Two bytes recall a value of any size, so a small pickle could have it hashed or copied without end."""

    def make_tuple(unpickler: Any) -> None:
        load(unpickler)
        level = unpickler.stack[-1:]
        for _ in range(_MAX_TUPLE_DEPTH):  # hashing recurses with no limit, and would crash the interpreter
            unpickler.count(level)
            if not (level := [item for parent in level for item in parent if isinstance(item, tuple)]):
                return
        raise ValueError(f"a tuple nests over {_MAX_TUPLE_DEPTH} levels")

    def copy(unpickler: Any) -> None:
        unpickler.count(unpickler.stack[-2:])
        load(unpickler)

    def insert(unpickler: Any) -> None:
        unpickler.stack[_KEYS[opcode]] = map(_key, unpickler.stack[_KEYS[opcode]])
        load(unpickler)

    if opcode in _KEYS:
        return insert
    return make_tuple if opcode in _TUPLE_OPCODES else copy if opcode in _COPYING_OPCODES else load


class _Unpickler(pickle._Unpickler):
    """The one written in Python. The C one has no hooks, and allocates whatever a length or a memo index says."""

    dispatch = {  # noqa: RUF012
        opcode: _metered(opcode, load)
        for opcode, load in pickle._Unpickler.dispatch.items()
        if opcode not in _REFUSED_OPCODES
    }

    def __init__(self, file: File, functions: Mapping[str, Callable[..., Any]]) -> None:
        super().__init__(file, encoding="latin1")
        self._functions = {**_CONTAINERS, **functions}
        self._file, self._start, self._items = file, file.tell(), 0

    def count(self, values: Iterable[Any]) -> None:
        self._spend(sum(len(value) for value in values if isinstance(value, _SIZED)))

    def find_class(self, module: str, name: str) -> Any:
        self._spend(_ITEMS_IN_A_CLASS)
        # A pickle can set attributes on whatever it is given, so it gets only objects that nothing else uses.
        if (function := self._functions.get(f"{module}.{name}")) is None:
            return type("Inert", (Inert,), {"name": f"{module}.{name}"})

        def call(*args: Any) -> Any:
            self.count(args)
            return function(*args)

        return call

    def _spend(self, items: int) -> None:
        self._items += items
        if self._items > _ITEM_ALLOWANCE + _ITEMS_PER_BYTE * (self._file.tell() - self._start):
            raise ValueError(f"it repeats its values to over {_ITEMS_PER_BYTE} items for each of its bytes")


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
