"""The small models that Triton's answers were recorded with."""

import asyncio
import json
import threading
import time

from unmoor.errors import RequestError
from unmoor.serve.failures import ModelError
from unmoor.serve.tensors import Signature, TensorModel, TensorSpec, strings

TEXT_INPUT = TensorSpec("text_input", "BYTES", (1,))
TEXT_OUTPUT = TensorSpec("text_output", "BYTES", (-1,))


class Toy(TensorModel):
    healthy = True
    closed = False

    def close(self):
        self.closed = True


class Echo(Toy):
    signature = Signature(
        "python",
        [TEXT_INPUT, TensorSpec("max_tokens", "INT32", (1,), True), TensorSpec("temperature", "FP32", (1,), True)],
        [TEXT_OUTPUT, TensorSpec("seen", "BYTES", (1,))],
    )

    async def infer(self, request):
        text = request.inputs["text_input"]
        if text[0] == b"!fail":
            raise ModelError("model failed")
        if text[0] == b"!invalid":
            raise RequestError("bad argument")
        if text[0] == b"!slow":
            await asyncio.sleep(0.5)
        seen = {name: array.tolist() for name, array in request.inputs.items() if name != "text_input"}
        seen |= {"parameters": request.parameters} if request.parameters else {}
        yield {"text_output": text, "seen": strings([json.dumps(seen, sort_keys=True)])}, True


class Batched(Toy):
    signature = Signature(
        "python",
        [TensorSpec("prompts", "BYTES", (-1,)), TensorSpec("max_length", "INT64", (-1,), True)],
        [TensorSpec("sentences", "BYTES", (-1,))],
        max_batch_size=4,
    )

    async def infer(self, request):
        yield {"sentences": request.inputs["prompts"]}, True


class Words(Toy):
    """Says its input word by word. At "!hold" it waits until `released` is set or it is cancelled."""

    signature = Signature(
        "python",
        [
            TEXT_INPUT,
            TensorSpec("stream", "BOOL", (1,), True),
            TensorSpec("sampling_parameters", "BYTES", (1,), True),
            TensorSpec("exclude_input_in_output", "BOOL", (1,), True),
        ],
        [TEXT_OUTPUT],
        decoupled=True,
    )

    def __init__(self):
        self.holding, self.released, self.cancelled = threading.Event(), threading.Event(), threading.Event()

    async def infer(self, request):
        text = request.inputs["text_input"][0].decode()
        words = text.split() if request.inputs.get("stream", False) else [text]
        for number, word in enumerate(words, 1):
            if word == "!fail":
                raise ModelError("model failed")
            if word == "!hold":
                await self._hold()
            if word != "!latefinal":
                yield {"text_output": strings([word])}, number == len(words)

    async def _hold(self):
        self.holding.set()
        try:
            while not self.released.is_set():
                await asyncio.sleep(0.005)
        except asyncio.CancelledError:
            self.cancelled.set()
            raise


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
