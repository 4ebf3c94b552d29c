"""JSON from clients."""

import codecs
import re
from typing import Any, TypeVar

import msgspec
import numpy as np
import orjson

from unmoor.errors import RequestError

T = TypeVar("T")
Object = dict[str, Any]

MAX_NESTING = 64
MAX_VALUES = 1 << 21  # parsing holds the interpreter, and a value takes far more memory than its text
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))


class Fields(msgspec.Struct, forbid_unknown_fields=True):
    """An object whose unknown keys are refused by name."""


def parse_json(text: bytes, what: str) -> Any:
    if len(text) > MAX_VALUES or text.count(b"[") + text.count(b"{") > MAX_NESTING:
        _check_structure(text, what)
    try:
        return orjson.loads(text.removeprefix(codecs.BOM_UTF8))
    except orjson.JSONDecodeError as error:
        raise RequestError(f"{what} is not valid JSON: {error}.") from None


def parse_object(text: bytes, what: str = "The request body") -> Object:
    if type(value := parse_json(text, what)) is not dict:
        raise RequestError(f"{what} must be a JSON object.")
    return value


def convert(value: object, kind: type[T], path: str = "") -> T:
    """Checks a value found at `path` against a type. A number or a boolean may be sent as a string."""
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at ")
        path += place.partition("$")[2].rstrip("`")
        if named := re.fullmatch(r"Object (contains unknown|missing required) field `(.*)`", problem):
            field = f"{path}.{named[2]}".lstrip(".")
            verdict = "is required" if named[1] == "missing required" else "is not supported; leave it out"
            raise RequestError(f"`{field}` {verdict}.", field) from None
        field = path.lstrip(".")
        raise RequestError(f"`{field}` is not valid. {problem}.", field) from None


def _check_structure(text: bytes, what: str) -> None:
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    marks = marks[~np.logical_xor.accumulate(marks == ord('"'))]  # those outside strings
    if len(marks) > MAX_VALUES:
        raise RequestError(f"{what} holds too many values; send large tensors as binary data.")
    steps = np.isin(marks, list(b"[{")).astype(np.int32) - np.isin(marks, list(b"]}"))
    if steps.cumsum().max(initial=0) > MAX_NESTING:
        raise RequestError(f"{what} is nested more than {MAX_NESTING} levels deep.")
