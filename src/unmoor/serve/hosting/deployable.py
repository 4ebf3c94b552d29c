"""PyTriton's way of declaring and calling a model, for use with PyTriton or without it."""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from unmoor.errors import RequestError
from unmoor.serve.failures import ModelError
from unmoor.serve.tensors import DTYPES, Signature, Tensors, TensorSpec, datatype_of

Function = Callable[..., Any]


@dataclass(frozen=True)
class Tensor:
    """Interchangeable with PyTriton's class of this name."""

    shape: tuple[int, ...]  # without the batch dimension
    dtype: Any  # a NumPy type, or `bytes`
    name: str | None = None
    optional: bool | None = False


class Request(Tensors):
    """One request's inputs, with the attributes of PyTriton's class of this name."""

    parameters: Mapping[str, Any] | None = None
    requested_output_names: Sequence[str] | None = None
    span = None

    @property
    def data(self) -> Tensors:
        return self


def specs_of(tensors: Iterable[Tensor], unnamed: str) -> list[TensorSpec]:
    return [
        TensorSpec(each.name or f"{unnamed}_{number}", datatype_of(each.dtype), tuple(each.shape), bool(each.optional))
        for number, each in enumerate(tensors, 1)
    ]


def tensors_of(specs: Iterable[TensorSpec]) -> tuple[Tensor, ...]:
    return tuple(
        Tensor(spec.dims, bytes if spec.datatype == "BYTES" else DTYPES[spec.datatype].type, spec.name, spec.optional)
        for spec in specs
    )


def batch(function: Function) -> Function:
    """Turns a function of whole-batch arrays, given as keywords, into one of a list of requests."""

    def merged(arguments: Sequence[Any]) -> Any:
        *owner, requests = arguments
        if len(requests) == 1:
            return function(*owner, **requests[0])
        return function(*owner, **{name: np.concatenate([each[name] for each in requests]) for name in requests[0]})

    def once(*arguments: Any) -> list[Tensors]:
        return _split(merged(arguments), arguments[-1])

    def streaming(*arguments: Any) -> Iterator[list[Tensors]]:
        return (yield from (_split(outputs, arguments[-1]) for outputs in merged(arguments)))

    wrapper = functools.wraps(function)(streaming if inspect.isgeneratorfunction(function) else once)
    wrapper.__dict__["takes_requests"] = True
    return wrapper


def first_value(*names: str) -> Callable[[Function], Function]:
    """Under `batch`, passes each of these inputs as the one value that all rows share."""

    def shared(inputs: Tensors) -> Tensors:
        for name in inputs.keys() & names:
            rows = inputs[name]
            if (rows != rows[0]).any():
                raise RequestError(f"Input {name!r} must have the same value in every row.", name)
            inputs[name] = rows.flat[0] if rows[0].size == 1 else rows[0]
        return inputs

    def decorate(function: Function) -> Function:
        def once(*owner: Any, **inputs: Any) -> Any:
            return function(*owner, **shared(inputs))

        def streaming(*owner: Any, **inputs: Any) -> Iterator[Any]:
            yield from once(*owner, **inputs)

        return functools.wraps(function)(streaming if inspect.isgeneratorfunction(function) else once)

    return decorate


def over_requests(function: Function, signature: Signature) -> Function:
    """The function as one from a list of requests to a list of responses, however it was written."""
    if "pytriton.decorators" in {module for module, _ in _wrapt_decorators(function)}:
        _give_pytriton_context(function, signature)
    if getattr(function, "takes_requests", False) or {"batch", "sample"} & {n for _, n in _wrapt_decorators(function)}:
        return function
    first = next(iter(inspect.signature(function).parameters.values()), None)
    takes_list = first and first.kind <= first.POSITIONAL_OR_KEYWORD and first.name not in signature.input_specs
    return function if takes_list else batch(function)


def _split(outputs: Tensors, requests: Sequence[Tensors]) -> list[Tensors]:
    ends = list(itertools.accumulate(len(next(iter(request.values()))) for request in requests))
    if not isinstance(outputs, Mapping) or any(np.shape(array)[:1] != (ends[-1],) for array in outputs.values()):
        raise ModelError(f"The model must return a dict of arrays, each with a row for each of {ends[-1]} inputs.")
    spans = itertools.pairwise([0, *ends])
    return [{name: array[start:end] for name, array in outputs.items()} for start, end in spans]


def _wrapt_decorators(function: Function | None) -> Iterator[tuple[str, str]]:
    """PyTriton's decorators hide behind the signature of what they wrap, and show only in wrapt's attributes."""
    while function is not None:
        if (wrapper := getattr(function, "_self_wrapper", None)) is not None:
            yield wrapper.__module__, wrapper.__name__
        function = getattr(function, "__wrapped__", None)


def _give_pytriton_context(function: Function, signature: Signature) -> None:
    """Some of PyTriton's decorators read the model's config from an attribute that its own server sets."""
    from pytriton.decorators import TritonContext
    from pytriton.model_config.triton_model_config import TritonModelConfig

    context = TritonContext()
    context.model_configs[function] = TritonModelConfig(
        model_name="model",
        max_batch_size=signature.max_batch_size,
        decoupled=signature.decoupled,
        inputs=tensors_of(signature.inputs),
        outputs=tensors_of(signature.outputs),
    )
    owner: Any = getattr(function, "__self__", function)
    owner.__triton_context__ = context
