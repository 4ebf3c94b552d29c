"""Serves a user's own function, merging the requests that arrive while it is busy."""

import asyncio
import contextlib
import inspect
import threading
from collections import deque
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any

import numpy as np

from unmoor.errors import OverloadedError
from unmoor.serve.failures import ModelError
from unmoor.serve.hosting.deployable import Function, Request, over_requests
from unmoor.serve.tensors import DTYPES, Replies, Signature, TensorModel, TensorRequest, Tensors

MAX_WAITING = 4096  # requests
MAX_BACKLOG = 4096  # replies that one client has not read, while another in its batch reads on
_READ_AHEAD = 64  # a stream pauses while each of its clients has this many unread
# A batch waits up to this long for as many requests as were in flight together last time. A lone client never waits.
_GATHER_SECONDS = 0.003
_MAX_COMPANY = 8

Steps = Generator[list[Tensors], None, None]  # each step has a reply for each request of a batch


@dataclass(slots=True, eq=False)
class _Job:
    request: TensorRequest
    rows: int
    kind: object
    replies: deque[Tensors | Exception | None] = field(default_factory=deque)  # None ends a stream
    woken: asyncio.Future[None] | None = None
    hungry: asyncio.Event | None = None  # set to resume a paused stream
    gone: bool = False

    def resume(self) -> None:
        if self.hungry:
            self.hungry.set()

    def send(self, reply: Tensors | Exception | None) -> None:
        if self.gone:
            return
        if len(self.replies) >= MAX_BACKLOG:
            reply, self.gone = OverloadedError("The client reads more slowly than the model streams."), True
        self.replies.append(reply)
        if self.woken is not None and not self.woken.done():
            self.woken.set_result(None)


