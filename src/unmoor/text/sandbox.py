"""Jinja's sandbox keeps a template from reaching Python's objects. This one also limits its time and its output."""

import time
from collections.abc import Mapping, Sized
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

from jinja2 import Template, TemplateError, nodes, pass_context
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

MAX_SECONDS = 2.0  # of processor time, so that a busy machine refuses no more than an idle one
MAX_CHARACTERS = 1 << 27
_MAX_BITS = 1 << 12

T = TypeVar("T")


@dataclass
class _Allowance:
    deadline: float
    characters: int


_allowance: ContextVar[_Allowance] = ContextVar("allowance")


class Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def bounded(self, source: str) -> Template:
        """A template for `render`."""
        self.filters.update(_paced=_paced, _sized=_sized, _written=_written)
        return self.from_string(_Guards().visit(self.parse(source)).set_lineno(1).set_environment(self))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        """These make any size in one step, so they are checked beforehand."""
        for one, other in ((left, right), (right, left)):
            if isinstance(one, Sized) and isinstance(other, int):
                _check_size(len(one) * other)
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > _MAX_BITS:
                raise TemplateError(f"it makes a number of over {_MAX_BITS} bits")
        return super().call_binop(context, operator, left, right)


def render(template: Template, variables: Mapping[str, Any]) -> str:
    _allowance.set(_Allowance(time.thread_time() + MAX_SECONDS, MAX_CHARACTERS))
    return template.render(variables)


class _Guards(NodeTransformer):
    """Puts a check wherever a template repeats, grows a value or writes."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        match node := super().generic_visit(node):
            case nodes.For() | nodes.Macro():
                node.body.insert(0, nodes.ExprStmt(_through("_paced", nodes.Const(None))))
            case nodes.Output():
                node.nodes = [_through("_written", part) for part in node.nodes]
            case nodes.Add() | nodes.Concat():
                return _through("_sized", node)
        return node


def _through(name: str, value: nodes.Expr) -> nodes.Filter:
    return nodes.Filter(value, name, [], [], None, None, lineno=value.lineno)


# Taking the context keeps Jinja from running these once, at compile time.
@pass_context
def _paced(_: Context, _value: None) -> None:
    if time.thread_time() > _allowance.get().deadline:
        raise TemplateError(f"it ran for over {MAX_SECONDS:g} s")


@pass_context
def _sized(_: Context, value: T) -> T:
    if isinstance(value, str | list | tuple):
        _check_size(len(value))
    return value


@pass_context
def _written(_: Context, value: object) -> str:
    text, allowance = str(value), _allowance.get()
    _check_size(len(text))
    allowance.characters -= len(text)
    return text


def _check_size(size: int) -> None:
    if size > _allowance.get().characters:
        raise TemplateError(f"it makes over {MAX_CHARACTERS} characters")
