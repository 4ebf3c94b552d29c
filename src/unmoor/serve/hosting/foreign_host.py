"""Runs a served model inside another server, whose threads have no event loop for it."""

import asyncio
import threading
from collections.abc import Coroutine, Iterator, Sequence
from concurrent.futures import Future
from functools import cache
from typing import Any, TypeVar

from unmoor.serve.tensors import Replies, TensorModel, TensorRequest, Tensors

T = TypeVar("T")
_starting = threading.Lock()


def submit(work: Coroutine[Any, Any, T]) -> Future[T]:
    with _starting:
        return asyncio.run_coroutine_threadsafe(work, _loop())


def answer_together(model: TensorModel, requests: Sequence[Tensors]) -> Iterator[list[Tensors]]:
    """Runs the requests at once. Each step has the latest reply to each, as PyTriton wants."""
    for inputs in requests:
        model.signature.check(inputs)
    streams = [model.infer(TensorRequest(inputs)) for inputs in requests]
    latest: list[Tensors] = [{} for _ in requests]
    try:
        while any(replies := submit(_next_of_each(streams)).result()):
            latest = [reply or earlier for reply, earlier in zip(replies, latest, strict=True)]
            yield latest
    finally:
        submit(_close_each(streams)).result()


async def _next_of_each(streams: Sequence[Replies]) -> list[Tensors]:
    async def next_reply(stream: Replies) -> Tensors:
        async for outputs, _ in stream:
            return outputs
        return {}

    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(next_reply(stream)) for stream in streams]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]


async def _close_each(streams: Sequence[Replies]) -> None:
    for stream in streams:
        await stream.aclose()


@cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="unmoor-hosted", daemon=True).start()
    return loop
