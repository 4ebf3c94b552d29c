"""NeMo's command-line syntax: `key=value`, with dots to reach the arguments of an argument."""

import inspect
import json
import types
from collections.abc import Callable, Iterator, Sequence
from dataclasses import InitVar
from pathlib import Path
from typing import Any, get_args, get_origin, get_type_hints

from unmoor.errors import UnmoorError
from unmoor.suggestions import unknown_name

_PLAIN = (str, Path, int, float, bool, object)
_TRUTHS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def parse_assignments(function: Callable[..., Any], assignments: Sequence[str]) -> dict[str, Any]:
    """Keyword arguments for `function`, of the types that its annotations give."""
    known = dict(_keys(function))
    values = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise UnmoorError(f"{assignment!r} is not of the form key=value. Quote a value that has spaces in it.")
        if key not in known:
            raise UnmoorError(unknown_name("key", key, known))
        if key in values:
            raise UnmoorError(f"{key} is given twice.")
        values[key] = _value(key, text, known[key])
    return _arguments(function, values, "")


def _parameters(function: Callable[..., Any]) -> Iterator[tuple[inspect.Parameter, tuple[Any, ...], type | None]]:
    """Each named parameter, the types that it may have, and the one of those that has arguments of its own."""
    hints = get_type_hints(function.__init__ if isinstance(function, type) else function)  # type: ignore[misc]
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is not parameter.VAR_KEYWORD:
            hint = hints[name].type if isinstance(hints[name], InitVar) else hints[name]
            kinds = get_args(hint) if isinstance(hint, types.UnionType) else (hint,)
            yield parameter, kinds, None if kinds[0] in _PLAIN or get_origin(kinds[0]) else kinds[0]


def _keys(function: Callable[..., Any], prefix: str = "") -> Iterator[tuple[str, tuple[Any, ...]]]:
    for parameter, kinds, group in _parameters(function):
        if group:
            yield from _keys(group, f"{prefix}{parameter.name}.")
        else:
            yield prefix + parameter.name, kinds


def _arguments(function: Callable[..., Any], values: dict[str, Any], prefix: str) -> dict[str, Any]:
    arguments = {}
    for parameter, _, group in _parameters(function):
        key, required = prefix + parameter.name, parameter.default is parameter.empty
        if key in values:
            arguments[parameter.name] = values[key]
        elif group and (required or any(given.startswith(f"{key}.") for given in values)):
            arguments[parameter.name] = group(**_arguments(group, values, f"{key}."))
        elif required:
            raise UnmoorError(f"{key}=... is required.")
    return arguments


def _value(key: str, text: str, kinds: tuple[Any, ...]) -> Any:
    if types.NoneType in kinds and text.lower() in ("none", "null"):
        return None
    for kind in kinds:
        try:
            return _converted(text, kind)
        except (ValueError, KeyError):
            continue
    wanted = {int: "a whole number", float: "a number", bool: "true or false"}.get(kinds[0], 'a list like ["a", "b"]')
    raise UnmoorError(f"{key} takes {wanted}, not {text!r}.")


def _converted(text: str, kind: Any) -> Any:
    if kind is bool:
        return _TRUTHS[text.lower()]
    if get_origin(kind) is list:
        return [_converted(item, get_args(kind)[0]) for item in _items(text)]
    if kind is types.NoneType:
        raise ValueError
    return text if kind is object else kind(text)


def _items(text: str) -> list[str]:
    """A value without brackets is a list of one."""
    import yaml

    if not (text.startswith("[") and text.endswith("]")):
        return [text]
    try:
        try:
            items = json.loads(text, parse_int=str, parse_float=str)
        except ValueError:  # single quotes, or none, as a shell leaves ["a","b"]
            items = yaml.load(text, yaml.BaseLoader)  # every scalar stays text, and no tag is acted on
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError from error
    if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
        raise ValueError
    return items
