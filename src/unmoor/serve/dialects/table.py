"""What the dialects share: inputs as rows of a table, and the path from those to the engine's stream."""

import itertools
from collections.abc import AsyncGenerator, Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import orjson

from unmoor.engine.request import Output, Settings
from unmoor.errors import RequestError
from unmoor.serve.limits import check_answer
from unmoor.serve.prompts import open_stream
from unmoor.serve.tensors import Array, Signature, TensorModel, TensorRequest, Tensors, TensorSpec

if TYPE_CHECKING:
    from unmoor.api import Model

Values = dict[str, Any]


@dataclass(frozen=True)
class Input(TensorSpec):
    """With neither `setting` nor `only`, the dialect reads it itself."""

    dims: tuple[int, ...] = (1,)
    optional: bool = True
    setting: str | None = None  # the field of Settings that takes it as it is
    only: Collection[Any] | None = None  # it is not implemented, but for these values, which ask for nothing
    words: bool = False  # a list of strings, of which empty ones are dropped


class Dialect(TensorModel):
    backend: ClassVar[str]
    inputs: ClassVar[Sequence[Input]]
    outputs: ClassVar[Sequence[TensorSpec]]
    default_batch_size: ClassVar[int]  # 0 means that there is never a batch dimension
    default_decoupled: ClassVar[bool]
    model: "Model"

    def __init__(self, model: "Model", signature: Signature) -> None:
        self.model, self.signature = model, replace(signature, context_length=model.context_length)
        self._table = {row.name: row for row in self.inputs}

    @classmethod
    def describe(cls, decoupled: bool | None, max_batch_size: int | None) -> Signature:
        batch_size = cls.default_batch_size and (max_batch_size or cls.default_batch_size)
        decoupled = cls.default_decoupled if decoupled is None else decoupled
        return Signature(cls.backend, cls.inputs, cls.outputs, batch_size, decoupled)

    def read(self, inputs: Tensors, row: int | None = None) -> Values:
        """One row of a batch, or with no row, whole tensors, as Python values."""
        values = {}
        for name, array in inputs.items():
            entry = self._table[name]
            items = (array if row is None else array[row]).ravel().tolist()
            if entry.datatype == "BYTES":
                items = decode_texts(name, items)
            if entry.only is not None:
                for item in items:
                    refuse_unless(name, item, entry.only)
            elif entry.words:
                values[name] = [word for word in dict.fromkeys(items) if word]
            elif len(items) == 1:
                values[name] = items[0]
            else:
                raise RequestError(f"Input {name!r} takes one value for each row, not {len(items)}.", name)
        return values

    def settings(self, values: Values, defaults: Mapping[str, Any], **decided: Any) -> Settings:
        """The table's settings lie over `defaults` and under `decided`."""
        sources: dict[str, str] = {}
        for name, value in values.items():
            if (setting := self._table[name].setting) and values[sources.setdefault(setting, name)] != value:
                raise RequestError(f"Inputs {sources[setting]!r} and {name!r} disagree; send one of them.", name)
        try:
            return Settings(**{**defaults, **{setting: values[name] for setting, name in sources.items()}, **decided})
        except RequestError as error:
            if (name := sources.get(error.field or "", "")) in ("", error.field):
                raise
            raise RequestError(f"Input {name!r}: {error}", name) from None

    def refuse_parameters(self, parameters: Mapping[str, Any]) -> None:
        """On the generate routes a misspelt input arrives as a parameter."""
        for key in parameters.keys() - {"id"}:
            raise RequestError(f"Unknown input or parameter {key!r}; the model takes {', '.join(self._table)}.", key)

    def check_streaming(self, stream: bool) -> None:
        if stream and not self.signature.decoupled:
            raise RequestError("Input 'stream' needs a decoupled model, and this one is not configured so.", "stream")

    async def pieces(
        self, request: TensorRequest, prompts: Sequence[Sequence[int]], settings: Sequence[Settings], incremental: bool
    ) -> AsyncGenerator[tuple[int, int, Output, bool], None]:
        """Each piece, after its prompt's and its sample's numbers, and before whether it is the last of all."""
        check_answer(prompts, settings, self.model.context_length)
        unfinished = sum(each.n for each in settings)
        with ExitStack() as stack:
            streams, first = [], 0
            for shared, run in itertools.groupby(settings):
                end = first + len(list(run))
                stream = await open_stream(self.model, prompts[first:end], shared, incremental, unfinished)
                streams.append((first, shared.n, stack.enter_context(stream)))
                first = end
            for first, samples, stream in streams:
                async for piece in stream:
                    if request.trace:
                        request.trace.note_first_token(stream.first_token_ns)
                    unfinished -= piece.finish_reason is not None
                    yield first + piece.index // samples, piece.index % samples, piece, not unfinished


def size_of(request: TensorRequest) -> int:
    """What reading it costs, for `off_loop`."""
    size = len(orjson.dumps(request.parameters)) if request.parameters else 0
    for array in request.inputs.values():
        size += array.size + (sum(map(len, array.flat)) if array.dtype.kind == "O" else 0)
    return size


def refuse_unless(name: str, value: Any, harmless: Collection[Any]) -> None:
    if value not in harmless:
        remedy = f", or set it to {next(iter(harmless))!r}" if harmless else ""
        raise RequestError(f"{name!r} is not supported. Leave it out{remedy}.", name)


def decode_texts(name: str, items: list[bytes]) -> list[str]:
    try:
        return [item.decode() for item in items]
    except UnicodeDecodeError:
        raise RequestError(f"Input {name!r} is not UTF-8 text.", name) from None


def padded(rows: Sequence[Sequence[float]]) -> Array:
    """Rows of different lengths as one FP32 matrix, filled out with zeros."""
    matrix = np.zeros((len(rows), max(map(len, rows))), np.float32)
    for target, row in zip(matrix, rows, strict=True):
        target[: len(row)] = row
    return matrix


def logprobs_of(piece: Output) -> list[float]:
    return [score.logprob for score in piece.logprobs or () if score.logprob is not None]
