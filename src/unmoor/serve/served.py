"""A loaded model, and the one path by which a tensor request reaches it."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeVar

from unmoor.errors import RequestError
from unmoor.serve.statistics import Statistics, Trace
from unmoor.serve.tensors import Replies, TensorModel, TensorRequest, Tensors
from unmoor.serve.threads import Arguments, off_loop

if TYPE_CHECKING:
    from unmoor.api import Model

T = TypeVar("T")


@dataclass(eq=False)
class Served:
    """One loaded version of a model."""

    name: str
    version: str
    tensor_model: TensorModel
    statistics: Statistics = field(default_factory=Statistics)
    loaded_at: float = field(default_factory=time.time)

    @property
    def model(self) -> "Model | None":
        return self.tensor_model.model

    def track(self, rows: int = 1) -> Trace:
        return Trace(self.statistics, rows)

    async def prepare(self, size: int, function: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        """`off_loop`, during which an unload or a reload leaves the model open."""
        with self.statistics.in_flight:
            return await off_loop(size, function, *arguments)

    async def infer(self, request: TensorRequest) -> Replies:
        """The model's replies, cut to the outputs asked for. The last is always flagged, and may have no outputs."""
        rows = self.tensor_model.signature.check(request.inputs, request.outputs)
        final = False
        with self.track(rows) as request.trace:
            async with contextlib.aclosing(self.tensor_model.infer(request)) as replies:
                async for outputs, final in replies:
                    request.trace.respond()
                    if request.outputs:
                        outputs = {name: outputs[name] for name in request.outputs if name in outputs}
                    final = final or not self.tensor_model.signature.decoupled
                    if final:
                        break
                    yield outputs, False
        # Counted before it is sent: a client may read the statistics as soon as it has the last reply.
        yield outputs if final else {}, True

    async def answer(self, request: TensorRequest) -> Tensors:
        """The only reply."""
        answer: Tensors = {}
        async with contextlib.aclosing(self.infer(request)) as replies:
            async for outputs, _ in replies:
                if answer and outputs:
                    raise RequestError("This request has more than one response; use generate_stream.")
                answer = answer or outputs
        return answer
