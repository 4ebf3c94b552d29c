"""A model that a stock `tritonserver` runs through its Python backend.

Triton hands over each request and goes on at once. Replies come from another thread, so batching stays continuous.
"""

import asyncio
import contextlib
import dataclasses
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from unmoor.model.spec import Spec
from unmoor.serve.dialects import dialect_signature, tensor_model
from unmoor.serve.failures import failure_of
from unmoor.serve.hosting.foreign_host import submit
from unmoor.serve.repository.stored import read_version
from unmoor.serve.served import Served
from unmoor.serve.tensors import TensorRequest

_MODEL_PY = '''"""Runs the model that unmoor.json describes. Unmoor must be installed in Triton's Python."""

import triton_python_backend_utils

from unmoor.serve.hosting.triton_backend import HostedModel


class TritonPythonModel(HostedModel):
    backend = triton_python_backend_utils
'''
_CANCEL_POLL_SECONDS = 0.1  # Triton tells of a cancellation only when asked
_ERROR_CODES = {400: "INVALID_ARG", 429: "UNAVAILABLE", 501: "UNSUPPORTED", 503: "UNAVAILABLE"}


def python_model_files(name: str, dialect: str, spec: Spec) -> dict[str, str]:
    """The text of each file, by its path in the model's folder."""
    from unmoor.serve.kserve.config import model_config

    signature = dataclasses.replace(dialect_signature(dialect, encoder=not spec.causal), backend="python")
    config = model_config("", signature)  # Triton takes the name from the folder, which can then be renamed
    config.instance_group[0].ClearField("name")
    return {"config.pbtxt": str(config), "1/model.py": _MODEL_PY}


class HostedModel:
    """Triton calls these methods by name."""

    backend: Any  # the module triton_python_backend_utils, which exists only inside Triton

    def initialize(self, args: Mapping[str, str]) -> None:
        config = json.loads(args["model_config"])
        stored = read_version(Path(args["model_repository"], args["model_version"]))
        decoupled = config.get("model_transaction_policy", {}).get("decoupled", False)
        model = tensor_model(stored.load(), stored.dialect, decoupled, config["max_batch_size"])
        self._served = Served(args["model_name"], args["model_version"], model)

    def execute(self, requests: Sequence[Any]) -> None:
        for request in requests:
            inputs = {tensor.name(): tensor.as_numpy().copy() for tensor in request.inputs()}
            asked = TensorRequest(inputs, json.loads(request.parameters()), request.requested_output_names())
            submit(self._answer(asked, request.get_response_sender()))

    def finalize(self) -> None:
        submit(self._served.statistics.in_flight.ended()).result()
        self._served.tensor_model.close()

    async def _answer(self, request: TensorRequest, sender: Any) -> None:
        replying = asyncio.create_task(self._reply(request, sender))
        while not (await asyncio.wait([replying], timeout=_CANCEL_POLL_SECONDS))[0]:
            if sender.is_cancelled():
                replying.cancel()
        if replying.cancelled():
            self._fail(sender, "The request was cancelled.", "CANCELLED")
        elif isinstance(error := replying.exception(), Exception):
            failure = failure_of(error)
            self._fail(sender, failure.message, _ERROR_CODES.get(failure.status, "INTERNAL"))

    async def _reply(self, request: TensorRequest, sender: Any) -> None:
        async with contextlib.aclosing(self._served.infer(request)) as replies:
            async for outputs, final in replies:
                tensors = [self.backend.Tensor(name, array) for name, array in outputs.items()]
                empty = not tensors and self._served.tensor_model.signature.decoupled
                response = None if empty and final else self.backend.InferenceResponse(tensors)
                sender.send(response, flags=self.backend.TRITONSERVER_RESPONSE_COMPLETE_FINAL if final else 0)

    def _fail(self, sender: Any, message: str, code: str) -> None:
        error = self.backend.TritonError(message, getattr(self.backend.TritonError, code))
        sender.send(self.backend.InferenceResponse(error=error), self.backend.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