class BatchedFunction(TensorModel):
    """The function runs on one thread of its own, so it may block and need not be thread-safe."""

    def __init__(self, function: Function, signature: Signature) -> None:
        self.signature = signature
        self._function = over_requests(function, signature)
        self._settings = {spec.name for spec in signature.inputs if spec.optional}
        self._waiting: deque[_Job] = deque()
        self._dispatching = False
        self._company = 1
        self._gathered = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()
        self._calls: SimpleQueue[tuple[Callable[[], Any], asyncio.Future[Any]] | None] = SimpleQueue()
        self._runner = asyncio.Runner()  # for a function that is itself asynchronous
        threading.Thread(target=self._work, name="unmoor-deployable", daemon=True).start()

    async def infer(self, request: TensorRequest) -> Replies:
        if len(self._waiting) >= MAX_WAITING:
            raise OverloadedError(f"{MAX_WAITING} requests are waiting for this model. Try again later.")
        job = _Job(request, len(next(iter(request.inputs.values()), "1")), self._kind(request.inputs))
        if request.trace:
            request.trace.enqueue()
        self._waiting.append(job)
        if self._has_company():
            self._gathered.set()
        if not self._dispatching:
            self._dispatching = True
            self._spawn(self._dispatch())
        try:
            while True:
                if not job.replies:
                    job.resume()
                    job.woken = asyncio.get_running_loop().create_future()
                    await job.woken
                if (reply := job.replies.popleft()) is None:
                    return
                if isinstance(reply, Exception):
                    raise reply
                yield reply, not self.signature.decoupled
        finally:
            job.gone = True
            job.resume()

    def close(self) -> None:
        self._calls.put(None)

    def _kind(self, inputs: Tensors) -> object:
        """Requests merge if their arrays can be joined and their settings agree: many functions read only row 0."""
        return {
            name: (array.shape[1:], array.item(0) if name in self._settings and array[0].size == 1 else None)
            for name, array in inputs.items()
        }

    def _spawn(self, work: Any) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _dispatch(self) -> None:
        try:
            while self._waiting:
                if not self._has_company():
                    await self._gather()
                if jobs := self._take_batch():
                    await self._start(jobs)
                    self._company = min(len(jobs) + len(self._waiting), _MAX_COMPANY, self.signature.max_batch_size)
        finally:
            self._dispatching = False

    def _has_company(self) -> bool:
        waiting = self._waiting
        return len(waiting) >= self._company or sum(job.rows for job in waiting) >= self.signature.max_batch_size

    async def _gather(self) -> None:
        """gRPC hands over calls one by one, too slowly for any to pile up behind a quick function."""
        self._gathered.clear()
        timer = asyncio.get_running_loop().call_later(_GATHER_SECONDS, self._gathered.set)
        await self._gathered.wait()
        timer.cancel()

    def _take_batch(self) -> list[_Job]:
        jobs: list[_Job] = []
        passed: list[_Job] = []
        room = self.signature.max_batch_size
        while self._waiting and room and len(passed) < self.signature.max_batch_size:
            job = self._waiting.popleft()
            if job.gone:
                continue
            if jobs and (job.rows > room or job.kind != jobs[0].kind):
                passed.append(job)
            else:
                jobs.append(job)
                room -= job.rows
        self._waiting.extendleft(reversed(passed))
        for job in jobs:
            if job.request.trace:
                job.request.trace.dequeue(self.signature.max_batch_size - room if job is jobs[0] else 0)
        return jobs

    async def _start(self, jobs: list[_Job]) -> None:
        steps = self._steps([job.request for job in jobs])
        try:
            more = await self._advance(steps, jobs)
        except Exception as error:
            if len(jobs) == 1:
                jobs[0].send(error)
                return
            for job in jobs:  # one at a time, so that only the request at fault fails
                await self._start([job])
            return
        if more and self.signature.decoupled:
            self._spawn(self._stream(steps, jobs))

    async def _stream(self, steps: Steps, jobs: list[_Job]) -> None:
        """Takes turns on the thread with other streams, and ends the function when nobody listens."""
        try:
            while await self._advance(steps, jobs):
                await _demand(jobs)
                if all(job.gone for job in jobs):
                    await self._call(steps.close)
        except Exception as error:
            for job in jobs:
                job.send(error)

    async def _advance(self, steps: Steps, jobs: list[_Job]) -> bool:
        replies = await self._call(lambda: next(steps, None))
        for job, reply in zip(jobs, replies or [None] * len(jobs), strict=True):
            job.send(reply)
        return replies is not None

    def _call(self, function: Callable[[], Any]) -> asyncio.Future[Any]:
        """Like `run_in_executor`, with one future in place of two, on a thread that cannot hold up an exit."""
        future = asyncio.get_running_loop().create_future()
        self._calls.put((function, future))
        return future

    def _work(self) -> None:
        while call := self._calls.get():
            function, future = call
            result = error = None
            try:
                result = function()
            except BaseException as raised:
                error = raised if isinstance(raised, Exception) else ModelError(f"The model raised {raised!r}.")
            with contextlib.suppress(RuntimeError):  # the server has stopped meanwhile
                future.get_loop().call_soon_threadsafe(_settle, future, result, error)
        self._runner.close()

    def _steps(self, requests: list[TensorRequest]) -> Steps:
        result = self._function([_as_pytriton(request) for request in requests])
        if inspect.iscoroutine(result):
            result = self._runner.run(result)
        if inspect.isasyncgen(result):
            result = _drive(result, self._runner.get_loop())
        if not inspect.isgenerator(result):
            yield self._checked(result, len(requests))
            return
        with contextlib.closing(result):
            if not self.signature.decoupled:
                raise ModelError("The model's function is a generator. Deploy it with streaming=True.")
            for responses in result:
                yield self._checked(responses, len(requests))

    def _checked(self, responses: Any, count: int) -> list[Tensors]:
        if not isinstance(responses, list) or len(responses) != count:
            raise ModelError("The model must return a list with one dict of arrays for each request.")
        return [{name: self._output(name, array) for name, array in each.items()} for each in responses]

    def _output(self, name: str, array: Any) -> Any:
        if (spec := self.signature.output_specs.get(name)) is None:
            raise ModelError(f"The model returned {name!r}, which is not one of its declared outputs.")
        return np.array(array, DTYPES[spec.datatype])  # a copy: the function may reuse its array before this is sent


async def _demand(jobs: list[_Job]) -> None:
    """Waits while every client is far behind, so that a quick generator cannot outrun them."""
    if min((len(job.replies) for job in jobs if not job.gone), default=0) >= _READ_AHEAD:
        hungry = asyncio.Event()
        for job in jobs:
            job.hungry = hungry
        await hungry.wait()


def _as_pytriton(request: TensorRequest) -> Request:
    converted = Request(request.inputs)
    converted.parameters, converted.requested_output_names = request.parameters, list(request.outputs)
    return converted


def _drive(generator: Any, loop: asyncio.AbstractEventLoop) -> Generator[Any, None, None]:
    try:
        while (item := loop.run_until_complete(anext(generator, None))) is not None:
            yield item
    finally:
        loop.run_until_complete(generator.aclose())


def _settle(future: asyncio.Future[Any], result: object, error: Exception | None) -> None:
    if future.cancelled():
        return
    if error is None:
        future.set_result(result)
    else:
        future.set_exception(error)
